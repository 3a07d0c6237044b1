"""Times each rank's share of a long sequence in turn, on one device, beside the whole call.

python benchmarks/context_parallel.py
python benchmarks/context_parallel.py --length 2048 --heads 8 --key-heads 2 --jobs 1   on a CPU

A share is the block mask and the kernels of one rank. No collective runs.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from turns import alone, run_all

from compile_attn._integration.fuse import fuse_attention
from compile_attn._ir import invoke
from compile_attn._ir.call import Call
from compile_attn._ir.serial import load_spec
from compile_attn.patterns.meshes.grid import axes_of
from compile_attn.patterns.meshes.shares import restated
from compile_attn.patterns.meshes.strategies import (
    AllToAll,
    Gather,
    Operand,
    Problem,
    Strategy,
    Striped,
    choose,
)

HEAD_DIM, WHOLE = 128, "whole"
STRATEGIES = {x.name: x for x in (AllToAll, Striped, Gather)}


def causal(q: Tensor, k: Tensor, v: Tensor, documents: Tensor | None = None) -> Tensor:
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    i = torch.arange(q.shape[2], device=q.device)
    visible = i <= i[:, None]
    if documents is not None:
        visible = visible & (documents == documents[:, None])
    return (q @ k.mT * HEAD_DIM**-0.5).masked_fill(~visible, -torch.inf).softmax(-1) @ v


def document_ids(length: int) -> Tensor:
    """Lengths are log-uniform, from a 512th of the sequence to an eighth."""
    draws = torch.rand(512, generator=torch.Generator().manual_seed(0))
    ends = (length / 512 * 64**draws).cumsum(0)
    return torch.searchsorted(ends, torch.arange(length).float())


def problem_of(workload: str, length: int, args: argparse.Namespace) -> Problem:
    """The call that our pass makes of the program, as if its tensors were split by length."""
    device, calls = "cuda" if torch.cuda.is_available() else "cpu", []

    def note(spec: str, backend: str, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
        calls.append(Call.unpack(load_spec(spec), tensors, sizes))
        return calls[0].new_outputs().listed()

    def noting(module: torch.fx.GraphModule, inputs: Any) -> Any:
        [outcome] = fuse_attention(module, "auto")
        outcome.call.target = note
        module.recompile()
        return module

    torch.manual_seed(0)
    inputs = [
        torch.randn(1, heads, length, HEAD_DIM, device=device, dtype=torch.bfloat16)
        for heads in (args.heads, args.key_heads, args.key_heads)
    ]
    documents = document_ids(length).to(device) if workload == "packed" else None
    program = torch.compile(causal, backend=noting, fullgraph=True, dynamic=False)
    program(*(x.requires_grad_() for x in inputs), documents)
    [call] = calls
    tensors = [x.detach() for x in (call.q, call.k, call.v, *call.captured[: call.spec.captures])]
    operands = [
        Operand(x, axes, next((axis for axis in "ij" if axis in axes), None), tuple(x.shape))
        for x, axes in zip(tensors, axes_of(call.spec, tensors), strict=True)
    ]
    return Problem(replace(call.spec, writes_twice=False), call.sizes, operands, (args.ranks,))


def shares(strategy: Strategy) -> Iterator[Callable[[bool], list[Tensor]]]:
    """For each rank, what runs its call, and backward if asked. It returns the result and dQ."""
    problem = strategy.problem
    for rank in range(problem.ranks):
        share = strategy.share(rank) if problem.ranks > 1 else {}
        spec, sizes = restated(strategy.local_spec(), problem.sizes, share)
        taken = [strategy.take(x.tensor, x, rank) for x in problem.operands]
        # As the exchanges leave them, and as a model's projections do.
        operands = [x.movedim(2, 0).contiguous().movedim(0, 2).requires_grad_() for x in taken[:3]]
        yield partial(_step, partial(invoke.attend, spec, "auto", operands, taken[3:], sizes))


def _step(attend: partial[list[Tensor]], with_backward: bool) -> list[Tensor]:
    out, operands = attend()[0], attend.args[2]
    return [out, torch.autograd.grad(out, operands, operands[0])[0]] if with_backward else [out]


def milliseconds(runs: Sequence[Callable[[], object]]) -> list[float]:
    """Each one's median over the rounds that fill a second. In turn, since a GPU's clock drifts."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None

    def once(run: Callable[[], object]) -> float:
        wait()
        start = time.perf_counter()
        run()
        wait()
        return 1e3 * (time.perf_counter() - start)

    rounds: list[list[float]] = []
    while sum(map(sum, rounds)) < 1000:
        rounds.append([*map(once, runs)])
    return [*map(statistics.median, zip(*rounds, strict=True))]


@dataclass
class Measured:
    forward: list[float]  # By rank.
    training: list[float]
    checksum: float  # Of the result and dQ, of which each rank has a part.
    bytes_sent: int
    is_chosen: bool


def measure(args: argparse.Namespace, job: str) -> Measured:
    workload, name = job.split(":")

    def strategy_at(length: int) -> Strategy:
        problem = problem_of(workload, length, args)
        if name == WHOLE:
            return Gather(replace(problem, group_shape=(1,)))
        spec = replace(problem.spec, takes_block_mask=True)  # As on DTensors.
        return STRATEGIES[name](replace(problem, spec=spec))

    for step in shares(strategy_at(min(args.length, 2048 * args.ranks))):  # It builds the kernels.
        step(True)
    with alone():
        strategy = strategy_at(args.length)
        is_chosen = name != WHOLE and choose(strategy.problem).name == name
        steps = list(shares(strategy))
        results = (x for step in steps for x in step(True))
        squares = sum(torch.linalg.vector_norm(x, dtype=torch.float32).item() ** 2 for x in results)
        forward, training = (milliseconds([partial(x, y) for x in steps]) for y in (False, True))
        return Measured(forward, training, squares, strategy.bytes_sent(), is_chosen)


def report(name: str, found: Measured, whole: Measured) -> None:
    chosen = " (chosen)" * found.is_chosen
    print(f"  {name}{chosen}: each rank sends {found.bytes_sent / 2**20:.0f} MiB in forward")
    for label in ("forward", "training"):
        times, [total] = getattr(found, label), getattr(whole, label)
        ratio, listed = max(times) * len(times) / total, " ".join(f"{x:.1f}" for x in times)
        print(f"    {label}: the slowest takes {ratio:.2f} times an even share; {listed} ms")
    print(f"    checksum over the whole's: {found.checksum / whole.checksum:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    for name, default in (("length", 2**18), ("ranks", 8), ("heads", 32), ("key-heads", 8)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--workloads", nargs="+", choices=["causal", "packed"])
    parser.add_argument("--jobs", type=int, default=8, help="that compile side by side")
    parser.add_argument("--seconds", type=float, default=600, help="after which it gives up")
    args = parser.parse_args()
    workloads = args.workloads or ["causal", "packed"]
    names = [x for x in STRATEGIES if x != AllToAll.name or args.heads % args.ranks == 0]
    jobs = [f"{workload}:{name}" for name in (WHOLE, *names) for workload in workloads]
    results = run_all(partial(measure, args), jobs, args.jobs, args.seconds)
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"{device}, {args.length} tokens, {args.heads} heads on {args.key_heads}, bfloat16")
    for workload in workloads:
        if whole := results.get(f"{workload}:{WHOLE}"):
            print(
                f"{workload}: forward {whole.forward[0]:.1f}, training {whole.training[0]:.1f} ms"
            )
            for name in (x for x in names if f"{workload}:{x}" in results):
                report(name, results[f"{workload}:{name}"], whole)


if __name__ == "__main__":
    main()

"""Attention on a CPU under default settings, beside stock torch.compile: time and peak memory.

python benchmarks/cpu.py [--programs causal sdpa_padded] [LENGTH ...]
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from itertools import accumulate, product

import torch
from costs import sites
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

import compile_attn

HEADS, HEAD_DIM, TOKENS = 8, 64, 2048


def plain(q: Tensor, k: Tensor, v: Tensor, valid: Tensor) -> Tensor:
    return (q @ k.mT / 8.0).softmax(-1) @ v


def added(q: Tensor, k: Tensor, v: Tensor, valid: Tensor) -> Tensor:
    """As in BERT. Inductor has a pattern for it."""
    return (q @ k.mT / 8.0 + torch.where(valid, 0.0, torch.finfo(q.dtype).min)).softmax(-1) @ v


PROGRAMS = {
    x.__name__: x
    for x in (plain, added, sites.padded, sites.causal, sites.sdpa_padded, sites.sdpa_dense)
}


def peak_mib(call: Callable[[], object]) -> float:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    assert profiler.profiler is not None
    events = (x for x in profiler.profiler.kineto_results.events() if x.name() == "[memory]")
    changes = [x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())]
    return float(max(accumulate(changes))) / 2**20


def step_of(
    program: Callable[..., Tensor], inputs: list[Tensor], backend: str
) -> Callable[[], object]:
    compiled = torch.compile(program, backend=backend, dynamic=False)
    if not inputs[0].requires_grad:
        return lambda: compiled(*inputs)
    return lambda: torch.autograd.grad(compiled(*inputs), inputs[:3], inputs[0].detach())


def measure(name: str, length: int, is_training: bool) -> str:
    """The two take turns, and each counts with its least processor time."""
    shape = sites.Shape(max(1, TOKENS // length), HEADS, length, length)
    inputs = sites.Site(PROGRAMS[name], HEAD_DIM, torch.float32).inputs(shape, "cpu", is_training)
    torch.compiler.reset()
    steps = [step_of(PROGRAMS[name], inputs, x) for x in ("inductor", "compile_attn")]
    times: list[list[float]] = [[], []]
    while len(times[0]) < 4 or sum(times[0][1:]) < 0.5:
        for step, own in zip(steps, times, strict=True):
            began = time.process_time()
            step()
            own.append(time.process_time() - began)
    stock, ours = (1e3 * min(x) for x in times)
    memory = " to ".join(f"{peak_mib(step):4.0f}" for step in steps)
    return f"{stock:7.1f} to {ours:7.1f} ms, {stock / ours:4.2f} times, {memory} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", nargs="*", type=int, default=[16, 128, 512, 1024, 4096])
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    args = parser.parse_args()
    print(f"compile_attn {compile_attn.__version__}, torch {torch.__version__}")
    print(f"{torch.get_num_threads()} threads; stock to ours, forward | with backward")
    for name, length in product(args.programs, args.lengths):
        cells = (measure(name, length, is_training) for is_training in (False, True))
        print(f"{name:12}{length:5} {' | '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()

"""Times compile_attn on a GPU beside stock torch.compile and FlexAttention, in bfloat16.

    python benchmarks/variants.py                 all workloads
    python benchmarks/variants.py softcap window  some of them

A result that disagrees with that of the first peer is an error, and is not timed.
"""

from __future__ import annotations

import argparse
import statistics
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from triton.testing import do_bench
from workloads import VARIANTS, Workload

import compile_attn

PEERS = ("stock", "flex")


@dataclass(frozen=True)
class Result:
    forward: float  # Milliseconds.
    training: float
    gib: float  # Beyond the inputs, in training.
    values: tuple[Tensor, ...]


def milliseconds(call: Callable[[], object]) -> float:
    call()
    return statistics.median(do_bench(call, 20, 60, return_mode="median") for _ in range(3))


def measure(workload: Workload, entry: str) -> Result:
    torch.compiler.reset()
    compile_attn.enable("triton") if entry == "ours" else compile_attn.disable()
    function = workload.flex if entry == "flex" else workload.program
    return measure_function(torch.compile(function, dynamic=False, fullgraph=True), workload.inputs)


def measure_function(function: Callable[..., Tensor], inputs: tuple[Tensor, ...]) -> Result:
    forward = torch.no_grad(lambda: function(*inputs))
    out, leaves = forward(), [x for x in inputs if x.requires_grad]
    torch.manual_seed(1)
    seed = torch.randn_like(out)

    def train() -> tuple[Tensor, ...]:
        return torch.autograd.grad(function(*inputs), leaves, seed)

    times = milliseconds(forward), milliseconds(train)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    gradients = train()
    return Result(*times, (torch.cuda.max_memory_allocated() - before) / 2**30, (out, *gradients))


def disagreement(got: Result, want: Result) -> float:
    pairs = zip(got.values, want.values, strict=True)
    errors = [(a.float() - b.float()).norm() / b.float().norm() for a, b in pairs]
    return torch.stack(errors).nan_to_num(torch.inf).max().item()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", metavar="NAME", help=", ".join(VARIANTS))
    parser.add_argument("--peers", nargs="+", default=PEERS, choices=PEERS)
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(VARIANTS):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    warnings.filterwarnings("error", "compile_attn")  # A fallback is not our kernels.

    entries = [*args.peers, "ours"]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print("ms forward / ms with backward / GiB:", " | ".join(entries))
    speedups: dict[str, list[tuple[float, float]]] = {peer: [] for peer in args.peers}
    for name in args.workloads or VARIANTS:
        torch.manual_seed(0)
        workload = VARIANTS[name]()
        *peers, ours = results = [measure(workload, entry) for entry in entries]
        if (off := max(disagreement(x, peers[0]) for x in results)) > workload.tolerance:
            raise SystemExit(f"{name}: the results differ by {off:.2g}")
        cells = (f"{x.forward:.2f} / {x.training:.2f} / {x.gib:.2f}" for x in results)
        print(f"| {name} |", " | ".join(cells), "|", flush=True)
        for label, peer in zip(args.peers, peers, strict=True):
            speedups[label].append((peer.forward / ours.forward, peer.training / ours.training))
    for label, ratios in speedups.items():
        forward, training = map(statistics.geometric_mean, zip(*ratios, strict=True))
        print(f"{forward:.2f} times {label} forward, {training:.2f} with backward")


if __name__ == "__main__":
    main()

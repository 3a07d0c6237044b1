"""Causal attention on the CPU beside stock torch.compile: time, and peak memory against length.

python benchmarks/cpu.py
"""

from __future__ import annotations

import argparse
import math
import statistics
import timeit
from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

import compile_attn

HEADS, HEAD_DIM = 8, 64


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return scores.masked_fill(future, -math.inf).softmax(-1) @ v


def peak_mib(call: Callable[[], object]) -> float:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    assert profiler.profiler is not None
    events = (x for x in profiler.profiler.kineto_results.events() if x.name() == "[memory]")
    changes = [x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())]
    return float(max(accumulate(changes))) / 2**20


def measure(length: int) -> str:
    q, k, v = (torch.randn(1, HEADS, length, HEAD_DIM, requires_grad=True) for _ in range(3))
    compiled = torch.compile(causal_attention, dynamic=False)

    @torch.no_grad()
    def forward() -> object:
        return compiled(q, k, v)

    def training() -> object:
        return torch.autograd.grad(compiled(q, k, v), (q, k, v), q.detach())

    cells = []
    for call in (forward, training):
        call()
        milliseconds = 1e3 * statistics.median(timeit.repeat(call, number=1, repeat=5))
        cells.append(f"{milliseconds:7.0f} ms {peak_mib(call):6.0f} MiB")
    return "  ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", nargs="*", type=int, default=[1024, 2048, 4096, 8192])
    lengths = parser.parse_args().lengths
    print(
        f"{torch.get_num_threads()} threads, torch {torch.__version__}; forward, then with backward"
    )
    for label, switch in (("stock", compile_attn.disable), ("ours", compile_attn.enable)):
        switch()
        for length in lengths:
            print(f"{label:5} {length:6} {measure(length)}", flush=True)


if __name__ == "__main__":
    main()

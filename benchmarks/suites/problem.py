"""What a workload is, and the ways to time it, in milliseconds."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from triton.testing import do_bench

Call = Callable[[], Tensor]
DEVICE, DTYPE = "cuda", torch.bfloat16


@dataclass
class Entry:
    """One way to compute a workload."""

    call: Call
    leaves: list[Tensor] = field(default_factory=list)  # Empty: forward only.


@dataclass
class Problem:
    """A workload with its inputs made. Entries are built one at a time, to save memory."""

    ours: Callable[[], Entry]
    peers: dict[str, Callable[[], Entry]]
    timer: Callable[[Call], float]
    flops: float = 0.0  # Of the forward pass, on visible keys.
    bytes_read: float = 0.0
    tolerance: float = 0.03
    last_rows: Call | None = None  # Of the right output, for a workload too large for any peer.
    warm_ups: int = 3
    passes: tuple[str, ...] = ("forward", "training")
    program: Callable[[], Tensor] | None = None  # Not compiled, for the scripts that tune.


WORKLOADS: dict[str, tuple[str, Callable[[], Problem]]] = {}


def workload(suite: str, name: str = "", **arguments: Any) -> Callable[[Any], Any]:
    def register(build: Any) -> Any:
        WORKLOADS[name or build.__name__] = (suite, partial(build, **arguments))
        return build

    return register


def device_time(call: Call) -> float:
    return statistics.median(
        do_bench(call, warmup=20, rep=60, return_mode="median") for _ in range(3)
    )


def replayed_time(call: Call) -> float:
    """Under a CUDA graph, as decoding steps run in practice."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return device_time(graph.replay)


def wall_time(call: Call) -> float:
    times = []
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def kernel_problem(
    program: Any, inputs: tuple[Tensor, ...], timer: Any = device_time, **peers: Any
) -> Problem:
    """`peers` take the same inputs as `program`. Those named stock and flex are compiled."""

    def entry(fn: Any, compiled: bool) -> Entry:
        fn = torch.compile(fn, dynamic=False, fullgraph=True) if compiled else fn
        return Entry(lambda: fn(*inputs), [x for x in inputs if x.requires_grad])

    entries = {name: partial(entry, fn, name in ("stock", "flex")) for name, fn in peers.items()}
    if not find_spec("flash_attn"):
        entries.pop("fa4", None)
    return Problem(partial(entry, program, True), entries, timer, program=lambda: program(*inputs))

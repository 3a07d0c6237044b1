"""`compile-attn bench`: a model's time and memory, against stock `torch.compile`."""

from __future__ import annotations

import argparse
import os
import statistics
import time
from collections.abc import Callable
from itertools import accumulate

import torch

from compile_attn._cli import comparison, models
from compile_attn._cli.output import Result, progress

_LEAST_SPEEDUP = 0.95  # A loss this small counts as noise.


def run(args: argparse.Namespace) -> Result:
    device = models.device_of(args)
    default = "float32" if device.type == "cpu" else "bfloat16"
    eager, facts = comparison.load(args, getattr(torch, args.dtype or default))

    def figures(label: str) -> dict[str, dict[str, float]]:
        step, found = eager.compiled(), {}
        for name, call in (("forward", step.forward), ("training", step.train)):
            with progress(f"Compiling and timing: {label}, {name}"):
                for _ in range(2):  # To compile, and to warm up.
                    call()
                found[name] = {
                    "milliseconds": _milliseconds(call, device),
                    "peak_bytes": _peak_bytes(call, device),
                }
        return found

    stock = figures("stock")
    with comparison.enabled():
        ours = figures("compile_attn")
    speedups = {x: stock[x]["milliseconds"] / ours[x]["milliseconds"] for x in stock}
    lines = [f"{'':9}{'stock torch.compile':>26}{'compile_attn':>26}{'speed':>8}"]
    for name, speedup in speedups.items():
        cells = (
            f"{x['milliseconds']:12.2f} ms {x['peak_bytes'] / 2**20:6.0f} MiB"
            for x in (stock[name], ours[name])
        )
        lines.append(f"{name:9}{''.join(cells)}{speedup:7.2f}x")
    document = {"stock": stock, "compile_attn": ours, "speedup": speedups}
    return comparison.result(facts, lines, document, min(speedups.values()) >= _LEAST_SPEEDUP)


def _milliseconds(call: Callable[[], object], device: torch.device) -> float:
    """The median time of at least five calls, or of as many as fit in a second."""
    times: list[float] = []
    while len(times) < 5 or sum(times) < 1:
        torch.get_device_module(device).synchronize(device)
        start = time.perf_counter()
        call()
        torch.get_device_module(device).synchronize(device)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def _peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """The peak memory of a call, beyond what is allocated before it."""
    if device.type != "cpu":
        accelerator = torch.get_device_module(device)
        before = accelerator.memory_allocated(device)
        accelerator.reset_peak_memory_stats(device)
        call()
        return int(accelerator.max_memory_allocated(device) - before)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would announce itself.
    cpu = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=cpu, profile_memory=True, acc_events=True) as profile:
        call()
    assert profile.profiler is not None
    events = sorted(profile.profiler.kineto_results.events(), key=lambda x: x.start_ns())
    return int(max(accumulate(x.nbytes() for x in events if x.name() == "[memory]"), default=0))

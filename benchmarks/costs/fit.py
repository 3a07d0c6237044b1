"""Fits the rates of the cost model to measured times. It needs no GPU."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch

from compile_attn._integration.competition import Contest
from compile_attn._integration.shaped import Shaped
from compile_attn._ir.call import Call
from compile_attn._ir.original import Original
from compile_attn._ir.serial import load_spec
from compile_attn.lowerings import tiled
from compile_attn.lowerings import triton as gpu
from compile_attn.lowerings.costs import COUNTS, Work
from compile_attn.lowerings.triton import hopper, short

Record = dict[str, Any]
Rates = dict[str, float]
# What was not measured for the first kernel is priced as for the second.
_LENDERS = [
    ("portable", "hopper"),
    ("hopper", "portable"),
    ("short", "portable"),
    *((f"{x}_float32", x) for x in ("portable", "written_gpu", "sdpa_efficient")),
]
# No site of the portable kernels is bound by its matmuls, so the fit would make wide heads free.
_LEAST_FOR_A_FLOP = 1 / 500e12
_HOPPER = gpu.targets.Target("nvidia", 90, 132)


@contextmanager
def portable_only() -> Iterator[None]:
    """Leaves every call to the general kernels, whose rates other GPUs borrow."""
    with (
        mock.patch.object(hopper, "_offer", return_value=None),
        mock.patch.object(hopper, "takes", return_value=False),
        mock.patch.object(short, "takes", return_value=False),
    ):
        yield


def work_of(record: Record) -> Work:
    device = torch.device(record["device"])
    tensors: Any = [
        Shaped(tuple(shape), tuple(strides), getattr(torch, dtype), device)
        for shape, strides, dtype in record["tensors"]
    ]
    call = Call.unpack(load_spec(record["spec"]), tensors, record["sizes"])
    contest = Contest(Original(**record["original"]), [call], record["copied_bytes"])
    with (
        mock.patch.object(gpu, "target_of", lambda _: _HOPPER),
        mock.patch.object(gpu.targets, "target_of", lambda _: _HOPPER),
        portable_only() if record["entry"] == "portable" else nullcontext(),
    ):
        is_ours = record["entry"] in ("ours", "portable")
        if record["entry"] == "tiled":
            return tiled.work(call)
        return contest.fused_work()[0] if is_ours else contest.original_work()


def fit(records: Iterable[Record]) -> dict[str, dict[str, Rates]]:
    """By kernel, and for inference or training. It prints how far off each fit is."""
    samples, hosts = defaultdict(list), {}
    for record in records:
        work = work_of(record)
        key = work.kernel, "training" if record["original"]["has_backward"] else "inference"
        if "host_seconds" in record:
            hosts[key] = record["host_seconds"]
        else:
            samples[key].append([getattr(work, name) / record["seconds"] for name in COUNTS])
    found: dict[str, dict[str, Rates]] = defaultdict(dict)
    for (kernel, step), rows in sorted(samples.items()):
        counts = torch.tensor(rows, dtype=torch.float64)
        least = torch.zeros(len(COUNTS), dtype=torch.float64)
        if kernel == "portable":
            least[COUNTS.index("flops")] = _LEAST_FOR_A_FLOP * (3 if step == "training" else 1)
        rates = least + _least_squares(counts, 1 - counts @ least)
        own = {name: rates[n].item() for n, name in enumerate(COUNTS) if counts[:, n].any()}
        own |= {"host": hosts[kernel, step]} if (kernel, step) in hosts else {}
        found[kernel][step] = {name: float(f"{x:.3g}") for name, x in own.items()}
        errors = (counts @ rates - 1).abs()
        print(f"{kernel:24} {step:10} off by {errors.median():.0%}, at most by {errors.max():.0%}")
    for steps in found.values():  # Backward does again about what forward did, and twice more.
        unmeasured = {name: float(f"{3 * rate:.3g}") for name, rate in steps["inference"].items()}
        steps["training"] = unmeasured | steps.get("training", {})
    for kernel, lender in _LENDERS:
        for step, own in found.get(kernel, {}).items():
            found[kernel][step] = found[lender][step] | own
    return found


def _least_squares(counts: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """The rates, none of them negative, that bring each row's sum nearest to what is wanted."""
    scales = counts.amax(0).clamp_min(1e-30)
    scaled, rates = counts / scales, torch.zeros_like(scales)
    gram, target = scaled.T @ scaled, scaled.T @ wanted
    for _ in range(2000):  # Coordinate descent.
        for n in gram.diagonal().nonzero().flatten().tolist():
            rates[n] = (rates[n] + (target[n] - gram[n] @ rates) / gram[n, n]).clamp_min(0)
    return rates / scales

"""Outputs, gradients, time and memory of one way to run a model."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

# Of the difference that rounding alone explains, through a whole model.
_FLOOR = {torch.float32: 3e-4, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


@dataclass(frozen=True)
class Step:
    model: nn.Module
    call: Callable[..., Any]  # The model itself, or its compiled form.
    inputs: dict[str, Any]

    def outputs(self) -> dict[str, Tensor]:
        named = self.call(**self.inputs).items()
        return {name: x for name, x in named if isinstance(x, Tensor) and x.is_floating_point()}

    @torch.no_grad()
    def forward(self) -> dict[str, Tensor]:
        return self.outputs()

    def train(self) -> dict[str, Tensor]:
        """Outputs, and gradients for a cotangent that is the same in every run and type."""
        outputs = self.outputs()
        roots = [x for x in outputs.values() if x.requires_grad]
        waves = (
            torch.arange(x.numel(), device=x.device).view(x.shape).float().sin() for x in roots
        )
        seeds = [wave.half().bfloat16().to(x.dtype) for wave, x in zip(waves, roots, strict=True)]
        weights = {
            f"gradient of {n}": x for n, x in self.model.named_parameters() if x.requires_grad
        }
        gradients = torch.autograd.grad(roots, list(weights.values()), seeds, allow_unused=True)
        found = outputs | dict(zip(weights, gradients, strict=True))
        return {name: x.detach() for name, x in found.items() if x is not None}


@dataclass(frozen=True)
class Difference:
    """Errors against a run in higher precision, relative to the size of the tensor."""

    name: str
    ours: float
    eager: float
    allowed: float

    @property
    def agrees(self) -> bool:
        return self.ours <= self.allowed


def differences(
    ours: dict[str, Tensor], eager: dict[str, Tensor], exact: dict[str, Tensor], dtype: torch.dtype
) -> list[Difference]:
    sizes = {name: _rms(x[x.isfinite()]) for name, x in exact.items()}
    # A gradient that is zero in exact arithmetic is judged on the scale of the others.
    least = 1e-2 * max((x for name, x in sizes.items() if name.startswith("gradient")), default=0)
    found = []
    for name, want in eager.items():
        finite = want.isfinite() & exact[name].isfinite()
        size = max(sizes[name], least if name.startswith("gradient") else 0) or 1
        runs = (ours.get(name, torch.zeros_like(want)), want)
        error, own = (_rms(x[finite].double() - exact[name][finite]) / size for x in runs)
        found.append(Difference(name, error, own, 2 * own + _FLOOR[dtype]))
    return found


def milliseconds(call: Callable[[], object], device: torch.device) -> float:
    """The median of at least five calls, or of as many as fit in a second."""
    times: list[float] = []
    while len(times) < 5 or sum(times) < 1:
        torch.get_device_module(device).synchronize(device)
        start = time.perf_counter()
        call()
        torch.get_device_module(device).synchronize(device)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """Beyond what is allocated before the call."""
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


def _rms(x: Tensor) -> float:
    return x.double().square().mean().sqrt().item() if x.numel() else 0.0

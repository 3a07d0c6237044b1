"""`compile-attn verify`: a model's outputs and gradients, against eager's."""

from __future__ import annotations

import argparse
import copy
import math
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from compile_attn._cli import comparison
from compile_attn._cli.output import Result, progress
from compile_attn._switch import fusing_all

# The relative error that rounding alone explains, through a whole model.
_FLOOR = {torch.float32: 3e-4, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


@dataclass(frozen=True)
class _Difference:
    """Errors against a run in higher precision, relative to the size of the tensor."""

    name: str
    ours: float
    eager: float
    allowed: float

    @property
    def agrees(self) -> bool:
        return self.ours <= self.allowed


@fusing_all()  # Also the sites that are too small to gain, so that a laptop can check a model.
def run(args: argparse.Namespace) -> Result:
    dtype = getattr(torch, args.dtype or "float32")
    eager, facts = comparison.load(args, dtype)
    with progress("Running eagerly"), _without_tf32():
        exact = want = eager.train()
        if dtype != torch.float32:
            wide = copy.deepcopy(eager.model).float()
            inputs = {name: _widened(x) for name, x in eager.inputs.items()}
            exact = comparison.Step(wide, wide, inputs).train()
    with progress("Compiling with compile_attn"), _without_tf32(), comparison.enabled():
        got = eager.compiled().train()
    found = _differences(got, want, exact, dtype)
    passed = all(x.agrees for x in found)
    found.sort(key=lambda x: (x.agrees, -x.ours / x.allowed))
    lines = [f"{'error':>8} {'allowed':>8}  the furthest off, relative to eager in float32"]
    lines += [f"{x.ours:8.1e} {x.allowed:8.1e}  {x.name[-60:]}" for x in found[:5]]
    wrong = sum(not x.agrees for x in found)
    lines.append(
        f"{wrong or 'All'} of {len(found)} outputs and gradients {'differ' if wrong else 'agree'}."
    )
    rows = [{**asdict(x), "ours": x.ours if math.isfinite(x.ours) else None} for x in found]
    return comparison.result(facts, lines, {"agrees": passed, "tensors": rows}, passed)


def _differences(
    ours: dict[str, Tensor], eager: dict[str, Tensor], exact: dict[str, Tensor], dtype: torch.dtype
) -> list[_Difference]:
    sizes = {name: _rms(x[x.isfinite()]) for name, x in exact.items()}
    # A gradient that is zero in exact arithmetic is judged on the scale of the others.
    least = 1e-2 * max((x for name, x in sizes.items() if name.startswith("gradient")), default=0)
    found = []
    for name, want in eager.items():
        finite = want.isfinite() & exact[name].isfinite()
        size = max(sizes[name], least if name.startswith("gradient") else 0) or 1
        runs = (ours.get(name, torch.zeros_like(want)), want)
        error, own = (_rms(x[finite].double() - exact[name][finite]) / size for x in runs)
        found.append(_Difference(name, error, own, 2 * own + _FLOOR[dtype]))
    return found


def _rms(x: Tensor) -> float:
    return x.double().square().mean().sqrt().item() if x.numel() else 0.0


def _widened(x: Any) -> Any:
    return x.float() if torch.is_tensor(x) and x.is_floating_point() else x


def _without_tf32() -> Any:
    """Turn TF32 off for convolutions, which use it by default and would hide a difference."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)

"""The fast path for Hopper cards: the same formulas and plan, in warp-specialised kernels.

Each function does nothing where the portable kernels have to run instead.
"""

from __future__ import annotations

import logging
import warnings
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from compile_attn._ir.call import Call, InputGradients, Outputs
from compile_attn.lowerings.triton.kernels.arguments import RowArguments, Strided
from compile_attn.lowerings.triton.launcher import Launcher

_log = logging.getLogger("compile_attn.kernels")


def forward(launcher: Launcher, call: Call, sink: Strided | None, outputs: Outputs) -> bool:
    if not _takes("hopper_forward", launcher, call, outputs.outs):
        return False
    _passes().forward(launcher, call, sink, outputs)
    return True


def backward(
    launcher: Launcher,
    call: Call,
    d_out: Tensor,
    rows: RowArguments,
    faint: Tensor | None,
    gradients: InputGradients,
) -> dict[int, Tensor] | None:
    if torch.are_deterministic_algorithms_enabled() or launcher.formulas.returns_weights:
        return None
    d_q, d_k, d_v = (torch.empty_like(x) if d is None else d for d, x in zip(gradients, (call.q, call.k, call.v), strict=False))
    if not _takes("hopper_backward", launcher, call, (d_out, d_k, d_v)):
        return None
    return _passes().backward(launcher, call, d_out, rows, faint, (d_q, d_k, d_v))


def _takes(kernel: str, launcher: Launcher, call: Call, others: Sequence[Tensor]) -> bool:
    if not launcher.target.is_hopper:
        return False
    if kernel not in launcher.known:
        objection = _passes().objection(kernel, call, others)
        launcher.known[kernel] = objection is None
        if objection:
            _log.debug("%s is not used: %s", kernel, objection)
    return bool(launcher.known[kernel])


@cache
def _passes() -> Any:
    return import_module(f"{__name__}.passes")

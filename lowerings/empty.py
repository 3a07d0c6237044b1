"""The lowering for calls with no query or no key. An exported program can meet such sizes."""

from __future__ import annotations

import math

from torch import Tensor

from compile_attn._ir.call import BlockMaskCall, Call, Cotangents, InputGradients, Outputs
from compile_attn._ir.tangents import TangentCall


def unsupported_reason(call: Call | BlockMaskCall) -> str | None:
    shape = call.shape if isinstance(call, BlockMaskCall) else (*call.q.shape[:3], call.keys)
    return None if not all(shape) else "there are scores"


def block_mask(call: BlockMaskCall, block_mask: Tensor) -> None:
    block_mask.zero_()


def forward(call: Call, outputs: Outputs) -> None:
    for result in outputs.listed():
        result.zero_()
    outputs.row_max.fill_(-math.inf)
    if call.sink is not None:
        outputs.row_max[..., None].copy_(call.sink)
    outputs.row_sum.copy_(outputs.row_max != -math.inf)


def backward(call: Call, cotangents: Cotangents, gradients: InputGradients) -> None:
    for gradient in gradients.listed():
        gradient.zero_()


def tangent(call: Call, tangents: TangentCall) -> None:
    tangents.t_out.zero_()
    tangents.t_log_sum.zero_()

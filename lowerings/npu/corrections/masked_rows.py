"""Corrects the vendor's results on fully masked rows.

To the vendor a masked pair has no weight. In the program a finite mask is a value, which shows in
rows that have no other score, or only very low ones. Where the Spec says what such a row gives, it
is written in on the device. Otherwise the host looks for them, and `tiled` recomputes them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import zip_longest

import torch
from torch import Tensor

from compile_attn._ir.call import Call, Cotangents, InputGradients, Outputs, Result
from compile_attn._ir.masking import MASKED_ROW
from compile_attn.lowerings.npu.corrections import bias_grads, uniform_rows
from compile_attn.lowerings.npu.request import Request
from compile_attn.lowerings.npu.rows import Given, Gradients, Rows
from compile_attn.lowerings.tiled import attention as tiled

_SWALLOWS_SCORES = -1e30  # Next to it, float32 keeps nothing of a score.
_OUT_OF_REACH_IN_FLOAT16 = 0.9 * torch.finfo(torch.float16).min


def forward(request: Request, outputs: Outputs, run: Callable[[Request], Rows]) -> None:
    rows = run(request)
    empty = request.empty_rows
    is_closed = has_closed_form(request, empty is not None)
    if is_closed and empty is not None:
        pairs = zip(uniform_rows.forward(request), rows, strict=True)
        rows = Rows(*(torch.where(empty, uniform.to(x.dtype), x) for uniform, x in pairs))
    for out in outputs.outs:
        out.copy_(rows.out)
    outputs.row_max.copy_(rows.row_max[..., 0])
    outputs.row_sum.copy_(rows.row_sum[..., 0])
    if not is_closed and (count := _rows_to_recompute(request, rows.row_max)):
        tiled.forward(_first_rows(request.call, count), outputs)


def backward(
    request: Request,
    cotangents: Cotangents,
    gradients: InputGradients,
    run: Callable[[Request, Given], Gradients],
) -> None:
    call, left_out = request.call, request.empty_rows
    targets = (gradients.q, gradients.k, gradients.v, *gradients.further, *gradients.reads.values())
    restored: Gradients = ()  # What the rows that are left out add.
    if has_closed_form(request, left_out is not None):
        restored = () if left_out is None else uniform_rows.backward(request, cotangents, left_out)
    elif count := _rows_to_recompute(request, cotangents.row_max[..., None]):
        d_q = None if gradients.q is None else gradients.q.zero_()[:, :, :count]
        tiled.backward(_first_rows(call, count), cotangents, gradients._replace(q=d_q))
        left_out, restored = _is_among_first(call, count), targets
    else:
        left_out = None

    assert call.result is not None
    given = _without(left_out, cotangents, call.result)
    cotangents = cotangents._replace(d_out=given.d_out, row_max=given.rows.row_max[..., 0])
    found = [*run(request, given), *bias_grads.gradients(call, cotangents, gradients.reads)]
    for target, part, more in zip_longest(targets, found, restored):
        if target is not None and part is not None:
            target.copy_(part if more is None else part + more)


def _without(left_out: Tensor | None, cotangents: Cotangents, result: Result) -> Given:
    """Backward's inputs, in which the rows `left_out` get a maximum that zeroes their weights."""

    def filled(x: Tensor, value: float = 0) -> Tensor:
        return x if left_out is None else x.masked_fill(left_out, value)

    row_max = filled(cotangents.row_max[..., None], -_SWALLOWS_SCORES)
    rows = Rows(filled(result.out), row_max, cotangents.log2_sum.exp2()[..., None])
    d_log_sum = None if result.d_log_sum is None else filled(result.d_log_sum[..., None])
    return Given(rows, filled(cotangents.d_out), d_log_sum)


def has_closed_form(request: Request, may_have_empty_rows: bool, is_copied: bool = False) -> bool:
    """Whether only rows with no key need care, and all their keys have the same score.

    `is_copied` says that keys which are looked up will be put in order first.
    """
    spec, floor = request.call.spec, request.variant.floor
    bias_may_mask = request.variant.bias is not None and not request.alibi
    if floor is None or bias_may_mask or spec.grad_reads:
        return False
    if not may_have_empty_rows:
        in_float16 = request.call.q.dtype == torch.float16
        return floor.value <= (_OUT_OF_REACH_IN_FLOAT16 if in_float16 else _SWALLOWS_SCORES)
    averages_v = floor.value <= _SWALLOWS_SCORES and (is_copied or not spec.lookup)
    return floor.value == -math.inf or averages_v


def _rows_to_recompute(request: Request, row_max: Tensor) -> int:
    """The count of rows up to the last fully masked one. This synchronises.

    Left padding puts such rows first.
    """
    is_fully_masked = row_max <= MASKED_ROW
    if request.call.spec.grad_reads:  # `tiled` must find the vendor's scores, to the digit.
        is_fully_masked |= row_max >= -MASKED_ROW
    if request.empty_rows is not None:
        is_fully_masked |= request.empty_rows
    counts = torch.arange(1, row_max.shape[2] + 1, device=row_max.device)[:, None]
    return int((is_fully_masked * counts).max())


def _first_rows(call: Call, count: int) -> Call:
    return replace(call, q=call.q[:, :, :count], block_mask=None)


def _is_among_first(call: Call, count: int) -> Tensor:
    return torch.arange(call.q.shape[2], device=call.q.device)[:, None] < count

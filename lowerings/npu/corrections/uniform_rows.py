"""Fully masked rows whose keys all have the same score, in closed form and linear time.

Under dropout, all such rows of a head drop the same keys. Else the time would be quadratic.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from compile_attn._ir.call import Cotangents
from compile_attn.lowerings.npu.request import Request
from compile_attn.lowerings.npu.rows import Gradients
from compile_attn.lowerings.tiled.evaluate import Evaluator


def forward(request: Request) -> tuple[Tensor, Tensor, Tensor]:
    """The result, maximum and sum of such a row. They broadcast over the queries."""
    call, floor = request.call, request.variant.floor
    assert floor is not None
    batch, heads, _, keys = request.extents
    score = call.q.new_full((1, 1, 1, 1), floor.value, dtype=torch.float32)
    row_max = score if call.sink is None else torch.maximum(score, call.sink)
    shift = row_max.masked_fill(row_max == -math.inf, 0)
    share = keys * (score - shift).exp()
    row_sum = share if call.sink is None else share + (call.sink - shift).exp()
    out = share / (
        row_sum.masked_fill(row_sum == 0, 1) if call.spec.empty_rows_are_zero else row_sum
    )
    if floor.value > -math.inf and request.variant.dropout:
        sums = _dropout_factors(request)[..., 0] @ call.v.float()
        out = out * sums.view(batch, heads, 1, -1) / keys
    elif floor.value > -math.inf:
        mean = call.v.mean(2, keepdim=True, dtype=torch.float32)
        out = out * mean.repeat_interleave(heads // call.v.shape[1], 1)
    return out, row_max, row_sum


def backward(request: Request, cotangents: Cotangents, is_uniform: Tensor) -> Gradients:
    """What these rows add to the gradients of the queries, keys and values."""
    call, floor = request.call, request.variant.floor
    assert floor is not None
    if floor.value == -math.inf:
        return ()

    factors = _dropout_factors(request) if request.variant.dropout else None

    def by_key_head(x: Tensor) -> Tensor:
        """The heads of a group are one run of rows, unless each has a dropout of its own."""
        runs = 1 if factors is None else factors.shape[2]
        return x.reshape(*call.k.shape[:2], runs, -1, x.shape[3])

    def dropped(x: Tensor) -> Tensor:
        return x if factors is None else x * factors

    weight = (floor.value - cotangents.row_max).exp() / cotangents.log2_sum.exp2()
    weight = torch.where(is_uniform, weight[..., None], 0)
    d_out = by_key_head(torch.where(is_uniform, weight * cotangents.d_out, 0))
    d_v = dropped(d_out.sum(3, keepdim=True)).sum(2)
    if not floor.is_added:
        return None, None, d_v
    # d_score[i, j] = d_out[i] . v[j] - delta[i], so the sums over i and over j come first.
    scale = request.scale if request.row_scale is None else request.row_scale
    q, k = by_key_head(call.q.float() * scale), call.k.float()[:, :, None]
    v = dropped(call.v.float()[:, :, None])
    # The given delta is from a rounded result, and all keys of a row would share that error.
    delta = d_out @ v.sum(3, keepdim=True).mT
    if call.result is not None and call.result.d_log_sum is not None:
        delta = delta - by_key_head(call.result.d_log_sum[..., None])
    delta = delta * by_key_head(weight)
    d_q = d_out @ (v.mT @ k) - delta * k.sum(3, keepdim=True)
    d_k = v @ (d_out.mT @ q) - delta.mT @ q
    return d_q.view(call.q.shape) * scale, d_k.sum(2), d_v


def _dropout_factors(request: Request) -> Tensor:
    """[batch, key heads, group, keys, 1]: what the Spec draws for the first row of each head."""
    call, (batch, heads, _, keys) = request.call, request.extents
    factors = Evaluator.on(call, request.window._replace(i=slice(0, 1)))(call.spec.weight)
    return factors.float().expand(batch, heads, 1, keys).mT.unflatten(1, (call.k.shape[1], -1))

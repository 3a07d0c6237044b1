"""Puts a bias in the cheapest of the vendor's forms. The vendor calls it `pse`."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from compile_attn._ir.expr import LOADS, Expr, apply, const, positive_factor
from compile_attn.lowerings.npu.request import Request


class Kind(IntEnum):
    """The values of `pse_type`."""

    AFTER_SCALE = 0
    BEFORE_SCALE = 1  # The only kind that goes with no bias.
    SLOPES = 2
    SLOPES_OF_ROOTS = 3


class BiasArguments(NamedTuple):
    """The operator's arguments for a bias, by the vendor's names."""

    pse: Tensor | None = None
    pse_type: int = Kind.BEFORE_SCALE
    q_start_idx: list[int] | None = None
    kv_start_idx: list[int] | None = None


def working_dtype(request: Request) -> torch.dtype:
    """The one type for operands and bias, in which none of them loses bits."""
    dtype = torch.promote_types(request.call.q.dtype, request.call.v.dtype)
    if dtype == torch.float16 and request.row_scale is not None:  # The queries might overflow.
        return torch.float32
    if request.dense_bias is None or _fits(_placed(request, request.dense_bias)[0], dtype, request):
        return dtype
    return torch.float32


def bias_arguments(request: Request, dtype: torch.dtype) -> BiasArguments:
    if alibi := request.alibi:
        batch, heads, _, _ = request.extents
        slopes = request.stored(alibi.slope, torch.float32)[:, :, 0, 0]
        slopes = slopes.expand(batch, heads) if len(slopes) > 1 else slopes[0].expand(heads)
        kind = Kind.SLOPES_OF_ROOTS if alibi.takes_root else Kind.SLOPES
        starts = [max(-alibi.shift, 0)], [max(alibi.shift, 0)]
        return BiasArguments(slopes.contiguous(), kind, *starts)
    if request.dense_bias is None:
        return BiasArguments()
    bias, kind = _placed(request, request.dense_bias)
    # The vendor does not say what a tile of -inf does to its running maximum.
    values = request.stored(apply("clamp_min", bias, torch.finfo(dtype).min), dtype)
    return BiasArguments(values.expand(stored_shape(request, bias)).contiguous(), kind)


def needs_fusion_attention(request: Request) -> bool:
    """Whether the bias rules out the inference operator, which adds a stored one after scaling."""
    bias = request.dense_bias
    return bool(request.alibi or (bias and _placed(request, bias)[1] == Kind.BEFORE_SCALE))


def stored_shape(request: Request, bias: Expr) -> tuple[int, int, int, int]:
    batch, heads, queries, keys = request.extents
    if "i" not in bias.indices:
        return batch, heads, 1, keys
    return request.extents.of(bias).batch, heads, queries, keys


def _placed(request: Request, bias: Expr) -> tuple[Expr, Kind]:
    """The bias to pass, and its kind. One that is scaled with the product is passed unscaled."""
    factor = positive_factor(bias)
    if factor == request.scale and request.row_scale is None:
        return bias.args[0], Kind.BEFORE_SCALE
    return bias, Kind.AFTER_SCALE


def _fits(x: Expr, dtype: torch.dtype, request: Request) -> bool:
    """Whether `dtype` holds every value of `x` exactly."""
    if x.dtype == torch.bool or (x.op == "narrow" and x.value == dtype):
        return True
    if x.op == "const":
        return const(x.value, dtype).value == x.value
    if x.op in LOADS:
        return request.call.captured[x.value.number].dtype == dtype
    passes_values_on = x.op in ("where", "neg", "cast", "detach")
    return passes_values_on and all(_fits(arg, dtype, request) for arg in x.args)

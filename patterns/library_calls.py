"""PyTorch's own attention calls, spelled out for the trace so that they are one more spelling."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from compile_attn import _torch
from compile_attn.patterns.axes import memory_order

_library_attention = F.scaled_dot_product_attention


def spelled_out(function: Callable[..., Any]) -> Callable[..., Any]:
    if function is _library_attention:
        return _attention
    if function is F.multi_head_attention_forward:  # The same code, calling our spelling.
        scope = function.__globals__ | {"scaled_dot_product_attention": _attention}
        return FunctionType(function.__code__, scope, None, function.__defaults__)
    return function


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    like = _library_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
    if attn_mask is None or is_causal or not _torch.is_plain_fake(like):
        return like  # With no mask tensor, the call is already on a vendor's kernel.
    query, key, value = (x.to(like.dtype) for x in (query, key, value))
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (int(query.shape[-1]) ** -0.5 if scale is None else scale)
    if attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf)
    elif torch.is_autocast_enabled(query.device.type):
        attn_mask = attn_mask.to(like.dtype)
    # The library adds the mask in float32 or more.
    wide = torch.promote_types(like.dtype, torch.float32)
    weights = _torch.safe_softmax(scores.to(wide) + attn_mask.to(wide))
    out = F.dropout(weights, dropout_p).to(like.dtype) @ value
    order = memory_order(like.stride())  # Later views rely on it.
    return out.permute(order).contiguous().permute([order.index(n) for n in range(out.dim())])

"""MindSpeed's sparse attention for DeepSeek-V4: MQA with K = V, on a window and top-k entries."""

from __future__ import annotations

import math
from functools import lru_cache

import torch
from torch import Tensor

from compile_attn._ir.expr import compute_dtype, const, index, node, where
from compile_attn._ir.spec import Lookup, Slot, Spec
from compile_attn.functional import _site
from compile_attn.functional._checks import FLOATS, INTEGERS, check_tensor, checked_scale

_WINDOW_MODE, _CAUSAL_MODE = 4, 3
_RATIO_WITH_INDICES = 4


def npu_sparse_attn_shared_kv(
    query: Tensor,
    ori_kv: Tensor,
    cmp_kv: Tensor | None,
    cmp_sparse_indices: Tensor | None,
    sinks: Tensor | None,
    softmax_scale: float | None,
    cmp_ratio: int,
    ori_mask_mode: int = _WINDOW_MODE,
    cmp_mask_mode: int = _CAUSAL_MODE,
    ori_win_left: int = 127,
    ori_win_right: int = 0,
) -> Tensor:
    """One softmax over a sink, a window of `ori_kv`, and the finished entries of `cmp_kv`.

    `query` is [queries, batch, heads, head_dim], and the keys are [length, batch, head_dim]. With a
    `cmp_ratio` of 4, `cmp_sparse_indices` [batch, queries, chosen] lists each query's entries.
    """
    check_tensor("query", query, [("queries", "batch", "heads", "head_dim")], FLOATS)
    (queries, batch, heads, head_dim), device = query.shape, query.device
    if head_dim == 0:
        raise ValueError("query must have a head_dim of at least 1")
    check_tensor("ori_kv", ori_kv, [("keys", batch, head_dim)], [query.dtype], device)
    _check_mode("ori_mask_mode", ori_mask_mode, _WINDOW_MODE, "a window")
    _check_mode("cmp_mask_mode", cmp_mask_mode, _CAUSAL_MODE, "causal")
    _check_count("ori_win_left", ori_win_left, least=0)
    _check_count("ori_win_right", ori_win_right, least=0)
    softmax_scale = checked_scale("softmax_scale", softmax_scale)
    if sinks is not None:
        check_tensor("sinks", sinks, [(heads,)], FLOATS, device)
        sinks = sinks.to(compute_dtype(query.dtype))[None, :, None, None]
    pools, listed = [ori_kv], None
    if cmp_kv is not None:
        check_tensor("cmp_kv", cmp_kv, [("entries", batch, head_dim)], [query.dtype], device)
        pools.append(cmp_kv)
        _check_count("cmp_ratio", cmp_ratio, least=1)
        if cmp_ratio == _RATIO_WITH_INDICES:
            shape = (batch, queries, "chosen")
            listed = check_tensor(
                "cmp_sparse_indices", cmp_sparse_indices, [shape], INTEGERS, device
            )

    keys, entries = ori_kv.shape[0], 0 if cmp_kv is None else cmp_kv.shape[0]
    if query.numel() == 0 or keys == 0:  # The operator takes no empty tensor. These have gradients.
        nothing = [x[:0].sum().to(query.dtype) for x in (query, *pools, sinks) if x is not None]
        return sum(nothing, query.new_zeros(query.shape))
    # A longer window has no more keys.
    left, right = min(ori_win_left, keys - 1), min(ori_win_right, queries - 1)
    out = _attend(
        query.permute(1, 2, 0, 3),
        [x.transpose(0, 1)[:, None] for x in pools[: 1 + (entries > 0)]],
        sinks,
        None if listed is None else _slots(listed, keys, entries, left, right),
        scale=softmax_scale,
        left=left,
        window=left + right + 1,
        ratio=cmp_ratio if entries else 1,
    )
    return out.permute(2, 0, 1, 3).contiguous()


def _check_mode(name: str, mode: int, supported: int, meaning: str) -> None:
    if mode != supported:
        raise ValueError(f"{name} must be {supported} ({meaning}), not {mode}")


def _check_count(name: str, count: int, least: int) -> None:
    if not isinstance(count, int):
        raise TypeError(f"{name} must be an int, not {type(count).__name__}")
    if count < least:
        raise ValueError(f"{name} must be at least {least}, not {count}")


def _slots(listed: Tensor, keys: int, entries: int, left: int, right: int) -> Tensor:
    """Each query's slots, counted through both pools: [batch, 1, queries, window + chosen].

    -1 is no key.
    """
    batch, queries, _ = listed.shape
    position = torch.arange(keys - queries, keys, device=listed.device)[:, None]
    window = position + torch.arange(-left, right + 1, device=listed.device)
    window = window.where((window >= 0) & (window < keys), -1)
    finished = ((position + 1) // _RATIO_WITH_INDICES).clamp(max=entries)
    is_visible = (listed >= 0) & (listed < finished) & ((listed == -1).cumsum(-1) == 0)
    chosen = (listed + keys).where(is_visible, -1)
    return torch.cat([window.int().expand(batch, -1, -1), chosen.int()], -1)[:, None]


@torch.compiler.allow_in_graph  # Dynamo cannot follow the building of a Spec.
def _attend(
    q: Tensor,
    pools: list[Tensor],
    sink: Tensor | None,
    slots: Tensor | None,
    *,
    scale: float | None,
    left: int,
    window: int,
    ratio: int,
) -> Tensor:
    """Call the operator. Without `slots`, a query looks up its window and then every entry."""
    operands = [q, pools[0], pools[0], *([] if sink is None else [sink])]
    factor = _site.scale_of(q, scale)
    spec = _spec(
        compute_dtype(q.dtype),
        None if isinstance(factor, Tensor) else factor,
        len(pools),
        None if slots is None else _site.axes_of(slots),
        has_sink=sink is not None,
        has_backward=any(map(_site.requires_grad, operands + pools)),
    )
    count = window + sum(x.shape[2] for x in pools[1:]) if slots is None else slots.shape[3]
    keys = pools[0].shape[2]
    sizes = [count, keys - q.shape[2], left, window, keys, ratio]  # As `_spec` reads them.
    captured = [x for x in (slots, factor) if isinstance(x, Tensor)]
    return _site.run(spec, operands, captured, sizes, pools[1:] * 2).outs[0]


@lru_cache(maxsize=256)
def _spec(
    dtype: torch.dtype,
    scale: float | None,  # None if it is the last captured tensor.
    pools: int,
    slot_axes: tuple[str, ...] | None,
    has_sink: bool,
    has_backward: bool,
) -> Spec:
    count, shift, left, window, keys, ratio = (node("size", torch.int64, value=n) for n in range(6))
    if slot_axes is not None:
        slot = node("read", torch.int64, map(index, slot_axes), Slot(0))
        is_masked = slot < 0
    else:
        position, j = index("i") + shift, index("j")
        near, entry = position - left + j, j - window
        slot = where(entry < 0, near, keys + entry)
        is_masked = where(entry < 0, (near < 0) | (near >= keys), entry >= (position + 1) // ratio)
    factor = node("read", dtype, value=Slot(int(slot_axes is not None))) if scale is None else scale
    return Spec(
        where(is_masked, -math.inf, node("product", dtype) * factor),
        const(1, dtype),
        has_sink=has_sink,
        empty_rows_are_zero=True,
        heads_last=True,
        wants_statistics=has_backward,
        wants_true_maxima=False,
        lookup=Lookup(count, index("b"), slot, pools, values_are_keys=True),
    )

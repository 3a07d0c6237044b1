"""The two functions of Triton FlashAttention for ROCm. docs/functions.md says what they mean."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from compile_attn._ir.expr import compute_dtype
from compile_attn.functional._attend import Options, attend, written
from compile_attn.functional._cache import append, attend_to_cache, checked_cache, checked_lengths
from compile_attn.functional._checks import (
    FLOATS,
    check_boundaries,
    check_flag,
    check_longest,
    check_operands,
    check_out,
    check_tensor,
    checked_dropout,
    checked_number,
    checked_slopes,
)
from compile_attn.functional._packed import attend_packed
from compile_attn.functional._rocm_metadata import bias_shapes


def attention_prefill(
    q: Tensor, k: Tensor, v: Tensor, o: Tensor | None, metadata: Any
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Writes into `o`, and returns `(output, softmax_lse, exp_scores)`. See `MetaData`."""
    layout = _checked_layout(metadata, ("bshd", "bhsd", "thd"))
    check_operands(layout, q, k, v)
    check_out("o", o, q, v)
    if layout == "thd":
        if metadata.bias is not None:
            raise ValueError("bias cannot go with the layout thd")
        boundaries = check_boundaries("cu_seqlens_q", metadata.cu_seqlens_q, q.device)
        sequences = boundaries.shape[0] - 1
        keys = check_boundaries("cu_seqlens_k", metadata.cu_seqlens_k, q.device, sequences)
        options = _prefill_options(metadata, q, sequences)
        longest = (metadata.max_seqlens_q, metadata.max_seqlens_k)
        if metadata.return_scores:
            check_longest("max_seqlens_q", longest[0])
            check_longest("max_seqlens_k", longest[1])
        out, lse, probs = attend_packed(q, k, v, options, boundaries, keys, longest)
        assert lse is not None
        return written(out, o), lse.T.contiguous(), probs
    if metadata.cu_seqlens_q is not None or metadata.cu_seqlens_k is not None:
        raise ValueError(f"cu_seqlens_q and cu_seqlens_k go with the layout thd, not {layout}")
    q, k, v = (_length_first(x, layout) for x in (q, k, v))
    if metadata.bias is not None:
        shapes = bias_shapes(q.shape[0], q.shape[2], q.shape[1], k.shape[1])
        check_tensor("bias", metadata.bias, shapes, FLOATS, q.device)
    out, lse, probs = attend(q, k, v, _prefill_options(metadata, q, q.shape[0]))
    assert lse is not None
    return written(_length_first(out, layout), o), lse, probs


def attention_decode(q: Tensor, k: Tensor, v: Tensor, metadata: Any) -> tuple[Tensor, Tensor]:
    """Attends to the caches `k` and `v`, and returns `(output, softmax_lse)`. See `MetaData`.

    With `new_kv` it first writes `k_new` and `v_new` into them, and then has no gradient.
    """
    layout = _checked_layout(metadata, ("bshd", "bhsd", "bsghd"))
    check_operands(layout, q, k, v, key_layout=layout.replace("b", "r"))
    new = _checked_new_keys(metadata, layout, q, k, v)
    q, k, v = (_length_first(x, layout) for x in (q, k, v))
    batch, groups, heads = q.shape[0], q.shape[2] if layout == "bsghd" else 1, q.shape[-2]
    cache = checked_cache(q, k, v, batch, "k", cache_batch_idx=metadata.cache_batch_idx)
    count = 0 if new is None else new[0].shape[1]
    given = cache.capacity - count if metadata.cache_seqlens is None else metadata.cache_seqlens
    lengths = checked_lengths(given, q, cache, count)
    slopes = checked_slopes(metadata.alibi_slopes, q, batch, heads, groups * heads)
    if slopes is not None and slopes.shape[1] != groups * heads:
        slopes = slopes.repeat(1, groups, 1, 1)
    scale = checked_number("sm_scale", metadata.sm_scale)
    options = Options(scale, metadata.causal, slopes=slopes, empty_lse=-math.inf)

    with torch.set_grad_enabled(torch.is_grad_enabled() and new is None):
        if new is not None:
            append(cache, *new, lengths)
        out, lse, _ = attend_to_cache(q.flatten(2, -2), cache, lengths + count, options)
    assert lse is not None
    out = _length_first(out.unflatten(2, q.shape[2:-1]), layout)
    return out.contiguous(), lse.unflatten(1, (groups, heads))


def _checked_layout(metadata: Any, layouts: tuple[str, ...]) -> str:
    """The layout of `metadata`, after the checks that both functions share."""
    if not hasattr(metadata, "layout"):
        kind = type(metadata).__name__
        raise TypeError(f"metadata must be a MetaData, or have its attributes, not {kind}")
    check_flag("causal", metadata.causal)
    if metadata.layout not in layouts:
        raise ValueError(f"layout must be {' or '.join(layouts)}, not {metadata.layout}")
    return metadata.layout


def _length_first(x: Tensor, layout: str) -> Tensor:
    """A view with the length before the heads. It is its own inverse."""
    return x.transpose(1, 2) if layout == "bhsd" else x


def _prefill_options(metadata: Any, q: Tensor, batch: int) -> Options:
    return Options(
        scale=checked_number("sm_scale", metadata.sm_scale),
        causal=metadata.causal,
        dropout_p=checked_dropout(metadata.dropout_p),
        slopes=checked_slopes(metadata.alibi_slopes, q, batch, q.shape[-2]),
        bias=metadata.bias,
        empty_lse=0.0,
        probs_dtype=compute_dtype(q.dtype) if metadata.return_scores else None,
    )


def _checked_new_keys(
    metadata: Any, layout: str, q: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor] | None:
    if not metadata.new_kv:
        return None
    shape: list[int | str] = [q.shape[0], *k.shape[1:]]
    shape[layout.index("s")] = "length"
    k_new = check_tensor("k_new", metadata.k_new, [shape], [q.dtype], q.device)
    shape = [*k_new.shape[:-1], v.shape[-1]]
    v_new = check_tensor("v_new", metadata.v_new, [shape], [q.dtype], q.device)
    return _length_first(k_new, layout), _length_first(v_new, layout)

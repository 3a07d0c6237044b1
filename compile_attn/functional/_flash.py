"""FlashAttention 2's functions. docs/functions.md says what the arguments mean."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from compile_attn._torch.host import frame_hook
from compile_attn.functional._attend import Options, Paging, attend, counts_of, window_side, written
from compile_attn.functional._cache import (
    Cache,
    append,
    assert_pages,
    attend_to_cache,
    checked_cache,
    checked_lengths,
    paging_of,
)
from compile_attn.functional._checks import (
    INTEGERS,
    Window,
    as_int,
    assert_all,
    check_boundaries,
    check_flag,
    check_longest,
    check_operands,
    check_out,
    check_tensor,
    checked_dropout,
    checked_number,
    checked_scale_or_tensor,
    checked_sink,
    checked_slopes,
    checked_window,
)
from compile_attn.functional._direct import attend_directly
from compile_attn.functional._packed import attend_packed
from compile_attn.functional._rotary import checked_rotary, rotated

_NEWER_ORDER = (
    "flash-attn's newer order has cache_leftpad before block_table. Here it is a keyword, so pass"
    " it and the arguments after it by name."
)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    out: Tensor | None = None,
    s_aux: Tensor | None = None,
    learnable_sink: Tensor | None = None,
) -> Any:
    """Attention on [batch, length, heads, head_dim].

    Returns the result, or `(result, lse, probs)` with `return_attn_probs`. Without dropout,
    `probs` is empty.
    """
    is_bare = alibi_slopes is None and out is None and s_aux is None and learnable_sink is None
    is_eager = not (torch.compiler.is_compiling() or frame_hook())
    if is_eager and is_bare and return_attn_probs is False:
        numbers = (softmax_scale, causal, softcap, dropout_p, deterministic)
        if (result := attend_directly(q, k, v, _bare_options, window_size, *numbers)) is not None:
            return result
    check_operands("bshd", q, k, v)
    check_out("out", out, q, v)
    options = _checked_options(
        q,
        softmax_scale,
        causal,
        window_size,
        softcap,
        dropout_p=dropout_p,
        deterministic=deterministic,
        slopes=checked_slopes(alibi_slopes, q, q.shape[0], q.shape[2]),
        sink=checked_sink(q, q.shape[-2], s_aux=s_aux, learnable_sink=learnable_sink),
        wants_lse=return_attn_probs,
        probs_dtype=q.dtype if return_attn_probs else None,
        longest=k.shape[1],
    )
    result, lse, probs = attend(q, k, v, options)
    result = written(result, out)
    return (result, lse, _or_empty(probs, q)) if return_attn_probs else result


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    out: Tensor | None = None,
    s_aux: Tensor | None = None,
    learnable_sink: Tensor | None = None,
) -> Any:
    """Attention on sequences that are packed as [tokens, heads, head_dim].

    With `block_table`, `k` and `v` are [pages, slots, heads, head_dim]. Returns the result, or
    `(result, lse, probs)` with `return_attn_probs`. Without dropout, `probs` is empty.
    """
    check_operands("thd", q, k, v, key_layout="thd" if block_table is None else "pshd")
    check_out("out", out, q, v)
    sequences = check_boundaries("cu_seqlens_q", cu_seqlens_q, q.device).shape[0] - 1
    if block_table is not None and seqused_k is not None:  # Only the lengths count, not the starts.
        check_tensor("seqused_k", seqused_k, [(sequences,)], INTEGERS, q.device)
        cu_seqlens_k, seqused_k = F.pad(seqused_k.cumsum(0), (1, 0)), None
    cu_seqlens_k = check_boundaries("cu_seqlens_k", cu_seqlens_k, q.device, sequences)
    _check_used("seqused_q", seqused_q, cu_seqlens_q)
    _check_used("seqused_k", seqused_k, cu_seqlens_k)
    if return_attn_probs:
        check_longest("max_seqlen_q", max_seqlen_q)
    if return_attn_probs or (block_table is not None and max_seqlen_k is not None):
        check_longest("max_seqlen_k", max_seqlen_k)
    options = _checked_options(
        q,
        softmax_scale,
        causal,
        window_size,
        softcap,
        dropout_p=dropout_p,
        deterministic=deterministic,
        slopes=checked_slopes(alibi_slopes, q, sequences, q.shape[1]),
        sink=checked_sink(q, q.shape[-2], s_aux=s_aux, learnable_sink=learnable_sink),
        wants_lse=return_attn_probs,
        probs_dtype=q.dtype if return_attn_probs else None,
        longest=as_int(max_seqlen_k),
    )
    paging = None
    if block_table is not None:
        cache = checked_cache(q, k, v, sequences, "k", block_table=block_table)
        if (most := as_int(max_seqlen_k)) is not None and k.shape[1] > 0:  # A table can be wider.
            cache = Cache(k, v, block_table[:, : (most + k.shape[1] - 1) // k.shape[1]])
        paging = _packed_paging(
            cache, counts_of(cu_seqlens_q, seqused_q), cu_seqlens_k, options.left
        )
    longest = (max_seqlen_q, max_seqlen_k)
    result, lse, probs = attend_packed(
        q, k, v, options, cu_seqlens_q, cu_seqlens_k, longest, paging, (seqused_q, seqused_k)
    )
    result = written(result, out)
    return (result, lse, _or_empty(probs, q)) if return_attn_probs else result


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    cache_leftpad: Tensor | None = None,
    out: Tensor | None = None,
    s_aux: Tensor | None = None,
    learnable_sink: Tensor | None = None,
) -> Any:
    """Write `k` and `v` into the caches after `cache_seqlens` slots, and attend to the caches.

    Returns the result, or `(result, lse)` with `return_softmax_lse`. A call that writes has no
    gradient. `num_splits` only schedules the original's work, and changes no result.
    """
    key_layout = "rshd" if block_table is None else "pshd"
    check_operands("bshd", q, k_cache, v_cache, ("k_cache", "v_cache"), key_layout)
    check_out("out", out, q, v_cache)
    batch = q.shape[0]
    _check_order(batch, block_table, softmax_scale, causal, window_size)
    cache = checked_cache(
        q,
        k_cache,
        v_cache,
        batch,
        "k_cache",
        cache_batch_idx=cache_batch_idx,
        block_table=block_table,
    )
    options = _checked_options(
        q,
        softmax_scale,
        causal,
        window_size,
        softcap,
        slopes=checked_slopes(alibi_slopes, q, batch, q.shape[2]),
        sink=checked_sink(q, q.shape[-2], s_aux=s_aux, learnable_sink=learnable_sink),
        wants_lse=return_softmax_lse,
        longest=cache.capacity,
    )
    if not isinstance(num_splits, int) or num_splits < 0:
        raise ValueError(f"num_splits must be an int of at least 0, not {num_splits}")
    if cache_leftpad is not None:
        check_tensor("cache_leftpad", cache_leftpad, [(batch,)], INTEGERS, q.device)
        assert_all(cache_leftpad >= 0, "cache_leftpad is out of range: it is negative")
        cache_leftpad = cache_leftpad[:, None]
    has_rotary = rotary_cos is not None or rotary_sin is not None

    if k is None and v is None:
        if has_rotary:
            raise ValueError("rotary_cos and rotary_sin need the new keys and values, k and v")
        given = cache.capacity if cache_seqlens is None else cache_seqlens
        lengths = checked_lengths(given, q, cache, 0, options.left, cache_leftpad)
        found = attend_to_cache(q, cache, lengths, options, cache_leftpad)
    else:
        k = check_tensor("k", k, [(batch, "length", *k_cache.shape[2:])], [q.dtype], q.device)
        v = check_tensor("v", v, [(*k.shape[:2], *v_cache.shape[2:])], [q.dtype], q.device)
        if cache_seqlens is None:
            raise ValueError("cache_seqlens must be given, to say where k and v are written")
        lengths = checked_lengths(cache_seqlens, q, cache, k.shape[1], options.left, cache_leftpad)
        stop = lengths + k.shape[1]
        with torch.no_grad():
            if has_rotary:
                most = as_int(cache_seqlens)
                positions = cache.capacity if most is None else most + k.shape[1]
                rotary = checked_rotary(rotary_cos, rotary_sin, rotary_interleaved, q, positions)
                advances = True if causal else (options.left >= 0) | (options.right >= 0)
                q, k = rotated(q, rotary, lengths, advances), rotated(k, rotary, lengths)
            append(cache, k, v, lengths)
            found = attend_to_cache(q, cache, stop, options, cache_leftpad)
    result = written(found.out, out)
    return (result, found.lse) if return_softmax_lse else result


def _check_order(
    batch: int, block_table: object, scale: object, causal: object, window_size: object
) -> None:
    """Detect the positional arguments of later FlashAttention releases, which have one more."""
    if isinstance(block_table, Tensor) and block_table.dim() == 1:
        raise ValueError(f"block_table must have the shape [{batch}, pages]. {_NEWER_ORDER}")
    if isinstance(scale, Tensor) and scale.dim() == 2:
        raise TypeError(f"softmax_scale must be a number, not a table. {_NEWER_ORDER}")
    if isinstance(causal, Real) and not isinstance(causal, bool) and causal != 0:
        raise TypeError(f"causal must be True or False, not {causal}. {_NEWER_ORDER}")
    if isinstance(window_size, bool):
        raise TypeError(f"window_size must be two ints, not {window_size}. {_NEWER_ORDER}")


def _check_used(name: str, used: Tensor | None, boundaries: Tensor) -> None:
    """Check a `seqused`: how many tokens of each packed sequence count."""
    if used is not None:
        check_tensor(name, used, [(boundaries.shape[0] - 1,)], INTEGERS, boundaries.device)
        fits = (used >= 0) & (used <= boundaries.diff())
        assert_all(fits, f"{name} is out of range of its sequence")


def _or_empty(probs: Tensor | None, q: Tensor) -> Tensor:
    return q.new_empty(0) if probs is None else probs


def _checked_options(
    q: Tensor,
    softmax_scale: float | Tensor | None,
    causal: bool,
    window_size: Window,
    softcap: float,
    *,
    slopes: Tensor | None,
    sink: Tensor | None,
    wants_lse: bool,
    longest: int | None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    probs_dtype: torch.dtype | None = None,
) -> Options:
    """FlashAttention's arguments as `Options`. `longest` is the most keys of a sequence."""
    check_flag("causal", causal)
    check_flag("deterministic", deterministic)
    dropout_p = checked_dropout(dropout_p)
    left, right = checked_window(window_size, q)
    # The original's causal kernel adds slope * j, which differs by a constant in each row.
    is_plain_causal: bool | Tensor = False
    if wants_lse and slopes is not None and sink is None:
        sees_all = left < 0 if longest is None else (left < 0) | (left >= longest)
        is_plain_causal = sees_all if causal else sees_all & (right == 0)
        if not isinstance(is_plain_causal, Tensor):
            is_plain_causal = bool(is_plain_causal)
    return Options(
        scale=checked_scale_or_tensor("softmax_scale", softmax_scale, q),
        causal=causal,
        left=left,
        right=right,
        softcap=checked_number("softcap", softcap),
        dropout_p=dropout_p,
        deterministic=deterministic,
        slopes=slopes,
        sink=sink,
        empty_lse=math.inf if wants_lse else None,
        probs_dtype=probs_dtype if dropout_p > 0 else None,
        alibi_from_first_key=is_plain_causal,
    )


def _bare_options(q: Tensor, window_size: Window, *numbers: Any) -> Options:
    scale, causal, softcap, dropout_p, deterministic = numbers
    rest: dict[str, Any] = {"slopes": None, "sink": None, "wants_lse": False, "longest": None}
    return _checked_options(
        q,
        scale,
        causal,
        window_size,
        softcap,
        dropout_p=dropout_p,
        deterministic=deterministic,
        **rest,
    )


def _packed_paging(
    cache: Cache, query_counts: Tensor, key_boundaries: Tensor, left: int | Tensor
) -> Paging:
    """The sequences of a paged cache end to end, each with room for as many keys as it can have."""
    counts = query_counts[:, None]
    lengths = key_boundaries.diff()[:, None] * (counts > 0)  # A request with no query is padding.
    stop = lengths.clamp(0, cache.capacity)
    assert_all(stop == lengths, "cu_seqlens_k is out of range of block_table or max_seqlen_k")
    reach = window_side(left, cache.capacity)
    first = None if reach is None else stop - counts - reach
    assert_pages(cache, first, stop)
    return paging_of(cache, first, stop, is_packed=True)

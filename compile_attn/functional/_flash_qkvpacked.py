"""FlashAttention 2's `qkvpacked` and `kvpacked` functions, whose operands share one tensor."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from compile_attn.functional._checks import FLOATS, Window, check_tensor
from compile_attn.functional._flash import flash_attn_func, flash_attn_varlen_func


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on [batch, length, 3, heads, head_dim]."""
    q, k, v = _unbound("qkv", qkv, "batch", "length", 3)
    scoring = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return flash_attn_func(q, k, v, *scoring, deterministic, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with keys and values as [batch, length, 2, heads, head_dim]."""
    k, v = _unbound("kv", kv, "batch", "length", 2)
    scoring = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return flash_attn_func(q, k, v, *scoring, deterministic, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on [tokens, 3, heads, head_dim]."""
    q, k, v = _unbound("qkv", qkv, "tokens", 3)
    packing = (cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    scoring = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return flash_attn_varlen_func(q, k, v, *(*packing, *scoring), deterministic, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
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
) -> Any:
    """`flash_attn_varlen_func` with keys and values as [tokens, 2, heads, head_dim]."""
    k, v = _unbound("kv", kv, "tokens", 2)
    packing = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    scoring = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return flash_attn_varlen_func(q, k, v, *(*packing, *scoring), deterministic, return_attn_probs)


def _unbound(name: str, x: Tensor, *leading: int | str) -> tuple[Tensor, ...]:
    return check_tensor(name, x, [(*leading, "heads", "head_dim")], FLOATS).unbind(-3)

"""Pieces of attention as people write it, and of its peers."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from suites.problem import DEVICE, DTYPE

N = 4096


def randn(*shape: int, dtype: torch.dtype = DTYPE, grad: bool = True) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=dtype, requires_grad=grad)


def qkv(b: int, h: int, hk: int, n: int, d: int) -> tuple[Tensor, Tensor, Tensor]:
    return randn(b, h, n, d), randn(b, hk, n, d), randn(b, hk, n, d)


def scores(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Scaled scores, with query positions as a column and key positions as a row."""
    s = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT * q.shape[-1] ** -0.5
    i, j = (torch.arange(n, device=q.device) for n in s.shape[-2:])
    return s, i[:, None], j


def attend(s: Tensor, v: Tensor, sink: Tensor | None = None) -> Tensor:
    if sink is not None:
        s = torch.cat([s, sink[:, None, None].expand(*s.shape[:-1], 1)], -1)
    p = s.softmax(-1, dtype=torch.float32).to(v.dtype)[..., : v.shape[-2]]
    return p @ v.repeat_interleave(s.shape[1] // v.shape[1], 1)


def hide(s: Tensor, keep: Tensor) -> Tensor:
    return s.masked_fill(~keep, -math.inf)


def blocks(keep: Any, b: int | None, nq: int, nk: int) -> Any:
    return create_block_mask(keep, b, None, nq, nk, device=DEVICE)


def is_causal(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return j <= i


def flex(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, score: Any = None, sink: Tensor | None = None
) -> Tensor:
    if sink is None:
        return flex_attention(q, k, v, score, mask, enable_gqa=True)
    out, lse = flex_attention(q, k, v, score, mask, enable_gqa=True, return_lse=True)
    return (out * torch.sigmoid(lse - sink[:, None])[..., None]).to(q.dtype)


def cudnn(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


def causal_program(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    s, i, j = scores(q, k)
    return attend(hide(s, j <= i), v)


def unmasked_program(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attend(scores(q, k)[0], v)


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, **options: Any) -> Tensor:
    return F.scaled_dot_product_attention(
        q, k, v, mask, enable_gqa=q.shape[1] != k.shape[1], **options
    )


def first_keys(b: int, n: int, least: float) -> Tensor:
    """[b, n], true for the tokens of sequences whose lengths fall evenly from n to least * n."""
    return torch.arange(n, device=DEVICE) < torch.linspace(n, least * n, b, device=DEVICE)[:, None]


def fa4(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None = None, longest: int = 0, **options: Any
) -> Tensor:
    """`starts` are those of the sequences in a batch of one."""
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if starts is None:
        out = flash_attn_func(q, k, v, **options)
    else:
        lengths = dict(
            cu_seqlens_q=starts, cu_seqlens_k=starts, max_seqlen_q=longest, max_seqlen_k=longest
        )
        out = flash_attn_varlen_func(q.squeeze(0), k.squeeze(0), v.squeeze(0), **lengths, **options)
    return (out[0] if isinstance(out, tuple) else out).view(*q.shape[:3], -1).transpose(1, 2)

"""The fixed GPU workloads: attention as people write it, each with its FlexAttention twin."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

N = 4096


@dataclass(frozen=True)
class Workload:
    program: Callable[..., Tensor]
    flex: Callable[..., Tensor]  # Its block mask is built beforehand, and is not timed.
    inputs: tuple[Tensor, ...]
    tolerance: float = 0.03


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True)


def qkv(b: int = 4, h: int = 16, hk: int = 16, n: int = N, d: int = 128) -> tuple[Tensor, ...]:
    return randn(b, h, n, d), randn(b, hk, n, d), randn(b, hk, n, d)


def scores(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Scaled scores, with query positions as a column and key positions as a row."""
    s = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT * q.shape[-1] ** -0.5
    i, j = (torch.arange(n, device=q.device) for n in s.shape[-2:])
    return s, i[:, None], j


def attend(s: Tensor, v: Tensor, keep: Tensor | None = None, sink: Tensor | None = None) -> Tensor:
    if keep is not None:
        s = s.masked_fill(~keep, -math.inf)
    if sink is not None:
        s = torch.cat([s, sink[:, None, None].expand(*s.shape[:-1], 1)], -1)
    p = s.softmax(-1, dtype=torch.float32).to(v.dtype)[..., : v.shape[-2]]
    return p @ v.repeat_interleave(s.shape[1] // v.shape[1], 1)


def blocks(
    keep: Callable[..., Tensor] = lambda b, h, i, j: j <= i, batch: int | None = None
) -> BlockMask:
    return create_block_mask(keep, batch, None, N, N, device="cuda")


def flex(
    mask: BlockMask | None, score: Callable[..., Tensor] | None = None
) -> Callable[..., Tensor]:
    """`score` takes the workload's further inputs, then FlexAttention's five arguments."""

    def run(q: Tensor, k: Tensor, v: Tensor, *more: Tensor) -> Tensor:
        modify = None if score is None else lambda s, b, h, i, j: score(*more, s, b, h, i, j)
        out: Tensor = flex_attention(q, k, v, modify, mask, enable_gqa=True)
        return out

    return run


def causal(**shape: int) -> Workload:
    def program(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        s, i, j = scores(q, k)
        return attend(s, v, j <= i)

    return Workload(program, flex(blocks()), qkv(**shape))


def softcap() -> Workload:
    def program(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        s, i, j = scores(q, k)
        return attend(30 * torch.tanh(s / 30), v, j <= i)

    return Workload(program, flex(blocks(), lambda s, *_: 30 * torch.tanh(s / 30)), qkv())


def window() -> Workload:
    def program(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        s, i, j = scores(q, k)
        return attend(s, v, (j <= i) & (i - j < 1024))

    return Workload(program, flex(blocks(lambda b, h, i, j: (j <= i) & (i - j < 1024))), qkv())


def sinks() -> Workload:
    def program(q: Tensor, k: Tensor, v: Tensor, sink: Tensor) -> Tensor:
        s, i, j = scores(q, k)
        return attend(s, v, j <= i, sink)

    def peer(q: Tensor, k: Tensor, v: Tensor, sink: Tensor) -> Tensor:
        out, lse = flex_attention(q, k, v, None, mask, enable_gqa=True, return_lse=True)
        return torch.mul(out, torch.sigmoid(lse - sink[:, None])[..., None]).to(q.dtype)

    mask = blocks()
    return Workload(program, peer, (*qkv(b=2, h=32, hk=4, d=64), randn(32)))


def alibi() -> Workload:
    def program(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor) -> Tensor:
        s, i, j = scores(q, k)
        return attend(s + slopes[:, None, None] * (j - i), v, j <= i)

    slopes = 2.0 ** (-torch.arange(1, 17, device="cuda") / 2)
    peer = flex(blocks(), lambda slopes, s, b, h, i, j: s + slopes[h] * (j - i))
    return Workload(program, peer, (*qkv(), slopes))


def learned_bias() -> Workload:
    def program(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        return attend(scores(q, k)[0] + bias, v)

    peer = flex(None, lambda bias, s, b, h, i, j: s + bias[h, i, j])
    return Workload(program, peer, (*qkv(b=8, n=2048, d=64), randn(16, 2048, 2048)))


def documents() -> Workload:
    def program(q: Tensor, k: Tensor, v: Tensor, ids: Tensor) -> Tensor:
        s, i, j = scores(q, k)
        return attend(s, v, (j <= i) & (ids[:, None, :, None] == ids[:, None, None, :]))

    ids = (torch.rand(4, N, device="cuda") < 1 / 700).cumsum(-1)
    mask = blocks(lambda b, h, i, j: (j <= i) & (ids[b, i] == ids[b, j]), 4)
    return Workload(program, flex(mask), (*qkv(), ids))


def forgetting_gate() -> Workload:
    def program(q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
        s, i, j = scores(q, k)
        total = F.logsigmoid(gate + 5).cumsum(-1)
        return attend(s + (total[..., :, None] - total[..., None, :]), v, j <= i)

    def peer(q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
        total = F.logsigmoid(gate + 5).cumsum(-1)
        return decayed(q, k, v, total, -total)  # A tensor with a gradient may be indexed only once.

    decayed = flex(
        blocks(), lambda rows, columns, s, b, h, i, j: s + (rows[b, h, i] + columns[b, h, j])
    )
    # The gate's gradient is a long sum of terms that nearly cancel.
    return Workload(program, peer, (*qkv(), randn(4, 16, N, dtype=torch.float32)), tolerance=0.1)


def opaque_mask() -> Workload:
    """Causal with padding on the right, arriving as a dense finfo.min tensor."""

    def program(q: Tensor, k: Tensor, v: Tensor, dense: Tensor) -> Tensor:
        return attend(scores(q, k)[0] + dense, v)

    lengths, j = torch.tensor([N, 3500, 3000, 2000], device="cuda"), torch.arange(N, device="cuda")
    keep = (j <= j[:, None]) & (j < lengths[:, None, None, None])
    dense = torch.where(keep, 0, torch.finfo(torch.bfloat16).min).bfloat16()
    mask = blocks(lambda b, h, i, j: (j <= i) & (j < lengths[b]), 4)
    return Workload(program, flex(mask), (*qkv(), dense))


VARIANTS: dict[str, Callable[[], Workload]] = {
    "causal": causal,
    "grouped_heads": partial(causal, b=2, h=32, hk=4, d=64),
    **{x.__name__: x for x in (softcap, window, sinks, alibi, learned_bias, documents)},
    **{x.__name__: x for x in (forgetting_gate, opaque_mask)},
}
WIDE = {"wide_heads": partial(causal, b=2, h=8, hk=4, d=256)}  # Only for tuning.

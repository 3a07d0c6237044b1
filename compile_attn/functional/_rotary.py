"""Rotary position embeddings, from tables of cosines and sines."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from compile_attn._ir.expr import compute_dtype
from compile_attn.functional._checks import check_tensor


class Rotary(NamedTuple):
    cos: Tensor  # [positions, pairs]
    sin: Tensor
    interleaved: bool  # A pair is two neighbours. Else it is features n and n + pairs.


def checked_rotary(
    cos: Tensor | None, sin: Tensor | None, interleaved: bool, q: Tensor, positions: int
) -> Rotary:
    dtypes = [q.dtype, torch.float32]
    cos = check_tensor("rotary_cos", cos, [("positions", "rotary_dim / 2")], dtypes, q.device)
    sin = check_tensor("rotary_sin", sin, [cos.shape], [cos.dtype], q.device)
    if cos.shape[0] < max(positions, 1) or 2 * cos.shape[1] > q.shape[-1]:
        raise ValueError(
            f"rotary_cos must have at least {max(positions, 1)} rows and at most "
            f"{q.shape[-1] // 2} columns, not {cos.shape[0]} and {cos.shape[1]}"
        )
    return Rotary(cos, sin, interleaved)


def rotated(
    x: Tensor, rotary: Rotary, start: Tensor | int, advances: bool | Tensor = True
) -> Tensor:
    """`x`, of [batch, length, heads, head_dim], with token t rotated to position `start + t`.

    Unless it `advances`, all tokens stand at `start`.
    """
    if isinstance(advances, Tensor):
        steps = torch.arange(x.shape[1], device=x.device) * advances
    else:
        steps = torch.arange(x.shape[1] if advances else 1, device=x.device)
    positions = start + steps
    rows, pairs = positions.clamp(0, rotary.cos.shape[0] - 1)[..., None], rotary.cos.shape[1]
    cos, sin = rotary.cos[rows], rotary.sin[rows]
    wide = x.to(compute_dtype(x.dtype))
    turning, within_pair = wide[..., : 2 * pairs], -1 if rotary.interleaved else -2
    turning = turning.unflatten(-1, (pairs, 2) if rotary.interleaved else (2, pairs))
    a, b = turning.unbind(within_pair)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], within_pair)
    return torch.cat([turned.flatten(-2), wide[..., 2 * pairs :]], -1).to(x.dtype)

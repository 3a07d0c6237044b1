"""Varlen attention: sequences end to end, as one call in which each query sees its own keys."""

from __future__ import annotations

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from compile_attn.functional._attend import (
    Attended,
    Options,
    PackedReach,
    Paging,
    attend,
    counts_of,
)
from compile_attn.functional._checks import assert_boundaries


def owners(boundaries: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """For each token, the nearest sequence, and whether the token is part of it."""
    found = _count_passed(boundaries, tokens) - 1
    nearest = found.clamp(0, boundaries.shape[0] - 2)
    return nearest, nearest == found


def _count_passed(boundaries: Tensor, tokens: int) -> Tensor:
    places = torch.arange(tokens, device=boundaries.device, dtype=boundaries.dtype)
    return torch.searchsorted(boundaries.contiguous(), places, right=True)


def attend_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    query_boundaries: Tensor,
    key_boundaries: Tensor,
    longest: tuple[int | Tensor, int | Tensor],
    paging: Paging | None = None,
    used: tuple[Tensor | None, Tensor | None] = (None, None),
) -> Attended:
    """Attention on [tokens, heads, head_dim]. The log-sum-exp is [heads, tokens].

    `longest` gives the numbers of queries and keys to which the probabilities are padded.
    With `paging`, `k` and `v` are a cache. `used` counts the queries and the keys that are in use,
    from the start of each sequence.
    """
    assert_boundaries("cu_seqlens_q", query_boundaries, q.shape[0])
    if paging is None and (key_boundaries is not query_boundaries or k.shape[0] != q.shape[0]):
        assert_boundaries("cu_seqlens_k", key_boundaries, k.shape[0])
    options = replace(options, isolates=True)
    passed = _count_passed(query_boundaries, q.shape[0]).view(1, 1, q.shape[0], 1)
    last = query_boundaries.shape[0] - 2
    reach = PackedReach(passed, last, query_boundaries, key_boundaries, *used)
    if options.slopes is not None and options.slopes.shape[0] > 1:
        owner = owners(query_boundaries, q.shape[0])[0]
        options = replace(options, slopes=options.slopes[owner].permute(2, 1, 0, 3))
    if paging is None:
        k, v = k.unsqueeze(0), v.unsqueeze(0)
    out, lse, probs = attend(q.unsqueeze(0), k, v, options, reach, paging)
    if probs is not None:
        i = _padded_places(query_boundaries, used[0], int(longest[0]), q.shape[0])
        j = _padded_places(key_boundaries, used[1], int(longest[1]), probs.shape[3], paging)
        probs = F.pad(probs[0], (0, 1, 0, 1))[:, i[:, :, None], j[:, None, :]]
        probs = probs.transpose(0, 1).contiguous()
    return Attended(out.squeeze(0), None if lse is None else lse.squeeze(0), probs)


def _padded_places(
    boundaries: Tensor, used: Tensor | None, length: int, tokens: int, paging: Paging | None = None
) -> Tensor:
    """The tokens of each sequence, as [sequences, length]. Padding points one past the last."""
    firsts, counts = boundaries[:-1], counts_of(boundaries, used)
    if paging is not None:
        firsts = torch.arange(firsts.shape[0], device=firsts.device) * paging.capacity
        counts = counts.clamp(max=paging.capacity)
    steps = torch.arange(length, device=firsts.device)
    return torch.where(steps < counts[:, None], firsts[:, None] + steps, tokens).clamp(0, tokens)

"""Sequences that are packed end to end, as one call in which each query sees only its own keys."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from compile_attn.functional._attend import Attended, Options, PackedReach, Paging, attend


class Spans(NamedTuple):
    """Where each sequence lies among the packed tokens."""

    first: Tensor
    stop: Tensor

    @staticmethod
    def between(boundaries: Tensor) -> Spans:
        return Spans(boundaries[:-1], boundaries[1:])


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
    keys: Spans,
    longest: tuple[int | Tensor, int | Tensor],
    paging: Paging | None = None,
) -> Attended:
    """On [tokens, heads, width]. The log-sum-exp is [heads, tokens].

    `longest` gives the numbers of queries and keys to which the probabilities are padded.
    With `paging`, `k` and `v` are a cache.
    """
    queries = Spans.between(query_boundaries)
    passed = _count_passed(query_boundaries, q.shape[0]).view(1, 1, q.shape[0], 1)
    reach = PackedReach(passed, queries.stop.shape[0] - 1, queries.stop, keys.first, keys.stop)
    if options.slopes is not None and options.slopes.shape[0] > 1:
        owner = owners(query_boundaries, q.shape[0])[0]
        options = replace(options, slopes=options.slopes[owner].permute(2, 1, 0, 3))
    if paging is None:
        k, v = k[None], v[None]
    out, lse, probs = attend(q[None], k, v, options, reach, paging)
    if probs is not None:
        i = _padded_places(queries, int(longest[0]), q.shape[0])
        j = _padded_places(keys, int(longest[1]), probs.shape[3])
        probs = F.pad(probs[0], (0, 1, 0, 1))[:, i[:, :, None], j[:, None, :]]
        probs = probs.transpose(0, 1).contiguous()
    return Attended(out.squeeze(0), None if lse is None else lse.squeeze(0), probs)


def _padded_places(spans: Spans, length: int, tokens: int) -> Tensor:
    """The tokens of each sequence, as [sequences, length]. Padding points one past the last."""
    places = spans.first[:, None] + torch.arange(length, device=spans.first.device)
    return torch.where(places < spans.stop[:, None], places, tokens).clamp(0, tokens)

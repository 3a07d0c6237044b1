"""Finds whole pages in a lookup, which the inference operator reads where they lie.

The places are read by their values, so a table of pages and a list of slots are the same here.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from compile_attn.lowerings.npu.request import Request

_LARGEST, _MOST_FEATURES = 512, 65_535
_STEP_FOR_ONE_QUERY, _STEP_FOR_SEVERAL = 16, 128
_PARTS = (128, 64, 32, 16)  # Of pages that are too large, or that a flat cache does not show.
_MOST_QUERIES = 128  # With more, a copy costs little, and fusion attention skips empty tiles.


@dataclass(frozen=True)
class Pages:
    """A paged KV cache, as the inference operator takes it."""

    k: Tensor
    v: Tensor
    size: int
    table: Tensor  # [batch, pages]
    lengths: list[int]
    needs_mask: bool  # Whether a key within the lengths is masked.


def pages_of(request: Request) -> Pages | None:
    """The request's keys as pages, or None. It synchronises: the vendor wants host lengths."""
    call, queries = request.call, request.extents.queries
    is_one_type = call.q.dtype == call.k.dtype == call.v.dtype
    if request.lookup.pools > 1 or queries > _MOST_QUERIES or not is_one_type:
        return None
    step = _STEP_FOR_ONE_QUERY if queries == 1 else _STEP_FOR_SEVERAL
    for size in dict.fromkeys((call.k.shape[2], *_PARTS)):
        if 0 < size <= _LARGEST and size % step == 0 and (pages := _of_size(request, size)):
            return pages
    return None


def _of_size(request: Request, size: int) -> Pages | None:
    call, (batch, _, _, keys) = request.call, request.extents
    k, v = _viewed(call.k, size), _viewed(call.v, size)
    if k is None or v is None or k.shape != v.shape:
        return None
    pages, _, slots, _ = call.k.shape
    page, slot = (request.stored(x)[:, 0, 0] for x in (request.lookup.page, request.lookup.slot))
    is_inside = (page >= 0) & (page < pages) & (slot >= 0) & (slot < slots)
    is_seen = ~request.masked.all(2)[:, 0].expand(batch, keys)
    place, j = page * slots + slot, torch.arange(keys, device=k.device)

    # Each stretch of `size` keys claims a page. All that is seen of it must lie there, in order.
    claimed = F.pad(torch.where(is_seen, place // size, 0), (0, -keys % size))
    table = claimed.view(batch, -1, size).amax(2)
    is_right = is_inside & (place == table[:, j // size] * size + j % size)
    stops = torch.where(is_seen, j + 1, 0).amax(1)
    flags = (is_right | ~is_seen).all(), (request.masked & (j < stops.view(-1, 1, 1, 1))).any()
    # A sequence with no key is given one. Its result is replaced anyway.
    is_whole, needs_mask, *lengths = torch.cat([torch.stack(flags), stops.clamp(min=1)]).tolist()
    # The vendor refuses a cache with fewer pages than the sequences would need if none were shared.
    if not is_whole or sum(-(-length // size) for length in lengths) > len(k):
        return None
    return Pages(k, v, size, table.int(), lengths, bool(needs_mask))


def _viewed(pool: Tensor, size: int) -> Tensor | None:
    """The pool in one of the vendor's two layouts. None if that takes a copy."""
    _, heads, slots, head_dim = pool.shape
    if pool.is_contiguous() and size == slots:
        return pool
    by_token = pool.transpose(1, 2)
    if by_token.is_contiguous() and slots % size == 0 and heads * head_dim <= _MOST_FEATURES:
        return by_token.view(-1, size, heads * head_dim)
    return None

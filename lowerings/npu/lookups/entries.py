"""Finds a window and compressed entries in a lookup, which the sparse operator reads in place.

Each query sees a window of the first pool, and entries of the second, each of which stands for
`ratio` keys of the first. The places are read by their values, in whatever order they come.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from compile_attn.lowerings.npu.arguments.layouts import BSND
from compile_attn.lowerings.npu.request import Request

WINDOW = 128
_RATIO_WITH_LIST, _RATIO_WITH_ALL = 4, 128
_LIST_LENGTHS = (512, 1024)
_MOST_SLOTS = 2**24  # They are sorted as float32, since the card sorts integers slowly.


class Entries(NamedTuple):
    """The compressed entries that each query sees."""

    ratio: int
    listed: Tensor | None  # [batch, queries, 1, length], filled up with -1. None for all.


def entries_of(request: Request) -> Entries | None:
    """The entries of a request with two pools, or None. This synchronises."""
    batch, _, queries, keys = request.extents
    near, far = (pool.k.shape[2] for pool in request.call.pools)
    if queries > near or near + far >= _MOST_SLOTS:
        return None
    is_masked, device = request.masked.expand(batch, 1, queries, keys), request.call.q.device
    page, slot = request.stored(request.lookup.page), request.stored(request.lookup.slot)
    # Each row now has its window first, then its entries, then what is masked.
    slot = torch.where(is_masked, math.inf, slot.float()).sort().values
    is_own = page == torch.arange(batch, device=device).view(-1, 1, 1, 1)
    is_repeated = (slot[..., 1:] == slot[..., :-1]) & slot[..., 1:].isfinite()

    stop = torch.arange(near - queries + 1, near + 1, device=device)[:, None]
    window = stop.clamp(max=WINDOW)
    has_window = _count((slot >= stop - window) & (slot < stop)) == window
    is_sound = (is_own | is_masked).all() & ~is_repeated.any() & has_window.all()
    chosen = _count(~is_masked) - window
    for ratio in (x for x in (_RATIO_WITH_LIST, _RATIO_WITH_ALL) if 1 <= near // x <= far):
        finished = stop // ratio
        # The vendor's kernels take each list to be as long as it can be.
        wanted = finished.clamp(max=chosen.max()) if ratio == _RATIO_WITH_LIST else finished
        found = _count((slot >= near) & (slot < near + finished))
        fits = is_sound & ((found == chosen) & (chosen == wanted)).all()
        most = int(chosen.max() * fits)  # One wait tells both.
        if most and ratio == _RATIO_WITH_ALL:
            return Entries(ratio, None)
        length = next((x for x in _LIST_LENGTHS if x >= most), None)
        if most and length and most in (length, near // ratio):  # A shorter list must hold all.
            n = torch.arange(length, device=device)
            listed = slot.gather(3, (window + n).clamp(max=keys - 1).expand(batch, 1, -1, -1))
            return Entries(ratio, BSND.pack(torch.where(n < chosen, listed - near, -1).int()))
    return None


def _count(holds: Tensor) -> Tensor:
    return holds.sum(-1, keepdim=True)

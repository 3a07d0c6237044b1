"""Restates the keys that each query picks as a mask over the keys that any of them picks.

A slot that some query picks several times is listed that often, so that it counts each time.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from compile_attn._ir.expr import const
from compile_attn.lowerings.npu.request import Request, capture

_MOST_COUNTS = 2**29  # Of four bytes each.
_MOST_KEYS = 1_000_000


def as_mask(request: Request) -> Request | None:
    """The restated request. None if it is inexact, or larger than a copy for each query."""
    call, lookup, (batch, _, queries, keys) = request.call, request.lookup, request.extents
    slots = sum(pool.k.shape[2] for pool in call.pools)
    if lookup.page.indices & {"i", "j"} or not request.has_only_a_shared_mask:
        return None
    if slots > queries * keys or batch * queries * slots > _MOST_COUNTS:
        return None
    slot = request.stored(lookup.slot).expand(batch, 1, queries, keys)
    slot = slot.where((slot >= 0) & (slot < slots), slots)  # One more slot stands for the zeros.
    counts = slot.new_zeros(batch, 1, queries, slots + 1, dtype=torch.int32)
    counts.scatter_add_(3, slot, (~request.masked).int().expand_as(slot))

    repeats = counts.amax((0, 1, 2)).long()
    listed = torch.repeat_interleave(repeats)
    if not 0 < len(listed) <= min(_MOST_KEYS, _MOST_COUNTS // (batch * queries)):
        return None
    earlier = torch.arange(len(listed), device=slot.device) - (repeats.cumsum(0) - repeats)[listed]
    captured = list(call.captured)
    masked = capture(counts[..., listed] <= earlier, "bij", captured)
    own_slot = capture(listed.view(1, 1, 1, -1), "j", captured)
    return request.restated(
        replace(lookup, keys=const(len(listed), torch.int64), slot=own_slot),
        replace(request.variant, masked=masked, bias=None),
        captured=captured,
    )

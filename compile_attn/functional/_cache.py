"""A cache of keys and values: writing to it, reading from it, and attending to it.

Lengths and page numbers stay on the device, so they cannot be refused. A read that is out of range
is clamped, and a write is dropped.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from compile_attn.functional._attend import Attended, Options, Paging, Reach, attend
from compile_attn.functional._checks import INTEGERS, as_int, check_tensor


@dataclass(frozen=True)
class Cache:
    k: Tensor  # [pages, slots, ..., width]
    v: Tensor
    # [batch, pages of a sequence]. Without it, sequence b has page b and no other.
    table: Tensor | None = None

    @property
    def capacity(self) -> int:
        """The most keys that a sequence can have."""
        return self.k.shape[1] * (1 if self.table is None else self.table.shape[1])


def checked_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: int,
    name: str,
    *,
    cache_batch_idx: Tensor | None = None,
    block_table: Tensor | None = None,
) -> Cache:
    """`name` is that of `k`. A batch index is a table with one page for each sequence."""
    if cache_batch_idx is not None and block_table is not None:
        raise ValueError("cache_batch_idx cannot go with block_table: index the table instead")
    table = None
    if block_table is not None:
        table = check_tensor("block_table", block_table, [(batch, "pages")], INTEGERS, q.device)
    elif cache_batch_idx is not None:
        check_tensor("cache_batch_idx", cache_batch_idx, [(batch,)], INTEGERS, q.device)
        table = cache_batch_idx[:, None]
    least = batch if table is None else 1
    if k.shape[0] < least:
        raise ValueError(
            f"{name} must have a first dimension of at least {least}, not {k.shape[0]}"
        )
    return Cache(k[:batch], v[:batch]) if table is None else Cache(k, v, table)


def checked_lengths(lengths: object, q: Tensor, cache: Cache, new: int) -> Tensor | int:
    """An int, or int64 [batch, 1], to which `new` can be added without overflow."""
    if (count := as_int(lengths)) is None:
        checked = check_tensor("cache_seqlens", lengths, [(q.shape[0],)], INTEGERS, q.device)
        return checked[:, None].long().clamp(max=cache.capacity)
    if not 0 <= count <= cache.capacity - new:
        raise ValueError(
            f"cache_seqlens must be at least 0, and leave room for {new} new keys in "
            f"{cache.capacity} slots, not {lengths}"
        )
    return count


def append(cache: Cache, k: Tensor, v: Tensor, lengths: Tensor | int) -> None:
    """Write [batch, new, ..., width] in place, after the first `lengths` slots of each sequence."""
    (batch, new), (page_count, page_size) = k.shape[:2], cache.k.shape[:2]
    if k.numel() == 0 or cache.capacity == 0:
        return
    if cache.table is None and not isinstance(lengths, Tensor):
        cache.k[:, lengths : lengths + new] = k
        cache.v[:, lengths : lengths + new] = v
        return
    wanted = (lengths + torch.arange(new, device=k.device)).expand(batch, new)
    slots = wanted.clamp(0, cache.capacity - 1)
    fits = slots == wanted
    if cache.table is None:
        pages = torch.arange(batch, device=k.device)[:, None].expand(batch, new)
    else:
        listed = cache.table.gather(1, slots // page_size)
        pages, slots = listed.clamp(0, page_count - 1), slots % page_size
        fits = fits & (pages == listed)
    # A scatter cannot leave a token out. So one that does not fit repeats the write of one that
    # does, and if none does, they all put back what is there.
    fits = fits.flatten()
    any_fits, stand_in = fits.any(), fits.int().argmax()  # Inductor's C++ fails on `max` here.
    tokens = torch.where(fits, torch.arange(batch * new, device=k.device), stand_in)
    place = pages.flatten()[tokens], slots.flatten()[tokens]
    for target, source in ((cache.k, k), (cache.v, v)):
        target[place] = torch.where(any_fits, source.flatten(0, 1)[tokens], target[place])


def paging_of(cache: Cache, first: Tensor | None, stop: Tensor, is_packed: bool = False) -> Paging:
    """The bounds are [sequences, 1]."""
    used = F.pad(stop, (1, 0)) if first is None else torch.cat([first, stop], 1)
    return Paging(used, cache.table, cache.capacity, is_packed)


def attend_to_cache(
    q: Tensor, cache: Cache, stop: Tensor | int, options: Options, leftpad: Tensor | None = None
) -> Attended:
    """The keys of a sequence lie from its `leftpad` to before its `stop`."""
    queries, left = q.shape[1], min(options.left, cache.capacity)
    k, v = cache.k.flatten(2, -2), cache.v.flatten(2, -2)
    if not isinstance(stop, Tensor):
        if leftpad is None and cache.table is None:
            start = max(stop - queries - left, 0) if left >= 0 else 0
            return attend(q, k[:, start:stop], v[:, start:stop], options)
        stop = torch.full((q.shape[0], 1), stop, device=q.device)
    stop = stop.clamp(0, cache.capacity)
    shift, first = stop - queries, leftpad
    if left >= 0:  # Slots that the window has passed may have been given away.
        first = shift - left if leftpad is None else torch.maximum(shift - left, leftpad)
    reach = Reach(
        shift[:, :, None, None],
        None if leftpad is None else leftpad[:, :, None, None],
        stop[:, :, None, None],
    )
    return attend(q, k, v, options, reach, paging_of(cache, first, stop))

"""The KV cache: writing to it, reading from it, and attending to it.

Lengths and page numbers stay on the device, and are checked there. A request is padding, as in a
batch of fixed size, if its length or all its pages are negative. It writes nothing and gives zeros.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from compile_attn import lowerings
from compile_attn._torch.operators import are_plain, share_memory
from compile_attn.functional._attend import Attended, Options, Paging, Reach, attend, window_side
from compile_attn.functional._checks import INTEGERS, as_int, assert_all, check_tensor

_TOO_LONG = "cache_seqlens is out of range: with the new keys, it exceeds the cache"
_NO_SUCH_PAGE = " is out of range of the cache"


@dataclass(frozen=True)
class Cache:
    """A KV cache, paged or not."""

    k: Tensor  # [pages, slots, ..., head_dim]
    v: Tensor
    # [batch, pages of a sequence]. Without it, sequence b has page b and no other.
    table: Tensor | None = None
    table_name: str = "block_table"  # For errors.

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
    """The cache, with `cache_batch_idx` as a table of one page each. `name` is that of `k`."""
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
    if table is None:
        return Cache(k[:batch], v[:batch])
    return Cache(k, v, table, "cache_batch_idx" if block_table is None else "block_table")


def checked_lengths(
    lengths: object,
    q: Tensor,
    cache: Cache,
    new: int,
    left: int | Tensor = -1,
    leftpad: Tensor | None = None,
) -> Tensor | int:
    """`cache_seqlens` as an int, or as int64 [batch, 1] with `-new` for padding requests.

    `left` is that side of the window. With `leftpad`, it says which pages are no longer in use.
    """
    checked: Tensor | int | None = as_int(lengths)
    if checked is None:
        checked = check_tensor("cache_seqlens", lengths, [(q.shape[0],)], INTEGERS, q.device)
        if (at_once := _checked_at_once(checked, q, cache, new, left, leftpad)) is not None:
            return at_once
        assert_all(checked <= cache.capacity - new, _TOO_LONG)
        checked = checked[:, None].long()
        checked = checked.where(checked >= 0, -new) if new else checked
    elif not 0 <= checked <= cache.capacity - new:
        raise ValueError(
            f"cache_seqlens must be at least 0, and leave room for {new} new keys in "
            f"{cache.capacity} slots, not {lengths}"
        )
    if cache.table is None or cache.capacity == 0:
        return checked
    checked = torch.where(cache.table.amax(1, keepdim=True) < 0, -new, checked)
    stop = checked + new if new else checked
    first = _first_used(stop, q.shape[1], window_side(left, cache.capacity), leftpad)
    assert_pages(cache, None if first is None else first.minimum(checked), stop)
    return checked


def _checked_at_once(
    lengths: Tensor, q: Tensor, cache: Cache, new: int, left: int | Tensor, leftpad: Tensor | None
) -> Tensor | None:
    """The same checks in one launch, for eager decoding, which the host bounds. Else None."""
    tensors = (lengths, cache.table, leftpad)
    if torch.compiler.is_compiling() or not (lengths.is_cuda and len(lengths) and cache.capacity):
        return None
    if isinstance(left, Tensor) or not are_plain([x for x in tensors if x is not None]):
        return None
    checked = lengths.new_empty((len(lengths), 1), dtype=torch.int64)
    window = cache.capacity if left < 0 else q.shape[1] + min(left, cache.capacity)
    rest = (new, window, *cache.k.shape[:2], cache.capacity)
    messages = (_TOO_LONG, cache.table_name + _NO_SUCH_PAGE)
    return checked if lowerings.check_cache_lengths(checked, tensors, *rest, *messages) else None


def assert_pages(cache: Cache, first: Tensor | None, stop: Tensor) -> None:
    """Assert that the slots from `first` to before `stop`, both [sequences, 1], have pages."""
    if cache.table is None or cache.capacity == 0:
        return
    pages, page_size = cache.k.shape[:2]
    starts = torch.arange(0, cache.capacity, page_size, device=stop.device)
    is_used = starts < stop
    if first is not None:
        is_used &= (starts + page_size > first) & (first < stop)
    used = cache.table * is_used
    assert_all(used.clamp(0, pages - 1) == used, cache.table_name + _NO_SUCH_PAGE)


def append(cache: Cache, k: Tensor, v: Tensor, lengths: Tensor | int) -> None:
    """Write [batch, new, ..., head_dim] in place, after each sequence's first `lengths` slots."""
    (batch, new), (page_count, page_size) = k.shape[:2], cache.k.shape[:2]
    if k.numel() == 0 or cache.capacity == 0:
        return
    if cache.table is None and not isinstance(lengths, Tensor):
        k, v = (_apart_from(cache, x) for x in (k, v))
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
    k, v = (x.flatten(0, 1)[tokens] for x in (k, v))  # They may be views of the cache.
    for target, source in ((cache.k, k), (cache.v, v)):
        target[place] = torch.where(any_fits, source, target[place])


def _apart_from(cache: Cache, x: Tensor) -> Tensor:
    """`x`, or a copy if it may be a view of the cache. The compiler drops a needless one."""
    is_view = torch.compiler.is_compiling() or any(share_memory(x, y) for y in (cache.k, cache.v))
    return x.clone() if is_view else x


def _first_used(
    stop: Tensor, queries: int, left: int | Tensor | None, leftpad: Tensor | None
) -> Tensor | None:
    """The first slot in use. Those that the window has passed may have been given away."""
    if left is None:
        return leftpad
    first = stop - (queries + left)
    return first if leftpad is None else torch.maximum(first, leftpad)


def paging_of(cache: Cache, first: Tensor | None, stop: Tensor, is_packed: bool = False) -> Paging:
    """The `Paging` for the slots from `first` to before `stop`, both [sequences, 1]."""
    used = F.pad(stop, (1, 0)) if first is None else torch.cat([first, stop], 1)
    return Paging(used, cache.table, cache.capacity, is_packed)


def attend_to_cache(
    q: Tensor, cache: Cache, stop: Tensor | int, options: Options, leftpad: Tensor | None = None
) -> Attended:
    """Attend to each sequence's keys, from its `leftpad` to before its `stop`."""
    queries, left = q.shape[1], window_side(options.left, cache.capacity)
    k, v = cache.k.flatten(2, -2), cache.v.flatten(2, -2)
    if not isinstance(stop, Tensor):
        if leftpad is None and cache.table is None and not isinstance(left, Tensor):
            start = 0 if left is None else max(stop - queries - left, 0)
            return attend(q, k[:, start:stop], v[:, start:stop], options)
        stop = torch.full((q.shape[0], 1), stop, device=q.device)
    stop = stop.clamp(0, cache.capacity)
    shift, first = stop - queries, _first_used(stop, queries, left, leftpad)
    reach = Reach(
        shift[:, :, None, None],
        None if leftpad is None else leftpad[:, :, None, None],
        stop[:, :, None, None],
    )
    return attend(q, k, v, options, reach, paging_of(cache, first, stop))

"""Checks the lengths and pages of a KV cache in one launch, where PyTorch takes fifteen.

It is `functional._cache.checked_lengths` as a kernel, with one warp for each sequence.
"""

import triton
import triton.language as tl

COLUMNS = tl.constexpr(256)  # Of a page table, at once.


@triton.jit
def check_lengths(
    checked: tl.tensor,
    lengths: tl.tuple,
    table: tl.tuple,
    leftpad: tl.tuple,
    new: tl.tensor,
    window: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
    capacity: tl.tensor,
    TOO_LONG: tl.constexpr,
    NO_SUCH_PAGE: tl.constexpr,
) -> None:
    """One program for each sequence. Only its last `window` keys are in use."""
    b = tl.program_id(0).to(tl.int64)
    length = tl.load(lengths[0] + b * lengths[1][0]).to(tl.int64)
    tl.device_assert(length <= capacity - new, TOO_LONG)
    length = tl.where(length >= 0, length, -new)
    if table is not None:
        stop = length + new
        first = stop - window
        if leftpad is not None:
            first = tl.maximum(first, tl.load(leftpad[0] + b * leftpad[1][0]))
        first = tl.minimum(first, length)
        has_page, lacks_page = tl.zeros([COLUMNS], tl.int32), tl.zeros([COLUMNS], tl.int32)
        for start in range(0, capacity // page_size, COLUMNS):
            column = start + tl.arange(0, COLUMNS).to(tl.int64)
            slot = column * page_size
            page = tl.load(table[0] + b * table[1][0] + column * table[1][1], slot < capacity, 0)
            is_used = (slot < stop) & (slot + page_size > first) & (first < stop)
            has_page |= ((page >= 0) & (slot < capacity)).to(tl.int32)
            lacks_page |= (is_used & ((page < 0) | (page >= pages))).to(tl.int32)
        is_padding = tl.max(has_page) == 0
        tl.device_assert(is_padding | (tl.max(lacks_page) == 0), NO_SUCH_PAGE)
        length = tl.where(is_padding, -new, length)
    tl.store(checked + b, length)

"""Finds a program's tiles that are not empty, where a small step has no block mask.

A launch that builds one would take as long as the step. So each program evaluates the mask on its
own tiles, and keeps one bit for each.
"""

import triton
import triton.language as tl

from compile_attn.lowerings.triton.kernels.arguments import Place

TILES = tl.constexpr(32)  # In one word.


@triton.jit
def visible_tiles(
    own: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    step: tl.tensor,
    sees_all: tl.tensor,
    call: tl.tuple,
    F: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """The bits of the TILES that lie `step` keys apart from `start` on, and how many are set."""
    b, h, first_query = own
    QUERIES: tl.constexpr = C.queries if F.mask_by_query else 1
    bits, count = start * 0, start * 0
    pair = tl.arange(0, QUERIES * C.columns)[:, None]
    i = tl.minimum(first_query + pair // C.columns, call.queries - 1)
    for first in range(0, tl.minimum(tl.cdiv(stop - start, step), TILES), C.scanned):
        tile = first + tl.arange(0, C.scanned)
        j = tl.multiple_of(start + tile * step, C.columns)[None, :] + pair % C.columns
        is_masked = F.masked(Place(b, h, i if QUERIES > 1 else first_query, j), call, False)
        is_visible = tl.max(tl.where(j < stop, tl.where(is_masked, sees_all.to(tl.int32), 1), 0), 0)
        bits, count = bits | tl.sum(is_visible << tile, 0), count + tl.sum(is_visible, 0)
    return bits, count


@triton.jit
def pop_lowest(bits: tl.tensor) -> tl.tuple:
    """The number of the lowest bit that is set, by the exponent of a float, and the other bits."""
    lowest = bits & -bits
    return (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255) - 127, bits ^ lowest

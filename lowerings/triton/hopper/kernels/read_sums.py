"""The gradients of what a formula reads by row or by column, such as a forgetting gate.

A tile has its keys down. Each warp sums its own 16 and adds to memory by atomics, so no warp waits
for another, and the order is not fixed.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from compile_attn.lowerings.triton.hopper.kernels.language import HALF, constant, down
from compile_attn.lowerings.triton.kernels.functions import tile
from compile_attn.lowerings.triton.kernels.memory import row_offsets

_WARPS = gl.constexpr(4)
_ROWS = gl.constexpr(8)  # Of an accumulator, that lie in different lanes of a warp,
_LANES_IN_ROW = gl.constexpr(4)  # and the lanes that share each.


class ByPair(NamedTuple):
    """The gradients of one consumer's half of a tile, before they are summed."""

    gradients: Any  # Of the product, of the reads by row, and of those by column.
    at: Any
    first_query: Any
    first_key: Any


@gluon.jit
def add(
    d_reads: gl.tuple, by_pair: gl.tuple, call: gl.tuple, IS_FULL: gl.constexpr, C: gl.constexpr
) -> None:
    """Add the sums to `d_reads`. Of several passes, the one for dK does."""
    if C.down and C.sums_d_scores:
        like, by_row, by_column = by_pair.gradients
        at, first_query = by_pair.at, gl.multiple_of(by_pair.first_query, C.step)
        for n in gl.static_range(len(by_row)):
            sums = _sums_of_warps(tile(by_row[n], like, at, call, IS_FULL))
            i = first_query + gl.arange(0, C.step, gl.SliceLayout(0, sums.type.layout))
            i = gl.broadcast(i[None, :], sums)[0]
            target = d_reads[n] + row_offsets(call, at.b, at.h, i, call.queries)
            gl.atomic_add(target, sums, i < call.queries, sem="relaxed")
        for n in gl.static_range(len(by_column)):
            sums = gl.sum(tile(by_column[n], like, at, call, IS_FULL), 1)
            j = by_pair.first_key + gl.arange(0, HALF, down(C.step))
            target = d_reads[len(by_row) + n] + row_offsets(call, at.b, at.h, j, call.keys)
            gl.atomic_add(target, sums, j < call.keys, sem="relaxed")


@gluon.jit
def _sums_of_warps(x: gl.tensor) -> gl.tensor:
    """Each warp's sums down its rows, as a reduce-scatter.

    `gl.sum` would leave every sum in eight lanes, for three times the shuffles and up to eight
    times the atomics.
    """
    COLUMNS: gl.constexpr = x.shape[1]
    FOLDS: gl.constexpr = 3 if COLUMNS >= HALF else 2  # Both halves must lie in one thread.
    x = gl.sum(x.reshape([_WARPS, 2, _ROWS, COLUMNS]), 1).reshape([_WARPS * _ROWS, COLUMNS])
    for n in gl.static_range(FOLDS):
        x = _folded(x, _ROWS >> (n + 1))
    x = gl.sum(x.reshape([_WARPS << FOLDS, _ROWS >> FOLDS, COLUMNS >> FOLDS]), 1)
    return x.reshape([_WARPS, COLUMNS])


@gluon.jit
def _folded(x: gl.tensor, APART: gl.constexpr) -> gl.tensor:
    """Add rows that are so far APART. The upper keeps the left half, and the lower the right."""
    left, right = gl.split(x.reshape([x.shape[0], 2, x.shape[1] // 2]).permute(0, 2, 1))
    is_lower = (gl.arange(0, x.shape[0], gl.SliceLayout(1, left.type.layout))[:, None] & APART) != 0
    sent, lanes = gl.where(is_lower, left, right), constant(APART * _LANES_IN_ROW, gl.int32)
    received = gl.inline_asm_elementwise(
        "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", "=f,f,r", [sent, lanes], gl.float32, False, 1
    )
    return gl.where(is_lower, right, left) + received

"""The kernel that starts a backward pass: each row's delta, and its statistics as they are read.

Tiles: whole rows of d_out, about 2,048 elements. Four warps, with no loop and so no pipeline.
"""

import triton
import triton.language as tl

from compile_attn._ir.call import RESIDUAL_GAIN
from compile_attn.lowerings.triton.kernels.memory import addresses

_RESIDUAL_SCALE = tl.constexpr(1 / RESIDUAL_GAIN)


@triton.jit
def preprocess(
    d_out: tl.tuple,
    out: tl.tuple,
    residual: tl.tuple,
    row_max_ptr: tl.tensor,
    row_sum_ptr: tl.tensor,
    rows: tl.tuple,
    heads: tl.tensor,
    queries: tl.tensor,
    HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
    IS_ALIGNED: tl.constexpr,
) -> None:
    """Fills `rows`, as `Unreduced.reduced` would."""
    blocks = tl.cdiv(queries, ROWS)
    head, start = tl.program_id(0) // blocks, tl.program_id(0) % blocks * ROWS
    b, h = head // heads, head % heads
    i, features = start + tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    is_inside = (i[:, None] < queries) & (features < HEAD_DIM)
    place = (b, h, i[:, None], features)
    d_rows = _load(d_out, place, is_inside, IS_ALIGNED)
    result = _load(out, place, is_inside, IS_ALIGNED)
    if residual is not None:
        result += _load(residual, place, is_inside, IS_ALIGNED) * _RESIDUAL_SCALE
    delta = tl.sum(d_rows * result, 1)

    offsets, is_row = head.to(tl.int64) * queries + i, i < queries
    row_max, log2_sum = statistics_of(
        tl.load(row_max_ptr + offsets, is_row, 0), tl.load(row_sum_ptr + offsets, is_row, 1)
    )
    tl.store(rows.row_max + offsets, row_max, is_row)
    tl.store(rows.log2_sum + offsets, log2_sum, is_row)
    tl.store(rows.delta + offsets, delta, is_row)


@triton.jit
def statistics_of(row_max: tl.tensor, row_sum: tl.tensor) -> tl.tuple:
    """`row_max` and `log2_sum`, which are zero for an empty row."""
    return tl.where(row_sum == 0, 0, row_max), tl.log2(tl.where(row_sum == 0, 1, row_sum))


@triton.jit
def _load(
    x: tl.tuple, place: tl.tuple, is_inside: tl.tensor, IS_ALIGNED: tl.constexpr
) -> tl.tensor:
    """By itself, Triton sees that rows are aligned only if their strides are multiples of 16."""
    b, h, i, features = place
    if IS_ALIGNED:
        source = tl.multiple_of(addresses(x, b, h, i, b * 0) + features, [16, 16])
    else:
        source = addresses(x, b, h, i, features)
    return tl.load(source, is_inside, 0).to(tl.float32)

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
) -> None:
    """Fills `rows`, as `Unreduced.reduced` would."""
    blocks = tl.cdiv(queries, ROWS)
    head, start = tl.program_id(0) // blocks, tl.program_id(0) % blocks * ROWS
    b, h = head // heads, head % heads
    i, features = start + tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    is_inside = (i[:, None] < queries) & (features < HEAD_DIM)
    d_rows = tl.load(addresses(d_out, b, h, i[:, None], features), is_inside, 0).to(tl.float32)
    result = tl.load(addresses(out, b, h, i[:, None], features), is_inside, 0).to(tl.float32)
    lost = tl.load(addresses(residual, b, h, i[:, None], features), is_inside, 0).to(tl.float32)
    delta = tl.sum(d_rows * (result + lost * _RESIDUAL_SCALE), 1)

    offsets, is_row = head.to(tl.int64) * queries + i, i < queries
    row_sum = tl.load(row_sum_ptr + offsets, is_row, 1)
    row_max = tl.load(row_max_ptr + offsets, is_row, 0)
    tl.store(rows.row_max + offsets, tl.where(row_sum == 0, 0, row_max), is_row)
    tl.store(rows.log2_sum + offsets, tl.log2(tl.where(row_sum == 0, 1, row_sum)), is_row)
    tl.store(rows.delta + offsets, delta, is_row)

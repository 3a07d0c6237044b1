"""The kernel that writes the attention weights out, for programs that use them elsewhere.

It follows the forward pass, whose row statistics it reads. A program takes one tile of `C.rows`
queries by `C.columns` keys, so it has no loop and no pipeline.
"""

import triton
import triton.language as tl

from compile_attn.lowerings.triton.kernels.arguments import Place
from compile_attn.lowerings.triton.kernels.block_masks import FULL, tile_kind
from compile_attn.lowerings.triton.kernels.forward import LOG2_E
from compile_attn.lowerings.triton.kernels.functions import inside
from compile_attn.lowerings.triton.kernels.memory import (
    addresses,
    load_rows,
    own_square,
    row_offsets,
)


@triton.jit
def write_weights(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    weights: tl.tuple,
    row_max_ptr: tl.tensor,
    row_sum_ptr: tl.tensor,
    call: tl.tuple,
    F: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """One program for each tile. Empty tiles are computed too: the store takes longer anyway."""
    head, row, column = own_square(call, C)
    b, h = head // call.heads, head % call.heads
    at = Place(b, h, row + tl.arange(0, C.rows)[:, None], column + tl.arange(0, C.columns)[None, :])
    queries = load_rows(q, b, h, row, call.queries, C.rows, False, C)
    keys = load_rows(k, b, h // call.group, column, call.keys, C.columns, False, C)
    product = tl.dot(queries, keys.T, input_precision=C.precision)
    offsets = row_offsets(call, b, h, at.i, call.queries)
    row_max = tl.load(row_max_ptr + offsets, at.i < call.queries, 0.0)
    row_sum = tl.load(row_sum_ptr + offsets, at.i < call.queries, 1.0)
    if tile_kind(call, b, h, row, column, F) == FULL:
        scores = F.score(product, F.fetch(at, call, True), at, call, True) * F.gain
        found = _normalised(scores, row_max, row_sum, F) * F.weight(at, call, True)
    else:
        scores = F.score(product, F.fetch(at, call, False), at, call, False)
        found = _normalised(scores, row_max, row_sum, F) * F.weight(at, call, False)
    tl.store(addresses(weights, b, h, at.i, at.j), found, inside(at, call))


@triton.jit
def _normalised(
    scores: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, F: tl.constexpr
) -> tl.tensor:
    shift = tl.where(row_max == float("-inf"), 0.0, row_max)
    divisor = tl.where(row_sum == 0, 1.0, row_sum) if F.empty_rows_are_zero else row_sum
    return tl.exp2((scores - shift) * LOG2_E) * (1 / divisor)

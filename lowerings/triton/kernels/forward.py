"""The portable forward kernel: FlashAttention's online softmax.

Tiles: a program takes `C.rows` queries of one head, and steps through `C.columns` keys at a time.
`tiles.py` has the sizes. It visits the full tiles of the block mask first, with no mask evaluated,
and then the partial ones. Empty tiles are skipped, unless a finite mask covers a whole row.

Warps: 4 or 8, all with the same role.

Pipeline: Triton's own, with `C.stages` stages of K and V, and at most two in partial tiles. From
sm_90 on, aligned 16-bit operands load by TMA.
"""

import math

import triton
import triton.language as tl

from compile_attn._ir import masking
from compile_attn.lowerings.triton.kernels.arguments import Place
from compile_attn.lowerings.triton.kernels.block_masks import (
    EMPTY,
    FULL,
    PARTIAL,
    count_runs,
    run_extent,
)
from compile_attn.lowerings.triton.kernels.functions import inside
from compile_attn.lowerings.triton.kernels.isolation import weigh
from compile_attn.lowerings.triton.kernels.memory import (
    addresses,
    load_rows,
    own_tile,
    pipeline_depth,
    row_offsets,
    store_rows,
)
from compile_attn.lowerings.triton.kernels.rounding import (
    drift_of,
    no_drift,
    rescale_drift,
    residual_of,
    track_drift,
)

LOG2_E = tl.constexpr(math.log2(math.e))
MASKED_ROW = tl.constexpr(masking.MASKED_ROW)


@triton.jit
def forward(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    sink: tl.tuple,
    outs: tl.tuple,
    residual: tl.tuple,
    row_max_ptr: tl.tensor,
    row_sum_ptr: tl.tensor,
    call: tl.tuple,
    F: tl.constexpr,
    C: tl.constexpr,
) -> None:
    attend_block(
        own_queries(call, C), q, k, v, sink, outs, residual, row_max_ptr, row_sum_ptr, call, F, C
    )


@triton.jit
def attend_block(
    own: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    sink: tl.tuple,
    outs: tl.tuple,
    residual: tl.tuple,
    row_max_ptr: tl.tensor,
    row_sum_ptr: tl.tensor,
    call: tl.tuple,
    F: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Compute and store the results of one block of queries. `own` is (b, h, first query)."""
    b, h, start = own
    i = start + tl.arange(0, C.rows)
    queries = load_rows(q, b, h, start, call.queries, C.rows, False, C)
    row_max = tl.full([C.rows], float("-inf"), tl.float32)
    row_sum = tl.zeros([C.rows], tl.float32)
    acc = tl.zeros([C.rows, C.padded_dim_v], tl.float32)

    state = _visit(
        (row_max, row_sum, no_drift(row_sum), acc), queries, k, v, call, own, FULL, True, F, C
    )
    state = (state[0] * F.gain, state[1], state[2], state[3])
    if F.has_sink:
        state = _absorb(state, load_sink(sink, own, call, C), LOG2_E)[0]
    state = _visit(state, queries, k, v, call, own, PARTIAL, True, F, C)
    if F.revisits:
        state = _visit(
            state, queries, k, v, call, own, EMPTY, has_masked_row(state[0], i < call.queries), F, C
        )
    store_results(state, own, outs, residual, row_max_ptr, row_sum_ptr, call, F, C)


@triton.jit
def load_sink(sink: tl.tuple, own: tl.tuple, call: tl.tuple, C: tl.constexpr) -> tl.tensor:
    """The sink of each query in a block, as a column."""
    b, h, start = own
    i = start + tl.arange(0, C.rows)[:, None]
    return tl.load(addresses(sink, b, h, i, b * 0), i < call.queries, 0.0).to(tl.float32)


@triton.jit
def store_results(
    state: tl.tuple,
    own: tl.tuple,
    outs: tl.tuple,
    residual: tl.tuple,
    row_max_ptr: tl.tensor,
    row_sum_ptr: tl.tensor,
    call: tl.tuple,
    F: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Normalise the sums of a block of queries, and store them."""
    row_max, row_sum, drift, acc = state
    b, h, start = own
    i = start + tl.arange(0, C.rows)
    divisor = tl.where(row_sum == 0, 1.0, row_sum) if F.empty_rows_are_zero else row_sum
    acc *= (1 / divisor)[:, None]
    for n in tl.static_range(len(outs)):
        store_rows(outs[n], b, h, start, call.queries, C.head_dim_v, acc)
    if F.keeps_residual:
        share = drift_of(drift, row_sum, F)[:, None]
        lost = residual_of(acc, share, residual.pointer.dtype.element_ty, F)
        store_rows(residual, b, h, start, call.queries, C.head_dim_v, lost)
    tl.store(row_max_ptr + row_offsets(call, b, h, i, call.queries), row_max, i < call.queries)
    tl.store(row_sum_ptr + row_offsets(call, b, h, i, call.queries), row_sum, i < call.queries)


@triton.jit
def own_queries(call: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """This program's batch entry, head and first query. Late queries, with most keys, go first."""
    blocks = tl.cdiv(call.queries, C.rows)
    head, block = own_tile(blocks)
    return head // call.heads, head % call.heads, (blocks - 1 - block) * C.rows


@triton.jit
def has_masked_row(row_max: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """Whether any valid row is fully masked so far."""
    return tl.max(((row_max <= MASKED_ROW) & valid).to(tl.int32), 0) == 1


@triton.jit
def _visit(
    state: tl.tuple,
    queries: tl.tensor,
    k: tl.tuple,
    v: tl.tuple,
    call: tl.tuple,
    own: tl.tuple,
    KIND: tl.constexpr,
    is_needed: tl.tensor,
    F: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """Add all the tiles of one kind."""
    IS_FULL: tl.constexpr = KIND == FULL
    dtype: tl.constexpr = v.dtype if C.descriptors else v.pointer.dtype.element_ty
    row_max, row_sum, drift, acc = state
    b, h, start = own
    i, key_head = start + tl.arange(0, C.rows), h // call.group
    for run in range(count_runs(call, own, KIND, is_needed, False, F)):
        first, stop = run_extent(call, own, KIND, run, False, F)
        for column in tl.range(
            first, stop, C.columns, num_stages=pipeline_depth(C.stages, IS_FULL)
        ):
            j = tl.multiple_of(column, C.columns) + tl.arange(0, C.columns)
            at = Place(b, h, i[:, None], j[None, :], start, column)
            keys = load_rows(k, b, key_head, column, call.keys, C.columns, False, C)
            # The row maxima take the layout of the last load or product before them. That of a
            # load would send every tile of scores through shared memory.
            fetched = F.fetch(at, call, IS_FULL)
            product = tl.dot(queries, keys.T, input_precision=C.precision)
            scores = F.score(product, fetched, at, call, IS_FULL)
            if not IS_FULL:
                scores = tl.where(at.j < call.keys, scores, float("-inf"))
            absorbed, weights = _absorb(
                (row_max, row_sum, drift, acc), scores, LOG2_E * (F.gain if IS_FULL else 1.0)
            )
            row_max, row_sum, drift, acc = absorbed
            weights *= F.weight(at, call, IS_FULL)
            if F.is_weighted and not IS_FULL:
                weights = tl.where(inside(at, call), weights, 0.0)
            drift = track_drift(drift, weights, dtype, F)
            values = load_rows(v, b, key_head, column, call.keys, C.columns, True, C)
            acc = weigh(weights, values, acc, C.isolates and not IS_FULL, C.precision)
    return row_max, row_sum, drift, acc


@triton.jit
def _absorb(state: tl.tuple, scores: tl.tensor, TO_BASE_2: tl.constexpr) -> tl.tuple:
    row_max, row_sum, drift, acc = state
    row_max, row_sum, rescale, weights = softmax_step(row_max, row_sum, scores, TO_BASE_2)
    return (row_max, row_sum, rescale_drift(drift, rescale), acc * rescale[:, None]), weights


@triton.jit
def exponentials(
    row_max: tl.tensor, scores: tl.tensor, tile_max: tl.tensor, TO_BASE_2: tl.constexpr
) -> tl.tuple:
    """The new `row_max`, `rescale` and P. Scaling comes last, since finfo.min would overflow."""
    new_max = tl.maximum(row_max, tile_max)
    shift = tl.where(new_max == float("-inf"), 0.0, new_max)
    rescale = tl.exp2((row_max - shift) * TO_BASE_2)
    return new_max, rescale, tl.exp2((scores - shift[:, None]) * TO_BASE_2)


@triton.jit
def softmax_step(
    row_max: tl.tensor, row_sum: tl.tensor, scores: tl.tensor, TO_BASE_2: tl.constexpr
) -> tl.tuple:
    """One step of the online softmax: the new `row_max` and `row_sum`, `rescale`, and P."""
    new_max, rescale, weights = exponentials(row_max, scores, tl.max(scores, 1), TO_BASE_2)
    return new_max, row_sum * rescale + tl.sum(weights, 1), rescale, weights

"""Kernels that sum P * dP over each row, for a backward pass with no residual.

That is the row's delta without the error of the stored result; see `Result`. It costs two of
backward's matmuls once more.

Tiles, warps and pipeline: those of the kernel that follows, `backward_queries` or
`packed_gqa_backward`, so that both get the same bits.
"""

import triton
import triton.language as tl

from compile_attn.lowerings.triton.kernels import pack_gqa
from compile_attn.lowerings.triton.kernels.arguments import Place
from compile_attn.lowerings.triton.kernels.backward import load_stats, probabilities_of
from compile_attn.lowerings.triton.kernels.block_masks import (
    EMPTY,
    FULL,
    PARTIAL,
    count_runs,
    run_extent,
)
from compile_attn.lowerings.triton.kernels.forward import has_masked_row, own_queries
from compile_attn.lowerings.triton.kernels.functions import tile
from compile_attn.lowerings.triton.kernels.memory import load_rows, pipeline_depth, row_offsets


@triton.jit
def row_deltas(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    d_out: tl.tuple,
    rows: tl.tuple,
    d_log_sum: tl.tensor,
    deltas: tl.tensor,
    call: tl.tuple,
    SLACK: tl.constexpr,
    F: tl.constexpr,
    C: tl.constexpr,
) -> None:
    own = own_queries(call, C)
    b, h, start = own
    i, key_head = start + tl.arange(0, C.rows), h // call.group
    stats = load_stats(rows, Place(b, h, i[:, None], i[:, None]), call, False)
    queries = load_rows(q, b, h, start, call.queries, C.rows, False, C)
    d_rows = load_rows(d_out, b, h, start, call.queries, C.rows, True, C)
    is_fully_masked = has_masked_row(stats[0].reshape(C.rows), i < call.queries)
    sums = (tl.zeros([C.rows], tl.float32), tl.zeros([C.rows], tl.float32))
    for kind in tl.static_range(FULL, (EMPTY if F.revisits else PARTIAL) + 1):
        for run in range(count_runs(call, own, kind, is_fully_masked | (kind != EMPTY), False, F)):
            first, stop = run_extent(call, own, kind, run, False, F)
            for column in tl.range(
                first, stop, C.columns, num_stages=pipeline_depth(C.stages, kind == FULL)
            ):
                j = tl.multiple_of(column, C.columns) + tl.arange(0, C.columns)
                keys = load_rows(k, b, key_head, column, call.keys, C.columns, False, C)
                values = load_rows(v, b, key_head, column, call.keys, C.columns, True, C)
                product = tl.dot(queries, keys.T, input_precision=C.precision)
                d_weighted = tl.dot(d_rows, values.T, input_precision=C.precision)
                at = Place(b, h, i[:, None], j[None, :])
                sums = _add_tile(sums, product, d_weighted, stats, at, call, kind == FULL, F)
    offsets = row_offsets(call, b, h, i, call.queries)
    _store(deltas, sums, rows, d_log_sum, offsets, i < call.queries, SLACK)


@triton.jit
def packed_gqa_deltas(
    q: tl.tuple,
    pools: tl.tuple,
    d_out: tl.tuple,
    rows: tl.tuple,
    d_log_sum: tl.tensor,
    deltas: tl.tensor,
    call: tl.tuple,
    SLACK: tl.constexpr,
    F: tl.constexpr,
    C: tl.constexpr,
) -> None:
    pack, _ = pack_gqa.own_pack(call, 1, C)
    queries, d_rows, stats = pack_gqa.load_for_backward(q, d_out, rows, pack, C)
    sums = (tl.zeros([C.rows], tl.float32), tl.zeros([C.rows], tl.float32))
    empty_runs, stretches = pack_gqa.count_stretches(pack, stats[0], call, F)
    for number in range(stretches):
        first, stop = pack_gqa.stretch(pack.first, number, empty_runs, call, F)
        for column in tl.range(first, stop, C.columns, num_stages=pack_gqa.pipeline_depth(F, C)):
            keys, values = pack_gqa.load_keys(pools, pack, column, call, F, C)
            j = tl.multiple_of(column, C.columns) + tl.arange(0, C.columns)[None, :]
            product = pack_gqa.multiply(queries, keys, C)
            d_weighted = pack_gqa.multiply(d_rows, values, C)
            at = Place(pack.b, pack.h, pack.i, j)
            sums = _add_tile(sums, product, d_weighted, stats, at, call, False, F)
    _store(deltas, sums, rows, d_log_sum, pack.offsets, pack.is_real, SLACK)


@triton.jit
def _add_tile(
    sums: tl.tuple,
    product: tl.tensor,
    d_weighted: tl.tensor,
    stats: tl.tuple,
    at: tl.tuple,
    call: tl.tuple,
    IS_FULL: tl.constexpr,
    F: tl.constexpr,
) -> tl.tuple:
    """Add a tile to `sums`: each row's delta so far, and the sum of its probabilities."""
    probability, factor, d_weighted = probabilities_of(
        product, d_weighted, stats, at, call, IS_FULL, F
    )
    terms = tile(probability * (d_weighted * factor), product, at, call, IS_FULL)
    shares = tile(probability, product, at, call, IS_FULL)
    return sums[0] + tl.sum(terms, 1), sums[1] + tl.sum(shares, 1)


@triton.jit
def _store(
    deltas: tl.tensor,
    sums: tl.tuple,
    rows: tl.tuple,
    d_log_sum: tl.tensor,
    offsets: tl.tensor,
    is_real: tl.tensor,
    SLACK: tl.constexpr,
) -> None:
    """Store the deltas. A row with keys in other calls keeps the one that it was given."""
    delta = sums[0]
    if d_log_sum is not None:
        delta -= tl.load(d_log_sum + offsets, is_real)
    if SLACK < 1:
        delta = tl.where(
            tl.abs(sums[1] - 1) <= SLACK, delta, tl.load(rows.delta + offsets, is_real)
        )
    tl.store(deltas + offsets, delta, is_real)

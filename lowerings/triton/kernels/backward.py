"""The portable backward kernels. Tables aside, they use no atomics, so gradients repeat exactly.

Three kernels recompute the same tiles of `C.rows` queries by `C.columns` keys, and differ in what a
program owns and sums over:

    backward_queries   a block of queries   over the keys      dQ, and reads that ignore the key
    backward_keys      a block of keys      over the queries   dK, dV, and reads by key
    backward_dense     one tile             over the heads     dense biases and tables

Warps: 4 or 8, all with the same role.

Pipeline: Triton's own, with `C.stages` stages of the streamed operands. `tiles.py` has the sizes.
"""

import triton
import triton.language as tl

from compile_attn.lowerings.triton.kernels.arguments import Place
from compile_attn.lowerings.triton.kernels.block_masks import (
    BLOCK,
    EMPTY,
    FULL,
    PARTIAL,
    count_runs,
    run_extent,
    tile_kind,
)
from compile_attn.lowerings.triton.kernels.forward import (
    LOG2_E,
    MASKED_ROW,
    has_masked_row,
    own_queries,
)
from compile_attn.lowerings.triton.kernels.functions import inside, tile
from compile_attn.lowerings.triton.kernels.isolation import weigh
from compile_attn.lowerings.triton.kernels.memory import (
    addresses,
    load_rows,
    own_square,
    own_tile,
    pipeline_depth,
    row_offsets,
    store_rows,
)

SCAN, READERS = tl.constexpr(2048), tl.constexpr(128)


@triton.jit
def find_masked_rows(row_max_ptr: tl.tensor, masked_rows: tl.tensor, queries: tl.tensor) -> None:
    """For each head, the queries from the first block with a fully masked row to the last row."""
    head = tl.program_id(0).to(tl.int64)
    lowest, highest = tl.zeros([SCAN], tl.int32) + queries, tl.zeros([SCAN], tl.int32)
    for first in range(0, queries, SCAN):
        i = first + tl.arange(0, SCAN)
        is_fully_masked = tl.load(row_max_ptr + head * queries + i, i < queries, 0.0) <= MASKED_ROW
        lowest = tl.where(is_fully_masked, tl.minimum(lowest, i // BLOCK * BLOCK), lowest)
        highest = tl.where(is_fully_masked, i + 1, highest)
    tl.store(masked_rows + 2 * head, tl.min(lowest))
    tl.store(masked_rows + 2 * head + 1, tl.max(highest))


@triton.jit
def probabilities_of(
    product: tl.tensor,
    d_weighted: tl.tensor,
    stats: tl.tuple,
    at: tl.tuple,
    call: tl.tuple,
    IS_FULL: tl.constexpr,
    F: tl.constexpr,
) -> tl.tuple:
    """Recompute a tile: its probabilities, the factor after them, and their product's gradient."""
    scores = F.score(product, F.fetch(at, call, IS_FULL), at, call, IS_FULL)
    scores *= F.gain if IS_FULL else 1.0
    return probabilities_from(scores, d_weighted, stats, at, call, IS_FULL, F)


@triton.jit
def probabilities_from(
    scores: tl.tensor,
    d_weighted: tl.tensor,
    stats: tl.tuple,
    at: tl.tuple,
    call: tl.tuple,
    IS_FULL: tl.constexpr,
    F: tl.constexpr,
) -> tl.tuple:
    probability = tl.exp2(tl.fma(scores - stats[0], LOG2_E, -stats[1]))
    if F.returns_weights:
        d_weighted += F.d_returned(at, call, IS_FULL)
    if F.isolates and not IS_FULL:  # A NaN in the row's statistics, or in a value, stops here.
        probability = tl.where(scores == float("-inf"), 0.0, probability)
        d_weighted = tl.where(scores == float("-inf"), 0.0, d_weighted)
    return probability, F.weight(at, call, IS_FULL), d_weighted


@triton.jit
def differentiate(
    product: tl.tensor,
    d_weighted: tl.tensor,
    stats: tl.tuple,
    at: tl.tuple,
    call: tl.tuple,
    IS_FULL: tl.constexpr,
    F: tl.constexpr,
) -> tl.tuple:
    """A tile's P and gradients. dS = P * (dP - delta), and `F.gradients` carries that on.

    So a soft cap's derivative, like any other, is in the generated function.
    """
    probability, factor, d_weighted = probabilities_of(
        product, d_weighted, stats, at, call, IS_FULL, F
    )
    d_score = probability * (d_weighted * factor - stats[2])
    gradients = F.gradients(product, d_score, probability * d_weighted, at, call, IS_FULL)
    return tile(probability * factor, product, at, call, IS_FULL), gradients


@triton.jit
def load_stats(rows: tl.tuple, at: tl.tuple, call: tl.tuple, IS_FULL: tl.constexpr) -> tl.tuple:
    offsets = row_offsets(call, at.b, at.h, at.i, call.queries)
    stats = ()
    for n in tl.static_range(3):
        if IS_FULL:
            stats += (tl.load(rows[n] + offsets),)
        else:
            stats += (tl.load(rows[n] + offsets, at.i < call.queries, 0.0),)
    return stats


@triton.jit
def _zero_sums(COUNT: tl.constexpr, LENGTH: tl.constexpr) -> tl.tuple:
    sums = ()
    for _ in tl.static_range(COUNT):
        sums += (tl.zeros([LENGTH], tl.float32),)
    return sums


@triton.jit
def _add_sums(sums: tl.tuple, tiles: tl.tuple) -> tl.tuple:
    added = ()
    for n in tl.static_range(len(sums)):
        added += (sums[n] + tl.sum(tiles[n], 1),)
    return added


@triton.jit
def _store_sums(targets: tl.tuple, sums: tl.tuple, offsets: tl.tensor, valid: tl.tensor) -> None:
    for n in tl.static_range(len(sums)):
        tl.store(targets[n] + offsets, sums[n], valid)


@triton.jit
def backward_queries(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    d_out: tl.tuple,
    rows: tl.tuple,
    d_q: tl.tuple,
    d_reads: tl.tuple,
    call: tl.tuple,
    F: tl.constexpr,
    C: tl.constexpr,
) -> None:
    sum_along_keys(own_queries(call, C), q, k, v, d_out, rows, d_q, d_reads, call, F, C)


@triton.jit
def sum_along_keys(
    own: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    d_out: tl.tuple,
    rows: tl.tuple,
    d_q: tl.tuple,
    d_reads: tl.tuple,
    call: tl.tuple,
    F: tl.constexpr,
    C: tl.constexpr,
) -> None:
    b, h, start = own
    i = start + tl.arange(0, C.rows)
    stats = load_stats(rows, Place(b, h, i[:, None], i[:, None]), call, False)
    fixed = (
        load_rows(q, b, h, start, call.queries, C.rows, False, C),
        load_rows(d_out, b, h, start, call.queries, C.rows, True, C),
        stats,
    )
    acc, sums = tl.zeros([C.rows, C.padded_dim], tl.float32), _zero_sums(len(d_reads), C.rows)

    acc, sums = _along_keys(acc, sums, fixed, k, v, call, own, FULL, True, F, C)
    acc, sums = _along_keys(acc, sums, fixed, k, v, call, own, PARTIAL, True, F, C)
    if F.revisits:
        is_fully_masked = has_masked_row(stats[0].reshape(C.rows), i < call.queries)
        acc, sums = _along_keys(acc, sums, fixed, k, v, call, own, EMPTY, is_fully_masked, F, C)

    store_rows(d_q, b, h, start, call.queries, C.head_dim, acc)
    _store_sums(d_reads, sums, row_offsets(call, b, h, i, call.queries), i < call.queries)


@triton.jit
def _along_keys(
    acc: tl.tensor,
    sums: tl.tuple,
    fixed: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    call: tl.tuple,
    own: tl.tuple,
    KIND: tl.constexpr,
    is_needed: tl.tensor,
    F: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    queries, d_rows, stats = fixed
    b, h, start = own
    IS_FULL: tl.constexpr = KIND == FULL
    i, key_head = start + tl.arange(0, C.rows), h // call.group
    for run in range(count_runs(call, own, KIND, is_needed, False, F)):
        first, stop = run_extent(call, own, KIND, run, False, F)
        for column in tl.range(
            first, stop, C.columns, num_stages=pipeline_depth(C.stages, IS_FULL)
        ):
            j = tl.multiple_of(column, C.columns) + tl.arange(0, C.columns)
            keys = load_rows(k, b, key_head, column, call.keys, C.columns, False, C)
            values = load_rows(v, b, key_head, column, call.keys, C.columns, True, C)
            product = tl.dot(queries, keys.T, input_precision=C.precision)
            d_weighted = tl.dot(d_rows, values.T, input_precision=C.precision)
            at = Place(b, h, i[:, None], j[None, :], start, column)
            gradients = differentiate(product, d_weighted, stats, at, call, IS_FULL, F)[1]
            acc = weigh(gradients[0], keys, acc, C.isolates and not IS_FULL, C.precision)
            sums = _add_sums(sums, gradients[1])
    return acc, sums


@triton.jit
def backward_keys(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    d_out: tl.tuple,
    rows: tl.tuple,
    d_k: tl.tuple,
    d_v: tl.tuple,
    d_reads: tl.tuple,
    masked_rows: tl.tensor,
    call: tl.tuple,
    F: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """dK and dV. One may be None, and the compiler then drops the matmuls that lead to it."""
    head, block = own_tile(tl.cdiv(call.keys, C.columns))
    key_heads = call.heads // call.group
    own = (head // key_heads, head % key_heads, block * C.columns)
    sum_along_queries(own, q, k, v, d_out, rows, d_k, d_v, d_reads, masked_rows, call, F, C)


@triton.jit
def sum_along_queries(
    own: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    d_out: tl.tuple,
    rows: tl.tuple,
    d_k: tl.tuple,
    d_v: tl.tuple,
    d_reads: tl.tuple,
    masked_rows: tl.tensor,
    call: tl.tuple,
    F: tl.constexpr,
    C: tl.constexpr,
) -> None:
    b, key_head, start = own
    j = start + tl.arange(0, C.columns)
    fixed = (
        load_rows(k, b, key_head, start, call.keys, C.columns, False, C),
        load_rows(v, b, key_head, start, call.keys, C.columns, True, C),
    )
    accs = (
        tl.zeros([C.columns, C.padded_dim], tl.float32),
        tl.zeros([C.columns, C.padded_dim_v], tl.float32),
    )
    for member in range(call.group):
        h = key_head * call.group + member
        sums = _zero_sums(len(d_reads), C.columns)
        for kind in tl.static_range(FULL, (EMPTY if F.revisits else PARTIAL) + 1):
            accs, sums = _along_queries(
                accs, sums, fixed, q, d_out, rows, masked_rows, call, (b, h, start), kind, F, C
            )
        _store_sums(d_reads, sums, row_offsets(call, b, h, j, call.keys), j < call.keys)
    if d_k is not None:
        store_rows(d_k, b, key_head, start, call.keys, C.head_dim, accs[0])
    if d_v is not None:
        store_rows(d_v, b, key_head, start, call.keys, C.head_dim_v, accs[1])


@triton.jit
def _along_queries(
    accs: tl.tuple,
    sums: tl.tuple,
    fixed: tl.tuple,
    q: tl.tuple,
    d_out: tl.tuple,
    rows: tl.tuple,
    masked_rows: tl.tensor,
    call: tl.tuple,
    own: tl.tuple,
    KIND: tl.constexpr,
    F: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """Tiles are transposed here: keys down, queries across."""
    keys, values = fixed
    b, h, start = own
    IS_FULL: tl.constexpr = KIND == FULL
    k_acc, v_acc = accs
    j = start + tl.arange(0, C.columns)
    lowest, highest = 0, call.queries
    if KIND == EMPTY:
        lowest = tl.load(masked_rows + row_offsets(call, b, h, 0, 2))
        highest = tl.load(masked_rows + row_offsets(call, b, h, 1, 2))
    for run in range(count_runs(call, own, KIND, lowest < highest, True, F)):
        first, stop = run_extent(call, own, KIND, run, True, F)
        first, stop = tl.maximum(first, lowest), tl.minimum(stop, highest)
        for row in tl.range(first, stop, C.rows, num_stages=pipeline_depth(C.stages, IS_FULL)):
            i = tl.multiple_of(row, C.rows) + tl.arange(0, C.rows)
            at = Place(b, h, i[None, :], j[:, None], row, start)
            queries = load_rows(q, b, h, row, call.queries, C.rows, False, C)
            d_rows = load_rows(d_out, b, h, row, call.queries, C.rows, True, C)
            stats = load_stats(rows, at, call, IS_FULL)
            if keys.dtype == tl.float32:
                # They must add in the order of the other kernels. Else huge scores would differ,
                # and a key that has all the weight would not cancel its row's delta.
                product = tl.dot(queries, keys.T, input_precision=C.precision).T
                d_weighted = tl.dot(d_rows, values.T, input_precision=C.precision).T
            else:
                product = tl.dot(keys, queries.T, input_precision=C.precision)
                d_weighted = tl.dot(values, d_rows.T, input_precision=C.precision)
            weights, gradients = differentiate(product, d_weighted, stats, at, call, IS_FULL, F)
            v_acc = weigh(weights, d_rows, v_acc, C.isolates and not IS_FULL, C.precision)
            k_acc = weigh(gradients[0], queries, k_acc, C.isolates and not IS_FULL, C.precision)
            sums = _add_sums(sums, gradients[2])
    return (k_acc, v_acc), sums


@triton.jit
def backward_dense(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    d_out: tl.tuple,
    rows: tl.tuple,
    d_read: tl.tuple,
    batch: tl.tensor,
    shared_by: tl.tuple,
    masked_rows: tl.tensor,
    call: tl.tuple,
    WHICH: tl.constexpr,
    COPIES: tl.constexpr,
    F: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """One program for each tile of a read that `shared_by` batch entries and heads share.

    A table's gradient is added up in several COPIES, so that fewer programs meet at one address.
    """
    head, row, column = own_square(call, C)
    own_b, own_h = head // (call.heads // shared_by[1]), head % (call.heads // shared_by[1])
    i, j = row + tl.arange(0, C.rows)[:, None], column + tl.arange(0, C.columns)[None, :]
    acc = tl.zeros([C.rows, C.columns], tl.float32)
    first_b = own_b * shared_by[0]
    readers = tl.minimum(shared_by[0], batch - first_b) * shared_by[1]
    if F.is_masked:  # All or none, since a branch in the loop would stop Triton's pipeline.
        needed = tl.zeros([READERS], tl.int32)
        for first in range(0, readers, READERS):
            some = tl.minimum(first + tl.arange(0, READERS), readers - 1)
            b, h = first_b + some // shared_by[1], own_h + some % shared_by[1]
            needed |= tl.where(tile_kind(call, b, h, row, column, F) == EMPTY, 0, 1)
            if F.revisits:
                needed |= (row < tl.load(masked_rows + row_offsets(call, b, h, 1, 2))).to(tl.int32)
        readers *= tl.max(needed)
    for reader in range(readers):
        at = Place(
            first_b + reader // shared_by[1], own_h + reader % shared_by[1], i, j, row, column
        )
        acc += _dense_tile(q, k, v, d_out, rows, call, at, F, C)[WHICH]
    store_dense(d_read, acc, Place(own_b, own_h, i, j), call, WHICH, COPIES, F)


@triton.jit
def store_dense(
    d_read: tl.tuple,
    acc: tl.tensor,
    own: tl.tuple,
    call: tl.tuple,
    WHICH: tl.constexpr,
    COPIES: tl.constexpr,
    F: tl.constexpr,
) -> None:
    """Store one tile of a dense read's gradient, or add it to a table's."""
    if COPIES:
        indices = F.table_indices(own, call, False)[WHICH]
        offsets = (own.i % COPIES + own.j * 0).to(tl.int64) * d_read.strides[0]
        for dim in tl.static_range(len(indices)):
            offsets += indices[dim].to(tl.int64) * d_read.strides[dim + 1]
        tl.atomic_add(d_read.pointer + offsets, acc, inside(own, call) & (acc != 0), "relaxed")
    else:
        tl.store(addresses(d_read, own.b, own.h, own.i, own.j), acc, inside(own, call))


@triton.jit
def _dense_tile(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    d_out: tl.tuple,
    rows: tl.tuple,
    call: tl.tuple,
    at: tl.tuple,
    F: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    row, column = at.first_i, at.first_j
    queries = load_rows(q, at.b, at.h, row, call.queries, C.rows, False, C)
    d_rows = load_rows(d_out, at.b, at.h, row, call.queries, C.rows, True, C)
    keys = load_rows(k, at.b, at.h // call.group, column, call.keys, C.columns, False, C)
    values = load_rows(v, at.b, at.h // call.group, column, call.keys, C.columns, True, C)
    product = tl.dot(queries, keys.T, input_precision=C.precision)
    d_weighted = tl.dot(d_rows, values.T, input_precision=C.precision)
    stats = load_stats(rows, at, call, False)
    return differentiate(product, d_weighted, stats, at, call, False, F)[1][3]

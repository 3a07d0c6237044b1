"""The kernels for short sequences, whose keys all fit in one tile. Memory bounds them.

Tiles: `C.rows` queries of one head, by all keys. A program takes the same tile of several batch
entries in turn. So it loads once what those share, such as a table of biases, and sums its gradient
in registers. Under a mask for each window of an image, they are that window of several images.

Backward is one launch: a tile has whole rows, and so its own exact delta.

Warps: 4 or 8, all with the same role.

Pipeline: Triton's own, with `C.stages` batch entries in flight.
"""

import triton
import triton.language as tl

from compile_attn.lowerings.triton.kernels.arguments import Place
from compile_attn.lowerings.triton.kernels.backward import probabilities_from, store_dense
from compile_attn.lowerings.triton.kernels.forward import (
    LOG2_E,
    load_sink,
    softmax_step,
    store_results,
)
from compile_attn.lowerings.triton.kernels.functions import inside, tile
from compile_attn.lowerings.triton.kernels.memory import load_rows, row_offsets, store_rows
from compile_attn.lowerings.triton.kernels.preprocess import statistics_of
from compile_attn.lowerings.triton.kernels.rounding import no_drift, track_drift


@triton.jit
def short_forward(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    sink: tl.tuple,
    outs: tl.tuple,
    residual: tl.tuple,
    row_max_ptr: tl.tensor,
    row_sum_ptr: tl.tensor,
    batch: tl.tensor,
    in_part: tl.tensor,
    call: tl.tuple,
    F: tl.constexpr,
    C: tl.constexpr,
) -> None:
    first, entries = _first_tile(batch, in_part, call, F, C)
    shared = F.fetch(first, call, False)
    for entry in tl.range(entries, num_stages=C.stages):
        b = first.b + entry * F.batch_period
        at, own = _in_entry(first, b), (b, first.h, first.first_i)
        queries, keys, values = _load_operands(q, k, v, own, call, C)
        scores = _scores(queries, keys, shared, at, call, F, C)[1]
        row_max = tl.full([C.rows], float("-inf"), tl.float32)
        row_sum = tl.zeros([C.rows], tl.float32)
        if F.has_sink:
            logit = load_sink(sink, own, call, C)
            row_max, row_sum, _, _ = softmax_step(row_max, row_sum, logit, LOG2_E)
        row_max, row_sum, _, weights = softmax_step(row_max, row_sum, scores, LOG2_E)
        if F.is_weighted:
            weights = tl.where(inside(at, call), weights * F.weight(at, call, False), 0.0)
        drift = track_drift(no_drift(row_sum), weights, values.dtype, F)
        acc = tl.dot(weights.to(values.dtype), values)
        state = (row_max, row_sum, drift, acc)
        store_results(state, own, outs, residual, row_max_ptr, row_sum_ptr, call, F, C)


@triton.jit
def short_backward(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    d_out: tl.tuple,
    statistics: tl.tuple,
    d_log_sum: tl.tensor,
    targets: tl.tuple,
    d_reads: tl.tuple,
    d_shared: tl.tuple,
    rows: tl.tuple,
    batch: tl.tensor,
    in_part: tl.tensor,
    call: tl.tuple,
    HAS_LOG2_SUM: tl.constexpr,
    COPIES: tl.constexpr,
    F: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Writes dQ, and dK and dV as one head for each tile of a batch entry.

    `statistics` are the row maxima and sums, or their `log2_sum`. `d_reads` take the gradients of
    the reads by row, and by column for each tile. `d_shared` takes that of the first dense read,
    and `rows` are for kernels that follow; both may be None.
    """
    first, entries = _first_tile(batch, in_part, call, F, C)
    h, start = first.h, first.first_i
    i, j = start + tl.arange(0, C.rows), tl.arange(0, C.columns)
    blocks = tl.cdiv(call.queries, C.rows)
    part = h * blocks + start // C.rows
    shared, shared_sum = F.fetch(first, call, False), tl.zeros([C.rows, C.columns], tl.float32)
    for entry in tl.range(entries, num_stages=C.stages):
        b = first.b + entry * F.batch_period
        at, offsets = _in_entry(first, b), row_offsets(call, b, h, i, call.queries)
        queries, keys, values = _load_operands(q, k, v, (b, h, start), call, C)
        d_rows = load_rows(d_out, b, h, start, call.queries, C.rows, True, C)
        row_max = tl.load(statistics[0] + offsets, i < call.queries, 0.0)
        log2_sum = tl.load(statistics[1] + offsets, i < call.queries, 0.0)
        if not HAS_LOG2_SUM:
            row_max, log2_sum = statistics_of(row_max, log2_sum)
        product, scores = _scores(queries, keys, shared, at, call, F, C)
        stats, d_weighted = (row_max[:, None], log2_sum[:, None]), tl.dot(d_rows, values.T)
        probability, factor, d_weighted = probabilities_from(
            scores, d_weighted, stats, at, call, False, F
        )
        weights = tile(probability * factor, product, at, call, False)
        d_probability = tile(d_weighted * factor, product, at, call, False)
        delta = tl.sum(probability * d_probability, 1)
        if d_log_sum is not None:
            delta -= tl.load(d_log_sum + offsets, i < call.queries, 0.0)
        d_score = probability * (d_probability - delta[:, None])
        gradients = F.gradients(product, d_score, probability * d_weighted, at, call, False)

        d_product = gradients[0].to(keys.dtype)
        store_rows(targets[0], b, h, start, call.queries, C.head_dim, tl.dot(d_product, keys))
        store_rows(targets[1], b, part, 0, call.keys, C.head_dim, tl.dot(d_product.T, queries))
        d_values = tl.dot(weights.to(d_rows.dtype).T, d_rows)
        store_rows(targets[2], b, part, 0, call.keys, C.head_dim_v, d_values)
        for n in tl.static_range(len(gradients[1])):
            tl.store(d_reads[n] + offsets, tl.sum(gradients[1][n], 1), i < call.queries)
        for n in tl.static_range(len(gradients[2])):
            places = (b.to(tl.int64) * call.heads * blocks + part) * call.keys + j
            target = d_reads[len(gradients[1]) + n]
            tl.store(target + places, tl.sum(gradients[2][n], 0), j < call.keys)
        if d_shared is not None:
            shared_sum += gradients[3][0]
        if rows is not None:
            found = (row_max, log2_sum, delta)
            for n in tl.static_range(len(rows)):
                tl.store(rows[n] + offsets, found[n], i < call.queries)
    if d_shared is not None:
        own = _in_entry(first, tl.program_id(0) // blocks // call.heads)
        store_dense(d_shared, shared_sum, own, call, 0, COPIES, F)


@triton.jit
def _first_tile(
    batch: tl.tensor, in_part: tl.tensor, call: tl.tuple, F: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    """The indices of this program's first tile, and how many it has. Late ones may have none."""
    blocks = tl.cdiv(call.queries, C.rows)
    head, start = tl.program_id(0) // blocks, tl.program_id(0) % blocks * C.rows
    i, j = start + tl.arange(0, C.rows)[:, None], tl.arange(0, C.columns)[None, :]
    part = head // call.heads
    b = part // F.batch_period * F.batch_period * in_part + part % F.batch_period
    entries = tl.minimum(in_part, tl.cdiv(batch - b, F.batch_period))
    return Place(tl.minimum(b, batch - 1), head % call.heads, i, j, start, start * 0), entries


@triton.jit
def _in_entry(at: tl.tuple, b: tl.tensor) -> tl.tuple:
    return Place(b, at.h, at.i, at.j, at.first_i, at.first_j)


@triton.jit
def _load_operands(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, own: tl.tuple, call: tl.tuple, C: tl.constexpr
) -> tl.tuple:
    b, h, start = own
    return (
        load_rows(q, b, h, start, call.queries, C.rows, False, C),
        load_rows(k, b, h // call.group, 0, call.keys, C.columns, False, C),
        load_rows(v, b, h // call.group, 0, call.keys, C.columns, True, C),
    )


@triton.jit
def _scores(
    queries: tl.tensor,
    keys: tl.tensor,
    shared: tl.tuple,
    at: tl.tuple,
    call: tl.tuple,
    F: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """A tile's product and its scores. Of each load, the compiler drops the copy that is unused."""
    own, fetched = F.fetch(at, call, False), ()
    for n in tl.static_range(len(own)):
        fetched += (own[n] if F.fetched_by_batch[n] else shared[n],)
    product = tl.dot(queries, keys.T)
    scores = tl.broadcast(F.score(product, fetched, at, call, False), product)[0]
    return product, tl.where(at.j < call.keys, scores, float("-inf"))

"""The consumer warpgroup of the forward kernel: the online softmax for 64 queries.

Each step is two WGMMAs, S = Q K^T and O += P V, with P in registers. There are two loops:

- The *general* one takes a tile of any kind, and waits for each WGMMA while the other consumer
  works. It is short, so that a work tile of few steps fits the instruction cache.
- The *quick* one takes long runs of full tiles. One step's exponentials overlap the next one's S,
  whose scores overlap P V.

The softmax, more than the matmuls, bounds the speed. So unless a work tile `is_exact`:

- One multiply-add scales a score and subtracts `row_max`. That is exact enough only while `row_max`
  is moderate.
- A mask that only selects gives -inf, even if it is finite.
- Any shift will do that lets nothing overflow, and bfloat16 weights have float32's range. So with
  `C.fixes_shift` the quick loop keeps the maxima of the tiles before, and rescales nothing.

At the end the rows are checked for what these short cuts assumed.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait as mma_wait

from compile_attn.lowerings.triton.hopper.kernels import (
    pipelines,
    products,
    selection,
    staging,
    work,
)
from compile_attn.lowerings.triton.hopper.kernels.language import (
    HALF,
    as_operand,
    barrier,
    by_row,
    constant,
    down,
    finish_stores,
    keep_order,
    pinned,
    select_once,
    zeros,
)
from compile_attn.lowerings.triton.kernels.forward import LOG2_E, MASKED_ROW
from compile_attn.lowerings.triton.kernels.memory import row_offsets
from compile_attn.lowerings.triton.kernels.rounding import drift_of, residual_of, rounded

_LARGEST_SHIFT = gl.constexpr(2.0**13)  # In base 2 it is then good to 11 bits after the point.
_LARGEST_SUM = gl.constexpr(2.0**100)


class Block(NamedTuple):
    """What stays the same for all steps of a work tile."""

    work_tile: Any
    turn: Any
    queries: Any
    first_full: Any  # The steps of the full tiles.
    after_full: Any


class Rows(NamedTuple):
    """The state of the online softmax."""

    row_max: Any
    thread_sums: Any  # Four for each row, one in each thread that holds a part of it.
    weighted_sums: Any  # The same, after dropout or another factor,
    rounded_sums: Any  # and as the product takes those weights.
    acc: Any  # In pieces.
    dense_count: Any


@gluon.jit
def half_of(
    shared: gl.tuple, slot: gl.tensor, W: gl.constexpr, PIECES: gl.constexpr, C: gl.constexpr
) -> gl.tuple:
    """The boxes of consumer W's Q, or of the O that replaces it."""
    found = ()
    for n in gl.static_range(PIECES):
        found += (shared.halves.buffers[0].index((2 * slot + W) * C.room + n),)
    return found


@gluon.jit
def consume(
    shared: gl.tuple,
    sinks: gl.tuple,
    residuals: gl.tuple,
    row_max_ptr: gl.tensor,
    row_sum_ptr: gl.tensor,
    least_quick: gl.tensor,
    call: gl.tuple,
    W: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """The loop of consumer `W` over its work tiles. The quick loop takes no fewer steps."""
    turn = constant(0, gl.int32)
    first, dense_count = turn, turn
    work_tile = work.receive_work_tile(shared.work_tiles, turn)
    while work_tile.steps > 0:
        slot = pipelines.receive(shared.halves, turn)
        queries = products.matrices(half_of(shared, slot, W, C.key_pieces, C), C.last_of_keys)
        first_full = first + work_tile.partial_steps
        block = Block(work_tile, turn, queries, first_full, first_full + work_tile.full_steps)
        first_quick, stop = gl.maximum(first_full, first + 1), first + work_tile.steps
        is_optimistic = work_tile.is_exact == 0
        first_quick = gl.where(
            is_optimistic & (stop - first_quick >= least_quick), first_quick, stop
        )

        no_sums = gl.zeros_like(_thread_sums(zeros(C.step)))
        rows = Rows(
            gl.full([HALF], float("-inf"), gl.float32, down(C.step)),
            no_sums,
            no_sums,
            no_sums,
            products.zero_pieces(C.value_pieces, C.last_of_values, C),
            dense_count,
        )
        for step in range(first, first_quick):
            rows = _general_step(rows, step, block, shared, call, W, F, C)
        is_sound = (gl.abs(rows.row_max) < _LARGEST_SHIFT) | (rows.row_max == float("-inf"))
        if first_quick < stop:
            rows, is_sound = _quick_steps(rows, first_quick, stop, block, shared, call, W, F, C)

        i = work_tile.start + W * HALF + gl.arange(0, HALF, down(C.step))
        row_sum = gl.convert_layout(gl.sum(rows.thread_sums, 1), down(C.step))
        row_max, row_sum, factor = _finish(rows.row_max, row_sum, sinks, work_tile, i, call, F)
        if F.kept_gain != 0:
            factor *= F.kept_gain
        if F.revisits:
            is_sound &= row_max > MASKED_ROW
        is_doubted = (is_sound == 0) & (i < call.queries)
        shared.doubts.index(slot).slice(W * HALF, HALF).store(is_doubted.to(gl.int32))
        result = products.scaled_by_row(rows.acc, factor)
        half = half_of(shared, slot, W, C.value_pieces, C)
        if F.keeps_residual:
            corner = (work_tile.b, work_tile.h, work_tile.start + W * HALF)
            _store_residual(residuals[0], corner, half, result, rows, F, C)
        products.write_pieces(products.matrices(half, C.last_of_values), result)
        fence_async_shared()
        pipelines.release(shared.halves, turn)
        offsets = row_offsets(call, work_tile.b, work_tile.h, i, call.queries)
        gl.store(row_max_ptr + offsets, row_max, i < call.queries)
        gl.store(row_sum_ptr + offsets, row_sum, i < call.queries)
        first, dense_count = stop, rows.dense_count
        turn += 1
        work_tile = work.receive_work_tile(shared.work_tiles, turn)


@gluon.jit
def _general_step(
    rows: gl.tuple,
    step: gl.tensor,
    block: gl.tuple,
    shared: gl.tuple,
    call: gl.tuple,
    W: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    product = mma_wait(0, deps=[_multiply(block, shared, step, C)])
    pipelines.release(shared.k, step)
    is_exact, unit = block.work_tile.is_exact, constant(F.gain, gl.float32)
    is_full = (step >= block.first_full) & (step < block.after_full)
    if is_full | ((is_exact == 0) & F.selects):
        scores, dense_count = _scores(
            product, block, step, rows.dense_count, shared, call, True, W, F, C
        )
        if F.selects:
            for _ in range(1 - is_full.to(gl.int32)):  # A loop; see `staging.overhangs`.
                at, by_query, by_key = _state_of(step, block, shared, W, C)
                staged = (by_query, by_key, ())
                is_visible = selection.visible(shared.step_states, step, staged, at, call, F, C)
                scores = select_once(is_visible, scores, constant(float("-inf"), gl.float32))
    else:
        scores, dense_count = _scores(
            product, block, step, rows.dense_count, shared, call, False, W, F, C
        )
        for _ in range(staging.overhangs(shared.step_states, step)):
            is_inside = selection.before(call.keys, shared.step_states, step, C)
            scores = gl.where(is_inside, scores, float("-inf"))
        unit = constant(1.0, gl.float32)

    row_max = gl.maximum(rows.row_max, _row_maxima(scores) * unit)
    shift = gl.where(
        row_max <= gl.where(is_exact != 0, float("-inf"), -_LARGEST_SHIFT), 0.0, row_max
    )
    rate, offset = unit * LOG2_E, shift * -LOG2_E
    for _ in range(is_exact):  # Scaled first, finfo.min would overflow, and not cancel.
        scores = pinned(scores * unit) - shift[:, None]
        rate, offset = constant(LOG2_E, gl.float32), gl.zeros_like(offset)
    rows = _rescaled(rows, row_max, shift, dense_count, F, C)
    exponents = gl.fma(scores, rate, offset[:, None])
    rows, weights = _add_values(rows, exponents, step, block, shared, call, W, F, C)
    return _settled(rows, weights, step, shared)


@gluon.jit
def _quick_steps(
    rows: gl.tuple,
    first: gl.tensor,
    stop: gl.tensor,
    block: gl.tuple,
    shared: gl.tuple,
    call: gl.tuple,
    W: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """Take these full tiles. Also say for each row whether the short cuts held."""
    is_sound = gl.abs(rows.row_max) < _LARGEST_SHIFT
    product = mma_wait(0, deps=[_multiply(block, shared, first, C)])
    pipelines.release(shared.k, first)
    rows, exponents = _quick_exponents(rows, None, product, first, block, shared, call, W, F, C)
    for step in range(first + 1, stop):
        upcoming = _multiply(block, shared, step, C)
        keep_order()
        rows, weights = _add_values(rows, exponents, step - 1, block, shared, call, W, F, C)
        upcoming = mma_wait(C.value_pieces, deps=[upcoming])
        pipelines.release(shared.k, step)
        rows, exponents = _quick_exponents(
            rows, weights, upcoming, step, block, shared, call, W, F, C
        )
    rows, last = _add_values(rows, exponents, stop - 1, block, shared, call, W, F, C)
    largest = gl.convert_layout(gl.max(rows.thread_sums, 1), down(C.step))
    is_sound &= (rows.row_max < _LARGEST_SHIFT) & (largest < _LARGEST_SUM)
    rows = _settled(rows, last, stop - 1, shared)
    if C.fixes_shift:
        for n in gl.static_range(len(rows.acc)):
            largest = gl.convert_layout(gl.max(gl.abs(rows.acc[n]), 1), down(C.step))
            is_sound &= largest < float("inf")
    return rows, is_sound


@gluon.jit
def _quick_exponents(
    rows: gl.tuple,
    weights: gl.tensor,
    product: gl.tensor,
    step: gl.tensor,
    block: gl.tuple,
    shared: gl.tuple,
    call: gl.tuple,
    W: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """A full tile's exponents in base 2, while the `weights` of the step before meet its V."""
    scores, dense_count = _scores(
        product, block, step, rows.dense_count, shared, call, True, W, F, C
    )
    row_max = rows.row_max
    if C.fixes_shift:
        exponents = pinned(gl.fma(scores, F.gain * LOG2_E, (row_max * -LOG2_E)[:, None]))
    else:
        row_max = pinned(gl.maximum(row_max, _row_maxima(scores) * F.gain))
    if weights is not None:
        keep_order()
        rows = _settled(rows, weights, step - 1, shared)
    if C.fixes_shift:
        rows = Rows(row_max, rows[1], rows[2], rows[3], rows.acc, dense_count)
    else:
        exponents = gl.fma(scores, F.gain * LOG2_E, (row_max * -LOG2_E)[:, None])
        rows = _rescaled(rows, row_max, _shift(row_max), dense_count, F, C)
    return rows, exponents


@gluon.jit
def _rescaled(
    rows: gl.tuple,
    row_max: gl.tensor,
    shift: gl.tensor,
    dense_count: gl.tensor,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    rescale = gl.exp2((rows.row_max - shift) * LOG2_E)
    sums = (rows.thread_sums, rows.weighted_sums, rows.rounded_sums)
    sums, acc = products.scaled_by_row(sums, rescale), products.scaled_by_row(rows.acc, rescale)
    return Rows(row_max, sums[0], sums[1 if F.is_weighted else 0], sums[2], acc, dense_count)


@gluon.jit
def _multiply(block: gl.tuple, shared: gl.tuple, step: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Start S = Q K^T."""
    keys = pipelines.boxes(shared.k, pipelines.receive(shared.k, step))
    return products.multiply_rows(block.queries, products.matrices(keys, C.last_of_keys))


@gluon.jit
def _add_values(
    rows: gl.tuple,
    exponents: gl.tensor,
    step: gl.tensor,
    block: gl.tuple,
    shared: gl.tuple,
    call: gl.tuple,
    W: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """Start O += P V. It returns P too, which must stay alive until `_settled`."""
    weights = gl.exp2(pinned(exponents))
    thread_sums = rows.thread_sums + _thread_sums(weights)
    if F.is_weighted:
        at, by_query, by_key = _state_of(step, block, shared, W, C)
        if F.kept_gain != 0:  # That comes at the end.
            is_kept = F.kept((by_query, by_key, ()), at, call, False)
            weights = select_once(is_kept, weights, constant(0.0, gl.float32))
        else:
            weights *= F.weight((by_query, by_key, ()), at, call, False)
            for _ in range(staging.overhangs(shared.step_states, step)):
                is_inside = selection.before(call.keys, shared.step_states, step, C)
                weights = gl.where(is_inside, weights, 0.0)
    weighted_sums, rounded_sums = thread_sums, thread_sums
    if F.keeps_residual:
        if F.is_weighted:
            weighted_sums = rows.weighted_sums + _thread_sums(weights)
        as_multiplied = rounded(weights, block.queries[0].dtype, F)
        rounded_sums = rows.rounded_sums + _thread_sums(as_multiplied)
    weights = as_operand(weights, block.queries[0].dtype, C.width)
    values = pipelines.boxes(shared.v, pipelines.receive(shared.v, step))
    acc = products.accumulate(rows.acc, weights, products.matrices(values, C.last_of_values))
    return Rows(
        rows.row_max, thread_sums, weighted_sums, rounded_sums, acc, rows.dense_count
    ), weights


@gluon.jit
def _settled(rows: gl.tuple, weights: gl.tensor, step: gl.tensor, shared: gl.tuple) -> gl.tuple:
    """Wait for a step's P V."""
    acc = products.finished(rows.acc, weights, 0)
    pipelines.release(shared.v, step)
    return Rows(rows[0], rows[1], rows[2], rows[3], acc, rows.dense_count)


@gluon.jit
def _state_of(
    step: gl.tensor, block: gl.tuple, shared: gl.tuple, W: gl.constexpr, C: gl.constexpr
) -> gl.tuple:
    return staging.read_step_state(
        shared.step_states, step, block.turn, block.work_tile, W, False, C
    )


@gluon.jit
def _scores(
    product: gl.tensor,
    block: gl.tuple,
    step: gl.tensor,
    dense_count: gl.tensor,
    shared: gl.tuple,
    call: gl.tuple,
    IS_FULL: gl.constexpr,
    W: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    at, by_query, by_key = _state_of(step, block, shared, W, C)
    dense, dense_count = staging.read_dense(shared.dense, dense_count, IS_FULL, W, False, F, C)
    scores = F.score(product, (by_query, by_key, dense), at, call, IS_FULL)
    return gl.broadcast(scores, product)[0], dense_count


@gluon.jit
def _shift(row_max: gl.tensor) -> gl.tensor:
    return gl.where(row_max == float("-inf"), 0.0, row_max)


@gluon.jit
def _by_thread(x: gl.tensor) -> gl.tensor:
    """An accumulator as [rows, registers, the four threads of a row, two neighbours]."""
    return x.reshape([HALF, x.shape[1] // 8, 4, 2])


@gluon.jit
def _thread_sums(x: gl.tensor) -> gl.tensor:
    return gl.sum(gl.sum(_by_thread(x), 1), 2)


@gluon.jit
def _row_maxima(x: gl.tensor) -> gl.tensor:
    """The maximum of each row, in two chains, since each comparison waits for the one before."""
    return gl.convert_layout(gl.max(gl.max(gl.max(_by_thread(x), 1), 2), 1), down(x.shape[1]))


@gluon.jit
def _finish(
    row_max: gl.tensor,
    row_sum: gl.tensor,
    sinks: gl.tuple,
    work_tile: gl.tuple,
    i: gl.tensor,
    call: gl.tuple,
    F: gl.constexpr,
) -> gl.tuple:
    """The rows' maxima and sums with the sink, and the factor that normalises their results."""
    rescale = 1.0
    if F.has_sink:
        pointer, strides = sinks[0]
        head = (
            pointer + work_tile.b.to(gl.int64) * strides[0] + work_tile.h.to(gl.int64) * strides[1]
        )
        logit = gl.load(head + i.to(gl.int64) * strides[2], i < call.queries, 0.0).to(gl.float32)
        new_max = gl.maximum(row_max, logit)
        shift = _shift(new_max)
        rescale = gl.exp2((row_max - shift) * LOG2_E)
        row_max, row_sum = new_max, row_sum * rescale + gl.exp2((logit - shift) * LOG2_E)
    divisor = gl.where(row_sum == 0, 1.0, row_sum) if F.empty_rows_are_zero else row_sum
    return row_max, row_sum, rescale / divisor


@gluon.jit
def _store_residual(
    target: gl.tensor,
    corner: gl.tuple,
    half: gl.tuple,
    result: gl.tuple,
    rows: gl.tuple,
    F: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """Store it by TMA, through the buffer that O takes next: there is no room for another."""
    excess = gl.sum(rows.rounded_sums - rows.weighted_sums, 1)
    mass = gl.sum(rows.weighted_sums, 1)
    drift, pieces = drift_of((excess, mass), mass, F), products.matrices(half, C.last_of_values)
    for n in gl.static_range(len(result)):
        pieces[n].store(residual_of(result[n], by_row(drift, result[n]), target.dtype, F))
    fence_async_shared()
    finish_stores()  # If this work tile is recomputed, its first residual must not land last.
    barrier()
    pipelines.store_pieces(target, corner, half)
    tma.store_wait(0)
    barrier()

"""The consumer warpgroup of the forward kernel: the online softmax for 64 queries.

Each step is two WGMMAs, S = Q K^T and O += P V, with P in registers. They are pipelined within the
warpgroup: one step's exponentials overlap the next one's S, whose scores overlap P V.

The softmax, more than the matmuls, bounds the speed, so full tiles take short cuts:

- One multiply-add scales a score and subtracts `row_max`. That is exact enough only while `row_max`
  is moderate.
- Any shift will do that lets nothing overflow, and bfloat16 weights have float32's range. So with
  `C.fixes_shift` the rows keep the maxima of the tiles before, and nothing is rescaled.

At the end the rows are checked for what the short cuts assumed.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma as mma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait as mma_wait

from compile_attn.lowerings.triton.hopper.kernels import pipelines, staging, work
from compile_attn.lowerings.triton.hopper.kernels.language import (
    HALF,
    aligned,
    as_operand,
    constant,
    down,
    for_storing,
    keep_order,
    matrix,
    pinned,
    zeros,
)
from compile_attn.lowerings.triton.kernels.forward import LOG2_E, MASKED_ROW
from compile_attn.lowerings.triton.kernels.memory import addresses, row_offsets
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
    """The state of the online softmax. The P of tile `step` is not yet taken from `exponents`."""

    exponents: Any  # In base 2.
    row_max: Any
    thread_sums: Any  # Four for each row, one in each thread that holds a part of it.
    weighted_sums: Any  # The same, after dropout or another factor,
    rounded_sums: Any  # and as the product takes those weights.
    acc: Any
    step: Any
    dense_count: Any


@gluon.jit
def consume(
    shared: gl.tuple,
    sinks: gl.tuple,
    residuals: gl.tuple,
    row_max_ptr: gl.tensor,
    row_sum_ptr: gl.tensor,
    call: gl.tuple,
    W: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """The loop of consumer `W` over its work tiles."""
    turn = constant(0, gl.int32)
    step, dense_count = turn, turn
    work_tile = work.receive_work_tile(shared.work_tiles, turn)
    while work_tile.steps > 0:
        slot = pipelines.receive(shared.halves, turn)
        queries = matrix(shared.halves.buffers[0].index(2 * slot + W))
        first_full = step + work_tile.partial_steps
        block = Block(work_tile, turn, queries, first_full, first_full + work_tile.full_steps)
        exact_steps = gl.where(
            work_tile.is_exact != 0, work_tile.steps, gl.maximum(work_tile.partial_steps, 1)
        )

        rows = _begin(block, step, dense_count, shared, call, W, F, C)
        for _ in range(1, exact_steps):
            rows = _advance(rows, block, shared, call, False, W, F, C)
        is_moderate = gl.abs(rows.row_max) < _LARGEST_SHIFT
        for _ in range(exact_steps, work_tile.steps):
            rows = _advance(rows, block, shared, call, True, W, F, C)
        sums, weights, acc = _add_values(rows, block, shared, call, W, F, C)
        thread_sums, weighted_sums, rounded_sums = sums

        i = work_tile.start + W * HALF + gl.arange(0, HALF, down(C.step))
        row_sum = gl.convert_layout(gl.sum(thread_sums, 1), down(C.step))
        is_moderate &= (rows.row_max < _LARGEST_SHIFT) & (row_sum < _LARGEST_SUM)
        row_max, row_sum, factor = _finish(rows.row_max, row_sum, sinks, work_tile, i, call, F)
        offsets = row_offsets(call, work_tile.b, work_tile.h, i, call.queries)
        gl.store(row_max_ptr + offsets, row_max, i < call.queries)
        gl.store(row_sum_ptr + offsets, row_sum, i < call.queries)
        acc, weights = mma_wait(0, deps=[acc, weights])
        pipelines.release(shared.v, rows.step)

        if C.fixes_shift:
            is_moderate &= gl.convert_layout(gl.max(gl.abs(acc), 1), down(C.step)) < float("inf")
        is_doubted = (is_moderate == 0) & (exact_steps < work_tile.steps)
        if F.revisits:
            is_doubted |= row_max <= MASKED_ROW
        shared.doubts.index(slot).slice(W * HALF, HALF).store(
            (is_doubted & (i < call.queries)).to(gl.int32)
        )
        factor = gl.convert_layout(factor, down(C.head_dim))
        result = acc * factor[:, None]
        queries.store(result.to(queries.dtype))
        fence_async_shared()
        pipelines.release(shared.halves, turn)
        if F.keeps_residual:
            excess, mass = gl.sum(rounded_sums - weighted_sums, 1), gl.sum(weighted_sums, 1)
            drift = gl.convert_layout(drift_of((excess, mass), mass, F), down(C.head_dim))
            lost = residual_of(result, drift[:, None], queries.dtype, F)
            _store_half(residuals[0], lost, work_tile, call, W, C)
        step, dense_count = rows.step + 1, rows.dense_count
        turn += 1
        work_tile = work.receive_work_tile(shared.work_tiles, turn)


@gluon.jit
def _begin(
    block: gl.tuple,
    step: gl.tensor,
    dense_count: gl.tensor,
    shared: gl.tuple,
    call: gl.tuple,
    W: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """The first step of a work tile, up to its exponents."""
    product = mma_wait(0, deps=[_multiply(block, shared, step, C)])
    pipelines.release(shared.k, step)
    scores, dense_count = _exact_scores(product, block, step, dense_count, shared, call, W, F, C)
    row_max = _row_maxima(scores)
    thread_sums = gl.zeros_like(_thread_sums(scores))
    exponents = _exact_exponents(scores, row_max)
    return Rows(
        exponents,
        row_max,
        thread_sums,
        thread_sums,
        thread_sums,
        zeros(C.head_dim),
        step,
        dense_count,
    )


@gluon.jit
def _advance(
    rows: gl.tuple,
    block: gl.tuple,
    shared: gl.tuple,
    call: gl.tuple,
    IS_QUICK: gl.constexpr,
    W: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """Finish one step, and take the next up to its exponents. IS_QUICK takes the short cuts."""
    step, row_max = rows.step + 1, rows.row_max
    product = _multiply(block, shared, step, C)
    keep_order()
    sums, weights, acc = _add_values(rows, block, shared, call, W, F, C)
    thread_sums, weighted_sums, rounded_sums = sums
    product = mma_wait(1, deps=[product])
    pipelines.release(shared.k, step)

    RESCALES: gl.constexpr = not (IS_QUICK and C.fixes_shift)
    if IS_QUICK:
        scores, dense_count = _scores(
            product, block, step, rows.dense_count, shared, call, True, W, F, C
        )
    else:
        scores, dense_count = _exact_scores(
            product, block, step, rows.dense_count, shared, call, W, F, C
        )
    if RESCALES:
        row_max = pinned(gl.maximum(row_max, _row_maxima(scores) * (F.gain if IS_QUICK else 1.0)))
    else:
        exponents = pinned(_quick_exponents(scores, row_max, F))
    keep_order()
    acc, weights = mma_wait(0, deps=[acc, weights])
    pipelines.release(shared.v, rows.step)

    if RESCALES:
        exponents = (
            _quick_exponents(scores, row_max, F) if IS_QUICK else _exact_exponents(scores, row_max)
        )
        rescale = gl.exp2((rows.row_max - _shift(row_max)) * LOG2_E)
        rescale_sums = gl.convert_layout(rescale, gl.SliceLayout(1, thread_sums.type.layout))[
            :, None
        ]
        thread_sums, rounded_sums = thread_sums * rescale_sums, rounded_sums * rescale_sums
        weighted_sums = weighted_sums * rescale_sums if F.is_weighted else thread_sums
        acc *= gl.convert_layout(rescale, down(C.head_dim))[:, None]
    return Rows(
        exponents, row_max, thread_sums, weighted_sums, rounded_sums, acc, step, dense_count
    )


@gluon.jit
def _multiply(block: gl.tuple, shared: gl.tuple, step: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Start S = Q K^T."""
    keys = matrix(shared.k.buffers[0].index(pipelines.receive(shared.k, step)))
    return mma(block.queries, keys.permute((1, 0)), zeros(C.step), use_acc=False, is_async=True)


@gluon.jit
def _add_values(
    rows: gl.tuple,
    block: gl.tuple,
    shared: gl.tuple,
    call: gl.tuple,
    W: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """Start O += P V. It returns P too, which must stay alive until the WGMMA ends."""
    weights = gl.exp2(pinned(rows.exponents))
    thread_sums = rows.thread_sums + _thread_sums(weights)
    if F.is_weighted:
        at, by_query, by_key = staging.read_step_state(
            shared.step_states, rows.step, block.turn, block.work_tile, W, False, C
        )
        weights *= F.weight((by_query, by_key, ()), at, call, False)
        for _ in range(staging.overhangs(shared.step_states, rows.step)):
            weights = gl.where(
                staging.before(call.keys, shared.step_states, rows.step, C), weights, 0.0
            )
    weighted_sums, rounded_sums = thread_sums, thread_sums
    if F.keeps_residual:
        if F.is_weighted:
            weighted_sums = rows.weighted_sums + _thread_sums(weights)
        as_multiplied = rounded(weights, block.queries.dtype, F)
        rounded_sums = rows.rounded_sums + _thread_sums(as_multiplied)
    weights = as_operand(weights, block.queries.dtype, C.head_dim)
    values = matrix(shared.v.buffers[0].index(pipelines.receive(shared.v, rows.step)))
    acc = mma(weights, values, rows.acc, is_async=True)
    return (thread_sums, weighted_sums, rounded_sums), weights, acc


@gluon.jit
def _exact_scores(
    product: gl.tensor,
    block: gl.tuple,
    step: gl.tensor,
    dense_count: gl.tensor,
    shared: gl.tuple,
    call: gl.tuple,
    W: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """The scores of a step of any kind, fully scaled, and -inf past the last key."""
    if (step >= block.first_full) & (step < block.after_full):
        scores, dense_count = _scores(
            product, block, step, dense_count, shared, call, True, W, F, C
        )
        scores *= F.gain
    else:
        scores, dense_count = _scores(
            product, block, step, dense_count, shared, call, False, W, F, C
        )
        for _ in range(staging.overhangs(shared.step_states, step)):
            scores = gl.where(
                staging.before(call.keys, shared.step_states, step, C), scores, float("-inf")
            )
    return scores, dense_count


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
    at, by_query, by_key = staging.read_step_state(
        shared.step_states, step, block.turn, block.work_tile, W, False, C
    )
    dense, dense_count = staging.read_dense(shared.dense, dense_count, IS_FULL, W, False, F, C)
    scores = F.score(product, (by_query, by_key, dense), at, call, IS_FULL)
    return gl.broadcast(scores, product)[0], dense_count


@gluon.jit
def _exact_exponents(scores: gl.tensor, row_max: gl.tensor) -> gl.tensor:
    """(scores - row_max) in base 2. Scaled first, finfo.min would overflow, and not cancel."""
    return (scores - _shift(row_max)[:, None]) * LOG2_E


@gluon.jit
def _quick_exponents(unmasked_score: gl.tensor, row_max: gl.tensor, F: gl.constexpr) -> gl.tensor:
    return gl.fma(unmasked_score, F.gain * LOG2_E, (row_max * -LOG2_E)[:, None])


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
def _store_half(
    target: gl.tuple,
    half: gl.tensor,
    work_tile: gl.tuple,
    call: gl.tuple,
    W: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """Store a consumer's rows straight from the registers: shared memory has no room for them."""
    LAYOUT: gl.constexpr = for_storing(C.head_dim)
    i = work_tile.start + W * HALF + gl.arange(0, HALF, gl.SliceLayout(1, LAYOUT))[:, None]
    d = gl.arange(0, C.head_dim, gl.SliceLayout(0, LAYOUT))[None, :]
    starts = addresses(target, work_tile.b, work_tile.h, i, work_tile.b * 0)
    is_inside = (i < call.queries) & (d < C.head_dim_v)
    gl.store(aligned(starts, d), gl.convert_layout(half, LAYOUT), is_inside)

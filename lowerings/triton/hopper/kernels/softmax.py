"""A consumer of the forward pass: it takes half a block of queries through the softmax.

The softmax, more than the products, bounds the speed, so full tiles take short cuts:

- One multiply-add scales and shifts a score. That is exact enough only while the shift is moderate.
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

from compile_attn.lowerings.triton.hopper.kernels import rings, staging, work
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
from compile_attn.lowerings.triton.kernels.forward import FAINT_ROW, LOG2_E
from compile_attn.lowerings.triton.kernels.memory import addresses, row_offsets
from compile_attn.lowerings.triton.kernels.rounding import drift_of, remainder_of, rounded

_LARGEST_SHIFT = gl.constexpr(2.0**13)  # In base 2 it is then good to 11 bits after the point.
_LARGEST_SUM = gl.constexpr(2.0**100)


class Block(NamedTuple):
    ticket: Any
    turn: Any
    queries: Any
    first_full: Any  # The steps of the full tiles.
    after_full: Any


class Rows(NamedTuple):
    """The weights of tile `step` are still to be taken from `exponents`, and added."""

    exponents: Any  # In base 2.
    top: Any
    totals: Any  # Four for each row, one in each thread that holds a part of it.
    weighted_totals: Any  # The same, after dropout or another factor,
    rounded_totals: Any  # and as the product takes those weights.
    acc: Any
    step: Any
    dense_count: Any


@gluon.jit
def consume(
    shared: gl.tuple,
    sinks: gl.tuple,
    remainders: gl.tuple,
    row_max: gl.tensor,
    row_sum: gl.tensor,
    call: gl.tuple,
    W: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> None:
    turn = constant(0, gl.int32)
    step, dense_count = turn, turn
    ticket = work.receive_ticket(shared.tickets, turn)
    while ticket.steps > 0:
        slot = rings.receive(shared.halves, turn)
        queries = matrix(shared.halves.buffers[0].index(2 * slot + W))
        first_full = step + ticket.partial_steps
        block = Block(ticket, turn, queries, first_full, first_full + ticket.full_steps)
        exact_steps = gl.where(
            ticket.is_careful != 0, ticket.steps, gl.maximum(ticket.partial_steps, 1)
        )

        rows = _begin(block, step, dense_count, shared, call, W, F, C)
        for _ in range(1, exact_steps):
            rows = _advance(rows, block, shared, call, False, W, F, C)
        is_moderate = gl.abs(rows.top) < _LARGEST_SHIFT
        for _ in range(exact_steps, ticket.steps):
            rows = _advance(rows, block, shared, call, True, W, F, C)
        sums, weights, acc = _add_values(rows, block, shared, call, W, F, C)
        totals, weighted_totals, rounded_totals = sums

        i = ticket.start + W * HALF + gl.arange(0, HALF, down(C.step))
        total = gl.convert_layout(gl.sum(totals, 1), down(C.step))
        is_moderate &= (rows.top < _LARGEST_SHIFT) & (total < _LARGEST_SUM)
        top, total, factor = _finish(rows.top, total, sinks, ticket, i, call, F)
        offsets = row_offsets(call, ticket.b, ticket.h, i, call.queries)
        gl.store(row_max + offsets, top, i < call.queries)
        gl.store(row_sum + offsets, total, i < call.queries)
        acc, weights = mma_wait(0, deps=[acc, weights])
        rings.release(shared.v, rows.step)

        if C.fixes_shift:
            is_moderate &= gl.convert_layout(gl.max(gl.abs(acc), 1), down(C.step)) < float("inf")
        is_doubted = (is_moderate == 0) & (exact_steps < ticket.steps)
        if F.revisits:
            is_doubted |= top <= FAINT_ROW
        shared.doubts.index(slot).slice(W * HALF, HALF).store(
            (is_doubted & (i < call.queries)).to(gl.int32)
        )
        factor = gl.convert_layout(factor, down(C.width))
        result = acc * factor[:, None]
        queries.store(result.to(queries.dtype))
        fence_async_shared()
        rings.release(shared.halves, turn)
        if F.keeps_remainder:
            excess, mass = gl.sum(rounded_totals - weighted_totals, 1), gl.sum(weighted_totals, 1)
            drift = gl.convert_layout(drift_of((excess, mass), mass, F), down(C.width))
            lost = remainder_of(result, drift[:, None], queries.dtype, F)
            _store_half(remainders[0], lost, ticket, call, W, C)
        step, dense_count = rows.step + 1, rows.dense_count
        turn += 1
        ticket = work.receive_ticket(shared.tickets, turn)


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
    product = mma_wait(0, deps=[_multiply(block, shared, step, C)])
    rings.release(shared.k, step)
    scores, dense_count = _exact_scores(product, block, step, dense_count, shared, call, W, F, C)
    top = _row_maxima(scores)
    totals = gl.zeros_like(_thread_sums(scores))
    exponents = _exact_exponents(scores, top)
    return Rows(exponents, top, totals, totals, totals, zeros(C.width), step, dense_count)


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
    """One tile's exponentials overlap the next one's product, whose scores overlap the values'."""
    step, top = rows.step + 1, rows.top
    product = _multiply(block, shared, step, C)
    keep_order()
    sums, weights, acc = _add_values(rows, block, shared, call, W, F, C)
    totals, weighted_totals, rounded_totals = sums
    product = mma_wait(1, deps=[product])
    rings.release(shared.k, step)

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
        top = pinned(gl.maximum(top, _row_maxima(scores) * (F.gain if IS_QUICK else 1.0)))
    else:
        exponents = pinned(_quick_exponents(scores, top, F))
    keep_order()
    acc, weights = mma_wait(0, deps=[acc, weights])
    rings.release(shared.v, rows.step)

    if RESCALES:
        exponents = _quick_exponents(scores, top, F) if IS_QUICK else _exact_exponents(scores, top)
        shrink = gl.exp2((rows.top - _shift(top)) * LOG2_E)
        of_totals = gl.convert_layout(shrink, gl.SliceLayout(1, totals.type.layout))[:, None]
        totals, rounded_totals = totals * of_totals, rounded_totals * of_totals
        weighted_totals = weighted_totals * of_totals if F.is_weighted else totals
        acc *= gl.convert_layout(shrink, down(C.width))[:, None]
    return Rows(exponents, top, totals, weighted_totals, rounded_totals, acc, step, dense_count)


@gluon.jit
def _multiply(block: gl.tuple, shared: gl.tuple, step: gl.tensor, C: gl.constexpr) -> gl.tensor:
    keys = matrix(shared.k.buffers[0].index(rings.receive(shared.k, step)))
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
    """Starts the product with the values. Its weights must stay alive until it ends."""
    weights = gl.exp2(pinned(rows.exponents))
    totals = rows.totals + _thread_sums(weights)
    if F.is_weighted:
        at, by_query, by_key = staging.read_note(
            shared.notes, rows.step, block.turn, block.ticket, W, False, C
        )
        weights *= F.weight((by_query, by_key, ()), at, call, False)
        for _ in range(staging.overhangs(shared.notes, rows.step)):
            weights = gl.where(staging.before(call.keys, shared.notes, rows.step, C), weights, 0.0)
    weighted_totals, rounded_totals = totals, totals
    if F.keeps_remainder:
        if F.is_weighted:
            weighted_totals = rows.weighted_totals + _thread_sums(weights)
        as_multiplied = rounded(weights, block.queries.dtype, F)
        rounded_totals = rows.rounded_totals + _thread_sums(as_multiplied)
    weights = as_operand(weights, block.queries.dtype, C.width)
    values = matrix(shared.v.buffers[0].index(rings.receive(shared.v, rows.step)))
    acc = mma(weights, values, rows.acc, is_async=True)
    return (totals, weighted_totals, rounded_totals), weights, acc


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
    if (step >= block.first_full) & (step < block.after_full):
        scores, dense_count = _scores(
            product, block, step, dense_count, shared, call, True, W, F, C
        )
        scores *= F.gain
    else:
        scores, dense_count = _scores(
            product, block, step, dense_count, shared, call, False, W, F, C
        )
        for _ in range(staging.overhangs(shared.notes, step)):
            scores = gl.where(
                staging.before(call.keys, shared.notes, step, C), scores, float("-inf")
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
    at, by_query, by_key = staging.read_note(
        shared.notes, step, block.turn, block.ticket, W, False, C
    )
    dense, dense_count = staging.read_dense(shared.dense, dense_count, IS_FULL, W, False, F, C)
    scores = F.score(product, (by_query, by_key, dense), at, call, IS_FULL)
    return gl.broadcast(scores, product)[0], dense_count


@gluon.jit
def _exact_exponents(scores: gl.tensor, top: gl.tensor) -> gl.tensor:
    """Scaling follows the subtraction: finfo.min would overflow, and a huge score not cancel."""
    return (scores - _shift(top)[:, None]) * LOG2_E


@gluon.jit
def _quick_exponents(bare: gl.tensor, top: gl.tensor, F: gl.constexpr) -> gl.tensor:
    return gl.fma(bare, F.gain * LOG2_E, (top * -LOG2_E)[:, None])


@gluon.jit
def _shift(top: gl.tensor) -> gl.tensor:
    return gl.where(top == float("-inf"), 0.0, top)


@gluon.jit
def _by_thread(x: gl.tensor) -> gl.tensor:
    """[rows, registers, the four threads of a row, two neighbouring registers]"""
    return x.reshape([HALF, x.shape[1] // 8, 4, 2])


@gluon.jit
def _thread_sums(x: gl.tensor) -> gl.tensor:
    return gl.sum(gl.sum(_by_thread(x), 1), 2)


@gluon.jit
def _row_maxima(x: gl.tensor) -> gl.tensor:
    """In two chains for each row, since each comparison waits for the one before."""
    return gl.convert_layout(gl.max(gl.max(gl.max(_by_thread(x), 1), 2), 1), down(x.shape[1]))


@gluon.jit
def _finish(
    top: gl.tensor,
    total: gl.tensor,
    sinks: gl.tuple,
    ticket: gl.tuple,
    i: gl.tensor,
    call: gl.tuple,
    F: gl.constexpr,
) -> gl.tuple:
    """The rows' maxima and sums with the sink, and the factor that normalises their results."""
    shrink = 1.0
    if F.has_sink:
        pointer, strides = sinks[0]
        head = pointer + ticket.b.to(gl.int64) * strides[0] + ticket.h.to(gl.int64) * strides[1]
        logit = gl.load(head + i.to(gl.int64) * strides[2], i < call.queries, 0.0).to(gl.float32)
        new_top = gl.maximum(top, logit)
        shift = _shift(new_top)
        shrink = gl.exp2((top - shift) * LOG2_E)
        top, total = new_top, total * shrink + gl.exp2((logit - shift) * LOG2_E)
    divisor = gl.where(total == 0, 1.0, total) if F.empty_rows_are_zero else total
    return top, total, shrink / divisor


@gluon.jit
def _store_half(
    target: gl.tuple,
    half: gl.tensor,
    ticket: gl.tuple,
    call: gl.tuple,
    W: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """Straight from the registers, since shared memory has no room for it."""
    LAYOUT: gl.constexpr = for_storing(C.width)
    i = ticket.start + W * HALF + gl.arange(0, HALF, gl.SliceLayout(1, LAYOUT))[:, None]
    d = gl.arange(0, C.width, gl.SliceLayout(0, LAYOUT))[None, :]
    starts = addresses(target, ticket.b, ticket.h, i, ticket.b * 0)
    is_inside = (i < call.queries) & (d < C.value_width)
    gl.store(aligned(starts, d), gl.convert_layout(half, LAYOUT), is_inside)

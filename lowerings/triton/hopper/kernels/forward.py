"""The forward pass. Five groups of warps stay on each multiprocessor, and each has one job:

    scheduler      takes blocks of queries, loads them, and stores their results
    two loaders    stream the keys with their notes, and the values with the dense tiles
    two consumers  each take 64 queries through the online softmax

A consumer's exponentials run during the next tile's first product, and its scores and maxima
during the last tile's second product.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma as mma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait as mma_wait

from compile_attn.lowerings.triton.hopper.kernels import rings, staging, work
from compile_attn.lowerings.triton.hopper.kernels.language import (
    HALF,
    as_operand,
    barrier,
    constant,
    down,
    keep_order,
    load_async,
    matrix,
    pinned,
    store_async,
    zeros,
)
from compile_attn.lowerings.triton.kernels.forward import FAINT_ROW, LOG2_E
from compile_attn.lowerings.triton.kernels.functions import inside
from compile_attn.lowerings.triton.kernels.memory import row_offsets


class Shared(NamedTuple):
    tickets: Any  # With each, the two halves of the queries, which the result then replaces,
    faint: Any  # and whether each half has a faint row.
    k: Any
    v: Any
    notes: Any
    dense: Any


class Softmax(NamedTuple):
    """After the scores of a tile. While only full tiles were seen, scores lack the factor `unit`."""

    shifted: Any  # The scores, less `top`.
    top: Any
    shrink: Any  # What the earlier sums are to be multiplied by.
    unit: Any


@gluon.jit
def hopper_forward(
    q: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    dense_0: gl.tensor,
    dense_1: gl.tensor,
    out: gl.tensor,
    out_copy: gl.tensor,
    sink: gl.tuple,
    row_max: gl.tensor,
    row_sum: gl.tensor,
    queue: gl.tuple,
    call: gl.tuple,
    F: gl.constexpr,
    C: gl.constexpr,
) -> None:
    dense, outs = staging.given(dense_0, dense_1), staging.given(out, out_copy)
    shared = Shared(
        rings.new_ring((work.new_tickets(C.blocks), rings.tiles_of(q, 2 * C.blocks)), C.blocks, 1, 4),
        rings.vectors_of(gl.int32, 2 * C.blocks, 1),
        rings.new_ring((rings.tiles_of(k, C.stages),), C.stages, 2, 2),
        rings.new_ring((rings.tiles_of(v, C.stages),), C.stages, 1, 2),
        staging.new_notes(False, F, C),
        staging.new_dense_ring(dense, C),
    )
    sinks = () if sink is None else (sink,)
    gl.warp_specialize(
        [
            (_consume, (shared, sinks, row_max, row_sum, call, gl.constexpr(0), F, C)),
            (_consume, (shared, sinks, row_max, row_sum, call, gl.constexpr(1), F, C)),
            (_schedule, (shared, q, outs, queue, call, F, C)),
            (_load_keys, (shared, k, call, F, C)),
            (_load_values, (shared, v, dense, call, F, C)),
        ],
        [4, 1, 1, 1],
        [C.registers, C.spare_registers, C.spare_registers, C.spare_registers],
    )


@gluon.jit
def _schedule(
    shared: gl.tuple,
    q: gl.tensor,
    outs: gl.tuple,
    queue: gl.tuple,
    call: gl.tuple,
    F: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """A block that turns out to have a faint row is issued again, with its hidden tiles."""
    tickets, halves = shared.tickets.buffers
    number, issued, retired = gl.program_id(0), constant(0, gl.int32), constant(0, gl.int32)
    blocks = work.count_blocks(queue, call, False)
    while (number < blocks) | (retired < issued):
        if (number < blocks) & (issued - retired < C.blocks):
            _issue(shared, issued, q, work.locate(queue, number, call, False), 0, call, F, C)
            issued += 1
            number = work.next_block(queue, number, F)
        else:
            slot = rings.acquire(shared.tickets, retired + C.blocks)
            done = work.read_ticket(tickets, slot)
            retired += 1
            is_faint = constant(False, gl.int1)
            if F.revisits:
                halves_faint = rings.read_number(shared.faint, 2 * slot) + rings.read_number(shared.faint, 2 * slot + 1)
                is_faint = (halves_faint > 0) & (done.revisits == 0)
            if is_faint:
                _issue(shared, issued, q, (done.b, done.h, done.start), 1, call, F, C)
                issued += 1
            else:
                for n in gl.static_range(len(outs)):
                    for w in gl.static_range(2):
                        corner = (done.b, done.h, done.start + w * HALF, 0)
                        store_async(outs[n], corner, halves.index(2 * slot + w))
                tma.store_wait(0)
    work.write_last_ticket(tickets, rings.slot_of(issued, C.blocks))
    rings.publish(shared.tickets, issued)


@gluon.jit
def _issue(
    shared: gl.tuple,
    turn: gl.tensor,
    q: gl.tensor,
    own: gl.tuple,
    REVISITS: gl.constexpr,
    call: gl.tuple,
    F: gl.constexpr,
    C: gl.constexpr,
) -> None:
    tickets, halves = shared.tickets.buffers
    slot = rings.slot_of(turn, C.blocks)
    work.write_ticket(tickets, slot, work.make_ticket(own, REVISITS, None, call, False, F, C))
    barrier()
    ready = shared.tickets.ready.index(slot)
    mbarrier.expect(ready, 2 * q.block_type.nbytes)
    for w in gl.static_range(2):
        load_async(q, (own[0], own[1], own[2] + w * HALF, 0), ready, halves.index(2 * slot + w))


@gluon.jit
def _load_keys(shared: gl.tuple, k: gl.tensor, call: gl.tuple, F: gl.constexpr, C: gl.constexpr) -> None:
    work.serve(_next_keys, (shared, k), shared.tickets, None, call, False, F, C)


@gluon.jit
def _next_keys(
    context: gl.tuple,
    counts: gl.tuple,
    corner: gl.tuple,
    call: gl.tuple,
    IS_FULL: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    shared, k = context
    b, h, _, column = corner
    note = staging.compose_note(corner, call, False, F, C)
    rings.stream(shared.k, counts[0], k, (b, h // call.group, column, 0))
    staging.write_note(shared.notes, counts[0], note)
    rings.publish(shared.k, counts[0])
    return counts[0] + 1, counts[1]


@gluon.jit
def _load_values(
    shared: gl.tuple, v: gl.tensor, dense: gl.tuple, call: gl.tuple, F: gl.constexpr, C: gl.constexpr
) -> None:
    work.serve(_next_values, (shared, v, dense), shared.tickets, None, call, False, F, C)


@gluon.jit
def _next_values(
    context: gl.tuple,
    counts: gl.tuple,
    corner: gl.tuple,
    call: gl.tuple,
    IS_FULL: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    shared, v, dense = context
    b, h, _, column = corner
    dense_count = staging.stream_dense(shared.dense, counts[1], dense, corner, IS_FULL, F)
    rings.stream(shared.v, counts[0], v, (b, h // call.group, column, 0))
    return counts[0] + 1, dense_count


@gluon.jit
def _consume(
    shared: gl.tuple,
    sinks: gl.tuple,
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
        half = 2 * rings.slot_of(turn, C.blocks) + W
        queries = matrix(shared.tickets.buffers[1].index(half))
        first_partial = step + ticket.full_steps
        top = gl.full([HALF], float("-inf"), gl.float32, down(C.step))
        total, acc, unit = gl.zeros([HALF], gl.float32, down(C.step)), zeros(C.width), constant(F.gain, gl.float32)

        product = mma_wait(0, deps=[_multiply(queries, shared, step, C)])
        rings.release(shared.k, step)
        scores, top, unit, dense_count = _score(
            product, top, unit, dense_count, shared, step, step < first_partial, ticket, call, W, F, C
        )
        softmax = _shift(scores, top, gl.maximum(top, gl.max(scores, 1)), unit, C)
        for _ in range(ticket.steps - 1):
            next_product = _multiply(queries, shared, step + 1, C)
            if not C.trial & 4:
                keep_order()
            total, weights, next_acc = _add_values(softmax, total, acc, shared, step, ticket, call, W, F, C)
            product = mma_wait(1, deps=[next_product])
            rings.release(shared.k, step + 1)
            scores, top, unit, dense_count = _score(
                product, softmax.top, softmax.unit, dense_count, shared, step + 1,
                step + 1 < first_partial, ticket, call, W, F, C,
            )  # fmt: skip
            new_top = pinned(gl.maximum(top, gl.max(scores, 1)))
            keep_order()
            acc, weights = mma_wait(0, deps=[next_acc, weights])
            rings.release(shared.v, step)
            softmax = _shift(scores, top, new_top, unit, C)
            step += 1
        total, weights, last_acc = _add_values(softmax, total, acc, shared, step, ticket, call, W, F, C)

        i = ticket.start + W * HALF + gl.arange(0, HALF, down(C.step))
        top, total, factor = _finish(softmax.top * softmax.unit, total, sinks, ticket, i, call, F)
        offsets = row_offsets(call, ticket.b, ticket.h, i, call.queries)
        gl.store(row_max + offsets, top, i < call.queries)
        gl.store(row_sum + offsets, total, i < call.queries)
        if F.revisits:
            is_faint = (top <= FAINT_ROW) & (i < call.queries)
            rings.write_number(shared.faint, half, gl.max(is_faint.to(gl.int32), 0))
        acc, weights = mma_wait(0, deps=[last_acc, weights])
        rings.release(shared.v, step)
        queries.store((acc * gl.convert_layout(factor, down(C.width))[:, None]).to(queries.dtype))
        fence_async_shared()
        rings.release(shared.tickets, turn)
        step += 1
        turn += 1
        ticket = work.receive_ticket(shared.tickets, turn)


@gluon.jit
def _multiply(queries: gl.tensor, shared: gl.tuple, step: gl.tensor, C: gl.constexpr) -> gl.tensor:
    keys = matrix(shared.k.buffers[0].index(rings.receive(shared.k, step)))
    return mma(queries, keys.permute((1, 0)), zeros(C.step), use_acc=False, is_async=True)


@gluon.jit
def _score(
    product: gl.tensor,
    top: gl.tensor,
    unit: gl.tensor,
    dense_count: gl.tensor,
    shared: gl.tuple,
    step: gl.tensor,
    is_full: gl.tensor,
    ticket: gl.tuple,
    call: gl.tuple,
    W: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    if is_full:
        scores, dense_count = _score_as(product, dense_count, shared, step, ticket, call, True, W, F, C)
    else:
        scores, dense_count = _score_as(product, dense_count, shared, step, ticket, call, False, W, F, C)
        top, unit = top * unit, constant(1.0, gl.float32)
    return scores, top, unit, dense_count


@gluon.jit
def _score_as(
    product: gl.tensor,
    dense_count: gl.tensor,
    shared: gl.tuple,
    step: gl.tensor,
    ticket: gl.tuple,
    call: gl.tuple,
    IS_FULL: gl.constexpr,
    W: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    at, by_query, by_key = staging.read_note(shared.notes, step, ticket, W, False, C)
    dense, dense_count = staging.read_dense(shared.dense, dense_count, IS_FULL, W, False, F, C)
    scores = gl.broadcast(F.score(product, (by_query, by_key, dense), at, call, IS_FULL), product)[0]
    if not IS_FULL:
        for _ in range(staging.overhangs(shared.notes, step)):
            scores = gl.where(at.j < pinned(gl.to_tensor(call.keys)), scores, float("-inf"))
    return scores, dense_count


@gluon.jit
def _shift(
    scores: gl.tensor, top: gl.tensor, new_top: gl.tensor, unit: gl.tensor, C: gl.constexpr
) -> gl.tuple:
    """Scaling follows the subtraction: finfo.min would overflow, and a huge maximum not cancel."""
    shift = gl.where(new_top == float("-inf"), 0.0, new_top)
    shrink = gl.exp2((top - shift) * (unit * LOG2_E))
    if C.trial & 1:
        shifted = gl.fma(scores, unit * LOG2_E, -(shift * (unit * LOG2_E))[:, None])
    else:
        shifted = scores - shift[:, None]
    return Softmax(shifted, new_top, shrink, unit)


@gluon.jit
def _add_values(
    softmax: gl.tuple,
    total: gl.tensor,
    acc: gl.tensor,
    shared: gl.tuple,
    step: gl.tensor,
    ticket: gl.tuple,
    call: gl.tuple,
    W: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """Starts the second product, whose weights must stay alive until it ends."""
    if C.trial & 2:
        values = matrix(shared.v.buffers[0].index(rings.receive(shared.v, step)))
    if C.trial & 1:
        weights = gl.exp2(pinned(softmax.shifted))
    else:
        weights = gl.exp2(softmax.shifted * pinned(softmax.unit * LOG2_E))
    total = total * softmax.shrink + gl.sum(weights, 1)
    if F.is_weighted:
        at, by_query, by_key = staging.read_note(shared.notes, step, ticket, W, False, C)
        factor = F.weight((by_query, by_key, ()), at, call, False)
        weights = gl.where(inside(at, call), weights * factor, 0.0)
    acc *= gl.convert_layout(softmax.shrink, down(C.width))[:, None]
    if not C.trial & 2:
        values = matrix(shared.v.buffers[0].index(rings.receive(shared.v, step)))
    weights = as_operand(weights, values.dtype, C.width)
    return total, weights, mma(weights, values, acc, is_async=True)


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
        shift = gl.where(new_top == float("-inf"), 0.0, new_top)
        shrink = gl.exp2((top - shift) * LOG2_E)
        top, total = new_top, total * shrink + gl.exp2((logit - shift) * LOG2_E)
    divisor = gl.where(total == 0, 1.0, total) if F.empty_rows_are_zero else total
    return top, total, shrink / divisor

"""The backward pass, in one kernel. A block is 128 keys, and its steps walk down the queries.

    scheduler      takes blocks, and loads their keys and values
    two loaders    stream the queries with their notes, and the cotangents with the dense tiles
    two consumers  each sum the gradients of 64 keys and values

Tiles are transposed: keys down, queries across. The gradients of the queries, and of what is
learned by row or by column, are added up in memory, in no fixed order.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma as mma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait as mma_wait

from compile_attn.lowerings.triton.hopper.kernels import rings, staging, work
from compile_attn.lowerings.triton.hopper.kernels.language import (
    HALF,
    across,
    add_async,
    as_operand,
    barrier,
    constant,
    down,
    lanes,
    matrix,
    pinned,
    reinterpret,
    store_async,
    zeros,
)
from compile_attn.lowerings.triton.kernels.forward import LOG2_E
from compile_attn.lowerings.triton.kernels.functions import tile
from compile_attn.lowerings.triton.kernels.memory import row_offsets
from compile_attn.lowerings.triton.kernels.planning import BLOCK

# Up to here a row's maximum and sum can be merged into one float32, to 13 bits.
HUGE = gl.constexpr(1024.0)


class Shared(NamedTuple):
    tickets: Any
    k: Any
    v: Any
    queries: Any
    d_outs: Any
    notes: Any
    statistics: Any
    dense: Any
    d_products: Any  # Each consumer writes half of a tile, and reads all of it.
    results: Any  # For each consumer, on their way to memory.
    row_max: Any


class Statistics(NamedTuple):
    """Of a step's queries. They travel with its note."""

    is_huge: Any  # Whether any maximum is. Then it is read from memory, and is not in `offset`.
    offset: Any  # From a score in base 2 to the logarithm of its probability.
    delta: Any


@gluon.jit
def hopper_backward(
    q: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    d_out: gl.tensor,
    dense_0: gl.tensor,
    dense_1: gl.tensor,
    d_q: gl.tensor,
    d_k: gl.tensor,
    d_v: gl.tensor,
    d_reads: gl.tuple,
    rows: gl.tuple,
    faint: gl.tensor,
    queue: gl.tuple,
    call: gl.tuple,
    F: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """`d_q` is float32, and lacks the factor `F.d_gain`. It and `d_reads` start at zero."""
    dense = staging.given(dense_0, dense_1)
    d_products = gl.allocate_shared_memory(
        q.dtype, [2, BLOCK, C.step], gl.NVMMASharedLayout(128, 16, 2)
    )
    shared = Shared(
        work.new_tickets(2),
        rings.new_ring((rings.tiles_of(k, C.blocks),), C.blocks, 1, 2),
        rings.new_ring((rings.tiles_of(v, C.blocks),), C.blocks, 1, 2),
        rings.new_ring((rings.tiles_of(q, C.stages),), C.stages, 2, 2),
        rings.new_ring((rings.tiles_of(d_out, C.stages),), C.stages, 1, 2),
        staging.new_notes(True, F, C),
        Statistics(
            rings.vectors_of(gl.int32, C.stages, 1),
            rings.vectors_of(gl.float32, C.stages, C.step),
            rings.vectors_of(gl.float32, C.stages, C.step),
        ),
        staging.new_dense_ring(dense, C),
        rings.new_ring((d_products,), 2, 2, 2),
        (rings.tiles_of(d_q, 1), rings.tiles_of(d_q, 1)),
        rows.row_max,
    )
    gl.warp_specialize(
        [
            (_consume, (shared, d_q, d_k, d_v, d_reads, call, gl.constexpr(0), F, C)),
            (_consume, (shared, d_q, d_k, d_v, d_reads, call, gl.constexpr(1), F, C)),
            (_schedule, (shared, k, v, faint, queue, call, F, C)),
            (_load_queries, (shared, q, rows, faint, call, F, C)),
            (_load_d_outs, (shared, d_out, dense, faint, call, F, C)),
        ],
        [4, 1, 1, 1],
        [C.registers, C.spare_registers, C.spare_registers, C.spare_registers],
    )
    rings.close((shared.tickets, shared.k, shared.v, shared.queries, shared.d_outs, shared.dense, shared.d_products))


@gluon.jit
def _schedule(
    shared: gl.tuple,
    k: gl.tensor,
    v: gl.tensor,
    faint: gl.tensor,
    queue: gl.tuple,
    call: gl.tuple,
    F: gl.constexpr,
    C: gl.constexpr,
) -> None:
    number, turn = gl.program_id(0), constant(0, gl.int32)
    while number < work.count_blocks(queue, call, True):
        ticket = work.make_ticket(
            work.locate(queue, number, call, True), 1, faint, call, True, F, C
        )
        work.send_ticket(shared.tickets, turn, ticket)
        corner = (ticket.b, ticket.h, ticket.start, 0)
        rings.stream(shared.k, turn, k, corner)
        rings.stream(shared.v, turn, v, corner)
        number = work.next_block(queue, number, F)
        turn += 1
    work.send_ticket(shared.tickets, turn, work.last_ticket())


@gluon.jit
def _load_queries(
    shared: gl.tuple,
    q: gl.tensor,
    rows: gl.tuple,
    faint: gl.tensor,
    call: gl.tuple,
    F: gl.constexpr,
    C: gl.constexpr,
) -> None:
    work.serve(_next_queries, (shared, q, rows), shared.tickets, faint, call, True, F, C)


@gluon.jit
def _next_queries(
    context: gl.tuple,
    counts: gl.tuple,
    corner: gl.tuple,
    call: gl.tuple,
    IS_FULL: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    shared, q, rows = context
    b, h, row, _ = corner
    i = row + gl.arange(0, C.step, lanes(1))
    offsets = row_offsets(call, b, h, i, call.queries)
    top = gl.load(rows.row_max + offsets, i < call.queries, 0.0)
    log2_sum = gl.load(rows.log2_sum + offsets, i < call.queries, 0.0)
    delta = gl.load(rows.delta + offsets, i < call.queries, 0.0)
    rings.stream(shared.queries, counts[0], q, (b, h, row, 0))

    slot, statistics = rings.slot_of(counts[0], C.stages), shared.statistics
    is_huge = gl.max((gl.abs(top) > HUGE).to(gl.int32), 0)
    rings.write_number(statistics.is_huge, slot, is_huge)
    statistics.offset.index(slot).store(
        -gl.where(is_huge != 0, log2_sum, gl.fma(top, LOG2_E, log2_sum))
    )
    statistics.delta.index(slot).store(delta)
    staging.write_note(shared.notes, counts[0], staging.compose_note(corner, call, True, F, C))
    rings.publish(shared.queries, counts[0])
    return counts[0] + 1, counts[1]


@gluon.jit
def _load_d_outs(
    shared: gl.tuple,
    d_out: gl.tensor,
    dense: gl.tuple,
    faint: gl.tensor,
    call: gl.tuple,
    F: gl.constexpr,
    C: gl.constexpr,
) -> None:
    work.serve(_next_d_outs, (shared, d_out, dense), shared.tickets, faint, call, True, F, C)


@gluon.jit
def _next_d_outs(
    context: gl.tuple,
    counts: gl.tuple,
    corner: gl.tuple,
    call: gl.tuple,
    IS_FULL: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    shared, d_out, dense = context
    b, h, row, _ = corner
    rings.stream(shared.d_outs, counts[0], d_out, (b, h, row, 0))
    return counts[0] + 1, staging.stream_dense(shared.dense, counts[1], dense, corner, IS_FULL, F)


@gluon.jit
def _consume(
    shared: gl.tuple,
    d_q: gl.tensor,
    d_k: gl.tensor,
    d_v: gl.tensor,
    d_reads: gl.tuple,
    call: gl.tuple,
    W: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> None:
    turn = constant(0, gl.int32)
    counts = (turn, turn)
    ticket = work.receive_ticket(shared.tickets, turn)
    while ticket.steps > 0:
        rings.receive(shared.k, turn)
        block = (ticket, rings.receive(shared.v, turn))
        accs = (zeros(C.width), zeros(C.width))
        for _ in range(ticket.full_steps):
            accs, counts = _step(accs, counts, block, shared, d_q, d_reads, call, True, W, F, C)
        for _ in range(ticket.full_steps, ticket.steps):
            accs, counts = _step(accs, counts, block, shared, d_q, d_reads, call, False, W, F, C)
        rings.release(shared.k, turn)
        rings.release(shared.v, turn)
        corner = (ticket.b, ticket.h, ticket.start + W * HALF, 0)
        _store(d_v, corner, accs[1], shared.results[W], 0, C)
        _store(d_k, corner, accs[0] * F.d_gain, shared.results[W], 1, C)
        turn += 1
        ticket = work.receive_ticket(shared.tickets, turn)
    tma.store_wait(0)


@gluon.jit
def _step(
    accs: gl.tuple,
    counts: gl.tuple,
    block: gl.tuple,
    shared: gl.tuple,
    d_q: gl.tensor,
    d_reads: gl.tuple,
    call: gl.tuple,
    IS_FULL: gl.constexpr,
    W: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    ticket, resident = block[0], pinned(block[1])  # Else addresses are hoisted, and then spilled.
    keys, values = (
        matrix(shared.k.buffers[0].index(resident)),
        matrix(shared.v.buffers[0].index(resident)),
    )
    step, statistics = counts[0], shared.statistics
    slot = rings.receive(shared.queries, step)
    queries = matrix(shared.queries.buffers[0].index(slot))
    is_huge = pinned(rings.read_number(statistics.is_huge, slot))
    if C.step == HALF:  # Shared memory is slow during the products, and the registers suffice.
        offset = pinned(_by_query(statistics.offset, slot))
    product = _multiply(keys.slice(W * HALF, HALF), queries.permute((1, 0)))
    d_rows = matrix(shared.d_outs.buffers[0].index(rings.receive(shared.d_outs, step)))
    d_weighted = _multiply(values.slice(W * HALF, HALF), d_rows.permute((1, 0)))

    at, by_query, by_key = staging.read_note(shared.notes, step, ticket, W, True, C)
    dense, dense_count = staging.read_dense(shared.dense, counts[1], IS_FULL, W, True, F, C)
    staged = (by_query, by_key, dense)
    product = mma_wait(1, deps=[product])
    scores = gl.broadcast(F.score(product, staged, at, call, IS_FULL), product)[0]
    UNIT: gl.constexpr = F.gain if IS_FULL else 1.0
    rate = constant(UNIT * LOG2_E, gl.float32)
    for _ in range(is_huge):
        top = gl.load(
            shared.row_max + row_offsets(call, at.b, at.h, at.i, call.queries),
            at.i < call.queries,
            0.0,
        )
        scores = pinned(scores * UNIT) - top
        rate = constant(LOG2_E, gl.float32)
    if C.step != HALF:
        offset = _by_query(statistics.offset, slot)
    probability = gl.exp2(gl.fma(scores, rate, offset))
    d_weighted = mma_wait(0, deps=[d_weighted])
    if not IS_FULL:  # Masks are cheaper to compute again than to keep in registers.
        barrier()
        at, by_query, by_key = staging.read_note(shared.notes, step, ticket, W, True, C)
        staged = (by_query, by_key, dense)
    factor = F.weight(staged, at, call, IS_FULL)
    d_score = probability * (d_weighted * factor - _by_query(statistics.delta, slot))
    gradients = F.gradients(product, d_score, probability * d_weighted, staged, at, call, IS_FULL)
    row = rings.read_number(shared.notes.starts, rings.slot_of(step, staging.NOTES))
    _add_sums(d_reads, gradients, at, (row, ticket.start + W * HALF), call, IS_FULL, C)
    weights, d_product = probability * factor, gradients[0]
    if not IS_FULL:
        for _ in range(staging.overhangs(shared.notes, step)):
            is_inside = staging.before(call.queries, shared.notes, step, C) & (at.j < call.keys)
            weights, d_product = (
                gl.where(is_inside, weights, 0.0),
                gl.where(is_inside, d_product, 0.0),
            )
    weights, d_product = as_operand(weights, keys.dtype, C.width), pinned(d_product).to(keys.dtype)

    v_acc = mma(weights, d_rows, accs[1], is_async=True)
    # The slot is free: the other consumer read it before it published the last step.
    both_halves = shared.d_products.buffers[0].index(step & 1)
    both_halves.slice(W * HALF, HALF).store(d_product)
    fence_async_shared()
    rings.publish(shared.d_products, step)
    operand = as_operand(d_product, keys.dtype, C.width)
    rings.receive(shared.d_products, step)
    if C.width == BLOCK:  # Each consumer takes a square of the queries' gradient.
        square = _multiply(both_halves.permute((1, 0)), keys.slice(W * HALF, HALF, dim=1))
    else:
        square = _multiply(both_halves.slice(W * HALF, HALF, dim=1).permute((1, 0)), keys)
    corner = (
        (ticket.b, at.h, row, W * HALF) if C.width == BLOCK else (ticket.b, at.h, row + W * HALF, 0)
    )
    k_acc = mma(operand, queries, accs[0], is_async=True)
    v_acc, square, weights = mma_wait(1, deps=[v_acc, square, weights])
    rings.release(shared.d_outs, step)
    tma.store_wait(0)
    barrier()
    matrix(shared.results[W].index(0)).store(square)
    fence_async_shared()
    barrier()
    add_async(d_q, corner, shared.results[W].index(0))
    k_acc, operand = mma_wait(0, deps=[k_acc, operand])
    rings.release(shared.queries, step)
    return (k_acc, v_acc), (step + 1, dense_count)


@gluon.jit
def _multiply(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return mma(a, b, zeros(b.shape[1]), use_acc=False, is_async=True)


@gluon.jit
def _by_query(vectors: gl.tensor, slot: gl.tensor) -> gl.tensor:
    return vectors.index(slot).load(across(vectors.shape[1]))[None, :]


@gluon.jit
def _add_sums(
    d_reads: gl.tuple,
    gradients: gl.tuple,
    at: gl.tuple,
    starts: gl.tuple,
    call: gl.tuple,
    IS_FULL: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """Each warp adds the sums of its own 16 keys, so that none waits for another."""
    for n in gl.static_range(len(gradients[1])):
        sums = gl.sum(
            tile(gradients[1][n], gradients[0], at, call, IS_FULL).reshape([4, HALF // 4, C.step]),
            1,
        )
        i = gl.multiple_of(starts[0], C.step) + gl.arange(
            0, C.step, gl.SliceLayout(0, sums.type.layout)
        )
        i = gl.broadcast(i[None, :], sums)[0]
        target = d_reads[n] + row_offsets(call, at.b, at.h, i, call.queries)
        gl.atomic_add(target, sums, i < call.queries, sem="relaxed")
    for n in gl.static_range(len(gradients[2])):
        j = starts[1] + gl.arange(0, HALF, down(C.step))
        target = d_reads[len(gradients[1]) + n] + row_offsets(call, at.b, at.h, j, call.keys)
        gl.atomic_add(
            target,
            gl.sum(tile(gradients[2][n], gradients[0], at, call, IS_FULL), 1),
            j < call.keys,
            sem="relaxed",
        )


@gluon.jit
def _store(
    target: gl.tensor,
    corner: gl.tuple,
    acc: gl.tensor,
    room: gl.tensor,
    N: gl.constexpr,
    C: gl.constexpr,
) -> None:
    FITTING: gl.constexpr = BLOCK // C.width
    buffer = reinterpret(room, target.dtype, [FITTING, 1, 1, HALF, C.width], target.layout).index(
        N % FITTING
    )
    if N % FITTING == 0:
        tma.store_wait(0)
        barrier()
    matrix(buffer).store(acc.to(target.dtype))
    fence_async_shared()
    barrier()
    store_async(target, corner, buffer)

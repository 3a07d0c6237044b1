"""The consumer warpgroup of the backward kernel: dK and dV for 64 keys, and a part of dQ.

Tiles are transposed: keys down, queries across. Each step is five WGMMAs:

    S^T = K Q^T    dP^T = V dO^T    dV += P^T dO    dQ = dS K    dK += dS^T Q

dK and dV stay in registers. dQ needs the dS of both consumers, which they swap through shared
memory, and goes out by TMA reduce-add. Like the gradients of reads by row or by column, it is
summed in no fixed order.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma as mma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait as mma_wait

from compile_attn.lowerings.triton.hopper.kernels import pipelines, staging, work
from compile_attn.lowerings.triton.hopper.kernels.language import (
    HALF,
    across,
    add_async,
    as_operand,
    barrier,
    constant,
    down,
    matrix,
    pinned,
    reinterpret,
    store_async,
    zeros,
)
from compile_attn.lowerings.triton.kernels.block_masks import BLOCK
from compile_attn.lowerings.triton.kernels.forward import LOG2_E
from compile_attn.lowerings.triton.kernels.functions import tile
from compile_attn.lowerings.triton.kernels.memory import row_offsets


class Block(NamedTuple):
    """What stays the same for all steps of a work tile."""

    work_tile: Any
    slot: Any  # Of its keys and values.
    d_q: Any
    d_reads: Any


@gluon.jit
def consume(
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
    """The loop of consumer `W` over its work tiles."""
    turn = constant(0, gl.int32)
    counts = (turn, turn)
    work_tile = work.receive_work_tile(shared.work_tiles, turn)
    while work_tile.steps > 0:
        pipelines.receive(shared.k, turn)
        block = Block(work_tile, pipelines.receive(shared.v, turn), d_q, d_reads)
        accs, after_full = (zeros(C.head_dim), zeros(C.head_dim)), counts[0] + work_tile.full_steps
        # A branch for huge scores would keep a whole tile more in registers, so most steps lack it.
        while _is_moderate(shared, counts[0], after_full):
            accs, counts = _step(accs, counts, block, shared, call, True, False, W, F, C)
        for _ in range(counts[0], after_full):
            accs, counts = _step(accs, counts, block, shared, call, True, True, W, F, C)
        for _ in range(work_tile.full_steps, work_tile.steps):
            accs, counts = _step(accs, counts, block, shared, call, False, True, W, F, C)
        pipelines.release(shared.k, turn)
        pipelines.release(shared.v, turn)
        corner = (work_tile.b, work_tile.h, work_tile.start + W * HALF, 0)
        _store(d_v, corner, accs[1], shared.results[W], 0, C)
        _store(d_k, corner, accs[0] * F.d_gain, shared.results[W], 1, C)
        turn += 1
        work_tile = work.receive_work_tile(shared.work_tiles, turn)
    tma.store_wait(0)


@gluon.jit
def _is_moderate(shared: gl.tuple, step: gl.tensor, stop: gl.tensor) -> gl.tensor:
    """Whether `step` is before `stop`, and has no huge row maximum. It waits for its Q."""
    found = constant(False, gl.int1)
    if step < stop:
        slot = pipelines.receive(shared.queries, step)
        found = pipelines.read_number(shared.statistics.is_huge, slot) == 0
    return found


@gluon.jit
def _step(
    accs: gl.tuple,
    counts: gl.tuple,
    block: gl.tuple,
    shared: gl.tuple,
    call: gl.tuple,
    IS_FULL: gl.constexpr,
    MAY_BE_HUGE: gl.constexpr,
    W: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """One tile of scores: recompute P, and add to dK, dV and dQ."""
    work_tile, resident = (
        block.work_tile,
        pinned(block.slot),
    )  # Else addresses are hoisted, and spilled.
    keys, values = (
        matrix(shared.k.buffers[0].index(resident)),
        matrix(shared.v.buffers[0].index(resident)),
    )
    step, statistics = counts[0], shared.statistics
    slot = (
        pipelines.receive(shared.queries, step)
        if MAY_BE_HUGE
        else pipelines.slot_of(step, C.stages)
    )
    queries = matrix(shared.queries.buffers[0].index(slot))
    # Shared memory is slow during the products, so read before them if the registers allow it.
    READS_EARLY: gl.constexpr = C.step == HALF and F.is_plain and not MAY_BE_HUGE
    if READS_EARLY:
        offset = pinned(_by_query(statistics.offset, slot))
    product = _multiply(keys.slice(W * HALF, HALF), queries.permute((1, 0)))
    d_rows = matrix(shared.d_outs.buffers[0].index(pipelines.receive(shared.d_outs, step)))
    d_weighted = _multiply(values.slice(W * HALF, HALF), d_rows.permute((1, 0)))

    at, by_query, by_key = staging.read_step_state(
        shared.step_states, step, None, work_tile, W, True, C
    )
    dense, dense_count = staging.read_dense(shared.dense, counts[1], IS_FULL, W, True, F, C)
    staged = (by_query, by_key, dense)
    product = mma_wait(1, deps=[product])
    scores = gl.broadcast(F.score(product, staged, at, call, IS_FULL), product)[0]
    UNIT: gl.constexpr = F.gain if IS_FULL else 1.0
    rate = constant(UNIT * LOG2_E, gl.float32)
    if MAY_BE_HUGE:
        for _ in range(pipelines.read_number(statistics.is_huge, slot)):  # See `staging.overhangs`.
            i = gl.minimum(pinned(at.i), call.queries - 1)
            row_max = gl.load(shared.row_max + row_offsets(call, at.b, at.h, i, call.queries))
            scores, rate = pinned(scores * UNIT) - row_max, constant(LOG2_E, gl.float32)
    if not READS_EARLY:
        offset = _by_query(statistics.offset, slot)
    probability = gl.exp2(gl.fma(scores, rate, offset))
    d_weighted = mma_wait(0, deps=[d_weighted])
    if not IS_FULL:  # Masks are cheaper to compute again than to keep in registers.
        barrier()
        at, by_query, by_key = staging.read_step_state(
            shared.step_states, step, None, work_tile, W, True, C
        )
        staged = (by_query, by_key, dense)
    factor = F.weight(staged, at, call, IS_FULL)
    d_score = probability * (d_weighted * factor - _by_query(statistics.delta, slot))
    gradients = F.gradients(product, d_score, probability * d_weighted, staged, at, call, IS_FULL)
    row = pipelines.read_number(
        shared.step_states.starts, pipelines.slot_of(step, staging.STATE_STAGES)
    )
    if not IS_FULL:
        _add_sums(block.d_reads, gradients, at, (row, work_tile.start + W * HALF), call, IS_FULL, C)
    weights, d_product = probability * factor, gradients[0]
    if not IS_FULL:
        for _ in range(staging.overhangs(shared.step_states, step)):
            is_inside = staging.before(call.queries, shared.step_states, step, C) & (
                at.j < call.keys
            )
            weights, d_product = (
                gl.where(is_inside, weights, 0.0),
                gl.where(is_inside, d_product, 0.0),
            )
    weights, d_product = (
        as_operand(weights, keys.dtype, C.head_dim),
        pinned(d_product).to(keys.dtype),
    )

    v_acc = mma(weights, d_rows, accs[1], is_async=True)
    # The slot is free: the other consumer read it before it published the last step.
    both_halves = shared.d_products.buffers[0].index(step & 1)
    both_halves.slice(W * HALF, HALF).store(d_product)
    fence_async_shared()
    pipelines.publish(shared.d_products, step)
    if IS_FULL:  # While the other consumer catches up.
        _add_sums(block.d_reads, gradients, at, (row, work_tile.start + W * HALF), call, IS_FULL, C)
    operand = as_operand(d_product, keys.dtype, C.head_dim)
    pipelines.receive(shared.d_products, step)
    if C.head_dim == BLOCK:  # Each consumer takes a square of the queries' gradient.
        square = _multiply(both_halves.permute((1, 0)), keys.slice(W * HALF, HALF, dim=1))
    else:
        square = _multiply(both_halves.slice(W * HALF, HALF, dim=1).permute((1, 0)), keys)
    corner = (
        (work_tile.b, at.h, row, W * HALF)
        if C.head_dim == BLOCK
        else (work_tile.b, at.h, row + W * HALF, 0)
    )
    k_acc = mma(operand, queries, accs[0], is_async=True)
    v_acc, square, weights = mma_wait(1, deps=[v_acc, square, weights])
    pipelines.release(shared.d_outs, step)
    tma.store_wait(0)
    barrier()
    matrix(shared.results[W].index(0)).store(square)
    fence_async_shared()
    barrier()
    add_async(block.d_q, corner, shared.results[W].index(0))
    k_acc, operand = mma_wait(0, deps=[k_acc, operand])
    pipelines.release(shared.queries, step)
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
    """Add to the gradients of reads by row and column. Each warp sums its own 16 keys.

    So no warp waits for another.
    """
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
    """Store dK or dV by TMA, through the buffer that dQ uses."""
    FITTING: gl.constexpr = BLOCK // C.head_dim
    buffer = reinterpret(
        room, target.dtype, [FITTING, 1, 1, HALF, C.head_dim], target.layout
    ).index(N % FITTING)
    if N % FITTING == 0:
        tma.store_wait(0)
        barrier()
    matrix(buffer).store(acc.to(target.dtype))
    fence_async_shared()
    barrier()
    store_async(target, corner, buffer)

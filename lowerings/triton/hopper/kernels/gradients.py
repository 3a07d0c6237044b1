"""The consumer warpgroup of the backward kernel: the gradients of 64 resident rows, in registers.

A tile has those rows down, so it is transposed when they are keys. Its WGMMAs are:

    for dK and dV    S^T = K Q^T    dP^T = V dO^T    dV += P^T dO    dK += dS^T Q
    for dQ           S = Q K^T      dP = dO V^T                      dQ += dS K

A pass that sums dK also adds to the gradients of reads by row or by column; see `read_sums.py`.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait as mma_wait

from compile_attn.lowerings.triton.hopper.kernels import (
    one_pass,
    pipelines,
    products,
    read_sums,
    selection,
    staging,
    statistics,
    work,
)
from compile_attn.lowerings.triton.hopper.kernels.language import (
    HALF,
    as_operand,
    barrier,
    constant,
    in_order,
    keep_order,
    pinned,
    select_once,
)
from compile_attn.lowerings.triton.kernels.forward import LOG2_E
from compile_attn.lowerings.triton.kernels.memory import row_offsets


class Block(NamedTuple):
    """What stays the same for all steps of a work tile."""

    work_tile: Any
    turn: Any
    slot: Any  # Of its resident operands.
    targets: Any  # dQ, dK and dV, in one pass.
    d_reads: Any
    first: Any  # Of its steps.


@gluon.jit
def consume(
    shared: gl.tuple,
    targets: gl.tuple,
    d_reads: gl.tuple,
    call: gl.tuple,
    W: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """The loop of consumer `W` over its work tiles."""
    turn = constant(0, gl.int32)
    counts = (turn, turn)
    if C.is_one_pass and W == 1:
        one_pass.give_turn(0)
    work_tile = work.receive_work_tile(shared.work_tiles, turn)
    while work_tile.steps > 0:
        for n in gl.static_range(len(shared.resident)):
            pipelines.receive(shared.resident[n], turn)
        slot = pipelines.slot_of(turn, C.blocks)
        block = Block(work_tile, turn, slot, targets, d_reads, counts[0])
        accs = (
            products.zero_pieces(C.key_pieces if C.sums_d_scores else 0, C.last_of_keys, C),
            products.zero_pieces(C.value_pieces if C.sums_weights else 0, C.last_of_values, C),
        )
        after_full, stop = counts[0] + work_tile.full_steps, counts[0] + work_tile.steps
        # A branch for huge scores would keep a whole tile more in registers, so most steps lack it.
        after_usual = after_full + work_tile.partial_steps * F.selects
        is_usual = _receive(counts[0], block, shared, F, C)
        while is_usual & (counts[0] < after_usual):
            is_partial = (counts[0] >= after_full).to(gl.int32)
            accs, counts, is_usual = _step(
                accs, counts, is_partial, block, shared, call, True, False, W, F, C
            )
        for _ in range(counts[0], after_full):
            accs, counts = _step(accs, counts, 0, block, shared, call, True, True, W, F, C)[:2]
        for _ in range(counts[0], stop):
            accs, counts = _step(accs, counts, 0, block, shared, call, False, True, W, F, C)[:2]
        if C.is_one_pass:
            one_pass.catch_up(stop, block, shared, call, W, C)
        _hand_over((products.scaled(accs[0], F.d_gain), accs[1]), block, shared, W, C)
        turn += 1
        work_tile = work.receive_work_tile(shared.work_tiles, turn)
    tma.store_wait(0)
    if C.is_one_pass and W == 0:  # No arrival may be left pending.
        one_pass.take_turn(0)


@gluon.jit
def _hand_over(
    accs: gl.tuple, block: gl.tuple, shared: gl.tuple, W: gl.constexpr, C: gl.constexpr
) -> None:
    """End a work tile: free its operands, and send its gradients on their way."""
    if not C.is_one_pass:
        for n in gl.static_range(len(accs)):
            if len(accs[n]) > 0:
                own = _pieces(shared.resident[n if C.sums_d_scores else 0], n, block.slot, C)
                products.write_pieces(products.own_halves(own, W), accs[n])
        fence_async_shared()
    for n in gl.static_range(len(shared.resident)):
        pipelines.release(shared.resident[n], block.turn)
    if C.is_one_pass:
        corner = (block.work_tile.b, block.work_tile.h, block.work_tile.start + W * HALF)
        room = shared.exchange.results[W]
        one_pass.store(block.targets[2], corner, accs[1], room, 0, C)
        one_pass.store(block.targets[1], corner, accs[0], room, C.value_pieces, C)


@gluon.jit
def _receive(
    step: gl.tensor, block: gl.tuple, shared: gl.tuple, F: gl.constexpr, C: gl.constexpr
) -> gl.tensor:
    """Wait for a step's Q or K, if the work tile has that step. Say if it has no huge maximum."""
    slot = pipelines.receive(shared.streamed[0], step, step < block.first + block.work_tile.steps)
    found = pipelines.read_number(shared.statistics.is_huge, slot if C.down else block.slot) == 0
    if F.selects and not F.is_tame:
        found &= staging.overhangs(shared.step_states, step) == 0
    return found


@gluon.jit
def _pieces(
    operand: gl.tuple, OF_VALUES: gl.constexpr, slot: gl.tensor, C: gl.constexpr
) -> gl.tuple:
    """A stage as the pieces of Q or K or, OF_VALUES, of dO or V."""
    boxes = pipelines.boxes(operand, slot)[: C.value_pieces if OF_VALUES else C.key_pieces]
    return products.matrices(boxes, C.last_of_values if OF_VALUES else C.last_of_keys)


@gluon.jit
def _step(
    accs: gl.tuple,
    counts: gl.tuple,
    is_partial: gl.tensor,
    block: gl.tuple,
    shared: gl.tuple,
    call: gl.tuple,
    IS_FULL: gl.constexpr,
    MAY_BE_HUGE: gl.constexpr,
    W: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """One tile of scores: recompute P, and add to the gradients. Then `_receive` the next.

    With `F.selects`, a tile that `is_partial` may go as a full one, less the masked pairs.
    """
    work_tile, step = block.work_tile, counts[0]
    resident = pinned(block.slot)  # Else addresses are hoisted, and spilled.
    slot = pipelines.slot_of(step, C.stages)
    first, query_slot = _pieces(shared.streamed[0], False, slot, C), slot if C.down else resident
    ADDS_OFFSET: gl.constexpr = C.adds_offset and not MAY_BE_HUGE
    # Shared memory is slow during the products, so read before them if the registers allow it.
    READS_EARLY: gl.constexpr = not C.down or (C.step <= HALF and F.is_plain and not MAY_BE_HUGE)
    if READS_EARLY and not ADDS_OFFSET:
        offset = pinned(statistics.read(shared.statistics.offset, query_slot, W, C))
    # Beside S and dP, a bias would spill. So dP then overlaps only the exponentials.
    DELAYS: gl.constexpr = C.sums_d_scores and IS_FULL and F.is_biased
    if DELAYS:
        dense, dense_count = staging.read_dense(shared.dense, counts[1], IS_FULL, W, C.down, F, C)
    own = products.own_halves(_pieces(shared.resident[0], False, resident, C), W)
    product = products.multiply_rows(own, first)
    if ADDS_OFFSET:
        product = statistics.add(shared.statistics, slot, statistics.OFFSET, product)
    second = _pieces(shared.streamed[1], True, pipelines.receive(shared.streamed[1], step), C)
    STARTS_BOTH: gl.constexpr = C.sums_d_scores and not DELAYS
    if STARTS_BOTH:
        d_weighted = _start_d_weighted(second, slot, resident, shared, W, C)

    at, by_query, by_key = staging.read_step_state(
        shared.step_states, step, block.turn, work_tile, W, C.down, C
    )
    if not DELAYS:
        dense, dense_count = staging.read_dense(shared.dense, counts[1], IS_FULL, W, C.down, F, C)
    staged = (by_query, by_key, dense)
    product = mma_wait(C.value_pieces + C.adds_delta if STARTS_BOTH else 0, deps=[product])
    scores = gl.broadcast(F.score(product, staged, at, call, IS_FULL), product)[0]
    UNIT: gl.constexpr = F.gain if IS_FULL else 1.0
    rate = constant(UNIT * LOG2_E, gl.float32)
    if MAY_BE_HUGE:
        # A loop; see `staging.overhangs`.
        for _ in range(pipelines.read_number(shared.statistics.is_huge, query_slot)):
            i = gl.minimum(pinned(at.i), call.queries - 1)
            row_max = gl.load(shared.row_max + row_offsets(call, at.b, at.h, i, call.queries))
            scores, rate = pinned(scores * UNIT) - row_max, constant(LOG2_E, gl.float32)
    if not (ADDS_OFFSET or READS_EARLY):
        offset = statistics.read(shared.statistics.offset, query_slot, W, C)
    exponents = scores * rate if ADDS_OFFSET else gl.fma(scores, rate, offset)
    if DELAYS:
        exponents = in_order(exponents)
        d_weighted = _start_d_weighted(second, slot, resident, shared, W, C)
        keep_order()
        probability = in_order(gl.exp2(pinned(exponents)))
    else:
        probability = gl.exp2(exponents)
    SELECTS: gl.constexpr = F.selects and (F.is_masked or F.is_tame) and not MAY_BE_HUGE
    if SELECTS:
        probability = _selected(probability, is_partial, step, block, shared, call, W, F, C)
    if C.sums_d_scores:
        d_weighted = mma_wait(0, deps=[d_weighted])
    else:
        d_weighted = probability  # What follows from it is never used.
    if not C.sums_weights:
        pipelines.release_after_wgmma(shared.streamed[1], step)
    # Masks are cheaper to compute again than to keep in registers.
    if not IS_FULL or F.is_weighted:
        barrier()
        at, by_query, by_key = staging.read_step_state(
            shared.step_states, step, block.turn, work_tile, W, C.down, C
        )
        staged = (by_query, by_key, dense)
    if C.adds_delta:
        weights, d_score = probability, probability * d_weighted
    elif F.kept_gain != 0:  # The statistics have taken it in.
        delta = statistics.read(shared.statistics.delta, query_slot, W, C)
        is_kept = F.kept(staged, at, call, IS_FULL)
        weights = select_once(is_kept, probability, constant(0.0, gl.float32))
        d_score = gl.fma(weights, d_weighted, probability * -delta)
    else:
        factor = F.weight(staged, at, call, IS_FULL)
        delta = statistics.read(shared.statistics.delta, query_slot, W, C)
        weights = probability * factor
        d_score = probability * (
            gl.fma(d_weighted, factor, -delta) if F.is_weighted else d_weighted - delta
        )
    gradients = F.gradients(product, d_score, probability * d_weighted, staged, at, call, IS_FULL)
    along = pipelines.read_number(
        shared.step_states.starts, pipelines.slot_of(step, staging.STATE_STAGES)
    )
    by_pair = read_sums.ByPair(gradients, at, along, work_tile.start + W * HALF)
    if not IS_FULL:
        read_sums.add(block.d_reads, by_pair, call, IS_FULL, C)
    d_product = gradients[0]
    if SELECTS and F.isolates:
        d_product = _selected(d_product, is_partial, step, block, shared, call, W, F, C)
    if not IS_FULL:
        for _ in range(staging.overhangs(shared.step_states, step)):
            length = call.queries if C.down else call.keys
            is_inside = selection.before(length, shared.step_states, step, C)
            if C.is_one_pass:  # Else the rows that overhang are never stored.
                is_inside &= at.j < call.keys
            if C.sums_weights:
                weights = gl.where(is_inside, weights, 0.0)
            if C.sums_d_scores:
                d_product = gl.where(is_inside, d_product, 0.0)
    if C.sums_d_scores:
        d_product = pinned(d_product)
    tiles, streamed = (d_product, weights, by_pair), (first, second)
    accs, is_usual = _accumulate(
        accs, tiles, streamed, step, resident, block, shared, call, IS_FULL, W, F, C
    )
    return accs, (step + 1, dense_count), is_usual


@gluon.jit
def _accumulate(
    accs: gl.tuple,
    tiles: gl.tuple,
    streamed: gl.tuple,
    step: gl.tensor,
    resident: gl.tensor,
    block: gl.tuple,
    shared: gl.tuple,
    call: gl.tuple,
    IS_FULL: gl.constexpr,
    W: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """The end of a step: the WGMMAs that take dS and P, with all else in their shadow."""
    dtype: gl.constexpr = streamed[0][0].dtype
    weights, d_product = as_operand(tiles[1], dtype, C.width), tiles[0].to(dtype)
    # Consumer 1 has to wait for its turn. Where the two have equal work, dK fills that time.
    IS_EVEN: gl.constexpr = F.is_plain and C.key_pieces == 1 and C.last_of_keys == C.width
    D_Q_LAST: gl.constexpr = C.is_one_pass and W == 1 and IS_EVEN
    second_accs = products.accumulate(accs[1], weights, streamed[1])
    operand = as_operand(d_product, dtype, C.width)
    if D_Q_LAST:
        first_accs = products.accumulate(accs[0], operand, streamed[0])
    if C.is_one_pass:
        one_pass.share(shared.exchange, step, d_product, W)
    if IS_FULL:  # While the other consumer catches up.
        read_sums.add(block.d_reads, tiles[2], call, IS_FULL, C)
    if C.is_one_pass:
        part = one_pass.start_part(shared, step, resident, W, C)
    if not D_Q_LAST:
        first_accs = products.accumulate(accs[0], operand, streamed[0])
    if C.is_one_pass:
        corner = one_pass.place_part(step, block, shared, call, W, C)
    second_accs = products.finished(second_accs, weights, len(first_accs) + D_Q_LAST)
    if C.sums_weights:
        pipelines.release_after_wgmma(shared.streamed[1], step)
    if C.is_one_pass and not D_Q_LAST:
        one_pass.add_part(mma_wait(C.key_pieces, deps=[part]), corner, block, shared, W)
    is_usual = _receive(step + 1, block, shared, F, C)
    first_accs = products.finished(first_accs, operand, 1 if D_Q_LAST else 0)
    pipelines.release_after_wgmma(shared.streamed[0], step)
    if D_Q_LAST:
        one_pass.add_part(mma_wait(0, deps=[part]), corner, block, shared, W)
    return (first_accs, second_accs), is_usual


@gluon.jit
def _start_d_weighted(
    second: gl.tuple,
    slot: gl.tensor,
    resident: gl.tensor,
    shared: gl.tuple,
    W: gl.constexpr,
    C: gl.constexpr,
) -> gl.tensor:
    """Start dP, less delta if the tensor cores add that."""
    own = products.own_halves(_pieces(shared.resident[1], True, resident, C), W)
    d_weighted = products.multiply_rows(own, second)
    if C.adds_delta:
        d_weighted = statistics.add(shared.statistics, slot, statistics.DELTA, d_weighted)
    return d_weighted


@gluon.jit
def _selected(
    x: gl.tensor,
    is_partial: gl.tensor,
    step: gl.tensor,
    block: gl.tuple,
    shared: gl.tuple,
    call: gl.tuple,
    W: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tensor:
    """`x`, with zeros for the masked pairs."""
    for _ in range(is_partial):  # A loop; see `staging.overhangs`.
        at, by_query, by_key = staging.read_step_state(
            shared.step_states, step, block.turn, block.work_tile, W, C.down, C
        )
        staged = (by_query, by_key, ())
        is_visible = selection.visible(shared.step_states, step, staged, at, call, F, C)
        x = select_once(is_visible, x, constant(0.0, gl.float32))
    return x

"""The forward pass. Five groups of warps stay on each multiprocessor, and each has one job:

    scheduler      takes blocks of queries, loads them, and stores their results
    two loaders    stream the keys with their notes, and the values with the dense tiles
    two consumers  each take 64 queries through the softmax; see `softmax.py`

A block is first tried the quick way. If a consumer doubts the result, it is done again with care.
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
    lanes,
    constant,
    down,
    keep_order,
    load_async,
    matrix,
    pinned,
    store_async,
    zeros,
)
from compile_attn.lowerings.triton.hopper.kernels.softmax import consume
from compile_attn.lowerings.triton.kernels.planning import BLOCK
from compile_attn.lowerings.triton.kernels.functions import inside
from compile_attn.lowerings.triton.kernels.memory import row_offsets


class Shared(NamedTuple):
    tickets: Any  # With each, the two halves of the queries, which the result then replaces,
    doubts: Any  # and whether each row's result is in doubt.
    k: Any
    v: Any
    notes: Any
    dense: Any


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
        rings.vectors_of(gl.int32, C.blocks, BLOCK),
        rings.new_ring((rings.tiles_of(k, C.stages),), C.stages, 2, 2),
        rings.new_ring((rings.tiles_of(v, C.stages),), C.stages, 1, 2),
        staging.new_notes(False, F, C),
        staging.new_dense_ring(dense, C),
    )
    sinks = () if sink is None else (sink,)
    gl.warp_specialize(
        [
            (consume, (shared, sinks, row_max, row_sum, call, gl.constexpr(0), F, C)),
            (consume, (shared, sinks, row_max, row_sum, call, gl.constexpr(1), F, C)),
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
            doubts = gl.max(shared.doubts.index(slot).load(lanes(1)), 0)
            if (doubts > 0) & (done.is_careful == 0):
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
    IS_CAREFUL: gl.constexpr,
    call: gl.tuple,
    F: gl.constexpr,
    C: gl.constexpr,
) -> None:
    tickets, halves = shared.tickets.buffers
    slot = rings.slot_of(turn, C.blocks)
    work.write_ticket(tickets, slot, work.make_ticket(own, IS_CAREFUL, None, call, False, F, C))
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



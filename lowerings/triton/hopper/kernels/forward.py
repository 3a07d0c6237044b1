"""The Hopper forward kernel: persistent and warp-specialised, with TMA and WGMMA.

Tiles: a work tile is 128 queries of one head. A step is 128 keys, or 64 if V is wider than 128.

Warps:

    2 consumer warpgroups   each take 64 queries through the softmax; see `softmax.py`
    1 scheduler warp        takes work tiles, loads their Q, and stores their O
    1 K producer warp       streams K, with each step's state
    1 V producer warp       streams V, with the tiles of dense masks and biases

Pipeline: K has `C.stages` stages, and V `C.value_stages`. Q has `C.blocks`, and O leaves through
its buffer. `hopper/tiles.py` has the numbers.

A work tile first takes the short cuts of `softmax.py`. If a consumer finds that those did not hold,
the scheduler issues it again, to be computed exactly.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from compile_attn.lowerings.triton.hopper.kernels import pipelines, staging, work
from compile_attn.lowerings.triton.hopper.kernels.language import (
    HALF,
    barrier,
    constant,
    lanes,
)
from compile_attn.lowerings.triton.hopper.kernels.softmax import consume, half_of
from compile_attn.lowerings.triton.kernels.block_masks import BLOCK

_LAST_ROUNDS = gl.constexpr(4)


class Shared(NamedTuple):
    """The pipelines and buffers in shared memory."""

    work_tiles: Any
    halves: Any  # Each consumer's half of Q, which its O then replaces.
    doubts: Any  # Whether each row has to be recomputed exactly.
    k: Any
    v: Any
    step_states: Any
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
    residual: gl.tensor,
    sink: gl.tuple,
    row_max_ptr: gl.tensor,
    row_sum_ptr: gl.tensor,
    least_quick: gl.tensor,
    queue: gl.tuple,
    call: gl.tuple,
    F: gl.constexpr,
    C: gl.constexpr,
) -> None:
    dense, outs = staging.given(dense_0, dense_1), staging.given(out, out_copy)
    shared = Shared(
        work.new_work_tiles(C.blocks + 1),
        pipelines.new_pipeline((pipelines.tiles_of(q, 2 * C.blocks * C.room),), C.blocks, 2, 2),
        pipelines.vectors_of(gl.int32, C.blocks, BLOCK),
        pipelines.new_operand(k, C.key_pieces, C.stages, 2),
        pipelines.new_operand(v, C.value_pieces, C.value_stages, 1),
        staging.new_step_states(False, F, C),
        staging.new_dense_pipeline(dense, C),
    )
    sinks = () if sink is None else (sink,)
    residuals = () if residual is None else (residual,)
    gl.warp_specialize(
        [
            (
                consume,
                (
                    shared,
                    sinks,
                    residuals,
                    row_max_ptr,
                    row_sum_ptr,
                    least_quick,
                    call,
                    gl.constexpr(0),
                    F,
                    C,
                ),
            ),
            (
                consume,
                (
                    shared,
                    sinks,
                    residuals,
                    row_max_ptr,
                    row_sum_ptr,
                    least_quick,
                    call,
                    gl.constexpr(1),
                    F,
                    C,
                ),
            ),
            (_schedule, (shared, q, outs, queue, call, F, C)),
            (_load_keys, (shared, k, call, F, C)),
            (_load_values, (shared, v, dense, call, F, C)),
        ],
        [4, 1, 1, 1],
        [C.registers, C.spare_registers, C.spare_registers, C.spare_registers],
    )
    pipelines.close((shared.work_tiles, shared.halves, shared.k, shared.v, shared.dense))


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
    number, issued, retired = gl.program_id(0), constant(0, gl.int32), constant(0, gl.int32)
    blocks = work.count_blocks(queue, call, False)
    if F.is_masked:
        queue = work.widened(queue, call, False, F)
    upcoming = _work_tile(work.locate(queue, number, call, False), 0, call, F, C)
    is_taken = constant(True, gl.int1)
    while (number < blocks) | (retired < issued):
        # Near the end, a block that is taken early would wait while other programs idle.
        is_early = number + _LAST_ROUNDS * gl.num_programs(0) < blocks if F.is_masked else True
        if (number < blocks) & ~is_taken & ((issued - retired < 2) | is_early):
            number, is_taken = work.next_block(queue, number, blocks, F), ~is_taken
            own = work.locate(queue, gl.minimum(number, blocks - 1), call, False)
            upcoming = _work_tile(own, 0, call, F, C)
        elif (number < blocks) & is_taken & (issued - retired < C.blocks):
            _issue(shared, issued, q, upcoming, call, F, C)
            issued, is_taken = issued + 1, ~is_taken
        else:
            done = work.read_work_tile(shared.work_tiles, retired)
            slot = pipelines.acquire(shared.halves, retired + C.blocks)
            retired += 1
            doubts = gl.max(shared.doubts.index(slot).load(lanes(1)), 0)
            if (doubts > 0) & (done.is_exact == 0):
                again = _work_tile((done.b, done.h, done.start), 1, call, F, C)
                _issue(shared, issued, q, again, call, F, C)
                issued += 1
            else:
                for n in gl.static_range(len(outs)):
                    for w in gl.static_range(2):
                        corner = (done.b, done.h, done.start + w * HALF)
                        half = half_of(shared, slot, w, C.value_pieces, C)
                        pipelines.store_pieces(outs[n], corner, half)
    work.send_work_tile(shared.work_tiles, issued, work.last_work_tile())
    tma.store_wait(0)


@gluon.jit
def _work_tile(
    own: gl.tuple, IS_CAREFUL: gl.constexpr, call: gl.tuple, F: gl.constexpr, C: gl.constexpr
) -> gl.tuple:
    return work.make_work_tile(own, IS_CAREFUL, None, call, False, F, C)


@gluon.jit
def _issue(
    shared: gl.tuple,
    turn: gl.tensor,
    q: gl.tensor,
    work_tile: gl.tuple,
    call: gl.tuple,
    F: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """Send a work tile to the other warps, and start the TMA load of its Q."""
    work.send_work_tile(shared.work_tiles, turn, work_tile)
    tma.store_wait(0)  # A result may still be leaving the slot.
    barrier()
    slot = pipelines.slot_of(turn, C.blocks)
    ready = shared.halves.ready.index(slot)
    mbarrier.expect(ready, 2 * C.key_pieces * q.block_type.nbytes)
    for w in gl.static_range(2):
        corner = (work_tile.b, work_tile.h, work_tile.start + w * HALF)
        pipelines.load_pieces(q, corner, ready, half_of(shared, slot, w, C.key_pieces, C))
    staging.stage_queries(shared.step_states, turn, work_tile, call, F)
    pipelines.publish(shared.halves, turn)


@gluon.jit
def _load_keys(
    shared: gl.tuple, k: gl.tensor, call: gl.tuple, F: gl.constexpr, C: gl.constexpr
) -> None:
    work.serve(_next_keys, (shared, k), shared.work_tiles, None, call, False, F, C)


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
    step_state = staging.compose_step_state(corner, call, IS_FULL, False, F, C)
    pipelines.stream(shared.k, counts[0], k, (b, h // call.group, column))
    staging.write_step_state(shared.step_states, counts[0], step_state)
    pipelines.publish(shared.k, counts[0])
    return counts[0] + 1, counts[1]


@gluon.jit
def _load_values(
    shared: gl.tuple,
    v: gl.tensor,
    dense: gl.tuple,
    call: gl.tuple,
    F: gl.constexpr,
    C: gl.constexpr,
) -> None:
    work.serve(_next_values, (shared, v, dense), shared.work_tiles, None, call, False, F, C)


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
    pipelines.stream(shared.v, counts[0], v, (b, h // call.group, column))
    return counts[0] + 1, dense_count

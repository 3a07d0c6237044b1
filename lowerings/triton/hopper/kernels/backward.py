"""The Hopper backward kernel: persistent and warp-specialised, in one pass or several.

Tiles: a work tile keeps 128 rows of two operands *resident*, and its steps *stream* the other two,
up to 128 rows at a time. A pass sums the gradients of the resident ones.

    C.down    resident    streamed                             sums
    True      K and V     Q and dO, of every head in a group   dK, dV or both
    False     Q and dO    K and V                              dQ

With `C.is_one_pass` it goes down, and adds to dQ on the way; see `one_pass.py`. Else no sum is
shared between programs, and so gradients repeat exactly.

Warps:

    2 consumer warpgroups   each sum the gradients of 64 rows; see `gradients.py`
    1 scheduler warp        takes work tiles, loads the resident operands and stores their sums
    1 producer warp         streams Q or K, with each step's state
    1 producer warp         streams dO or V, with the tiles of dense masks and biases

Pipeline: the streamed operands have `C.stages` and `C.value_stages` stages, and the resident ones
`C.blocks`. The row statistics travel with Q. `hopper/tiles.py` has the numbers.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from compile_attn.lowerings.triton.hopper.kernels import (
    one_pass,
    pipelines,
    staging,
    statistics,
    work,
)
from compile_attn.lowerings.triton.hopper.kernels.gradients import consume
from compile_attn.lowerings.triton.hopper.kernels.language import barrier, constant
from compile_attn.lowerings.triton.kernels.block_masks import BLOCK
from compile_attn.lowerings.triton.kernels.forward import MASKED_ROW


class Shared(NamedTuple):
    """The pipelines and buffers in shared memory."""

    work_tiles: Any
    resident: Any  # Q or K, then dO or V. A pass for dV alone has only the first.
    streamed: Any  # K or Q, then V or dO.
    step_states: Any
    statistics: Any
    dense: Any
    exchange: Any  # See `one_pass.new_exchange`.
    row_max: Any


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
    masked_rows: gl.tensor,
    shares: gl.tensor,
    queue: gl.tuple,
    call: gl.tuple,
    F: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """The kernel. A gradient that this pass does not write is None, and `d_reads` start at 0.

    Going down, a GQA group is cut into `shares`, and each has its own head in `d_k` and `d_v`.
    """
    dense = staging.given(dense_0, dense_1)
    if C.down:
        resident, streamed, results = (k, v), (q, d_out), staging.given(d_k, d_v)
    else:
        resident, streamed, results = (q, d_out), (k, v), (d_q,)
    if C.sums_d_scores:
        kept = (
            pipelines.new_operand(resident[0], C.key_pieces, C.blocks, 1 if C.down else 2),
            pipelines.new_operand(resident[1], C.value_pieces, C.blocks, 1),
        )
    else:
        kept = (pipelines.new_operand(k, C.room, C.blocks, 1),)
    shared = Shared(
        work.new_work_tiles(1),
        kept,
        (
            pipelines.new_operand(streamed[0], C.key_pieces, C.stages, 2),
            pipelines.new_operand(streamed[1], C.value_pieces, C.value_stages, 1),
        ),
        staging.new_step_states(C.down, F, C),
        statistics.allocate(C),
        staging.new_dense_pipeline(dense, C),
        one_pass.new_exchange(q, d_q, C) if C.is_one_pass else (),
        rows.row_max,
    )
    targets = (d_q, d_k, d_v) if C.is_one_pass else ()
    gl.warp_specialize(
        [
            (consume, (shared, targets, d_reads, call, gl.constexpr(0), F, C)),
            (consume, (shared, targets, d_reads, call, gl.constexpr(1), F, C)),
            (_schedule, (shared, resident, results, rows, masked_rows, shares, queue, call, F, C)),
            (_load_first, (shared, streamed[0], rows, masked_rows, call, F, C)),
            (_load_second, (shared, streamed[1], dense, masked_rows, call, F, C)),
        ],
        [4, 1, 1, 1],
        [C.registers, C.spare_registers, C.spare_registers, C.spare_registers],
    )
    pipelines.close((shared.work_tiles, shared.dense))
    pipelines.close(shared.resident)
    pipelines.close(shared.streamed)


@gluon.jit
def _schedule(
    shared: gl.tuple,
    resident: gl.tuple,
    results: gl.tuple,
    rows: gl.tuple,
    masked_rows: gl.tensor,
    shares: gl.tensor,
    queue: gl.tuple,
    call: gl.tuple,
    F: gl.constexpr,
    C: gl.constexpr,
) -> None:
    number, turn = gl.program_id(0), constant(0, gl.int32)
    blocks, last = work.count_blocks(queue, call, C.down), (turn, turn, turn)
    if F.is_masked:
        queue = work.widened(queue, call, C.down, F)
    while number < blocks:
        own, visits_empty = work.locate(queue, number, call, C.down), 1
        if not C.down:
            loaded = statistics.load(rows, own, call, BLOCK)
            visits_empty = gl.max((loaded[0] <= MASKED_ROW).to(gl.int32), 0)
        work_tile = work.make_work_tile(own, visits_empty, masked_rows, call, C.down, F, C)
        work.send_work_tile(shared.work_tiles, turn, work_tile)
        if C.blocks == 1:
            _retire(shared, turn - 1, results, last, C)
        for n in gl.static_range(len(shared.resident)):
            corner = (own[0], own[1] // shares, own[2])
            pipelines.stream(shared.resident[n], turn, resident[n], corner)
        if not C.down:
            statistics.write(shared.statistics, pipelines.slot_of(turn, C.blocks), loaded, F, C)
            staging.stage_queries(shared.step_states, turn, work_tile, call, F)
            pipelines.publish(shared.resident[0], turn)
        if C.blocks > 1:
            _retire(shared, turn - 1, results, last, C)
        turn, last = turn + 1, own
        # A block that is taken early waits while others idle.
        pipelines.acquire(shared.work_tiles, turn)
        number = work.next_block(queue, number, blocks, F)
    work.send_work_tile(shared.work_tiles, turn, work.last_work_tile())
    _retire(shared, turn - 1, results, last, C)


@gluon.jit
def _retire(
    shared: gl.tuple, turn: gl.tensor, results: gl.tuple, corner: gl.tuple, C: gl.constexpr
) -> None:
    """Store a work tile's gradients, which the consumers leave in place of its operands."""
    if not C.is_one_pass:
        if turn >= 0:
            for n in gl.static_range(len(results)):
                slot = pipelines.acquire(shared.resident[n], turn + C.blocks)
                boxes = pipelines.boxes(shared.resident[n], slot)
                pipelines.store_pieces(results[n], corner, boxes)
            tma.store_wait(0)
            barrier()


@gluon.jit
def _streamed_rows(corner: gl.tuple, call: gl.tuple, C: gl.constexpr) -> gl.tuple:
    b, h, row, column = corner
    return (b, h, row) if C.down else (b, h // call.group, column)


@gluon.jit
def _load_first(
    shared: gl.tuple,
    operand: gl.tensor,
    rows: gl.tuple,
    masked_rows: gl.tensor,
    call: gl.tuple,
    F: gl.constexpr,
    C: gl.constexpr,
) -> None:
    context = (shared, operand, rows)
    work.serve(_next_first, context, shared.work_tiles, masked_rows, call, C.down, F, C)


@gluon.jit
def _next_first(
    context: gl.tuple,
    counts: gl.tuple,
    corner: gl.tuple,
    call: gl.tuple,
    IS_FULL: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    shared, operand, rows = context
    if C.down:
        loaded = statistics.load(rows, corner, call, C.step)
    pipelines.stream(shared.streamed[0], counts[0], operand, _streamed_rows(corner, call, C))
    if C.down:
        statistics.write(shared.statistics, pipelines.slot_of(counts[0], C.stages), loaded, F, C)
    step_state = staging.compose_step_state(corner, call, IS_FULL, C.down, F, C)
    staging.write_step_state(shared.step_states, counts[0], step_state)
    pipelines.publish(shared.streamed[0], counts[0])
    return counts[0] + 1, counts[1]


@gluon.jit
def _load_second(
    shared: gl.tuple,
    operand: gl.tensor,
    dense: gl.tuple,
    masked_rows: gl.tensor,
    call: gl.tuple,
    F: gl.constexpr,
    C: gl.constexpr,
) -> None:
    context = (shared, operand, dense)
    work.serve(_next_second, context, shared.work_tiles, masked_rows, call, C.down, F, C)


@gluon.jit
def _next_second(
    context: gl.tuple,
    counts: gl.tuple,
    corner: gl.tuple,
    call: gl.tuple,
    IS_FULL: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    shared, operand, dense = context
    pipelines.stream(shared.streamed[1], counts[0], operand, _streamed_rows(corner, call, C))
    return counts[0] + 1, staging.stream_dense(shared.dense, counts[1], dense, corner, IS_FULL, F)

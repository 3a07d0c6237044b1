"""The Hopper backward kernel: dQ, dK and dV in one persistent, warp-specialised pass.

Tiles: a work tile is 128 keys of one key head. Its steps walk down the queries of every head in the
GQA group, 128 at a time, or 64 at a head_dim of 128.

Warps:

    2 consumer warpgroups   each accumulate dK and dV for 64 keys; see `gradients.py`
    1 scheduler warp        takes work tiles, and loads their K and V
    1 Q producer warp       streams Q, with the row statistics and each step's state
    1 dO producer warp      streams dO, with the tiles of dense masks and biases

Pipeline: Q and dO have `C.stages` stages each, and K and V have `C.blocks`. The consumers swap
their halves of dS through two more. `hopper/tiles.py` has the numbers.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from compile_attn.lowerings.triton.hopper.kernels import pipelines, staging, work
from compile_attn.lowerings.triton.hopper.kernels.gradients import consume
from compile_attn.lowerings.triton.hopper.kernels.language import constant, lanes
from compile_attn.lowerings.triton.kernels.block_masks import BLOCK
from compile_attn.lowerings.triton.kernels.forward import LOG2_E
from compile_attn.lowerings.triton.kernels.memory import row_offsets

# Up to here a row's maximum and sum can be merged into one float32, to 13 bits.
HUGE = gl.constexpr(1024.0)


class Shared(NamedTuple):
    """The pipelines and buffers in shared memory."""

    work_tiles: Any
    k: Any
    v: Any
    queries: Any
    d_outs: Any
    step_states: Any
    statistics: Any
    dense: Any
    d_products: Any  # Each consumer writes half of a tile, and reads all of it.
    results: Any  # For each consumer, on their way to memory.
    row_max: Any


class Statistics(NamedTuple):
    """The row statistics of a step's queries. They share the stages and barriers of Q."""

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
    masked_rows: gl.tensor,
    queue: gl.tuple,
    call: gl.tuple,
    F: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """The kernel. `d_q` is float32, without the factor `F.d_gain`. It and `d_reads` start at 0."""
    dense = staging.given(dense_0, dense_1)
    d_products = gl.allocate_shared_memory(
        q.dtype, [2, BLOCK, C.step], gl.NVMMASharedLayout(128, 16, 2)
    )
    shared = Shared(
        work.new_work_tiles(1),
        pipelines.new_pipeline((pipelines.tiles_of(k, C.blocks),), C.blocks, 1, 2),
        pipelines.new_pipeline((pipelines.tiles_of(v, C.blocks),), C.blocks, 1, 2),
        pipelines.new_pipeline((pipelines.tiles_of(q, C.stages),), C.stages, 2, 2),
        pipelines.new_pipeline((pipelines.tiles_of(d_out, C.stages),), C.stages, 1, 2),
        staging.new_step_states(True, F, C),
        Statistics(
            pipelines.vectors_of(gl.int32, C.stages, 1),
            pipelines.vectors_of(gl.float32, C.stages, C.step),
            pipelines.vectors_of(gl.float32, C.stages, C.step),
        ),
        staging.new_dense_pipeline(dense, C),
        pipelines.new_pipeline((d_products,), 2, 2, 2),
        (pipelines.tiles_of(d_q, 1), pipelines.tiles_of(d_q, 1)),
        rows.row_max,
    )
    gl.warp_specialize(
        [
            (consume, (shared, d_q, d_k, d_v, d_reads, call, gl.constexpr(0), F, C)),
            (consume, (shared, d_q, d_k, d_v, d_reads, call, gl.constexpr(1), F, C)),
            (_schedule, (shared, k, v, masked_rows, queue, call, F, C)),
            (_load_queries, (shared, q, rows, masked_rows, call, F, C)),
            (_load_d_outs, (shared, d_out, dense, masked_rows, call, F, C)),
        ],
        [4, 1, 1, 1],
        [C.registers, C.spare_registers, C.spare_registers, C.spare_registers],
    )
    pipelines.close(
        (
            shared.work_tiles,
            shared.k,
            shared.v,
            shared.queries,
            shared.d_outs,
            shared.dense,
            shared.d_products,
        )
    )


@gluon.jit
def _schedule(
    shared: gl.tuple,
    k: gl.tensor,
    v: gl.tensor,
    masked_rows: gl.tensor,
    queue: gl.tuple,
    call: gl.tuple,
    F: gl.constexpr,
    C: gl.constexpr,
) -> None:
    number, turn = gl.program_id(0), constant(0, gl.int32)
    if F.is_masked:
        queue = work.widened(queue, call, True, F)
    while number < work.count_blocks(queue, call, True):
        work_tile = work.make_work_tile(
            work.locate(queue, number, call, True), 1, masked_rows, call, True, F, C
        )
        work.send_work_tile(shared.work_tiles, turn, work_tile)
        corner = (work_tile.b, work_tile.h, work_tile.start, 0)
        pipelines.stream(shared.k, turn, k, corner)
        pipelines.stream(shared.v, turn, v, corner)
        turn += 1
        pipelines.acquire(
            shared.work_tiles, turn
        )  # A block that is taken early waits while others idle.
        number = work.next_block(queue, number, F)
    work.send_work_tile(shared.work_tiles, turn, work.last_work_tile())


@gluon.jit
def _load_queries(
    shared: gl.tuple,
    q: gl.tensor,
    rows: gl.tuple,
    masked_rows: gl.tensor,
    call: gl.tuple,
    F: gl.constexpr,
    C: gl.constexpr,
) -> None:
    work.serve(_next_queries, (shared, q, rows), shared.work_tiles, masked_rows, call, True, F, C)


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
    row_max = gl.load(rows.row_max + offsets, i < call.queries, 0.0)
    log2_sum = gl.load(rows.log2_sum + offsets, i < call.queries, 0.0)
    delta = gl.load(rows.delta + offsets, i < call.queries, 0.0)
    pipelines.stream(shared.queries, counts[0], q, (b, h, row, 0))

    slot, statistics = pipelines.slot_of(counts[0], C.stages), shared.statistics
    is_huge = gl.max((gl.abs(row_max) > HUGE).to(gl.int32), 0)
    pipelines.write_number(statistics.is_huge, slot, is_huge)
    statistics.offset.index(slot).store(
        -gl.where(is_huge != 0, log2_sum, gl.fma(row_max, LOG2_E, log2_sum))
    )
    statistics.delta.index(slot).store(delta)
    staging.write_step_state(
        shared.step_states, counts[0], staging.compose_step_state(corner, call, IS_FULL, True, F, C)
    )
    pipelines.publish(shared.queries, counts[0])
    return counts[0] + 1, counts[1]


@gluon.jit
def _load_d_outs(
    shared: gl.tuple,
    d_out: gl.tensor,
    dense: gl.tuple,
    masked_rows: gl.tensor,
    call: gl.tuple,
    F: gl.constexpr,
    C: gl.constexpr,
) -> None:
    work.serve(
        _next_d_outs, (shared, d_out, dense), shared.work_tiles, masked_rows, call, True, F, C
    )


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
    pipelines.stream(shared.d_outs, counts[0], d_out, (b, h, row, 0))
    return counts[0] + 1, staging.stream_dense(shared.dense, counts[1], dense, corner, IS_FULL, F)

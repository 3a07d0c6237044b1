"""The persistent tile scheduler: how programs share the work tiles, and which steps each has.

A work tile is a block of 128 queries or, going DOWN for dK and dV, of 128 keys. A program's
scheduler warp takes them from a queue, by an atomic counter if there is a mask and else round
robin. It hands each to the other warps through a pipeline. One tile of its scores is a step.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from compile_attn.lowerings.triton.hopper.kernels.language import constant, lanes
from compile_attn.lowerings.triton.hopper.kernels.pipelines import (
    acquire,
    new_pipeline,
    publish,
    read_number,
    receive,
    release,
    slot_of,
    vectors_of,
    write_number,
)
from compile_attn.lowerings.triton.kernels.block_masks import (
    BLOCK,
    EMPTY,
    FULL,
    PARTIAL,
    count_runs,
    run_extent,
    span_of,
)
from compile_attn.lowerings.triton.kernels.memory import row_offsets, swizzled


class Queue(NamedTuple):
    """The scheduler's state, which all programs share."""

    # A counter that starts at zero. It is never read if each program has only one work tile. With
    # no mask all cost the same, so None.
    taken: Any
    heads: Any  # Counted across the batch.
    together: Any  # How many heads go through their blocks side by side.


class WorkTile(NamedTuple):
    """A block of one head, and its counts of steps."""

    b: Any
    h: Any  # Going down, a share of the GQA group: `call.group` heads.
    start: Any
    is_exact: Any  # No short cuts. Empty tiles are visited too, if they may count.
    partial_steps: Any  # Forward they come first, since they tend to hold the largest scores.
    full_steps: Any  # In backward they come first. Empty tiles are always last.
    steps: Any  # Zero ends the program.


_FIELDS = gl.constexpr(len(WorkTile._fields))


@gluon.jit
def count_blocks(queue: gl.tuple, call: gl.tuple, DOWN: gl.constexpr) -> gl.tensor:
    return queue.heads * gl.cdiv(call.keys if DOWN else call.queries, BLOCK)


@gluon.jit
def widened(queue: gl.tuple, call: gl.tuple, DOWN: gl.constexpr, F: gl.constexpr) -> gl.tuple:
    """The queue with more heads side by side, if each block streams only a part of its head.

    L2 then has room for them, and they even out the end of the queue. All programs sample the same
    32 blocks, and so agree.
    """
    together = gl.to_tensor(queue.together)
    lane = gl.arange(0, 32, lanes(1))
    head = lane * (queue.heads * (call.group if DOWN else 1)) // 32
    line = (lane * 13 % 32 * 2 + 1) * gl.cdiv(call.keys if DOWN else call.queries, BLOCK) // 64
    own = (head // call.heads, head % call.heads, line * BLOCK)
    span = span_of(call, own, FULL, DOWN, F) + span_of(call, own, PARTIAL, DOWN, F)
    streamed = gl.maximum(gl.max(span, 0), 1) * BLOCK
    while (2 * streamed <= (call.queries if DOWN else call.keys)) & (together < queue.heads):
        streamed, together = 2 * streamed, gl.minimum(2 * together, queue.heads)
    return Queue(queue.taken, queue.heads, together)


@gluon.jit
def next_block(queue: gl.tuple, number: gl.tensor, blocks: gl.tensor, F: gl.constexpr) -> gl.tensor:
    if F.is_masked:
        if blocks > gl.num_programs(0):
            number = gl.atomic_add(queue.taken, 1, sem="relaxed")
    return number + gl.num_programs(0)


@gluon.jit
def locate(queue: gl.tuple, number: gl.tensor, call: gl.tuple, DOWN: gl.constexpr) -> gl.tuple:
    """The batch entry, head and start of a block. Those that a causal mask makes long go first."""
    blocks = gl.cdiv(call.keys if DOWN else call.queries, BLOCK)
    head, block = swizzled(number, blocks, queue.heads, queue.together)
    heads = call.heads // call.group if DOWN else call.heads
    return head // heads, head % heads, (block if DOWN else blocks - 1 - block) * BLOCK


@gluon.jit
def new_work_tiles(DEPTH: gl.constexpr) -> gl.tuple:
    """The pipeline of work tiles. Two producers and two consumers read each."""
    return new_pipeline((vectors_of(gl.int32, DEPTH * _FIELDS, 1),), DEPTH, 1, 4)


@gluon.jit
def make_work_tile(
    own: gl.tuple,
    is_exact: gl.tensor,
    masked_rows: gl.tensor,
    call: gl.tuple,
    DOWN: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    zero = constant(0, gl.int32)
    draft = WorkTile(own[0], own[1], own[2], zero + is_exact, zero, zero, zero)
    partial = _walk_kind(_count, (), (zero,), draft, masked_rows, call, PARTIAL, DOWN, F, C)[0]
    full = _walk_kind(_count, (), (zero,), draft, masked_rows, call, FULL, DOWN, F, C)[0]
    steps = partial + full
    if F.revisits:
        steps = _walk_kind(_count, (), (steps,), draft, masked_rows, call, EMPTY, DOWN, F, C)[0]
    return WorkTile(own[0], own[1], own[2], draft.is_exact, partial, full, gl.maximum(steps, 1))


@gluon.jit
def _count(
    _: gl.tuple,
    counts: gl.tuple,
    corner: gl.tuple,
    call: gl.tuple,
    IS_FULL: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    return (counts[0] + 1,)


@gluon.jit
def last_work_tile() -> gl.tuple:
    zero = constant(0, gl.int32)
    return WorkTile(zero, zero, zero, zero, zero, zero, zero)


@gluon.jit
def send_work_tile(work_tiles: gl.tuple, turn: gl.tensor, work_tile: gl.tuple) -> None:
    slot = acquire(work_tiles, turn)
    for n in gl.static_range(_FIELDS):
        write_number(work_tiles.buffers[0], slot * _FIELDS + n, work_tile[n])
    publish(work_tiles, turn)


@gluon.jit
def read_work_tile(work_tiles: gl.tuple, turn: gl.tensor) -> gl.tuple:
    fields = ()
    for n in gl.static_range(_FIELDS):
        fields += (
            read_number(
                work_tiles.buffers[0], slot_of(turn, work_tiles.ready.shape[0]) * _FIELDS + n
            ),
        )
    return WorkTile(*fields)


@gluon.jit
def receive_work_tile(work_tiles: gl.tuple, turn: gl.tensor) -> gl.tuple:
    receive(work_tiles, turn)
    work_tile = read_work_tile(work_tiles, turn)
    release(work_tiles, turn)
    return work_tile


@gluon.jit
def serve(
    VISIT: gl.constexpr,
    context: gl.tuple,
    work_tiles: gl.tuple,
    masked_rows: gl.tensor,
    call: gl.tuple,
    DOWN: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """The loop of a producer warp: it calls VISIT for each step of each work tile.

    VISIT gets `context`, the counts so far of steps and of dense tiles, and the tile's corner.
    """
    turn = constant(0, gl.int32)
    counts = (turn, turn)
    receive(work_tiles, turn)
    work_tile = read_work_tile(work_tiles, turn)
    while work_tile.steps > 0:
        before = counts[0]
        counts = _walk_kind(
            VISIT,
            context,
            counts,
            work_tile,
            masked_rows,
            call,
            FULL if C.is_backward else PARTIAL,
            DOWN,
            F,
            C,
        )
        counts = _walk_kind(
            VISIT,
            context,
            counts,
            work_tile,
            masked_rows,
            call,
            PARTIAL if C.is_backward else FULL,
            DOWN,
            F,
            C,
        )
        if F.revisits:
            counts = _walk_kind(
                VISIT, context, counts, work_tile, masked_rows, call, EMPTY, DOWN, F, C
            )
        if counts[0] == before:  # The pipeline needs a step. One past the end adds nothing.
            beyond = gl.cdiv(gl.to_tensor(call.queries if DOWN else call.keys), BLOCK) * BLOCK
            corner = _corner(work_tile, work_tile.h * (call.group if DOWN else 1), beyond, DOWN)
            counts = VISIT(context, counts, corner, call, False, F, C)
        # Only now, so that a scheduler can tell that the block ends soon.
        release(work_tiles, turn)
        turn += 1
        receive(work_tiles, turn)
        work_tile = read_work_tile(work_tiles, turn)


@gluon.jit
def _walk_kind(
    VISIT: gl.constexpr,
    context: gl.tuple,
    counts: gl.tuple,
    work_tile: gl.tuple,
    masked_rows: gl.tensor,
    call: gl.tuple,
    KIND: gl.constexpr,
    DOWN: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    members = call.group if DOWN else 1
    for h in range(work_tile.h * members, (work_tile.h + 1) * members):
        own = (work_tile.b, h, work_tile.start)
        lowest, highest = 0, call.queries if DOWN else call.keys
        if KIND == EMPTY and DOWN:
            lowest = gl.load(masked_rows + row_offsets(call, work_tile.b, h, 0, 2))
            highest = gl.load(masked_rows + row_offsets(call, work_tile.b, h, 1, 2))
        is_needed = work_tile.is_exact != 0 if KIND == EMPTY else True
        for run in range(count_runs(call, own, KIND, is_needed, DOWN, F)):
            first, stop = run_extent(call, own, KIND, run, DOWN, F)
            for along in range(gl.maximum(first, lowest), gl.minimum(stop, highest), C.step):
                corner = _corner(work_tile, h, along, DOWN)
                counts = VISIT(context, counts, corner, call, KIND == FULL, F, C)
    return counts


@gluon.jit
def _corner(work_tile: gl.tuple, h: gl.tensor, along: gl.tensor, DOWN: gl.constexpr) -> gl.tuple:
    """The batch entry, head, first query and first key of a tile."""
    return work_tile.b, h, along if DOWN else work_tile.start, work_tile.start if DOWN else along

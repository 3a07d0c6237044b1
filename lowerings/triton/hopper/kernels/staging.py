"""Brings what the formulas read into shared memory, ahead of the consumers.

What varies along one side of a tile is computed once, by a producer warp. It goes into the *step
state*, with the tile's position. Dense masks and biases come by TMA.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from compile_attn.lowerings.triton.hopper import tiles
from compile_attn.lowerings.triton.hopper.kernels.language import (
    HALF,
    accumulator,
    across,
    down,
    lanes,
    load_async,
    matrix,
)
from compile_attn.lowerings.triton.hopper.kernels.pipelines import (
    acquire,
    new_pipeline,
    read_number,
    receive,
    release,
    slot_of,
    tiles_of,
    vectors_of,
    write_number,
)
from compile_attn.lowerings.triton.kernels.arguments import Place
from compile_attn.lowerings.triton.kernels.block_masks import BLOCK

# Step states have no barriers. They ride on an operand's pipeline, and have more stages than it.
STATE_STAGES = gl.constexpr(tiles.STATE_STAGES)
_LONGEST = gl.constexpr(2**30)


class StepStates(NamedTuple):
    """What a producer tells the consumers of each step."""

    heads: Any
    starts: Any  # Along the side that the steps walk.
    overhangs: Any  # 1 if the tile reaches beyond the matrix, else 0.
    by_query: Any
    by_key: Any


@gluon.jit
def new_step_states(DOWN: gl.constexpr, F: gl.constexpr, C: gl.constexpr) -> gl.tuple:
    gl.static_assert(C.stages < STATE_STAGES and C.blocks < STATE_STAGES)
    by_query, by_key = (), ()
    for n in gl.static_range(len(F.query_types)):
        by_query += (vectors_of(F.query_types[n], STATE_STAGES, C.step if DOWN else BLOCK),)
    for n in gl.static_range(len(F.key_types)):
        by_key += (vectors_of(F.key_types[n], STATE_STAGES, BLOCK if DOWN else C.step),)
    numbers = (
        vectors_of(gl.int32, STATE_STAGES, 1),
        vectors_of(gl.int32, STATE_STAGES, 1),
        vectors_of(gl.int32, STATE_STAGES, 1),
    )
    return StepStates(*numbers, by_query, by_key)


@gluon.jit
def compose_step_state(
    corner: gl.tuple,
    call: gl.tuple,
    IS_FULL: gl.constexpr,
    DOWN: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """The state of the step at `corner`, in the producer's registers."""
    b, h, row, column = corner
    i = row + gl.arange(0, C.step if DOWN else BLOCK, lanes(1))
    j = column + gl.arange(0, BLOCK if DOWN else C.step, lanes(1))
    at = Place(b, h, i, j)
    is_beyond = (row + i.shape[0] > call.queries) | (column + j.shape[0] > call.keys)
    by_query, by_key = (), ()
    if not (IS_FULL and F.is_plain):
        by_key = F.by_key(at, call, IS_FULL)
        if DOWN:  # Else all steps of a work tile share them; see `stage_queries`.
            by_query = F.by_query(at, call, IS_FULL)
    return StepStates(h, row if DOWN else column, is_beyond.to(gl.int32), by_query, by_key)


@gluon.jit
def write_step_state(step_states: gl.tuple, step: gl.tensor, step_state: gl.tuple) -> None:
    slot = slot_of(step, STATE_STAGES)
    write_number(step_states.heads, slot, step_state.heads)
    write_number(step_states.starts, slot, step_state.starts)
    write_number(step_states.overhangs, slot, step_state.overhangs)
    _write_vectors(step_states.by_query, slot, step_state.by_query)
    _write_vectors(step_states.by_key, slot, step_state.by_key)


@gluon.jit
def stage_queries(
    step_states: gl.tuple, turn: gl.tensor, work_tile: gl.tuple, call: gl.tuple, F: gl.constexpr
) -> None:
    """Write the vectors by query, once for a work tile, so that no load of K waits."""
    i = work_tile.start + gl.arange(0, BLOCK, lanes(1))
    by_query = F.by_query(Place(work_tile.b, work_tile.h, i, None), call, False)
    _write_vectors(step_states.by_query, slot_of(turn, STATE_STAGES), by_query)


@gluon.jit
def _write_vectors(buffers: gl.tuple, slot: gl.tensor, vectors: gl.tuple) -> None:
    for n in gl.static_range(len(vectors)):
        buffers[n].index(slot).store(vectors[n].to(buffers[n].dtype))


@gluon.jit
def read_step_state(
    step_states: gl.tuple,
    step: gl.tensor,
    turn: gl.tensor,
    work_tile: gl.tuple,
    W: gl.constexpr,
    DOWN: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """The indices of warpgroup W's half of a tile, and its vectors by query and by key.

    `turn` is the work tile's, and is not needed going DOWN.
    """
    slot, fixed_slot = slot_of(step, STATE_STAGES), slot_of(step if DOWN else turn, STATE_STAGES)
    # The masks change nothing. They tell LLVM which bits of an index are the same in a whole tile.
    own = ((work_tile.start & (_LONGEST - BLOCK)) + W * HALF + gl.arange(0, HALF, down(C.step)))[
        :, None
    ]
    first = gl.multiple_of(read_number(step_states.starts, slot) & (_LONGEST - C.step), C.step)
    along = (first + gl.arange(0, C.step, across(C.step)))[None, :]
    fixed, moving = (
        step_states.by_key if DOWN else step_states.by_query,
        step_states.by_query if DOWN else step_states.by_key,
    )
    columns, rows = (), ()
    for n in gl.static_range(len(fixed)):
        columns += (fixed[n].index(fixed_slot).slice(W * HALF, HALF).load(down(C.step))[:, None],)
    for n in gl.static_range(len(moving)):
        rows += (moving[n].index(slot).load(across(C.step))[None, :],)
    if DOWN:
        h = read_number(step_states.heads, slot)
        found = Place(work_tile.b, h, along, own, first, work_tile.start), rows, columns
    else:
        found = Place(work_tile.b, work_tile.h, own, along, work_tile.start, first), columns, rows
    return found


@gluon.jit
def overhangs(step_states: gl.tuple, step: gl.tensor) -> gl.tensor:
    """1 if the tile reaches past the matrix, else 0, as the count for a loop.

    ptxas would turn an `if` into predicates, which all tiles pay for.
    """
    return read_number(step_states.overhangs, slot_of(step, STATE_STAGES))


@gluon.jit
def given(first: gl.tensor, second: gl.tensor) -> gl.tuple:
    """Those of the two that are not None. Triton 3.6 cannot pass a tuple of descriptors."""
    found = ()
    if first is not None:
        found += (first,)
    if second is not None:
        found += (second,)
    return found


@gluon.jit
def new_dense_pipeline(descriptors: gl.tuple, C: gl.constexpr) -> gl.tuple:
    buffers = ()
    for n in gl.static_range(len(descriptors)):
        buffers += (tiles_of(descriptors[n], C.dense_stages),)
    return new_pipeline(buffers, C.dense_stages, len(descriptors) or 1, 2)


@gluon.constexpr_function
def needs_dense(formulas: Any, is_full: bool) -> bool:
    return bool(formulas.stages_full_tiles if is_full else formulas.staged_slots)


@gluon.jit
def stream_dense(
    pipeline: gl.tuple,
    count: gl.tensor,
    descriptors: gl.tuple,
    corner: gl.tuple,
    IS_FULL: gl.constexpr,
    F: gl.constexpr,
) -> gl.tensor:
    """Load a step's dense tiles by TMA, if it needs them. Return the new count of such steps."""
    if needs_dense(F, IS_FULL):
        slot = acquire(pipeline, count)
        for n in gl.static_range(len(descriptors)):
            source = descriptors[n]
            b, h = (
                gl.minimum(corner[0], source.shape[0] - 1),
                gl.minimum(corner[1], source.shape[1] - 1),
            )
            mbarrier.expect(pipeline.ready.index(slot), source.block_type.nbytes)
            target = pipeline.buffers[n].index(slot)
            load_async(source, (b, h, corner[2], corner[3]), pipeline.ready.index(slot), target)
        count += 1
    return count


@gluon.jit
def read_dense(
    pipeline: gl.tuple,
    count: gl.tensor,
    IS_FULL: gl.constexpr,
    W: gl.constexpr,
    DOWN: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """Warpgroup W's half of each dense tile, and the new count of dense tiles."""
    halves = ()
    if needs_dense(F, IS_FULL):
        slot = receive(pipeline, count)
        for n in gl.static_range(len(pipeline.buffers)):
            whole = matrix(pipeline.buffers[n].index(slot))
            if DOWN:
                half = whole.permute((1, 0)).slice(W * HALF, HALF)
            else:
                half = whole.slice(W * HALF, HALF)
            halves += (half.load(accumulator(C.step)),)
        fence_async_shared()  # TMA writes here next.
        release(pipeline, count)
        count += 1
    return halves, count

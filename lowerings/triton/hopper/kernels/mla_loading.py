"""The warps that feed the consumers of `mla_forward.py`.

A key's address is three loads away: the block mask's count, its runs, and the lookup. So a
scheduler warp runs ahead and leaves addresses in shared memory, and the gather warps only copy.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from compile_attn.lowerings.triton.hopper.kernels import pipelines
from compile_attn.lowerings.triton.hopper.kernels.language import (
    HALF,
    aligned,
    constant,
    gather_async,
)
from compile_attn.lowerings.triton.kernels import pack_gqa
from compile_attn.lowerings.triton.kernels.arguments import Place
from compile_attn.lowerings.triton.kernels.functions import prefetch
from compile_attn.lowerings.triton.kernels.memory import addresses

HEAD_DIM = gl.constexpr(512)
QUARTER = gl.constexpr(HEAD_DIM.value // 4)
ROWS = HALF
COLUMNS = HALF
ROTARY = COLUMNS
GATHER_WARPS = gl.constexpr(2)
_READERS = gl.constexpr(3)  # Of what the scheduler writes: the gather warps and both consumers.
_NUMBERS = gl.constexpr(5)  # In a `WorkTile`.
_LOOKING = gl.constexpr(gl.SliceLayout(1, gl.BlockedLayout([1, 1], [32, 1], [1, 1], [1, 0])))
_COPYING = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [GATHER_WARPS.value, 1], [1, 0]))


class WorkTile(NamedTuple):
    """What the scheduler says of a work tile."""

    b: Any
    h: Any  # The first.
    i: Any
    split: Any
    steps: Any  # At least one, since the result leaves through the stages of the last.


@gluon.jit
def locate(number: gl.tensor, call: gl.tuple) -> gl.tuple:
    """A work tile's batch entry, first head and query. Late queries, with most keys, go first."""
    parts = call.heads // ROWS
    row = number // parts
    return row // call.queries, number % parts * ROWS, call.queries - 1 - row % call.queries


@gluon.jit
def key_item(step: gl.tensor, TILE: gl.constexpr, N: gl.constexpr) -> gl.tensor:
    """The item of the keys' pipeline that is quarter N of a tile."""
    return 8 * step + 4 * TILE + N


@gluon.jit
def new_work_pipeline() -> gl.tuple:
    numbers = pipelines.vectors_of(gl.int32, 2 * _NUMBERS, 1)
    sinks = pipelines.vectors_of(gl.float32, 2, ROWS)
    return pipelines.new_pipeline((numbers, sinks), 2, 1, _READERS)


@gluon.jit
def new_step_pipeline(F: gl.constexpr) -> gl.tuple:
    """A stage has two entries in each buffer, one for either tile."""
    buffers = (pipelines.vectors_of(gl.int32, 4, 1), pipelines.vectors_of(gl.int64, 4, COLUMNS))
    if F.is_latent:
        buffers += (pipelines.vectors_of(gl.int64, 4, COLUMNS),)
    return pipelines.new_pipeline(buffers, 2, 1, _READERS)


@gluon.jit
def receive_work(pipeline: gl.tuple, turn: gl.tensor) -> gl.tuple:
    """The next `WorkTile`, and its slot, which the caller releases."""
    slot = pipelines.receive(pipeline, turn)
    found: gl.tuple = ()
    for n in gl.static_range(_NUMBERS):
        found += (pipelines.read_number(pipeline.buffers[0], slot * _NUMBERS + n),)
    return WorkTile(found[0], found[1], found[2], found[3], found[4]), slot


@gluon.jit
def schedule(
    shared: gl.tuple,
    q: gl.tuple,
    pools: gl.tuple,
    sinks: gl.tuple,
    work: gl.tuple,
    call: gl.tuple,
    F: gl.constexpr,
) -> None:
    """The scheduler warp. A step takes the next two tiles of its split, from one stretch."""
    lines = gl.arange(0, ROWS, _LOOKING)
    turn, step = constant(0, gl.int32), constant(0, gl.int32)
    blocks, splits = work
    apart = splits * COLUMNS
    for number in range(gl.program_id(0), blocks, gl.num_programs(0)):
        own, split = locate(number // splits, call), number % splits
        b, h, i = own
        for d in gl.static_range(0, HEAD_DIM, 64):  # The consumers wait while Q is refilled.
            prefetch(addresses(q, b, h + lines, i, b * 0) + d)
        logits = gl.full([ROWS], float("-inf"), gl.float32, _LOOKING)
        if F.has_sink:
            given = gl.load(addresses(sinks[0], b, h + lines, i, b * 0)).to(gl.float32)
            logits = gl.where(split == 0, given, logits)
        empty_runs, count = pack_gqa.count_empty_runs(own, call, F), turn * 0
        for n in range(empty_runs + 1):
            first, end = _stretch(own, n, empty_runs, split, splits, call, F)
            count += gl.cdiv(gl.maximum(end - first, 0), 2 * apart)
        found = WorkTile(b, h, i, split, gl.maximum(count, 1))
        slot = pipelines.acquire(shared.work, turn)
        for field in gl.static_range(_NUMBERS):
            pipelines.write_number(shared.work.buffers[0], slot * _NUMBERS + field, found[field])
        shared.work.buffers[1].index(slot).store(logits)
        pipelines.publish(shared.work, turn)
        begun, column, stop = turn * 0, turn * 0, turn * 0
        for _ in range(found.steps):
            while (column >= stop) & (begun <= empty_runs):
                column, stop = _stretch(own, begun, empty_runs, split, splits, call, F)
                begun += 1
            firsts = ()
            for _tile in gl.static_range(2):  # One past its stretch moves past all keys.
                firsts += (gl.where(column < stop, column, call.keys),)
                column += apart
            _write_step(shared.steps, step, pools, own, firsts, call, F)
            step += 1
        turn += 1


@gluon.jit
def _stretch(
    own: gl.tuple,
    number: gl.tensor,
    empty_runs: gl.tensor,
    split: gl.tensor,
    splits: gl.tensor,
    call: gl.tuple,
    F: gl.constexpr,
) -> gl.tuple:
    first, stop = pack_gqa.stretch(own, number, empty_runs, call, F)
    return pack_gqa.first_in_split(first, split, splits, COLUMNS), stop


@gluon.jit
def _write_step(
    steps: gl.tuple,
    step: gl.tensor,
    pools: gl.tuple,
    own: gl.tuple,
    firsts: gl.tuple,
    call: gl.tuple,
    F: gl.constexpr,
) -> None:
    """Look up the tiles that start at these keys. A key that is not there gets the address 0."""
    places, sides = (), (pools.v, pools.k) if F.is_latent else (pools.k,)
    for tile in gl.static_range(2):
        j = firsts[tile] + gl.arange(0, COLUMNS, _LOOKING)
        places += (pack_gqa.places_of(Place(own[0], own[1], own[2], j), call, F),)
    slot = pipelines.acquire(steps, step)
    for tile in gl.static_range(2):
        pipelines.write_number(steps.buffers[0], 2 * slot + tile, gl.cdiv(firsts[tile], COLUMNS))
        for side in gl.static_range(len(sides)):
            found = addresses_of(sides[side], pools.extents, own[1] // call.group, places[tile])
            steps.buffers[1 + side].index(2 * slot + tile).store(found)
    pipelines.publish(steps, step)


@gluon.jit
def addresses_of(
    tensors: gl.tuple, extents: gl.tuple, key_head: gl.tensor, places: gl.tuple
) -> gl.tensor:
    """Where each key starts, as a vector of integers for shared memory. Zero if it is not there."""
    starts, is_there = pack_gqa.find(tensors, extents, key_head, places)
    return gl.where(is_there, starts.to(gl.int64), 0).reshape([COLUMNS])


@gluon.jit
def gather(shared: gl.tuple, q: gl.tuple, blocks: gl.tensor, F: gl.constexpr) -> None:
    """The gather warps."""
    turn, step = constant(0, gl.int32), constant(0, gl.int32)
    for _ in range(gl.program_id(0), blocks, gl.num_programs(0)):
        own = receive_work(shared.work, turn)[0]
        pipelines.release(shared.work, turn)
        h = own.h + gl.arange(0, ROWS, gl.SliceLayout(1, _COPYING))[:, None]
        starts = addresses(q, own.b, h, own.i, own.b * 0)
        if F.is_latent:
            buffer = shared.queries.buffers[1].index(pipelines.acquire(shared.queries, turn))
            gather_async(buffer, _features(starts + HEAD_DIM, ROTARY))
        pipelines.gather(shared.queries, turn, _features(starts, HEAD_DIM), None)
        for _done in range(own.steps):
            slot = pipelines.receive(shared.steps, step)
            for tile in gl.static_range(2):
                _copy_keys(shared, step, 2 * slot + tile, q.pointer.dtype, tile, F)
            pipelines.release(shared.steps, step)
            step += 1
        turn += 1


@gluon.jit
def _features(starts: gl.tensor, COUNT: gl.constexpr) -> gl.tensor:
    return aligned(starts, gl.arange(0, COUNT, gl.SliceLayout(0, _COPYING))[None, :])


@gluon.jit
def _copy_keys(
    shared: gl.tuple,
    step: gl.tensor,
    entry: gl.tensor,
    pointer: gl.constexpr,
    TILE: gl.constexpr,
    F: gl.constexpr,
) -> None:
    """Load a tile. Its rotary features replace P, so they wait for P's last use."""
    starts = shared.steps.buffers[1].index(entry).load(gl.SliceLayout(1, _COPYING))[:, None]
    for n in gl.static_range(4):
        item = key_item(step, TILE, n)
        if F.is_latent and n == 3 - TILE:
            rotary = shared.steps.buffers[2].index(entry).load(gl.SliceLayout(1, _COPYING))[:, None]
            pipelines.acquire(shared.keys, item)
            buffer = shared.weights.buffers[0].index(TILE)
            gather_async(buffer, _features(rotary.to(pointer), ROTARY), starts != 0)
        some = _features(starts.to(pointer) + n * QUARTER, QUARTER)
        pipelines.gather(shared.keys, item, some, starts != 0)

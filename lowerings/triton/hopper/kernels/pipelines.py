"""Producer-consumer pipelines in shared memory, with two mbarriers for each stage.

Item n uses the stage, or slot, n % depth. A producer calls `acquire` and `publish`, and a consumer
`receive` and `release`. `ready` is a stage's full barrier, and `free` its empty one. A stage of an
operand has one TMA box for each *piece* of its head_dim; see `hopper/tiles.py`.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from compile_attn.lowerings.triton.hopper.kernels.language import (
    barrier,
    gather_async,
    lanes,
    load_async,
    store_async,
)


class Pipeline(NamedTuple):
    buffers: Any  # A tuple, of one array of slots for each tensor in the pipeline.
    ready: Any
    free: Any


@gluon.jit
def tiles_of(descriptor: gl.tensor, COUNT: gl.constexpr) -> gl.tensor:
    """Shared memory for COUNT boxes of a TMA descriptor."""
    shape: gl.constexpr = [COUNT] + descriptor.block_type.shape
    return gl.allocate_shared_memory(descriptor.dtype, shape, descriptor.layout)


@gluon.jit
def vectors_of(dtype: gl.constexpr, COUNT: gl.constexpr, LENGTH: gl.constexpr) -> gl.tensor:
    return gl.allocate_shared_memory(dtype, [COUNT, LENGTH], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def new_pipeline(
    buffers: gl.tuple, DEPTH: gl.constexpr, WRITERS: gl.constexpr, READERS: gl.constexpr
) -> gl.tuple:
    """A pipeline whose stages wait for so many arrivals of writers and of readers."""
    return Pipeline(buffers, _barriers(DEPTH, WRITERS), _barriers(DEPTH, READERS))


@gluon.jit
def new_operand(
    descriptor: gl.tensor, PIECES: gl.constexpr, DEPTH: gl.constexpr, WRITERS: gl.constexpr
) -> gl.tuple:
    """The pipeline of an operand that both consumers read."""
    return new_pipeline((tiles_of(descriptor, DEPTH * PIECES),), DEPTH, WRITERS, 2)


@gluon.jit
def boxes(pipeline: gl.tuple, slot: gl.tensor) -> gl.tuple:
    """The pieces of an operand in one stage, as TMA sees them."""
    PIECES: gl.constexpr = pipeline.buffers[0].shape[0] // pipeline.ready.shape[0]
    found = ()
    for n in gl.static_range(PIECES):
        found += (pipeline.buffers[0].index(slot * PIECES + n),)
    return found


@gluon.jit
def _barriers(DEPTH: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.tensor:
    barriers = gl.allocate_shared_memory(gl.int64, [DEPTH, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(DEPTH):
        mbarrier.init(barriers.index(slot), count=ARRIVALS)
    return barriers


@gluon.jit
def close(all_pipelines: gl.tuple) -> None:
    """Invalidate the barriers. Every pipeline must end here, or Triton reuses their memory.

    That holds for unused ones too. The GPU caches a barrier until it is invalidated, and writes it
    back when it switches to another process, over whatever lies there by then.
    """
    for n in gl.static_range(len(all_pipelines)):
        _invalidate(all_pipelines[n].ready)
        _invalidate(all_pipelines[n].free)


@gluon.jit
def _invalidate(barriers: gl.tensor) -> None:
    DEPTH: gl.constexpr = barriers.shape[0]
    for slot in gl.static_range(DEPTH):
        mbarrier.invalidate(barriers.index(slot))


@gluon.jit
def slot_of(n: gl.tensor, DEPTH: gl.constexpr) -> gl.tensor:
    return (n.to(gl.uint32) % DEPTH).to(gl.int32)


@gluon.jit
def _wait(barriers: gl.tensor, n: gl.tensor, is_due: gl.tensor = True) -> gl.tensor:
    DEPTH: gl.constexpr = barriers.shape[0]
    slot = slot_of(n, DEPTH)
    mbarrier.wait(barriers.index(slot), (n.to(gl.uint32) // DEPTH).to(gl.int32) & 1, is_due)
    return slot


@gluon.jit
def _signal(barriers: gl.tensor, n: gl.tensor, is_due: gl.tensor = True) -> None:
    barrier()  # One thread arrives for all.
    mbarrier.arrive(barriers.index(slot_of(n, barriers.shape[0])), pred=is_due)


@gluon.jit
def acquire(pipeline: gl.tuple, n: gl.tensor) -> gl.tensor:
    """Wait until item n may be written, and return its slot. The first lap does not wait."""
    return _wait(pipeline.free, n + pipeline.free.shape[0])


@gluon.jit
def publish(pipeline: gl.tuple, n: gl.tensor) -> None:
    _signal(pipeline.ready, n)


@gluon.jit
def receive(pipeline: gl.tuple, n: gl.tensor, is_due: gl.tensor = True) -> gl.tensor:
    """Wait until item n may be read, and return its slot."""
    return _wait(pipeline.ready, n, is_due)


@gluon.jit
def release(pipeline: gl.tuple, n: gl.tensor, is_due: gl.tensor = True) -> None:
    """Free item n's slot. `is_due` is a predicate, so that no branch lies among WGMMAs."""
    _signal(pipeline.free, n, is_due)


@gluon.jit
def release_after_wgmma(pipeline: gl.tuple, n: gl.tensor) -> None:
    """`release`, with no barrier: a WGMMA that has ended did so for the whole warpgroup.

    All other reads of the slot must have gone into that WGMMA's operands.
    """
    # It arrives too, and unlike `arrive` gets no barriers from Triton.
    mbarrier.expect(pipeline.free.index(slot_of(n, pipeline.free.shape[0])), 0)


@gluon.jit
def stream(pipeline: gl.tuple, n: gl.tensor, descriptor: gl.tensor, corner: gl.tuple) -> None:
    """Load item n by TMA, which counts as one of its writers."""
    slot = acquire(pipeline, n)
    pieces = boxes(pipeline, slot)
    mbarrier.expect(pipeline.ready.index(slot), len(pieces) * descriptor.block_type.nbytes)
    load_pieces(descriptor, corner, pipeline.ready.index(slot), pieces)


@gluon.jit
def load_pieces(
    descriptor: gl.tensor, corner: gl.tuple, ready: gl.tensor, pieces: gl.tuple
) -> None:
    """Start the TMA loads of some rows. `corner` is their batch entry, head and first row."""
    for n in gl.static_range(len(pieces)):
        load_async(
            descriptor, (corner[0], corner[1], corner[2], n * pieces[n].shape[3]), ready, pieces[n]
        )


@gluon.jit
def store_pieces(descriptor: gl.tensor, corner: gl.tuple, pieces: gl.tuple) -> None:
    for n in gl.static_range(len(pieces)):
        store_async(
            descriptor, (corner[0], corner[1], corner[2], n * pieces[n].shape[3]), pieces[n]
        )


@gluon.jit
def gather(pipeline: gl.tuple, n: gl.tensor, addresses: gl.tensor, is_there: gl.tensor) -> None:
    """Load item n by cp.async, with zeros for what is not there. Each thread is a writer."""
    slot = acquire(pipeline, n)
    gather_async(pipeline.buffers[0].index(slot), addresses, is_there)
    async_copy.mbarrier_arrive(pipeline.ready.index(slot), increment_count=False)


@gluon.jit
def write_number(numbers: gl.tensor, place: gl.tensor, number: gl.tensor) -> None:
    numbers.index(place).store(gl.full([1], number, gl.int32, lanes(gl.num_warps())))


@gluon.jit
def read_number(numbers: gl.tensor, place: gl.tensor) -> gl.tensor:
    return gl.max(numbers.index(place).load(lanes(gl.num_warps())), 0)

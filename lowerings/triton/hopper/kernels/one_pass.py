"""What the backward kernel adds when one pass gives dQ too: 5 matmuls a tile in place of 7.

dQ needs the dS of both consumers, which they swap through two stages of shared memory. Each takes a
*part* of dQ, at most 64 x 64, and adds it to a float32 buffer by TMA, in no fixed order. That
buffer starts at zero, lacks the factor `F.d_gain`, and has its columns `shuffled`.

They write dS in turns, and consumer 0, who goes first, takes its part of the step before. So
neither waits for the other's tile, and one's formulas can overlap the other's matmuls.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma as mma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait as mma_wait

from compile_attn.lowerings.triton.hopper.kernels import pipelines, products, staging
from compile_attn.lowerings.triton.hopper.kernels.language import (
    HALF,
    add_async,
    await_store_reads,
    barrier,
    execute,
    reinterpret,
    store_async,
    zeros,
)
from compile_attn.lowerings.triton.kernels.block_masks import BLOCK
from compile_attn.lowerings.triton.kernels.memory import SHUFFLED, shuffled

_FIRST_BARRIER = 14  # Of two named ones. Triton numbers its own from 0, by partition.


class Exchange(NamedTuple):
    d_products: Any  # Each consumer writes half of a tile, and reads all of it.
    results: Any  # For each consumer, on their way to memory.


@gluon.jit
def new_exchange(q: gl.tensor, d_q: gl.tensor, C: gl.constexpr) -> gl.tuple:
    tiles = gl.allocate_shared_memory(q.dtype, [2, BLOCK, C.step], gl.NVMMASharedLayout(128, 16, 2))
    return Exchange(tiles, (pipelines.tiles_of(d_q, 1), pipelines.tiles_of(d_q, 1)))


@gluon.constexpr_function
def _meeting(verb: str, consumer: int) -> str:
    return f"bar.{verb} {_FIRST_BARRIER + consumer}, 256;"


@gluon.jit
def take_turn(W: gl.constexpr) -> None:
    """After it, consumer W may write its half of dS, and its buffer for results."""
    await_store_reads()
    execute(_meeting("sync", W))


@gluon.jit
def give_turn(W: gl.constexpr) -> None:
    """To consumer W."""
    execute(_meeting("arrive", W))


@gluon.jit
def share(exchange: gl.tuple, step: gl.tensor, d_product: gl.tensor, W: gl.constexpr) -> None:
    """Hand over this half of dS. The other consumer had read the slot before its last turn."""
    take_turn(W)
    exchange.d_products.index(step & 1).slice(W * HALF, HALF).store(d_product)
    fence_async_shared()
    give_turn(1 - W)
    if W == 1:  # Its own warps read this at once.
        barrier()


@gluon.jit
def start_part(
    shared: gl.tuple, step: gl.tensor, slot: gl.tensor, W: gl.constexpr, C: gl.constexpr
) -> gl.tensor:
    """Start this consumer's part of dQ = dS K: half of the queries, or some of the head_dim."""
    d_product = shared.exchange.d_products.index((step - 1 + W) & 1)
    boxes = pipelines.boxes(shared.resident[0], slot)
    pieces = products.matrices(boxes, max(C.last_of_keys, SHUFFLED))
    if C.step == BLOCK:
        d_product, keys = d_product.slice(W * HALF, HALF, dim=1), pieces[0]
    elif len(pieces) == 1:
        keys = pieces[0].slice(W * HALF, HALF, dim=1)
    else:
        keys = pieces[W]
    acc = zeros(keys.shape[1])
    return mma(d_product.permute((1, 0)), keys, acc, use_acc=False, is_async=True)


@gluon.jit
def place_part(
    step: gl.tensor,
    block: gl.tuple,
    shared: gl.tuple,
    call: gl.tuple,
    W: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """Where in dQ a part goes."""
    slot = pipelines.slot_of(step - 1 + W, staging.STATE_STAGES)
    h = pipelines.read_number(shared.step_states.heads, slot)
    row = pipelines.read_number(shared.step_states.starts, slot)
    if W == 0:  # The first part is void. TMA drops it, and a branch would serialise the WGMMAs.
        is_void = step == block.first
        h, row = gl.where(is_void, 0, h), gl.where(is_void, call.queries, row)
    ROWS: gl.constexpr = W * HALF if C.step == BLOCK else 0
    return block.work_tile.b, h, row + ROWS, W * HALF - ROWS


@gluon.jit
def add_part(
    part: gl.tensor, corner: gl.tuple, block: gl.tuple, shared: gl.tuple, W: gl.constexpr
) -> None:
    """Add a finished part to dQ."""
    result = shared.exchange.results[W].index(0)
    products.first_columns(result, part.shape[1]).store(shuffled(part))
    fence_async_shared()
    barrier()
    add_async(block.targets[0], corner, result)


@gluon.jit
def catch_up(
    stop: gl.tensor,
    block: gl.tuple,
    shared: gl.tuple,
    call: gl.tuple,
    W: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """After a work tile's steps, consumer 0 takes its last part."""
    take_turn(W)
    give_turn(1 - W)
    if W == 0:
        part = start_part(shared, stop, block.slot, W, C)
        corner = place_part(stop, block, shared, call, W, C)
        add_part(mma_wait(0, deps=[part]), corner, block, shared, W)


@gluon.jit
def store(
    target: gl.tensor,
    corner: gl.tuple,
    accs: gl.tuple,
    room: gl.tensor,
    BEFORE: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """Store dK or dV by TMA, after so many other pieces, through the buffer that dQ uses.

    The other consumer still reads K.
    """
    FITTING: gl.constexpr = BLOCK // C.width
    buffers = reinterpret(room, target.dtype, [FITTING, 1, 1, HALF, C.width], target.layout)
    for n in gl.static_range(len(accs)):
        if (BEFORE + n) % FITTING == 0:
            tma.store_wait(0)
            barrier()
        buffer = buffers.index((BEFORE + n) % FITTING)
        products.first_columns(buffer, accs[n].shape[1]).store(accs[n].to(target.dtype))
        fence_async_shared()
        barrier()
        store_async(target, (corner[0], corner[1], corner[2], n * C.width), buffer)

"""What the backward kernel adds when one pass gives dQ too: 5 matmuls a tile in place of 7.

dQ needs the dS of both consumers, which they swap through two stages of shared memory. Each takes a
64 x 64 square of dQ, and adds it to a float32 buffer by TMA, in no fixed order. That buffer starts
at zero, and lacks the factor `F.d_gain`.

They write dS in turns, and consumer 0, who goes first, takes its square of the step before. So
neither waits for the other's tile, and one's formulas can overlap the other's matmuls.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma as mma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait as mma_wait

from compile_attn.lowerings.triton.hopper.kernels import pipelines, staging
from compile_attn.lowerings.triton.hopper.kernels.language import (
    HALF,
    add_async,
    barrier,
    matrix,
    reinterpret,
    store_async,
    zeros,
)
from compile_attn.lowerings.triton.kernels.block_masks import BLOCK

_FIRST_BARRIER = 14  # Of two named ones. Triton numbers its own from 0, by partition.


class Exchange(NamedTuple):
    d_products: Any  # Each consumer writes half of a tile, and reads all of it.
    results: Any  # For each consumer, on their way to memory.


@gluon.jit
def new_exchange(q: gl.tensor, d_q: gl.tensor, C: gl.constexpr) -> gl.tuple:
    tiles = gl.allocate_shared_memory(q.dtype, [2, BLOCK, C.step], gl.NVMMASharedLayout(128, 16, 2))
    results = (pipelines.tiles_of(d_q, 1), pipelines.tiles_of(d_q, 1))
    return Exchange(tiles, results)


@gluon.constexpr_function
def _meeting(verb: str, consumer: int) -> str:
    return f"bar.{verb} {_FIRST_BARRIER + consumer}, 256; mov.u32 $0, 0;"


@gluon.jit
def take_turn(W: gl.constexpr) -> None:
    gl.inline_asm_elementwise(_meeting("sync", W), "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def give_turn(W: gl.constexpr) -> None:
    """To consumer W."""
    gl.inline_asm_elementwise(_meeting("arrive", W), "=r", [], gl.int32, is_pure=False, pack=1)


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
def start_square(
    exchange: gl.tuple, step: gl.tensor, keys: gl.tensor, W: gl.constexpr, C: gl.constexpr
) -> gl.tensor:
    """Start this consumer's square of dQ = dS K: half of the head_dim, or half of the queries."""
    d_product = exchange.d_products.index((step - 1 + W) & 1)
    if C.width == BLOCK:
        keys = keys.slice(W * HALF, HALF, dim=1)
    else:
        d_product = d_product.slice(W * HALF, HALF, dim=1)
    return mma(d_product.permute((1, 0)), keys, zeros(HALF), use_acc=False, is_async=True)


@gluon.jit
def add_square(
    square: gl.tensor,
    step: gl.tensor,
    block: gl.tuple,
    shared: gl.tuple,
    call: gl.tuple,
    W: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """Add what `start_square` gave in this step to dQ."""
    exchange, b = shared.exchange, block.work_tile.b
    slot = pipelines.slot_of(step - 1 + W, staging.STATE_STAGES)
    h = pipelines.read_number(shared.step_states.heads, slot)
    row = pipelines.read_number(shared.step_states.starts, slot)
    if W == 0:  # The first square is void. TMA drops it, and a branch would serialise the WGMMAs.
        is_void = step == block.first
        h, row = gl.where(is_void, 0, h), gl.where(is_void, call.queries, row)
    tma.store_wait(0)
    barrier()
    matrix(exchange.results[W].index(0)).store(square)
    fence_async_shared()
    barrier()
    place = (b, h, row, W * HALF) if C.width == BLOCK else (b, h, row + W * HALF, 0)
    add_async(block.targets[0], place, exchange.results[W].index(0))


@gluon.jit
def catch_up(
    stop: gl.tensor,
    block: gl.tuple,
    shared: gl.tuple,
    call: gl.tuple,
    W: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """After a work tile's steps, consumer 0 takes its last square."""
    take_turn(W)
    give_turn(1 - W)
    if W == 0:
        keys = matrix(pipelines.boxes(shared.resident[0], block.slot)[0])
        square = start_square(shared.exchange, stop, keys, W, C)
        add_square(mma_wait(0, deps=[square]), stop, block, shared, call, W, C)


@gluon.jit
def store(
    target: gl.tensor,
    corner: gl.tuple,
    acc: gl.tensor,
    room: gl.tensor,
    N: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """Store dK or dV by TMA, through the buffer that dQ uses. The other consumer still reads K."""
    FITTING: gl.constexpr = BLOCK // C.width
    buffers = reinterpret(room, target.dtype, [FITTING, 1, 1, HALF, C.width], target.layout)
    if N % FITTING == 0:
        tma.store_wait(0)
        barrier()
    matrix(buffers.index(N % FITTING)).store(acc.to(target.dtype))
    fence_async_shared()
    barrier()
    store_async(target, corner, buffers.index(N % FITTING))

"""What the backward kernel adds when one pass gives dQ too: 5 matmuls a tile in place of 7.

dQ needs the dS of both consumers, which they swap through two stages of shared memory. Each takes a
64 x 64 square of dQ, and adds it to a float32 buffer by TMA, in no fixed order. That buffer starts
at zero, and lacks the factor `F.d_gain`.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma as mma

from compile_attn.lowerings.triton.hopper.kernels import pipelines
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


class Exchange(NamedTuple):
    d_products: Any  # Each consumer writes half of a tile, and reads all of it.
    results: Any  # For each consumer, on their way to memory.


@gluon.jit
def new_exchange(q: gl.tensor, d_q: gl.tensor, C: gl.constexpr) -> gl.tuple:
    tiles = gl.allocate_shared_memory(q.dtype, [2, BLOCK, C.step], gl.NVMMASharedLayout(128, 16, 2))
    results = (pipelines.tiles_of(d_q, 1), pipelines.tiles_of(d_q, 1))
    return Exchange(pipelines.new_pipeline((tiles,), 2, 2, 2), results)


@gluon.jit
def share(exchange: gl.tuple, step: gl.tensor, d_product: gl.tensor, W: gl.constexpr) -> None:
    """Hand over this half of dS. The other consumer read the slot before sharing its last step."""
    exchange.d_products.buffers[0].index(step & 1).slice(W * HALF, HALF).store(d_product)
    fence_async_shared()
    pipelines.publish(exchange.d_products, step)


@gluon.jit
def start_square(
    exchange: gl.tuple, step: gl.tensor, keys: gl.tensor, W: gl.constexpr, C: gl.constexpr
) -> gl.tensor:
    """Start this consumer's square of dQ = dS K: half of the head_dim, or half of the queries."""
    pipelines.receive(exchange.d_products, step)
    d_product = exchange.d_products.buffers[0].index(step & 1)
    if C.width == BLOCK:
        keys = keys.slice(W * HALF, HALF, dim=1)
    else:
        d_product = d_product.slice(W * HALF, HALF, dim=1)
    return mma(d_product.permute((1, 0)), keys, zeros(HALF), use_acc=False, is_async=True)


@gluon.jit
def add_square(
    exchange: gl.tuple,
    d_q: gl.tensor,
    corner: gl.tuple,
    square: gl.tensor,
    W: gl.constexpr,
    C: gl.constexpr,
) -> None:
    b, h, row = corner
    tma.store_wait(0)
    barrier()
    matrix(exchange.results[W].index(0)).store(square)
    fence_async_shared()
    barrier()
    place = (b, h, row, W * HALF) if C.width == BLOCK else (b, h, row + W * HALF, 0)
    add_async(d_q, place, exchange.results[W].index(0))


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

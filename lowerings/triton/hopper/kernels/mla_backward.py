"""The Hopper MLA backward kernel: MQA with K = V and a head_dim of 512, on gathered keys.

Tiles: a program takes 64 heads of one query, and a step is 64 keys.

Warps: two warpgroups with the same role, which split the columns of every WGMMA.

Pipeline: Q, dO and K have one buffer each, filled by cp.async. dQ stays in registers. The atomic
adds of dK bound the speed, so they overlap the load of the next keys.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma as mma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait as mma_wait

from compile_attn.lowerings.triton.hopper.kernels.language import (
    aligned,
    barrier,
    gather_async,
    pinned,
)
from compile_attn.lowerings.triton.hopper.kernels.mla_forward import HEAD_DIM, ROWS, STEP, locate
from compile_attn.lowerings.triton.kernels import pack_gqa
from compile_attn.lowerings.triton.kernels.arguments import Place
from compile_attn.lowerings.triton.kernels.backward import differentiate
from compile_attn.lowerings.triton.kernels.memory import addresses, row_offsets

_ADDED = gl.constexpr(HEAD_DIM.value // 2)  # Features at a time.
_COPYING = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
_SCORES, _PARTS, _SUMS = (
    gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, columns.value // 2, 16]))
    for columns in (STEP, _ADDED, HEAD_DIM)
)
_ADDING = gl.constexpr(
    gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [8, 0], [0, 16], [0, 32], [0, 64]],
        [[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]],
        [[16, 0], [32, 0], [0, 128]],
        [],
        [STEP.value, _ADDED.value],
    )
)


@gluon.jit
def hopper_mla_backward(
    q: gl.tuple,
    pools: gl.tuple,
    d_out: gl.tuple,
    rows: gl.tuple,
    d_q: gl.tuple,
    sums: gl.tuple,
    call: gl.tuple,
    F: gl.constexpr,
) -> None:
    """The kernel. `sums` are float32, start at zero, and hold dK in the order of `_add`."""
    dtype: gl.constexpr = q.pointer.dtype.element_ty
    layout: gl.constexpr = gl.NVMMASharedLayout(128, 16, 2)
    all_queries = gl.allocate_shared_memory(dtype, [1, ROWS, HEAD_DIM], layout)
    all_d_rows = gl.allocate_shared_memory(dtype, [1, ROWS, HEAD_DIM], layout)
    all_keys = gl.allocate_shared_memory(dtype, [1, STEP, HEAD_DIM], layout)
    weights = gl.allocate_shared_memory(dtype, [ROWS, STEP], layout)
    d_products = gl.allocate_shared_memory(dtype, [ROWS, STEP], layout)
    own = locate(gl.program_id(0), call)
    b, i = own[0], own[2]
    gather_async(all_queries.index(0), _block_of(q, own, _COPYING))
    gather_async(all_d_rows.index(0), _block_of(d_out, own, _COPYING))

    h = own[1] + gl.arange(0, ROWS, gl.SliceLayout(1, _SCORES))
    offsets = row_offsets(call, b, h, i, call.queries)
    row_max = gl.load(rows.row_max + offsets)
    log2_sum, delta = gl.load(rows.log2_sum + offsets), gl.load(rows.delta + offsets)
    stats = (row_max[:, None], log2_sum[:, None], delta[:, None])
    acc, empty_runs = (
        gl.zeros([ROWS, HEAD_DIM], gl.float32, _SUMS),
        pack_gqa.count_empty_runs(own, call, F),
    )
    revisited = gl.where(pack_gqa.is_fully_masked(row_max), empty_runs, 0) if F.revisits else 0
    for number in range(empty_runs + 1 + revisited):
        first, stop = pack_gqa.stretch(own, number, empty_runs, call, F)
        if first < stop:
            _gather(all_keys.index(0), pools, own, first, call, F)
        for column in range(first, stop, STEP):
            slot = pinned(column * 0)  # Else addresses are hoisted, and spilled.
            queries, d_rows = all_queries.index(slot), all_d_rows.index(slot)
            keys = all_keys.index(slot)
            _await_copies()
            product, d_weighted = _multiply(queries, keys), _multiply(d_rows, keys)
            product, d_weighted = mma_wait(0, deps=[product, d_weighted])
            j = column + gl.arange(0, STEP, gl.SliceLayout(0, _SCORES))[None, :]
            at = Place(b, h[:, None], i, j)
            found, gradients = differentiate(product, d_weighted, stats, at, call, False, F)
            weights.store(found.to(dtype))
            d_products.store(gradients[0].to(dtype))
            fence_async_shared()
            barrier()
            acc = mma_wait(0, deps=[mma(d_products, keys, acc, is_async=True)])
            barrier()
            if column + STEP < stop:
                _gather(keys, pools, own, column + STEP, call, F)
            targets = _find(sums, pools, own, column, _ADDING, call, F)
            for n in gl.static_range(HEAD_DIM // _ADDED):
                part = gl.zeros([STEP, _ADDED], gl.float32, _PARTS)
                part = _add_product(part, d_products, queries, n, False)
                part = _add_product(part, weights, d_rows, n, True)
                _add(targets, mma_wait(0, deps=[part]), n)
    _await_copies()
    gl.store(_block_of(d_q, own, _SUMS), acc.to(dtype))


@gluon.jit
def _block_of(x: gl.tuple, own: gl.tuple, LAYOUT: gl.constexpr) -> gl.tensor:
    h = own[1] + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    d = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, LAYOUT))[None, :]
    return addresses(x, own[0], h, own[2], d)


@gluon.jit
def _find(
    tensors: gl.tuple,
    pools: gl.tuple,
    own: gl.tuple,
    column: gl.tensor,
    LAYOUT: gl.constexpr,
    call: gl.tuple,
    F: gl.constexpr,
) -> gl.tuple:
    at = Place(own[0], own[1], own[2], column + gl.arange(0, STEP, gl.SliceLayout(1, LAYOUT)))
    return pack_gqa.find(
        tensors, pools.extents, at.h // call.group, pack_gqa.places_of(at, call, F)
    )


@gluon.jit
def _gather(
    keys: gl.tensor,
    pools: gl.tuple,
    own: gl.tuple,
    column: gl.tensor,
    call: gl.tuple,
    F: gl.constexpr,
) -> None:
    starts, is_there = _find(pools.k, pools, own, column, _COPYING, call, F)
    d = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, _COPYING))[None, :]
    gather_async(keys, aligned(starts, d), is_there)


@gluon.jit
def _await_copies() -> None:
    async_copy.commit_group()
    async_copy.wait_group(0)
    fence_async_shared()
    barrier()


@gluon.jit
def _multiply(rows: gl.tensor, keys: gl.tensor) -> gl.tensor:
    acc = gl.zeros([ROWS, STEP], gl.float32, _SCORES)
    return mma(rows, keys.permute((1, 0)), acc, use_acc=False, is_async=True)


@gluon.jit
def _add_product(
    part: gl.tensor, factors: gl.tensor, rows: gl.tensor, N: gl.constexpr, ADDS: gl.constexpr
) -> gl.tensor:
    some = rows.slice(N * _ADDED, _ADDED, dim=1)
    return mma(factors.permute((1, 0)), some, part, use_acc=ADDS, is_async=True)


@gluon.jit
def _add(targets: gl.tuple, part: gl.tensor, N: gl.constexpr) -> None:
    """Add to dK. Of every 16 features, a thread's four become neighbours, for one vector atomic."""
    part = part.reshape([STEP, _ADDED // 16, 2, 4, 2]).permute((0, 1, 3, 2, 4))
    part = gl.convert_layout(part.reshape([STEP, _ADDED]), _ADDING, assert_trivial=True)
    d = N * _ADDED + gl.arange(0, _ADDED, gl.SliceLayout(0, _ADDING))[None, :]
    gl.atomic_add(targets[0] + d, part, targets[1], sem="relaxed")

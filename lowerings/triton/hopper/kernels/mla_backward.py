"""The Hopper MLA backward kernel: MQA with K = V and a head_dim of 512, on gathered keys.

Tiles: a work tile is 64 heads of one query, and a step is 64 keys. The kernel is persistent, and
takes its work tiles round robin.

Warps:

    2 query warpgroups   load all operands by cp.async, compute P and dS for 32 heads each, and add
                         dS K to half of dQ each, which stays in registers
    1 key warpgroup      computes the step's dK, and adds it to memory by atomics

The atomics bound the speed, so the key warpgroup does little else, one step behind the others.

Pipeline: every buffer has one stage. K comes in two pieces of head_dim, so that its loads overlap
the WGMMAs on either side. Q and dO lie *stacked* in one buffer, 32 heads of each in turn. So one
WGMMA gives a thread both S and dP, transposed, and one more gives dK from dS and P.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma as mma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait as mma_wait

from compile_attn.lowerings.triton.hopper.kernels import pipelines
from compile_attn.lowerings.triton.hopper.kernels.language import (
    accumulator,
    aligned,
    barrier,
    constant,
    gather_async,
    keep_order,
    pinned,
    zeros,
)
from compile_attn.lowerings.triton.hopper.kernels.mla_loading import (
    COLUMNS,
    HEAD_DIM,
    ROWS,
    addresses_of,
    locate,
)
from compile_attn.lowerings.triton.kernels import pack_gqa
from compile_attn.lowerings.triton.kernels.arguments import Place
from compile_attn.lowerings.triton.kernels.backward import differentiate
from compile_attn.lowerings.triton.kernels.functions import prefetch
from compile_attn.lowerings.triton.kernels.memory import addresses, row_offsets

_ADDED = gl.constexpr(32)  # Features of dK at a time: a line of 128 bytes.
_PIECES = gl.constexpr(2)
_PIECE = gl.constexpr(HEAD_DIM.value // _PIECES.value)
_STACKED = gl.constexpr(2 * ROWS.value)
_TURN = gl.constexpr(ROWS.value // 2)  # Heads of Q, before as many of dO.
_COPYING = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
_LINES = gl.constexpr(gl.BlockedLayout([1, 1], [4, 8], [8, 1], [1, 0]))
_SCORES, _BOTH, _SUMS = (
    gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, columns.value // 2, 16]))
    for columns in (ROWS, _STACKED, _PIECE)
)
_FACTORS = gl.constexpr(gl.DotOperandLayout(0, accumulator(_ADDED.value), 2))
# A part of dK as the WGMMA leaves it, and after one shuffle. L2 adds whole lines a fifth faster.
_HALF_LINES, _ADDING = (
    gl.constexpr(
        gl.DistributedLinearLayout(
            [[0, 1], [0, 2], [8, 0], register],
            [[0, 4], [0, 8], lane, [2, 0], [4, 0]],
            [[16, 0], [32, 0]],
            [],
            [COLUMNS.value, _ADDED.value],
        )
    )
    for register, lane in (([0, 16], [1, 0]), ([1, 0], [0, 16]))
)


class Shared(NamedTuple):
    """What the query warpgroups hand to the key warpgroup."""

    stacked: Any  # Q and dO. Its pipeline has an item for each step, and only `free` is used.
    factors: Any  # The pipeline of dS and P, transposed.
    targets: Any  # Where each key's dK goes, or 0, for this step and the next.
    goes_on: Any  # Cleared with the item that follows the last step.


@gluon.jit
def hopper_mla_backward(
    q: gl.tuple,
    pools: gl.tuple,
    d_out: gl.tuple,
    rows: gl.tuple,
    d_q: gl.tuple,
    sums: gl.tuple,
    blocks: gl.tensor,
    call: gl.tuple,
    F: gl.constexpr,
) -> None:
    """The kernel. `sums` are float32, start at zero, and hold dK in the order of `_add`."""
    dtype: gl.constexpr = q.pointer.dtype.element_ty
    layout: gl.constexpr = gl.NVMMASharedLayout(128, 16, 2)
    narrow: gl.constexpr = gl.NVMMASharedLayout(2 * _ADDED, 16, 2)  # No slice can split a swizzle.
    stacked = gl.allocate_shared_memory(dtype, [1, _STACKED, HEAD_DIM], narrow)
    keys = gl.allocate_shared_memory(dtype, [_PIECES, COLUMNS, _PIECE], layout)
    d_products = gl.allocate_shared_memory(dtype, [1, COLUMNS, ROWS], layout)
    weights = gl.allocate_shared_memory(dtype, [1, COLUMNS, ROWS], layout)
    shared = Shared(
        pipelines.new_pipeline((stacked,), 1, 1, 1),
        pipelines.new_pipeline((d_products, weights), 1, 1, 1),
        pipelines.vectors_of(gl.int64, 2, COLUMNS),
        pipelines.vectors_of(gl.int32, 1, 1),
    )
    own = (keys, pipelines.vectors_of(gl.float32, 3, ROWS))
    operands = (q, pools, d_out, rows, d_q, sums)
    gl.warp_specialize(
        [(_for_queries, (shared, own, operands, blocks, call, F)), (_for_keys, (shared,))],
        [4],
        [104],
    )
    pipelines.close((shared.stacked, shared.factors))


@gluon.jit
def _for_queries(
    shared: gl.tuple,
    buffers: gl.tuple,
    operands: gl.tuple,
    blocks: gl.tensor,
    call: gl.tuple,
    F: gl.constexpr,
) -> None:
    """The query warpgroups."""
    q, pools, d_out, rows, d_q, sums = operands
    keys, stats = buffers
    step = constant(0, gl.int32)
    pipelines.write_number(shared.goes_on, 0, 1)
    for number in range(gl.program_id(0), blocks, gl.num_programs(0)):
        own = locate(number, call)
        lines = gl.arange(0, HEAD_DIM // 64, gl.SliceLayout(0, _LINES))[None, :] * 64
        prefetch(_stacked_rows(q, d_out, own, _LINES) + lines)
        empty_runs = pack_gqa.count_empty_runs(own, call, F)
        row_max = _stage_statistics(stats, rows, own, call)
        revisited = gl.where(pack_gqa.is_fully_masked(row_max), empty_runs, 0) if F.revisits else 0
        accs = ()
        for _ in gl.static_range(_PIECES):
            accs += (gl.zeros([ROWS, _PIECE], gl.float32, _SUMS),)
        for n in range(empty_runs + 1 + revisited):
            first, stop = pack_gqa.stretch(own, n, empty_runs, call, F)
            places = _places(own, first, stop, call, F)
            _note_targets(shared, step, pools, sums, own, places, call)
            if first < stop:
                found = pack_gqa.find(pools.k, pools.extents, own[1] // call.group, places)
                for piece in gl.static_range(_PIECES):
                    _gather(keys, found, piece)
            if n == 0:
                _load_stacked(shared, step, _stacked_rows(q, d_out, own, _COPYING))
            for column in range(first, stop, COLUMNS):
                slot = pinned(column * 0)  # Else addresses are hoisted, and spilled.
                both = _multiply(keys, shared.stacked.buffers[0].index(slot), slot)
                places = _places(own, column + COLUMNS, stop, call, F)
                weights, d_product = _factors(mma_wait(0, deps=[both]), stats, own, column, call, F)
                pipelines.acquire(shared.factors, step)
                d_products = shared.factors.buffers[0].index(slot)
                d_products.store(d_product.to(keys.dtype))
                shared.factors.buffers[1].index(slot).store(weights.to(keys.dtype))
                fence_async_shared()
                pipelines.publish(shared.factors, step)
                found = pack_gqa.find(pools.k, pools.extents, own[1] // call.group, places)
                accs = _add_to_queries(accs, d_products, keys, slot, found, column + COLUMNS < stop)
                step += 1
                _note_targets(shared, step, pools, sums, own, places, call)
        _store(d_q, own, accs, keys)
    pipelines.acquire(shared.factors, step)
    pipelines.write_number(shared.goes_on, 0, 0)
    pipelines.publish(shared.factors, step)


@gluon.jit
def _factors(
    both: gl.tensor,
    stats: gl.tensor,
    own: gl.tuple,
    column: gl.tensor,
    call: gl.tuple,
    F: gl.constexpr,
) -> gl.tuple:
    """P and dS, with keys down and heads across."""
    product, d_weighted = _unstack(both)
    h = own[1] + gl.arange(0, ROWS, gl.SliceLayout(0, _SCORES))[None, :]
    j = column + gl.arange(0, COLUMNS, gl.SliceLayout(1, _SCORES))[:, None]
    at, by_head = Place(own[0], h, own[2], j), ()
    for kind in gl.static_range(3):
        by_head += (stats.index(kind).load(gl.SliceLayout(0, _SCORES))[None, :],)
    weights, gradients = differentiate(product, d_weighted, by_head, at, call, False, F)
    return weights, gradients[0]


@gluon.jit
def _add_to_queries(
    accs: gl.tuple,
    d_products: gl.tensor,
    keys: gl.tensor,
    slot: gl.tensor,
    following: gl.tuple,
    goes_on: gl.tensor,
) -> gl.tuple:
    """dQ += dS K. Each piece of K is refilled from the `following` keys as soon as it is used."""
    found, factors = (), d_products.permute((1, 0))
    acc = mma(factors, keys.index(slot), accs[0], is_async=True)
    for n in gl.static_range(_PIECES):
        found += (mma_wait(0, deps=[acc]),)
        barrier()
        if n + 1 < _PIECES:
            acc = mma(factors, keys.index(slot + n + 1), accs[n + 1], is_async=True)
            keep_order()
        if goes_on:
            _gather(keys, following, n)
    return found


@gluon.jit
def _stacked_rows(q: gl.tuple, d_out: gl.tuple, own: gl.tuple, LAYOUT: gl.constexpr) -> gl.tensor:
    """Where the rows of Q and dO start, as a column."""
    row = gl.arange(0, _STACKED, gl.SliceLayout(1, LAYOUT))[:, None]
    place = (own[0], own[1] + row // ROWS * _TURN + row % _TURN, own[2], own[0] * 0)
    return gl.where(row % ROWS < _TURN, addresses(q, *place), addresses(d_out, *place))


@gluon.jit
def _unstack(both: gl.tensor) -> gl.tuple:
    """The columns that belong to Q, and those that belong to dO. No data moves."""
    both = both.reshape([COLUMNS, 2, 2, _TURN]).permute((0, 1, 3, 2)).reshape([COLUMNS, ROWS, 2])
    first, second = gl.split(both)
    first = gl.convert_layout(first, _SCORES, assert_trivial=True)
    return first, gl.convert_layout(second, _SCORES, assert_trivial=True)


@gluon.jit
def _stack(first: gl.tensor, second: gl.tensor) -> gl.tensor:
    """dS and P as one A operand, whose columns match the stacked rows. No data moves."""
    both = gl.join(first, second).reshape([COLUMNS, 2, _TURN, 2]).permute((0, 1, 3, 2))
    return gl.convert_layout(both.reshape([COLUMNS, _STACKED]), _FACTORS, assert_trivial=True)


@gluon.jit
def _stage_statistics(stats: gl.tensor, rows: gl.tuple, own: gl.tuple, call: gl.tuple) -> gl.tensor:
    """Copy `RowArguments` to shared memory, since registers are short. Returns `row_max`."""
    h = own[1] + gl.arange(0, ROWS, gl.BlockedLayout([2], [32], [8], [0]))
    offsets = row_offsets(call, own[0], h, own[2], call.queries)
    found: gl.tuple = ()
    for kind in gl.static_range(3):
        found += (gl.load(rows[kind] + offsets),)
    for kind in gl.static_range(3):
        stats.index(kind).store(found[kind])
    return found[0]


@gluon.jit
def _places(
    own: gl.tuple, column: gl.tensor, stop: gl.tensor, call: gl.tuple, F: gl.constexpr
) -> gl.tuple:
    """The pages and slots of a step's keys. Past its stretch, nothing is looked up."""
    j = gl.where(column < stop, column, call.keys) + gl.arange(
        0, COLUMNS, gl.SliceLayout(1, _COPYING)
    )
    return pack_gqa.places_of(Place(own[0], own[1], own[2], j), call, F)


@gluon.jit
def _note_targets(
    shared: gl.tuple,
    step: gl.tensor,
    pools: gl.tuple,
    sums: gl.tuple,
    own: gl.tuple,
    places: gl.tuple,
    call: gl.tuple,
) -> None:
    targets = addresses_of(sums, pools.extents, own[1] // call.group, places)
    shared.targets.index(pipelines.slot_of(step, 2)).store(targets)


@gluon.jit
def _gather(keys: gl.tensor, found: gl.tuple, N: gl.constexpr) -> None:
    """Start to load piece N of a step's keys, at what `find` gave, as a group of its own."""
    d = N * _PIECE + gl.arange(0, _PIECE, gl.SliceLayout(0, _COPYING))[None, :]
    gather_async(keys.index(N), aligned(found[0], d), found[1])
    async_copy.commit_group()


@gluon.jit
def _load_stacked(shared: gl.tuple, step: gl.tensor, starts: gl.tensor) -> None:
    """Load Q and dO once the last step's dK is computed, a piece in each group.

    The first wait leaves at most one step under way, so that the second's parity names it.
    """
    pipelines.acquire(shared.factors, step)
    pipelines.acquire(shared.stacked, step)
    for n in gl.static_range(_PIECES):
        d = n * _PIECE + gl.arange(0, _PIECE, gl.SliceLayout(0, _COPYING))[None, :]
        some = shared.stacked.buffers[0].index(0).slice(n * _PIECE, _PIECE, dim=1)
        gather_async(some, aligned(starts, d))
        async_copy.commit_group()


@gluon.jit
def _multiply(keys: gl.tensor, stacked: gl.tensor, slot: gl.tensor) -> gl.tensor:
    """Start K Q^T and K dO^T, each piece as it arrives."""
    both = gl.zeros([COLUMNS, _STACKED], gl.float32, _BOTH)
    for n in gl.static_range(_PIECES):
        async_copy.wait_group(_PIECES - 1 - n)
        fence_async_shared()
        barrier()
        some = stacked.slice(n * _PIECE, _PIECE, dim=1).permute((1, 0))
        both = mma(keys.index(slot + n), some, both, use_acc=n > 0, is_async=True)
    return both


@gluon.jit
def _store(d_q: gl.tuple, own: gl.tuple, accs: gl.tuple, room: gl.tensor) -> None:
    """Store long runs of each row, by way of shared memory, since the rows lie far apart."""
    async_copy.wait_group(0)  # With no key, nothing has waited for Q and dO.
    for n in gl.static_range(_PIECES):
        room.index(n).store(accs[n].to(room.dtype))
    barrier()
    h = own[1] + gl.arange(0, ROWS, gl.SliceLayout(1, _COPYING))[:, None]
    for n in gl.static_range(_PIECES):
        d = n * _PIECE + gl.arange(0, _PIECE, gl.SliceLayout(0, _COPYING))[None, :]
        gl.store(addresses(d_q, own[0], h, own[2], d), room.index(n).load(_COPYING))
    barrier()


@gluon.jit
def _for_keys(shared: gl.tuple) -> None:
    """The key warpgroup. It holds dS and P in registers, and adds one part during the next."""
    PARTS: gl.constexpr = HEAD_DIM // _ADDED
    step = constant(0, gl.int32)
    pipelines.receive(shared.factors, step)
    while pipelines.read_number(shared.goes_on, 0) != 0:
        slot = pinned(step * 0)
        d_products, weights = shared.factors.buffers
        factors = _stack(d_products.index(slot).load(_FACTORS), weights.index(slot).load(_FACTORS))
        targets = shared.targets.index(pipelines.slot_of(step, 2))
        targets = targets.load(gl.SliceLayout(1, _ADDING))[:, None]
        pipelines.release(shared.factors, step)
        part = _start_part(factors, shared.stacked.buffers[0].index(slot), 0)
        for n in gl.static_range(PARTS):
            done, factors = mma_wait(0, deps=[part, factors])
            if n + 1 == PARTS:
                pipelines.release(shared.stacked, step)
            if n + 1 < PARTS:
                part = _start_part(factors, shared.stacked.buffers[0].index(pinned(slot)), n + 1)
            _add(targets, done, n)
            keep_order()
        step += 1
        pipelines.receive(shared.factors, step)


@gluon.jit
def _start_part(factors: gl.tensor, stacked: gl.tensor, N: gl.constexpr) -> gl.tensor:
    some = stacked.slice(N * _ADDED, _ADDED, dim=1)
    return mma(factors, some, zeros(_ADDED), use_acc=False, is_async=True)


@gluon.jit
def _add(targets: gl.tensor, part: gl.tensor, N: gl.constexpr) -> None:
    """Add to dK. Of every 16 features, a thread's four become neighbours, for one vector atomic."""
    part = part.reshape([COLUMNS, _ADDED // 16, 2, 4, 2]).permute((0, 1, 3, 2, 4))
    part = gl.convert_layout(part.reshape([COLUMNS, _ADDED]), _HALF_LINES, assert_trivial=True)
    part = gl.convert_layout(part, _ADDING)
    d = N * _ADDED + gl.arange(0, _ADDED, gl.SliceLayout(0, _ADDING))[None, :]
    starts = targets.to(gl.pointer_type(gl.float32))
    places = gl.max_contiguous(gl.multiple_of(starts + d, [16, 16]), [1, 4])
    gl.atomic_add(places, part, targets != 0, sem="relaxed")

"""The forward pass for 64 heads on one wide key that is also the value. A block is one query.

a gatherer    copies the queries, and each tile's keys from wherever they lie
a scorer      takes their product through the softmax
two summers   each add up half of the features, since the sums fill two warpgroups' registers
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma as mma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait as mma_wait

from compile_attn.lowerings.triton.hopper.kernels import rings
from compile_attn.lowerings.triton.hopper.kernels.language import (
    HALF,
    across,
    aligned,
    constant,
    down,
    for_storing,
    zeros,
)
from compile_attn.lowerings.triton.kernels import stacks
from compile_attn.lowerings.triton.kernels.arguments import Place
from compile_attn.lowerings.triton.kernels.forward import LOG2_E, softmax_step
from compile_attn.lowerings.triton.kernels.memory import addresses, row_offsets
from compile_attn.lowerings.triton.kernels.rounding import (
    drift_of,
    remainder_of,
    rescale_drift,
    track_drift,
)
from compile_attn.lowerings.triton.kernels.stacked_forward import normaliser

WIDTH = gl.constexpr(512)
ROWS = HALF
STEP = HALF
_QUARTER = gl.constexpr(WIDTH.value // 4)
_COPYING = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class Shared(NamedTuple):
    queries: Any
    keys: Any
    weights: Any  # With a factor for each row's sums. After the last tile, that and a drift.


@gluon.jit
def hopper_shared_keys(
    q: gl.tuple,
    pools: gl.tuple,
    sink: gl.tuple,
    outs: gl.tuple,
    remainder: gl.tuple,
    row_max: gl.tensor,
    row_sum: gl.tensor,
    blocks: gl.tensor,
    call: gl.tuple,
    F: gl.constexpr,
) -> None:
    dtype: gl.constexpr = q.pointer.dtype.element_ty
    layout: gl.constexpr = gl.NVMMASharedLayout(128, 16, 2)
    weights = gl.allocate_shared_memory(dtype, [2, ROWS, STEP], layout)
    factors, drifts = rings.vectors_of(gl.float32, 2, ROWS), rings.vectors_of(gl.float32, 2, ROWS)
    shared = Shared(
        rings.new_ring((gl.allocate_shared_memory(dtype, [1, ROWS, WIDTH], layout),), 1, 128, 1),
        rings.new_ring((gl.allocate_shared_memory(dtype, [2, STEP, WIDTH], layout),), 2, 128, 2),
        rings.new_ring((weights, factors, drifts), 2, 1, 2),
    )
    sinks = () if sink is None else (sink,)
    remainders = () if remainder is None else (remainder,)
    gl.warp_specialize(
        [
            (_score, (shared, sinks, row_max, row_sum, blocks, call, F)),
            (_sum, (shared, outs, remainders, blocks, call, gl.constexpr(0), F)),
            (_sum, (shared, outs, remainders, blocks, call, gl.constexpr(1), F)),
            (_gather, (shared, q, pools, blocks, call, F)),
        ],
        [4, 4, 4],
        [160, 160, 64],
    )
    rings.close((shared.queries, shared.keys, shared.weights))


@gluon.jit
def locate(number: gl.tensor, call: gl.tuple) -> gl.tuple:
    """A block's batch entry, first head and query. Late queries, with most keys, go first."""
    parts = call.heads // ROWS
    row = number // parts
    return row // call.queries, number % parts * ROWS, call.queries - 1 - row % call.queries


@gluon.jit
def _gather(
    shared: gl.tuple,
    q: gl.tuple,
    pools: gl.tuple,
    blocks: gl.tensor,
    call: gl.tuple,
    F: gl.constexpr,
) -> None:
    lines = gl.arange(0, ROWS, gl.SliceLayout(1, _COPYING))
    d = gl.arange(0, WIDTH, gl.SliceLayout(0, _COPYING))[None, :]
    turn, step = constant(0, gl.int32), constant(0, gl.int32)
    for number in range(gl.program_id(0), blocks, gl.num_programs(0)):
        own = locate(number, call)
        b, h, i = own
        hidden, is_due = stacks.count_hidden(own, call, F), constant(1, gl.int32)
        rows = addresses(q, b, h + lines, i, b * 0)[:, None]
        _prefetch(q, locate(gl.minimum(number + gl.num_programs(0), blocks - 1), call))
        for n in range(hidden + 1):
            first, stop = stacks.stretch(own, n, hidden, call, F)
            for column in range(first, stop, STEP):
                places = stacks.places_of(Place(b, h, i, column + lines), call, F)
                starts, is_there = stacks.find(pools.k, pools.extents, h // call.group, places)
                rings.gather(shared.keys, step, aligned(starts, d), is_there)
                step += 1
                for _ in range(is_due):  # Their slot comes free after that of the first keys.
                    rings.gather(shared.queries, turn, rows + d, None)
                is_due = 0
        for _ in range(is_due):
            rings.gather(shared.queries, turn, rows + d, None)
        turn += 1
    rings.acquire(shared.queries, turn)  # The last copies must end before the barriers do.


@gluon.jit
def _prefetch(q: gl.tuple, own: gl.tuple) -> None:
    """Into L2, since the scorer waits while its one slot is refilled."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0])
    h = own[1] + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    d = gl.arange(0, WIDTH // 64, gl.SliceLayout(0, LAYOUT))[None, :] * 64
    lines = addresses(q, own[0], h, own[2], d)
    gl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [lines], gl.int32, is_pure=False, pack=1
    )


@gluon.jit
def _score(
    shared: gl.tuple,
    sinks: gl.tuple,
    row_max: gl.tensor,
    row_sum: gl.tensor,
    blocks: gl.tensor,
    call: gl.tuple,
    F: gl.constexpr,
) -> None:
    turn, step = constant(0, gl.int32), constant(0, gl.int32)
    for number in range(gl.program_id(0), blocks, gl.num_programs(0)):
        own = locate(number, call)
        b, h, i = own[0], own[1] + gl.arange(0, ROWS, down(STEP)), own[2]
        top = gl.full([ROWS], float("-inf"), gl.float32, down(STEP))
        total = gl.zeros_like(top)
        drift = (total, total)
        if F.has_sink:
            logit = gl.load(addresses(sinks[0], b, h, i, b * 0)).to(gl.float32)
            top, total = logit, gl.where(logit == float("-inf"), 0.0, logit - logit + 1)
        hidden = stacks.count_hidden(own, call, F)
        queries = shared.queries.buffers[0].index(rings.receive(shared.queries, turn))
        for n in range(hidden + 1):
            first, stop = stacks.stretch(own, n, hidden, call, F)
            for column in range(first, stop, STEP):
                at = Place(b, h[:, None], i, column + gl.arange(0, STEP, across(STEP))[None, :])
                keys = shared.keys.buffers[0].index(rings.receive(shared.keys, step))
                fence_async_shared()
                product = mma(
                    queries, keys.permute((1, 0)), zeros(STEP), use_acc=False, is_async=True
                )
                fetched = F.fetch(at, call, False)
                product = mma_wait(0, deps=[product])
                scores = gl.broadcast(F.score(product, fetched, at, call, False), product)[0]
                scores = gl.where(at.j < call.keys, scores, float("-inf"))
                top, total, shrink, weights = softmax_step(top, total, scores, LOG2_E)
                if F.is_weighted:
                    weights = gl.where(at.j < call.keys, weights * F.weight(at, call, False), 0.0)
                drift = track_drift(rescale_drift(drift, shrink), weights, keys.dtype, F)
                slot = rings.acquire(shared.weights, step + turn)
                shared.weights.buffers[0].index(slot).store(weights.to(keys.dtype))
                shared.weights.buffers[1].index(slot).store(shrink)
                fence_async_shared()
                rings.publish(shared.weights, step + turn)
                step += 1
        rings.release(shared.queries, turn)
        slot = rings.acquire(shared.weights, step + turn)
        shared.weights.buffers[1].index(slot).store(normaliser(total, F))
        if F.keeps_remainder:
            shared.weights.buffers[2].index(slot).store(drift_of(drift, total, F))
        rings.publish(shared.weights, step + turn)
        gl.store(row_max + row_offsets(call, b, h, i, call.queries), top)
        gl.store(row_sum + row_offsets(call, b, h, i, call.queries), total)
        turn += 1


@gluon.jit
def _sum(
    shared: gl.tuple,
    outs: gl.tuple,
    remainders: gl.tuple,
    blocks: gl.tensor,
    call: gl.tuple,
    W: gl.constexpr,
    F: gl.constexpr,
) -> None:
    tiles, factors, drifts = shared.weights.buffers
    turn, step = constant(0, gl.int32), constant(0, gl.int32)
    for number in range(gl.program_id(0), blocks, gl.num_programs(0)):
        own = locate(number, call)
        hidden, steps = stacks.count_hidden(own, call, F), turn * 0
        for n in range(hidden + 1):
            first, stop = stacks.stretch(own, n, hidden, call, F)
            steps += gl.cdiv(gl.maximum(stop - first, 0), STEP)
        low, high = zeros(_QUARTER), zeros(_QUARTER)
        for _ in range(steps):
            slot = rings.receive(shared.weights, step + turn)
            values = shared.keys.buffers[0].index(rings.slot_of(step, 2))
            shrink = factors.index(slot).load(down(_QUARTER))[:, None]
            low, high = low * shrink, high * shrink
            low = _add_quarter(low, tiles.index(slot), values, 2 * W)
            high = _add_quarter(high, tiles.index(slot), values, 2 * W + 1)
            low, high = mma_wait(0, deps=[low, high])
            rings.release(shared.keys, step)
            rings.release(shared.weights, step + turn)
            step += 1
        slot = rings.receive(shared.weights, step + turn)
        factor = factors.index(slot).load(down(_QUARTER))[:, None]
        if F.keeps_remainder:
            drift = drifts.index(slot).load(down(_QUARTER))[:, None]
        rings.release(shared.weights, step + turn)
        for part in gl.static_range(2):
            result = (high if part else low) * factor
            _store_quarter(outs, own, result.to(tiles.dtype), 2 * W + part)
            if F.keeps_remainder:
                lost = remainder_of(result, drift, tiles.dtype, F)
                _store_quarter(remainders, own, lost, 2 * W + part)
        turn += 1


@gluon.jit
def _add_quarter(
    acc: gl.tensor, weights: gl.tensor, values: gl.tensor, N: gl.constexpr
) -> gl.tensor:
    """With four warpgroups, ptxas allows no wider product."""
    return mma(weights, values.slice(N * _QUARTER, _QUARTER, dim=1), acc, is_async=True)


@gluon.jit
def _store_quarter(outs: gl.tuple, own: gl.tuple, acc: gl.tensor, N: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = for_storing(_QUARTER)
    h = own[1] + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    d = N * _QUARTER + gl.arange(0, _QUARTER, gl.SliceLayout(0, LAYOUT))[None, :]
    result = gl.convert_layout(acc, LAYOUT)
    for n in gl.static_range(len(outs)):
        gl.store(addresses(outs[n], own[0], h, own[2], own[0] * 0) + d, result)

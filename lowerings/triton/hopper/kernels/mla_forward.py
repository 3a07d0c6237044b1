"""The Hopper MLA forward kernel: MQA with K = V and a head_dim of 512, on gathered keys.

Tiles: a work tile is 64 heads of one query, and a step is 64 keys. The kernel is persistent, and
takes its work tiles round robin.

Warps:

    1 gather warpgroup    loads Q, and each step's keys from wherever they lie, by cp.async
    1 softmax warpgroup   computes S = Q K^T and P
    2 output warpgroups   each add P V to half of O, which fills their registers

Pipeline: Q has one stage, and K has two, which serve as V too. P has two, with the rescale factors.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma as mma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait as mma_wait

from compile_attn.lowerings.triton.hopper.kernels import pipelines
from compile_attn.lowerings.triton.hopper.kernels.language import (
    HALF,
    across,
    aligned,
    constant,
    down,
    for_storing,
    zeros,
)
from compile_attn.lowerings.triton.kernels import pack_gqa
from compile_attn.lowerings.triton.kernels.arguments import Place
from compile_attn.lowerings.triton.kernels.forward import LOG2_E, softmax_step
from compile_attn.lowerings.triton.kernels.memory import addresses, row_offsets
from compile_attn.lowerings.triton.kernels.packed_gqa_forward import normaliser
from compile_attn.lowerings.triton.kernels.rounding import (
    drift_of,
    rescale_drift,
    residual_of,
    track_drift,
)

HEAD_DIM = gl.constexpr(512)
ROWS = HALF
STEP = HALF
_QUARTER = gl.constexpr(HEAD_DIM.value // 4)
_COPYING = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class Shared(NamedTuple):
    """The pipelines in shared memory."""

    queries: Any
    keys: Any
    weights: Any  # P and `rescale`. After the last step, 1 / row_sum and the drift.


@gluon.jit
def hopper_mla_forward(
    q: gl.tuple,
    pools: gl.tuple,
    sink: gl.tuple,
    outs: gl.tuple,
    residual: gl.tuple,
    row_max_ptr: gl.tensor,
    row_sum_ptr: gl.tensor,
    blocks: gl.tensor,
    call: gl.tuple,
    F: gl.constexpr,
) -> None:
    dtype: gl.constexpr = q.pointer.dtype.element_ty
    layout: gl.constexpr = gl.NVMMASharedLayout(128, 16, 2)
    weights = gl.allocate_shared_memory(dtype, [2, ROWS, STEP], layout)
    factors, drifts = (
        pipelines.vectors_of(gl.float32, 2, ROWS),
        pipelines.vectors_of(gl.float32, 2, ROWS),
    )
    shared = Shared(
        pipelines.new_pipeline(
            (gl.allocate_shared_memory(dtype, [1, ROWS, HEAD_DIM], layout),), 1, 128, 1
        ),
        pipelines.new_pipeline(
            (gl.allocate_shared_memory(dtype, [2, STEP, HEAD_DIM], layout),), 2, 128, 2
        ),
        pipelines.new_pipeline((weights, factors, drifts), 2, 1, 2),
    )
    sinks = () if sink is None else (sink,)
    residuals = () if residual is None else (residual,)
    gl.warp_specialize(
        [
            (_score, (shared, sinks, row_max_ptr, row_sum_ptr, blocks, call, F)),
            (_sum, (shared, outs, residuals, blocks, call, gl.constexpr(0), F)),
            (_sum, (shared, outs, residuals, blocks, call, gl.constexpr(1), F)),
            (_gather, (shared, q, pools, blocks, call, F)),
        ],
        [4, 4, 4],
        [160, 160, 64],
    )
    pipelines.close((shared.queries, shared.keys, shared.weights))


@gluon.jit
def locate(number: gl.tensor, call: gl.tuple) -> gl.tuple:
    """A work tile's batch entry, first head and query. Late queries, with most keys, go first."""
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
    d = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, _COPYING))[None, :]
    turn, step = constant(0, gl.int32), constant(0, gl.int32)
    for number in range(gl.program_id(0), blocks, gl.num_programs(0)):
        own = locate(number, call)
        b, h, i = own
        empty_runs, is_due = pack_gqa.count_empty_runs(own, call, F), constant(1, gl.int32)
        rows = addresses(q, b, h + lines, i, b * 0)[:, None]
        _prefetch(q, locate(gl.minimum(number + gl.num_programs(0), blocks - 1), call))
        for n in range(empty_runs + 1):
            first, stop = pack_gqa.stretch(own, n, empty_runs, call, F)
            for column in range(first, stop, STEP):
                places = pack_gqa.places_of(Place(b, h, i, column + lines), call, F)
                starts, is_there = pack_gqa.find(pools.k, pools.extents, h // call.group, places)
                pipelines.gather(shared.keys, step, aligned(starts, d), is_there)
                step += 1
                for _ in range(is_due):  # Their slot comes free after that of the first keys.
                    pipelines.gather(shared.queries, turn, rows + d, None)
                is_due = 0
        for _ in range(is_due):
            pipelines.gather(shared.queries, turn, rows + d, None)
        turn += 1
    pipelines.acquire(shared.queries, turn)  # The last copies must end before the barriers do.


@gluon.jit
def _prefetch(q: gl.tuple, own: gl.tuple) -> None:
    """Prefetch a work tile's Q into L2: the softmax waits while its one stage is refilled."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0])
    h = own[1] + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    d = gl.arange(0, HEAD_DIM // 64, gl.SliceLayout(0, LAYOUT))[None, :] * 64
    lines = addresses(q, own[0], h, own[2], d)
    gl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [lines], gl.int32, is_pure=False, pack=1
    )


@gluon.jit
def _score(
    shared: gl.tuple,
    sinks: gl.tuple,
    row_max_ptr: gl.tensor,
    row_sum_ptr: gl.tensor,
    blocks: gl.tensor,
    call: gl.tuple,
    F: gl.constexpr,
) -> None:
    turn, step = constant(0, gl.int32), constant(0, gl.int32)
    for number in range(gl.program_id(0), blocks, gl.num_programs(0)):
        own = locate(number, call)
        b, h, i = own[0], own[1] + gl.arange(0, ROWS, down(STEP)), own[2]
        row_max = gl.full([ROWS], float("-inf"), gl.float32, down(STEP))
        row_sum = gl.zeros_like(row_max)
        drift = (row_sum, row_sum)
        if F.has_sink:
            logit = gl.load(addresses(sinks[0], b, h, i, b * 0)).to(gl.float32)
            row_max, row_sum = logit, gl.where(logit == float("-inf"), 0.0, logit - logit + 1)
        empty_runs = pack_gqa.count_empty_runs(own, call, F)
        queries = shared.queries.buffers[0].index(pipelines.receive(shared.queries, turn))
        for n in range(empty_runs + 1):
            first, stop = pack_gqa.stretch(own, n, empty_runs, call, F)
            for column in range(first, stop, STEP):
                at = Place(b, h[:, None], i, column + gl.arange(0, STEP, across(STEP))[None, :])
                keys = shared.keys.buffers[0].index(pipelines.receive(shared.keys, step))
                fence_async_shared()
                product = mma(
                    queries, keys.permute((1, 0)), zeros(STEP), use_acc=False, is_async=True
                )
                fetched = F.fetch(at, call, False)
                product = mma_wait(0, deps=[product])
                scores = gl.broadcast(F.score(product, fetched, at, call, False), product)[0]
                scores = gl.where(at.j < call.keys, scores, float("-inf"))
                row_max, row_sum, rescale, weights = softmax_step(row_max, row_sum, scores, LOG2_E)
                if F.is_weighted:
                    weights = gl.where(at.j < call.keys, weights * F.weight(at, call, False), 0.0)
                drift = track_drift(rescale_drift(drift, rescale), weights, keys.dtype, F)
                slot = pipelines.acquire(shared.weights, step + turn)
                shared.weights.buffers[0].index(slot).store(weights.to(keys.dtype))
                shared.weights.buffers[1].index(slot).store(rescale)
                fence_async_shared()
                pipelines.publish(shared.weights, step + turn)
                step += 1
        pipelines.release(shared.queries, turn)
        slot = pipelines.acquire(shared.weights, step + turn)
        shared.weights.buffers[1].index(slot).store(normaliser(row_sum, F))
        if F.keeps_residual:
            shared.weights.buffers[2].index(slot).store(drift_of(drift, row_sum, F))
        pipelines.publish(shared.weights, step + turn)
        gl.store(row_max_ptr + row_offsets(call, b, h, i, call.queries), row_max)
        gl.store(row_sum_ptr + row_offsets(call, b, h, i, call.queries), row_sum)
        turn += 1


@gluon.jit
def _sum(
    shared: gl.tuple,
    outs: gl.tuple,
    residuals: gl.tuple,
    blocks: gl.tensor,
    call: gl.tuple,
    W: gl.constexpr,
    F: gl.constexpr,
) -> None:
    tiles, factors, drifts = shared.weights.buffers
    turn, step = constant(0, gl.int32), constant(0, gl.int32)
    for number in range(gl.program_id(0), blocks, gl.num_programs(0)):
        own = locate(number, call)
        empty_runs, steps = pack_gqa.count_empty_runs(own, call, F), turn * 0
        for n in range(empty_runs + 1):
            first, stop = pack_gqa.stretch(own, n, empty_runs, call, F)
            steps += gl.cdiv(gl.maximum(stop - first, 0), STEP)
        low, high = zeros(_QUARTER), zeros(_QUARTER)
        for _ in range(steps):
            slot = pipelines.receive(shared.weights, step + turn)
            values = shared.keys.buffers[0].index(pipelines.slot_of(step, 2))
            rescale = factors.index(slot).load(down(_QUARTER))[:, None]
            low, high = low * rescale, high * rescale
            low = _add_quarter(low, tiles.index(slot), values, 2 * W)
            high = _add_quarter(high, tiles.index(slot), values, 2 * W + 1)
            low, high = mma_wait(0, deps=[low, high])
            pipelines.release(shared.keys, step)
            pipelines.release(shared.weights, step + turn)
            step += 1
        slot = pipelines.receive(shared.weights, step + turn)
        factor = factors.index(slot).load(down(_QUARTER))[:, None]
        if F.keeps_residual:
            drift = drifts.index(slot).load(down(_QUARTER))[:, None]
        pipelines.release(shared.weights, step + turn)
        for part in gl.static_range(2):
            result = (high if part else low) * factor
            _store_quarter(outs, own, result.to(tiles.dtype), 2 * W + part)
            if F.keeps_residual:
                lost = residual_of(result, drift, tiles.dtype, F)
                _store_quarter(residuals, own, lost, 2 * W + part)
        turn += 1


@gluon.jit
def _add_quarter(
    acc: gl.tensor, weights: gl.tensor, values: gl.tensor, N: gl.constexpr
) -> gl.tensor:
    """O += P V for a quarter of head_dim. With four warpgroups, ptxas allows no wider WGMMA."""
    return mma(weights, values.slice(N * _QUARTER, _QUARTER, dim=1), acc, is_async=True)


@gluon.jit
def _store_quarter(outs: gl.tuple, own: gl.tuple, acc: gl.tensor, N: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = for_storing(_QUARTER)
    h = own[1] + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    d = N * _QUARTER + gl.arange(0, _QUARTER, gl.SliceLayout(0, LAYOUT))[None, :]
    result = gl.convert_layout(acc, LAYOUT)
    for n in gl.static_range(len(outs)):
        gl.store(addresses(outs[n], own[0], h, own[2], own[0] * 0) + d, result)

"""The Hopper MLA forward kernel: MQA with K = V and a head_dim of 512, on gathered keys.

The keys of a latent cache have 64 more features, the rotary ones, and may also lie in order.

Tiles: a work tile is 64 heads of one query, and a step is 64 keys. The kernel is persistent, and
takes its work tiles round robin. With too few of them, each is split along its keys, and
`merge_splits` follows.

Warps:

    1 gather warpgroup    loads Q, and each step's keys from wherever they lie, by cp.async
    1 softmax warpgroup   computes S = Q K^T and P
    2 output warpgroups   each add P V to half of O, which fills their registers

Pipeline: Q has one stage, and K has two, which serve as V too. P has two, with the rescale factors.
Rotary features fill shared memory, so there P overwrites those of its own keys.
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
    accumulator,
    across,
    aligned,
    barrier,
    constant,
    down,
    gather_async,
    zeros,
)
from compile_attn.lowerings.triton.kernels import pack_gqa, split_kv
from compile_attn.lowerings.triton.kernels.arguments import Place
from compile_attn.lowerings.triton.kernels.forward import LOG2_E, softmax_step
from compile_attn.lowerings.triton.kernels.functions import prefetch
from compile_attn.lowerings.triton.kernels.memory import addresses, row_offsets
from compile_attn.lowerings.triton.kernels.rounding import (
    drift_of,
    rescale_drift,
    residual_of,
    track_drift,
)

HEAD_DIM = gl.constexpr(512)
ROWS = HALF
STEP = HALF
ROTARY = STEP
_QUARTER = gl.constexpr(HEAD_DIM.value // 4)
_COPYING = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_LINES = gl.constexpr(gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0]))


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
    results: gl.tuple,
    records: gl.tensor,
    blocks: gl.tensor,
    splits: gl.tensor,
    call: gl.tuple,
    F: gl.constexpr,
) -> None:
    dtype: gl.constexpr = q.pointer.dtype.element_ty
    layout: gl.constexpr = gl.NVMMASharedLayout(128, 16, 2)
    queries = gl.allocate_shared_memory(dtype, [1, ROWS, HEAD_DIM], layout)
    keys = gl.allocate_shared_memory(dtype, [2, STEP, HEAD_DIM], layout)
    weights = gl.allocate_shared_memory(dtype, [2, ROWS, STEP], layout)
    if F.is_latent:
        rotary = gl.allocate_shared_memory(dtype, [1, ROWS, ROTARY], layout)
    factors, drifts = (
        pipelines.vectors_of(gl.float32, 2, ROWS),
        pipelines.vectors_of(gl.float32, 2, ROWS),
    )
    shared = Shared(
        pipelines.new_pipeline((queries, rotary) if F.is_latent else (queries,), 1, 128, 1),
        pipelines.new_pipeline((keys, weights) if F.is_latent else (keys,), 2, 128, 2),
        pipelines.new_pipeline((weights, factors, drifts), 2, 1, 2),
    )
    sinks = () if sink is None else (sink,)
    targets, work = (results, () if records is None else (records,)), (blocks, blocks * 0 + splits)
    gl.warp_specialize(
        [
            (_score, (shared, sinks, targets, work, call, F)),
            (_sum, (shared, targets, work, call, gl.constexpr(0), F)),
            (_sum, (shared, targets, work, call, gl.constexpr(1), F)),
            (_gather, (shared, q, pools, work, call, F)),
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
    work: gl.tuple,
    call: gl.tuple,
    F: gl.constexpr,
) -> None:
    lines = gl.arange(0, ROWS, gl.SliceLayout(1, _COPYING))
    turn, step = constant(0, gl.int32), constant(0, gl.int32)
    blocks, splits = work
    for number in range(gl.program_id(0), blocks, gl.num_programs(0)):
        own, split = locate(number // splits, call), number % splits
        b, h, i = own
        empty_runs, is_due = pack_gqa.count_empty_runs(own, call, F), constant(1, gl.int32)
        rows = addresses(q, b, h + lines, i, b * 0)[:, None]
        _prefetch_queries(
            q, locate(gl.minimum(number + gl.num_programs(0), blocks - 1) // splits, call)
        )
        for n in range(empty_runs + 1):
            first, stop = pack_gqa.stretch(own, n, empty_runs, call, F)
            first = pack_gqa.first_in_split(first, split, splits, STEP)
            for column in range(first, stop, splits * STEP):
                places = pack_gqa.places_of(Place(b, h, i, column + lines), call, F)
                starts, is_there = pack_gqa.find(pools.k, pools.extents, h // call.group, places)
                if F.is_latent:
                    latent = pack_gqa.find(pools.v, pools.extents, h // call.group, places)[0]
                    _copy(shared.keys, step, latent, starts, is_there)
                else:
                    _copy(shared.keys, step, starts, starts, is_there)
                step += 1
                for _ in range(is_due):  # Their slot comes free after that of the first keys.
                    _copy(shared.queries, turn, rows, rows + HEAD_DIM, None)
                is_due = 0
        for _ in range(is_due):
            _copy(shared.queries, turn, rows, rows + HEAD_DIM, None)
        turn += 1
    pipelines.acquire(shared.queries, turn)  # The last copies must end before the barriers do.


@gluon.jit
def _copy(
    pipeline: gl.tuple, n: gl.tensor, starts: gl.tensor, rotary: gl.tensor, is_there: gl.tensor
) -> None:
    """Load item n from these rows, with their rotary features if the pipeline has room for some."""
    if len(pipeline.buffers) > 1:
        r = gl.arange(0, ROTARY, gl.SliceLayout(0, _COPYING))[None, :]
        buffer = pipeline.buffers[1].index(pipelines.acquire(pipeline, n))
        gather_async(buffer, aligned(rotary, r), is_there)
    d = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, _COPYING))[None, :]
    pipelines.gather(pipeline, n, aligned(starts, d), is_there)


@gluon.jit
def _prefetch_queries(q: gl.tuple, own: gl.tuple) -> None:
    """Prefetch a work tile's Q into L2: the softmax waits while its one stage is refilled."""
    h = own[1] + gl.arange(0, ROWS, gl.SliceLayout(1, _LINES))[:, None]
    d = gl.arange(0, HEAD_DIM // 64, gl.SliceLayout(0, _LINES))[None, :] * 64
    prefetch(addresses(q, own[0], h, own[2], d))


@gluon.jit
def _score(
    shared: gl.tuple,
    sinks: gl.tuple,
    targets: gl.tuple,
    work: gl.tuple,
    call: gl.tuple,
    F: gl.constexpr,
) -> None:
    turn, step = constant(0, gl.int32), constant(0, gl.int32)
    blocks, splits = work
    for number in range(gl.program_id(0), blocks, gl.num_programs(0)):
        own, split = locate(number // splits, call), number % splits
        b, h, i = own[0], own[1] + gl.arange(0, ROWS, down(STEP)), own[2]
        row_max = gl.full([ROWS], float("-inf"), gl.float32, down(STEP))
        row_sum = gl.zeros_like(row_max)
        drift = (row_sum, row_sum)
        if F.has_sink:
            logit = gl.load(addresses(sinks[0], b, h, i, b * 0)).to(gl.float32)
            logit = gl.where(split == 0, logit, float("-inf"))
            row_max, row_sum = logit, gl.where(logit == float("-inf"), 0.0, logit - logit + 1)
        empty_runs = pack_gqa.count_empty_runs(own, call, F)
        queries = shared.queries.buffers[0].index(pipelines.receive(shared.queries, turn))
        for n in range(empty_runs + 1):
            first, stop = pack_gqa.stretch(own, n, empty_runs, call, F)
            first = pack_gqa.first_in_split(first, split, splits, STEP)
            for column in range(first, stop, splits * STEP):
                at = Place(b, h[:, None], i, column + gl.arange(0, STEP, across(STEP))[None, :])
                keys = shared.keys.buffers[0].index(pipelines.receive(shared.keys, step))
                fence_async_shared()
                product = mma(
                    queries, keys.permute((1, 0)), zeros(STEP), use_acc=False, is_async=True
                )
                if F.is_latent:
                    rotary = shared.keys.buffers[1].index(pipelines.slot_of(step, 2))
                    of_queries = shared.queries.buffers[1].index(0)
                    product = mma(of_queries, rotary.permute((1, 0)), product, is_async=True)
                fetched = F.fetch(at, call, False)
                product = mma_wait(0, deps=[product])
                scores = gl.broadcast(F.score(product, fetched, at, call, False), product)[0]
                scores = gl.where(at.j < call.keys, scores, float("-inf"))
                row_max, row_sum, rescale, weights = softmax_step(row_max, row_sum, scores, LOG2_E)
                if F.is_weighted:
                    weights = gl.where(at.j < call.keys, weights * F.weight(at, call, False), 0.0)
                drift = track_drift(rescale_drift(drift, rescale), weights, keys.dtype, F)
                slot = pipelines.acquire(shared.weights, step + turn)
                if F.is_latent:
                    barrier()  # All warps have read the rotary features.
                tile = shared.weights.buffers[0].index(pipelines.slot_of(step, 2))
                tile.store(weights.to(keys.dtype))
                shared.weights.buffers[1].index(slot).store(rescale)
                fence_async_shared()
                pipelines.publish(shared.weights, step + turn)
                step += 1
        pipelines.release(shared.queries, turn)
        slot = pipelines.acquire(shared.weights, step + turn)
        shared.weights.buffers[1].index(slot).store(pack_gqa.normaliser(row_sum, F))
        if F.keeps_residual:
            shared.weights.buffers[2].index(slot).store(drift_of(drift, row_sum, F))
        pipelines.publish(shared.weights, step + turn)
        results, records = targets
        offsets = row_offsets(call, b, h, i, call.queries)
        if len(records) > 0:
            SIZE: gl.constexpr = split_kv.record_size(HEAD_DIM, F)
            starts = (records[0] + (offsets * splits + split) * SIZE)[:, None]
            word = gl.arange(0, 8, across(STEP))[None, :]
            split_kv.store_statistics(starts, row_max[:, None], row_sum[:, None], word, None, SIZE)
        else:
            gl.store(results.row_max + offsets, row_max)
            gl.store(results.row_sum + offsets, row_sum)
        turn += 1


@gluon.jit
def _sum(
    shared: gl.tuple,
    targets: gl.tuple,
    work: gl.tuple,
    call: gl.tuple,
    W: gl.constexpr,
    F: gl.constexpr,
) -> None:
    STORED: gl.constexpr = 32 if F.is_latent else 64  # Features at a time, as shared memory allows.
    tiles, factors, drifts = shared.weights.buffers
    turn, step = constant(0, gl.int32), constant(0, gl.int32)
    blocks, splits = work
    for number in range(gl.program_id(0), blocks, gl.num_programs(0)):
        own, split = locate(number // splits, call), number % splits
        empty_runs, steps = pack_gqa.count_empty_runs(own, call, F), turn * 0
        for n in range(empty_runs + 1):
            first, stop = pack_gqa.stretch(own, n, empty_runs, call, F)
            first = pack_gqa.first_in_split(first, split, splits, STEP)
            steps += gl.cdiv(gl.maximum(stop - first, 0), splits * STEP)
        low, high = zeros(_QUARTER), zeros(_QUARTER)
        for _ in range(steps):
            slot = pipelines.receive(shared.weights, step + turn)
            values = shared.keys.buffers[0].index(pipelines.slot_of(step, 2))
            rescale = factors.index(slot).load(down(_QUARTER))[:, None]
            low, high = low * rescale, high * rescale
            weights = tiles.index(pipelines.slot_of(step, 2))
            low = _add_quarter(low, weights, values, 2 * W)
            high = _add_quarter(high, weights, values, 2 * W + 1)
            low, high = mma_wait(0, deps=[low, high])
            pipelines.release(shared.keys, step)
            pipelines.release(shared.weights, step + turn)
            step += 1
        slot = pipelines.receive(shared.weights, step + turn)
        factor = factors.index(slot).load(down(STORED))[:, None]
        if F.keeps_residual:
            drift = drifts.index(slot).load(down(STORED))[:, None]
        pipelines.release(shared.weights, step + turn)
        parts = _in_parts(low, STORED) + _in_parts(high, STORED)
        results, records = targets
        if len(records) > 0:
            h = own[1] + gl.arange(0, ROWS, down(STORED))[:, None]
            record = row_offsets(call, own[0], h, own[2], call.queries) * splits + split
            starts = records[0] + record * split_kv.record_size(HEAD_DIM, F) + W * HEAD_DIM // 2
        for part in gl.static_range(len(parts)):
            if len(records) > 0:
                d = part * STORED + gl.arange(0, STORED, across(STORED))[None, :]
                gl.store(starts + d, parts[part])
                if F.keeps_residual:
                    gl.store(starts + HEAD_DIM + d, residual_of(parts[part], drift, gl.float32, F))
            else:
                result = parts[part] * factor
                if F.keeps_residual:
                    lost = residual_of(result, drift, tiles.dtype, F)
                    _store_part(results.residuals, own, lost, W * len(parts) + part)
                _store_part(results.outs, own, result.to(tiles.dtype), W * len(parts) + part)
        turn += 1


@gluon.jit
def _add_quarter(
    acc: gl.tensor, weights: gl.tensor, values: gl.tensor, N: gl.constexpr
) -> gl.tensor:
    """O += P V for a quarter of head_dim. With four warpgroups, ptxas allows no wider WGMMA."""
    return mma(weights, values.slice(N * _QUARTER, _QUARTER, dim=1), acc, is_async=True)


@gluon.jit
def _in_parts(acc: gl.tensor, STORED: gl.constexpr) -> gl.tuple:
    """An accumulator as tiles of STORED columns. No data moves."""
    WIDTH: gl.constexpr = acc.shape[1] // 2
    left, right = gl.split(acc.reshape([ROWS, 2, WIDTH]).permute((0, 2, 1)))
    left = gl.convert_layout(left, accumulator(WIDTH), assert_trivial=True)
    right = gl.convert_layout(right, accumulator(WIDTH), assert_trivial=True)
    return (left, right) if WIDTH == STORED else _in_parts(left, STORED) + _in_parts(right, STORED)


@gluon.jit
def _store_part(outs: gl.tuple, own: gl.tuple, acc: gl.tensor, N: gl.constexpr) -> None:
    """Store long runs of each row, by way of shared memory, since the rows lie far apart."""
    WIDTH: gl.constexpr = acc.shape[1]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [256 // WIDTH, WIDTH // 8], [4, 1], [1, 0])
    h = own[1] + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    d = N * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    result = gl.convert_layout(acc, LAYOUT)
    for n in gl.static_range(len(outs)):
        gl.store(addresses(outs[n], own[0], h, own[2], own[0] * 0) + d, result)

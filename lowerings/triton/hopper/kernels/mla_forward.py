"""The Hopper MLA forward kernel: MQA with K = V and a head_dim of 512, on gathered keys.

The keys of a latent cache have 64 more features, the rotary ones, and may also lie in order.

Tiles: a work tile is 64 heads of one query, and a step is two tiles of 64 keys. The kernel is
persistent, and takes its work tiles round robin. With too few of them, each is split along its
keys, and `merge_splits` follows.

Warps:

    1 scheduler warp        reads the block mask and looks up the keys; see `mla_loading.py`
    2 gather warps          load Q and the keys by cp.async
    2 consumer warpgroups   each compute S and P for one tile of a step, and add P V for both tiles
                            to two quarters of O. One's softmax runs during the other's WGMMAs.

Pipeline: Q has one stage. Shared memory holds only one step's keys, so each quarter of a tile's
head_dim is a stage of its own, which is refilled as soon as it has served as V. P goes to the
other consumer with `row_max`. In a latent cache, it overwrites the rotary features of its keys.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma as mma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait as mma_wait

from compile_attn.lowerings.triton.hopper.kernels import mla_loading, pipelines
from compile_attn.lowerings.triton.hopper.kernels.language import (
    across,
    as_operand,
    barrier,
    constant,
    down,
    keep_order,
    pinned,
    zeros,
)
from compile_attn.lowerings.triton.hopper.kernels.mla_loading import (
    COLUMNS,
    GATHER_WARPS,
    HEAD_DIM,
    QUARTER,
    ROTARY,
    ROWS,
    key_item,
)
from compile_attn.lowerings.triton.kernels import pack_gqa, split_kv
from compile_attn.lowerings.triton.kernels.arguments import Place
from compile_attn.lowerings.triton.kernels.forward import LOG2_E, exponentials
from compile_attn.lowerings.triton.kernels.memory import addresses, row_offsets
from compile_attn.lowerings.triton.kernels.rounding import drift_of, residual_of, track_drift

_STORING = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class Shared(NamedTuple):
    """The pipelines in shared memory."""

    work: Any  # The numbers of a `WorkTile`, and its sinks.
    steps: Any  # For either tile, its number and where its keys start.
    queries: Any
    keys: Any  # See `key_item`.
    weights: Any  # Item 2 * step + tile: P, `rescale` and `row_max`.
    sums: Any  # Those of the first tile's rows. Only the second consumer adds them up.
    totals: Any  # What it makes of them, for the first: 1 / row_sum, and the drift.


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
    queries = (gl.allocate_shared_memory(dtype, [1, ROWS, HEAD_DIM], layout),)
    keys = gl.allocate_shared_memory(dtype, [8, COLUMNS, QUARTER], layout)
    weights = gl.allocate_shared_memory(dtype, [2, ROWS, COLUMNS], layout)
    if F.is_latent:
        queries += (gl.allocate_shared_memory(dtype, [1, ROWS, ROTARY], layout),)
    shared = Shared(
        mla_loading.new_work_pipeline(),
        mla_loading.new_step_pipeline(F),
        pipelines.new_pipeline(queries, 1, 32 * GATHER_WARPS, 2),
        pipelines.new_pipeline((keys,), 8, 32 * GATHER_WARPS, 1),
        pipelines.new_pipeline((weights,) + _by_rows(2, 2), 2, 1, 1),
        pipelines.new_pipeline(_by_rows(3 if F.keeps_residual else 1, 1), 1, 1, 1),
        pipelines.new_pipeline(_by_rows(2, 1), 1, 1, 1),
    )
    sinks = () if sink is None else (sink,)
    targets, work = (results, () if records is None else (records,)), (blocks, blocks * 0 + splits)
    gl.warp_specialize(
        [
            (_consume, (shared, targets, work, call, gl.constexpr(0), F)),
            (_consume, (shared, targets, work, call, gl.constexpr(1), F)),
            (mla_loading.gather, (shared, q, blocks, F)),
            (mla_loading.schedule, (shared, q, pools, sinks, work, call, F)),
        ],
        [4, GATHER_WARPS, 1],
        [216, 72, 72],
    )
    pipelines.close(shared)


@gluon.jit
def _by_rows(COUNT: gl.constexpr, DEPTH: gl.constexpr) -> gl.tuple:
    """Buffers of a float for each row. In one, Triton would put barriers between stores."""
    found = ()
    for _ in gl.static_range(COUNT):
        found += (pipelines.vectors_of(gl.float32, DEPTH, ROWS),)
    return found


@gluon.jit
def _consume(
    shared: gl.tuple,
    targets: gl.tuple,
    work: gl.tuple,
    call: gl.tuple,
    W: gl.constexpr,
    F: gl.constexpr,
) -> None:
    """Consumer W scores tile W of each step, and sums quarters W and W + 2 of O."""
    turn, step = constant(0, gl.int32), constant(0, gl.int32)
    blocks, splits = work
    for _ in range(gl.program_id(0), blocks, gl.num_programs(0)):
        own, slot = mla_loading.receive_work(shared.work, turn)
        row_max = shared.work.buffers[1].index(slot).load(down(COLUMNS))
        pipelines.release(shared.work, turn)
        h = own.h + gl.arange(0, ROWS, down(COLUMNS))
        row_sum = gl.where(row_max == float("-inf"), 0.0, row_max - row_max + 1)  # The sink's.
        zero = gl.zeros_like(row_max)
        totals, accs = (row_sum, zero, zero), (zeros(QUARTER), zeros(QUARTER))
        pipelines.receive(shared.queries, turn)
        for done in range(own.steps):
            goes_on = done + 1 < own.steps
            slot = pipelines.receive(shared.steps, step)
            column = pipelines.read_number(shared.steps.buffers[0], 2 * slot + W) * COLUMNS
            pipelines.release(shared.steps, step)
            j = column + gl.arange(0, COLUMNS, across(COLUMNS))[None, :]
            at = Place(own.b, h[:, None], own.i, j)
            fetched = F.fetch(at, call, False)
            product = _multiply(shared, step, W, F)
            if not goes_on:
                pipelines.release(shared.queries, turn)
            tile = (step, goes_on, product, fetched, at)
            if W == 0:
                accs, row_max = _lead(shared, tile, accs, row_max, call, F)
            else:
                accs, row_max, totals = _follow(shared, tile, accs, totals, call, F)
            step += 1
        if W == 1:
            drift = drift_of((totals[1], totals[2]), totals[0], F) if F.keeps_residual else zero
            factor = pack_gqa.normaliser(totals[0], F)
            _pass_on(shared.totals, turn, (factor, drift))
        else:
            factor, drift = _take(shared.totals, turn)
        results, records = targets
        offsets = row_offsets(call, own.b, h, own.i, call.queries)
        if len(records) > 0:
            SIZE: gl.constexpr = split_kv.record_size(HEAD_DIM, F)
            starts = records[0] + _column(offsets * splits + own.split) * SIZE
            _store_record(shared, step - 1, starts, accs, drift, W, F)
            if W == 1:
                word = gl.arange(0, 8, across(QUARTER))[None, :]
                maxima, sums = _column(row_max), _column(totals[0])
                split_kv.store_statistics(starts, maxima, sums, word, None, SIZE)
        else:
            _store_results(shared, step - 1, results, own, accs, factor, drift, W, F)
            if W == 1:
                gl.store(results.row_max + offsets, row_max)
                gl.store(results.row_sum + offsets, totals[0])
        turn += 1


@gluon.jit
def _lead(
    shared: gl.tuple,
    tile: gl.tuple,
    accs: gl.tuple,
    row_max: gl.tensor,
    call: gl.tuple,
    F: gl.constexpr,
) -> gl.tuple:
    """The rest of the first consumer's step: its softmax, its own P V, and then the other's."""
    step, goes_on, product, fetched, at = tile
    scores = _scores(product, fetched, at, call, F)
    row_max, rescale, weights = exponentials(row_max, scores, gl.max(scores, 1), LOG2_E)
    kept = _hand_over(shared, step, weights, rescale, row_max, at, call, 0, F)
    accs, sums = _add_own(shared, step, accs, weights, kept, rescale, True, 0, F)
    _pass_on(shared.sums, step, sums)
    rescale, row_max, others = _take_over(shared, step, 1)
    low = _start(shared, step, accs[0], rescale, others, 1, 0)
    keep_order()
    high = _start(shared, step, accs[1], rescale, others, 1, 2)
    low = _finish(shared, step, low, goes_on, 1, 0, 1)
    return (low, _finish(shared, step, high, goes_on, 1, 2, 0)), row_max


@gluon.jit
def _follow(
    shared: gl.tuple,
    tile: gl.tuple,
    accs: gl.tuple,
    totals: gl.tuple,
    call: gl.tuple,
    F: gl.constexpr,
) -> gl.tuple:
    """The rest of the second consumer's step: the other's P V during its softmax, then its own."""
    step, goes_on, product, fetched, at = tile
    earlier, row_max, others = _take_over(shared, step, 0)
    low = _start(shared, step, accs[0], earlier, others, 0, 1)
    keep_order()
    scores = _scores(product, fetched, at, call, F)
    tile_max = gl.max(scores, 1)
    keep_order()
    high = _start(shared, step, accs[1], earlier, others, 0, 3)
    low = _finish(shared, step, low, True, 0, 1, 1)
    keep_order()
    row_max, rescale, weights = exponentials(row_max, scores, tile_max, LOG2_E)
    kept = _hand_over(shared, step, weights, rescale, row_max, at, call, 1, F)
    keep_order()
    accs = (low, _finish(shared, step, high, True, 0, 3, 0))
    accs, sums = _add_own(shared, step, accs, weights, kept, rescale, goes_on, 1, F)
    return accs, row_max, _added(_added(totals, earlier, _take(shared.sums, step)), rescale, sums)


@gluon.jit
def _quarter(shared: gl.tuple, step: gl.tensor, TILE: gl.constexpr, N: gl.constexpr) -> gl.tensor:
    """Quarter N of a tile's head_dim. Pinned, or its addresses are hoisted and spilled."""
    return shared.keys.buffers[0].index(pinned(key_item(step * 0, TILE, N)))


@gluon.jit
def _multiply(shared: gl.tuple, step: gl.tensor, W: gl.constexpr, F: gl.constexpr) -> gl.tensor:
    """Q K^T, each quarter as it arrives."""
    product, slot = zeros(COLUMNS), pinned(step * 0)
    for n in gl.static_range(4):
        queries = shared.queries.buffers[0].index(slot).slice(n * QUARTER, QUARTER, dim=1)
        keys = _quarter(shared, step, W, n).permute((1, 0))
        pipelines.receive(shared.keys, key_item(step, W, n))
        fence_async_shared()
        product = mma(queries, keys, product, use_acc=n > 0, is_async=True)
    if F.is_latent:
        rotary = shared.weights.buffers[0].index(slot + W).permute((1, 0))
        product = mma(shared.queries.buffers[1].index(slot), rotary, product, is_async=True)
    return mma_wait(0, deps=[product])


@gluon.jit
def _scores(
    product: gl.tensor, fetched: gl.tuple, at: gl.tuple, call: gl.tuple, F: gl.constexpr
) -> gl.tensor:
    scores = gl.broadcast(F.score(product, fetched, at, call, False), product)[0]
    return gl.where(at.j < call.keys, scores, float("-inf"))


@gluon.jit
def _hand_over(
    shared: gl.tuple,
    step: gl.tensor,
    weights: gl.tensor,
    rescale: gl.tensor,
    row_max: gl.tensor,
    at: gl.tuple,
    call: gl.tuple,
    W: gl.constexpr,
    F: gl.constexpr,
) -> gl.tensor:
    """Give P, after any dropout, to the other consumer, and return it.

    That consumer is done with the last P, or these keys would have had no room.
    """
    if F.is_weighted:
        weights = gl.where(at.j < call.keys, weights * F.weight(at, call, False), 0.0)
    if F.is_latent:
        barrier()  # All warps have read the rotary features.
    found = (weights.to(shared.keys.buffers[0].dtype), rescale, row_max)
    for n in gl.static_range(len(found)):
        shared.weights.buffers[n].index(W).store(found[n])
    fence_async_shared()
    pipelines.publish(shared.weights, 2 * step + W)
    return weights


@gluon.jit
def _take_over(shared: gl.tuple, step: gl.tensor, TILE: gl.constexpr) -> gl.tuple:
    """Wait for the other consumer's tile. Returns its `rescale` and `row_max`, and P's buffer."""
    slot = pipelines.receive(shared.weights, 2 * step + TILE)
    rescale = shared.weights.buffers[1].index(slot).load(down(COLUMNS))
    row_max = shared.weights.buffers[2].index(slot).load(down(COLUMNS))
    return rescale, row_max, shared.weights.buffers[0].index(pinned(step * 0 + TILE))


@gluon.jit
def _start(
    shared: gl.tuple,
    step: gl.tensor,
    acc: gl.tensor,
    rescale: gl.tensor,
    weights: gl.tensor,
    TILE: gl.constexpr,
    N: gl.constexpr,
) -> gl.tensor:
    """Start O = O * rescale + P V for quarter N."""
    return mma(weights, _quarter(shared, step, TILE, N), acc * _column(rescale), is_async=True)


@gluon.jit
def _finish(
    shared: gl.tuple,
    step: gl.tensor,
    acc: gl.tensor,
    releases: gl.tensor,
    TILE: gl.constexpr,
    N: gl.constexpr,
    PENDING: gl.constexpr,
) -> gl.tensor:
    """Wait for `_start`. The result leaves through a work tile's last stages, so those are kept."""
    acc = mma_wait(PENDING, deps=[acc])
    pipelines.release(shared.keys, key_item(step, TILE, N), releases)
    return acc


@gluon.jit
def _add_own(
    shared: gl.tuple,
    step: gl.tensor,
    accs: gl.tuple,
    weights: gl.tensor,
    kept: gl.tensor,
    rescale: gl.tensor,
    releases: gl.tensor,
    W: gl.constexpr,
    F: gl.constexpr,
) -> gl.tuple:
    """Add P V from registers, and meanwhile sum the rows of P, and their drift."""
    dtype: gl.constexpr = shared.keys.buffers[0].dtype
    rounded = as_operand(kept, dtype, QUARTER)
    low = _start(shared, step, accs[0], rescale, rounded, W, W)
    keep_order()
    high = _start(shared, step, accs[1], rescale, rounded, W, W + 2)
    low = _finish(shared, step, low, releases, W, W, 1)
    keep_order()
    sums = (gl.sum(weights, 1),)
    if F.keeps_residual:
        sums += track_drift((gl.zeros_like(rescale), gl.zeros_like(rescale)), kept, dtype, F)
    keep_order()
    high = mma_wait(0, deps=[high, rounded])[0]
    pipelines.release(shared.keys, key_item(step, W, W + 2), releases)
    return (low, high), sums


@gluon.jit
def _added(totals: gl.tuple, rescale: gl.tensor, sums: gl.tuple) -> gl.tuple:
    """`row_sum` and the two sums of the drift, after one more tile."""
    found = ()
    for n in gl.static_range(len(totals)):
        found += (totals[n] * rescale + sums[n] if n < len(sums) else totals[n],)
    return found


@gluon.jit
def _pass_on(pipeline: gl.tuple, n: gl.tensor, vectors: gl.tuple) -> None:
    slot = pipelines.acquire(pipeline, n)
    for kind in gl.static_range(len(vectors)):
        pipeline.buffers[kind].index(slot).store(vectors[kind])
    pipelines.publish(pipeline, n)


@gluon.jit
def _take(pipeline: gl.tuple, n: gl.tensor) -> gl.tuple:
    slot, found = pipelines.receive(pipeline, n), ()
    for kind in gl.static_range(len(pipeline.buffers)):
        found += (pipeline.buffers[kind].index(slot).load(down(COLUMNS)),)
    pipelines.release(pipeline, n)
    return found


@gluon.jit
def _column(x: gl.tensor) -> gl.tensor:
    """A number for each row, as a column beside a quarter of O."""
    return gl.convert_layout(x, down(QUARTER), assert_trivial=True)[:, None]


@gluon.jit
def _store_record(
    shared: gl.tuple,
    step: gl.tensor,
    starts: gl.tensor,
    accs: gl.tuple,
    drift: gl.tensor,
    W: gl.constexpr,
    F: gl.constexpr,
) -> None:
    for n in gl.static_range(2):
        pipelines.release(shared.keys, key_item(step, 1, W + 2 * n))
        d = (W + 2 * n) * QUARTER + gl.arange(0, QUARTER, across(QUARTER))[None, :]
        gl.store(starts + d, accs[n])
        if F.keeps_residual:
            gl.store(starts + HEAD_DIM + d, residual_of(accs[n], _column(drift), gl.float32, F))


@gluon.jit
def _store_results(
    shared: gl.tuple,
    step: gl.tensor,
    results: gl.tuple,
    own: gl.tuple,
    accs: gl.tuple,
    factor: gl.tensor,
    drift: gl.tensor,
    W: gl.constexpr,
    F: gl.constexpr,
) -> None:
    """Store long runs of each row, since the rows lie far apart. They pass through stages of K."""
    rounded, lost = (), ()
    for n in gl.static_range(2):
        room, result = _quarter(shared, step, 1, W + 2 * n), accs[n] * _column(factor)
        if F.keeps_residual:
            lost += (_in_runs(residual_of(result, _column(drift), room.dtype, F), room),)
        rounded += (_in_runs(result.to(room.dtype), room),)
        pipelines.release(shared.keys, key_item(step, 1, W + 2 * n))
    for n in gl.static_range(len(results.outs)):
        _store_quarters(results.outs[n], own, rounded, W)
    if F.keeps_residual:
        _store_quarters(results.residuals[0], own, lost, W)


@gluon.jit
def _store_quarters(x: gl.tuple, own: gl.tuple, quarters: gl.tuple, W: gl.constexpr) -> None:
    h = own.h + gl.arange(0, ROWS, gl.SliceLayout(1, _STORING))[:, None]
    starts = addresses(x, own.b, h, own.i, own.b * 0)
    for n in gl.static_range(2):
        d = (W + 2 * n) * QUARTER + gl.arange(0, QUARTER, gl.SliceLayout(0, _STORING))[None, :]
        gl.store(starts + d, quarters[n])


@gluon.jit
def _in_runs(x: gl.tensor, room: gl.tensor) -> gl.tensor:
    barrier()
    room.store(x)
    barrier()
    return room.load(_STORING)

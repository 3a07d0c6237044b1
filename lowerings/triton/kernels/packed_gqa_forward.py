"""The packed GQA forward kernel, with split-KV: for decoding, lookups and a head_dim over 256.

Tiles: a program's `C.rows` rows are a pack of heads and queries that share their keys; see
`pack_gqa.py`. It steps through `C.columns` keys at a time, and evaluates the mask in every tile
that is not empty. With split-KV, several programs take a pack's tiles round robin, so they share
the filled part of a cache evenly, wherever that lies. `split_kv.py` merges their results.

Warps: 4 or 8, all with the same role.

Pipeline: Triton's own, deepened by the loads that a lookup needs before that of the keys.
"""

import triton
import triton.language as tl

from compile_attn.lowerings.triton.kernels import mask_scan, pack_gqa, split_kv
from compile_attn.lowerings.triton.kernels.arguments import Place
from compile_attn.lowerings.triton.kernels.forward import LOG2_E, softmax_step
from compile_attn.lowerings.triton.kernels.rounding import (
    drift_of,
    no_drift,
    rescale_drift,
    track_drift,
)

WHOLE = tl.constexpr(0)
SPLIT = tl.constexpr(1)  # It writes only its records, and `merge_splits` follows.
SPLIT_AND_MERGE = tl.constexpr(2)
RECOMPUTE = tl.constexpr(3)  # Only packs with a NaN, or a fully masked row that was missed.


@triton.jit(do_not_specialize=["splits"])
def packed_gqa_forward(
    q: tl.tuple,
    pools: tl.tuple,
    sink: tl.tuple,
    results: tl.tuple,
    records: tl.tensor,
    splits: tl.tensor,
    call: tl.tuple,
    MODE: tl.constexpr,
    F: tl.constexpr,
    C: tl.constexpr,
) -> None:
    pack, split = pack_gqa.own_pack(call, splits, C)
    if MODE == RECOMPUTE:
        row_max = tl.load(results.row_max + pack.offsets)
        is_wrong = pack_gqa.is_fully_masked(row_max) if F.revisits else False
        if F.isolates:
            is_wrong = pack_gqa.is_tainted(results.outs[0], pack, C) | is_wrong
        if not is_wrong:
            return
    if C.prefetches:  # The wait for the keys then overlaps those for the queries and the mask.
        pack_gqa.prefetch_keys(pools.k[0], pack, split * C.columns, call, C.keys, C)
        pack_gqa.prefetch_keys(pools.v[0], pack, split * C.columns, call, C.values, C)
    queries = pack_gqa.load_queries(q, pack, F, C)
    sees_all = tl.full((), False, tl.int1)
    if F.revisits and MODE != SPLIT:  # With a fully masked row, one program redoes all the keys.
        is_due, sharing = ~sees_all, split * 0 + splits
        while is_due:
            share = (split, sharing, splits, sees_all)
            is_masked = _attend(
                queries, pools, sink, results, records, pack, share, call, MODE, F, C
            )
            is_due, sees_all = is_masked & ~sees_all, is_due
            split, sharing = split * 0, split * 0 + 1
    else:
        share = (split, split * 0 + splits, splits, sees_all)
        _attend(queries, pools, sink, results, records, pack, share, call, MODE, F, C)


@triton.jit
def _attend(
    queries: tl.tuple,
    pools: tl.tuple,
    sink: tl.tuple,
    results: tl.tuple,
    records: tl.tensor,
    pack: tl.tuple,
    share: tl.tuple,
    call: tl.tuple,
    MODE: tl.constexpr,
    F: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """Do one of `sharing` splits. Returns whether it stored the result of a fully masked row."""
    split, sharing, splits, sees_all = share
    SIZE: tl.constexpr = split_kv.record_size(C.values.head_dim, F)
    if MODE == SPLIT_AND_MERGE:
        counter = split_kv.counter_of(records, pack, splits, call, SIZE)
        seen = tl.load(counter, volatile=True)
    row_max, row_sum = tl.full([C.rows], float("-inf"), tl.float32), tl.zeros([C.rows], tl.float32)
    if F.has_sink:
        logit = tl.load(pack_gqa.row_starts(sink, pack, C)).to(tl.float32)
        logit = tl.where(split == 0, logit, float("-inf"))
        row_max, row_sum = softmax_step(row_max, row_sum, logit, LOG2_E)[:2]
    # The warps of a narrow pack share its rows, so a sum in each step would wait for all of them.
    sums = tl.where(tl.arange(0, C.columns if C.rows < 64 else 1) == 0, row_sum[:, None], 0.0)
    state = (row_max, sums, no_drift(row_sum), pack_gqa.zero_pieces(C.values, C))

    ISOLATES: tl.constexpr = F.isolates and MODE == RECOMPUTE
    DEPTH: tl.constexpr = pack_gqa.pipeline_depth(F, C)
    empty_runs, step = pack_gqa.count_empty_runs(pack.first, call, F), sharing * C.columns
    for number in range(tl.where(sees_all, 1, empty_runs + 1) if F.has_block_mask else 1):
        first, stop = pack_gqa.stretch(pack.first, split * 0 + number, empty_runs, call, F)
        first, stop = tl.where(sees_all, 0, first), tl.where(sees_all, call.keys, stop)
        first = pack_gqa.first_in_split(first, split, sharing, C.columns)
        if C.scanned > 0:
            for start in range(first, stop, step * mask_scan.TILES):
                bits, count = mask_scan.visible_tiles(
                    pack.first, start, stop, step, sees_all, call, F, C
                )
                for _ in tl.range(count, num_stages=DEPTH):
                    tile, bits = mask_scan.pop_lowest(bits)
                    column = start + tile * step
                    state = _add_tile(
                        state, queries, pools, pack, column, step, call, ISOLATES, F, C
                    )
        else:
            for column in tl.range(first, stop, step, num_stages=DEPTH):
                state = _add_tile(state, queries, pools, pack, column, step, call, ISOLATES, F, C)
    state = (state[0], tl.sum(state[1], 1), state[2], state[3])

    is_masked = tl.full((), False, tl.int1)
    if records is not None:
        _store_records(records + (pack.offsets * splits + split) * SIZE, state, pack, SIZE, F, C)
    else:
        _store_results(results, state, pack, F, C)
        is_masked = pack_gqa.is_fully_masked(state[0])
    if MODE == SPLIT_AND_MERGE:
        if split_kv.arrive(counter, seen, sharing):
            is_masked = split_kv.merge_pack(records, pack, sharing, splits, results, call, F, C)
    return is_masked


@triton.jit
def _add_tile(
    state: tl.tuple,
    queries: tl.tuple,
    pools: tl.tuple,
    pack: tl.tuple,
    column: tl.tensor,
    step: tl.tensor,
    call: tl.tuple,
    ISOLATES: tl.constexpr,
    F: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    row_max, sums, drift, accs = state
    column = tl.multiple_of(column, C.columns)
    j = column + tl.arange(0, C.columns)[None, :]
    at = Place(pack.b, pack.h, pack.i, j)
    fetched = F.fetch(at, call, False)  # Under way while the keys are awaited.
    if F.prefetch_scales is not None and C.capability > 0:  # Triton pipelines no load of 16 bits.
        ahead = tl.minimum(column + 2 * step + tl.arange(0, C.columns), call.keys - 1)
        F.prefetch_scales(Place(pack.b, pack.key_head, 0, ahead), call)
    keys, values = pack_gqa.load_keys(pools, pack, column, call, F, C)
    own = (pack.b, pack.key_head, column + tl.arange(0, C.columns)[:, None])
    dtype: tl.constexpr = queries[0].dtype
    keys = _dequantised(keys, F.dequantise_key, own, dtype, call, C.keys)
    values = _dequantised(values, F.dequantise_value, own, dtype, call, C.values)
    if F.is_latent:
        keys = values + keys
    product = pack_gqa.multiply(queries, keys, C)
    scores = tl.broadcast(F.score(product, fetched, at, call, False), product)[0]
    scores = tl.where(j < call.keys, scores, float("-inf"))
    row_max, _, rescale, weights = softmax_step(row_max, row_max, scores, LOG2_E)
    sums = sums * rescale[:, None] + (weights if C.rows < 64 else tl.sum(weights, 1)[:, None])
    if F.is_weighted:
        weights = tl.where(j < call.keys, weights * F.weight(at, call, False), 0.0)
    drift = track_drift(rescale_drift(drift, rescale), weights, values[0].dtype, F)
    accs = pack_gqa.add_weighted(pack_gqa.scaled(accs, rescale), weights, values, ISOLATES, C)
    return row_max, sums, drift, accs


@triton.jit
def _dequantised(
    pieces: tl.tuple,
    formula: tl.constexpr,
    own: tl.tuple,
    dtype: tl.constexpr,
    call: tl.tuple,
    D: tl.constexpr,
) -> tl.tuple:
    if D.format is not None:
        stored, pieces = pieces, ()
        for n in tl.static_range(len(stored)):
            d = tl.minimum(pack_gqa.features(D, n), D.head_dim - 1)[None, :]
            pieces += (formula(stored[n], Place(own[0], own[1], d, own[2]), call, False).to(dtype),)
    return pieces


@triton.jit
def _store_results(
    results: tl.tuple, state: tl.tuple, pack: tl.tuple, F: tl.constexpr, C: tl.constexpr
) -> None:
    row_max, row_sum, drift, accs = state
    accs = pack_gqa.scaled(accs, pack_gqa.normaliser(row_sum, F))
    for n in tl.static_range(len(results.outs)):
        pack_gqa.store_rows(results.outs[n], pack, accs, C.values, C)
    if F.keeps_residual:
        dtype: tl.constexpr = results.residuals[0].pointer.dtype.element_ty
        lost = pack_gqa.residuals(accs, drift_of(drift, row_sum, F), dtype, F)
        pack_gqa.store_rows(results.residuals[0], pack, lost, C.values, C)
    tl.store(results.row_max + pack.offsets, row_max, pack.is_real)
    tl.store(results.row_sum + pack.offsets, row_sum, pack.is_real)


@triton.jit
def _store_records(
    own: tl.tensor,
    state: tl.tuple,
    pack: tl.tuple,
    SIZE: tl.constexpr,
    F: tl.constexpr,
    C: tl.constexpr,
) -> None:
    row_max, row_sum, drift, accs = state
    pack_gqa.store_pieces(own[:, None], 1, pack, accs, C.values)
    if F.keeps_residual:
        lost = pack_gqa.residuals(accs, drift_of(drift, row_sum, F), tl.float32, F)
        pack_gqa.store_pieces(own[:, None] + (SIZE - 16) // 2, 1, pack, lost, C.values)
    word, is_real = tl.arange(0, 8)[None, :], pack.is_real[:, None]
    split_kv.store_statistics(own[:, None], row_max[:, None], row_sum[:, None], word, is_real, SIZE)

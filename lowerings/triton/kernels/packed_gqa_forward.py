"""The packed GQA forward kernel, with split-KV: for decoding, lookups and a head_dim over 256.

Tiles: a program's `C.rows` rows are a pack of heads and queries that share their keys; see
`pack_gqa.py`. It steps through `C.columns` keys at a time, and evaluates the mask in every tile
that is not empty. With split-KV, several programs take a pack's tiles round robin, and
`merge_splits` combines their results.

Warps: 4 or 8, all with the same role.

Pipeline: Triton's own, deepened by the loads that a lookup needs before that of the keys.
"""

import triton
import triton.language as tl

from compile_attn.lowerings.triton.kernels import pack_gqa
from compile_attn.lowerings.triton.kernels.arguments import Place
from compile_attn.lowerings.triton.kernels.forward import LOG2_E, softmax_step
from compile_attn.lowerings.triton.kernels.memory import addresses
from compile_attn.lowerings.triton.kernels.rounding import (
    drift_of,
    no_drift,
    rescale_drift,
    residual_of,
    track_drift,
)

WHOLE = tl.constexpr(0)
SPLIT = tl.constexpr(1)  # The results are not normalised, and each split is one more batch.
RECOMPUTE = tl.constexpr(2)  # Only packs with a NaN, or a fully masked row that was missed.

MERGED_FEATURES = tl.constexpr(128)


@triton.jit(do_not_specialize=["splits"])
def packed_gqa_forward(
    q: tl.tuple,
    pools: tl.tuple,
    sink: tl.tuple,
    outs: tl.tuple,
    residual: tl.tuple,
    row_max_ptr: tl.tensor,
    row_sum_ptr: tl.tensor,
    splits: tl.tensor,
    call: tl.tuple,
    MODE: tl.constexpr,
    F: tl.constexpr,
    C: tl.constexpr,
) -> None:
    pack, split = pack_gqa.own_pack(call, splits, C)
    if MODE == RECOMPUTE:
        is_wrong = (
            pack_gqa.is_fully_masked(tl.load(row_max_ptr + pack.offsets)) if F.revisits else False
        )
        if F.isolates:
            is_wrong = pack_gqa.is_tainted(outs[0], pack, C) | is_wrong
        if not is_wrong:
            return
    queries = pack_gqa.load_pieces(
        pack_gqa.row_starts(q, pack, C), q.strides[3], True, C.head_dim, C
    )
    row_max, row_sum = tl.full([C.rows], float("-inf"), tl.float32), tl.zeros([C.rows], tl.float32)
    drift, accs = no_drift(row_sum), pack_gqa.zero_pieces(C.head_dim_v, C)
    if F.has_sink:
        logit = tl.load(pack_gqa.row_starts(sink, pack, C)).to(tl.float32)
        logit = tl.where(split == 0, logit, float("-inf"))
        row_max, row_sum, _, _ = softmax_step(row_max, row_sum, logit, LOG2_E)

    REVISITS: tl.constexpr = F.revisits and MODE != SPLIT
    ISOLATES: tl.constexpr = F.isolates and MODE == RECOMPUTE
    empty_runs, step = pack_gqa.count_empty_runs(pack.first, call, F), splits * C.columns
    for number in range(empty_runs * (2 if REVISITS else 1) + 1):
        first, stop = pack_gqa.stretch(pack.first, number, empty_runs, call, F)
        if REVISITS:
            stop = tl.where((number <= empty_runs) | pack_gqa.is_fully_masked(row_max), stop, 0)
        first += (split + splits - first // C.columns % splits) % splits * C.columns
        for column in tl.range(first, stop, step, num_stages=pack_gqa.pipeline_depth(F, C)):
            j = tl.multiple_of(column, C.columns) + tl.arange(0, C.columns)[None, :]
            at = Place(pack.b, pack.h, pack.i, j)
            fetched = F.fetch(at, call, False)  # Under way while the keys are awaited.
            places = pack_gqa.tile_places(pack, column, call, F, C)
            keys, values = pack_gqa.load_keys(pools, pack, places, F, C)
            product = pack_gqa.multiply(queries, keys, C)
            scores = tl.broadcast(F.score(product, fetched, at, call, False), product)[0]
            scores = tl.where(j < call.keys, scores, float("-inf"))
            row_max, row_sum, rescale, weights = softmax_step(row_max, row_sum, scores, LOG2_E)
            if F.is_weighted:
                weights = tl.where(j < call.keys, weights * F.weight(at, call, False), 0.0)
            drift = track_drift(rescale_drift(drift, rescale), weights, values[0].dtype, F)
            accs = pack_gqa.add_weighted(
                pack_gqa.scaled(accs, rescale), weights, values, ISOLATES, C
            )

    if MODE == SPLIT:
        pack = pack_gqa.in_split(pack, split, splits, call)
    else:
        accs = pack_gqa.scaled(accs, normaliser(row_sum, F))
    if MODE != SPLIT or tl.max((row_sum != 0).to(tl.int32), 0) == 1:  # A split may see nothing.
        for n in tl.static_range(len(outs)):
            pack_gqa.store_pieces(outs[n], pack, accs, C.head_dim_v, C)
        if F.keeps_residual:
            dtype: tl.constexpr = residual.pointer.dtype.element_ty
            lost = pack_gqa.residuals(accs, drift_of(drift, row_sum, F), dtype, F)
            pack_gqa.store_pieces(residual, pack, lost, C.head_dim_v, C)
    tl.store(row_max_ptr + pack.offsets, row_max, pack.is_real)
    tl.store(row_sum_ptr + pack.offsets, row_sum, pack.is_real)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    parts: tl.tuple,
    outs: tl.tuple,
    residual: tl.tuple,
    row_max_ptr: tl.tensor,
    row_sum_ptr: tl.tensor,
    splits: tl.tensor,
    call: tl.tuple,
    F: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_SPLITS: tl.constexpr,
) -> None:
    """Combine the splits' `parts`. A program takes MERGED_FEATURES of one row's head_dim."""
    accs, maxima, sums = parts[0], parts[len(parts) - 2], parts[len(parts) - 1]
    blocks, rows = tl.cdiv(HEAD_DIM, MERGED_FEATURES), call.heads * call.queries
    row, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    b, own = row // rows, row % rows
    split = tl.arange(0, PADDED_SPLITS)
    places = (b.to(tl.int64) * splits + split) * rows + own
    d = block * MERGED_FEATURES + tl.arange(0, MERGED_FEATURES)
    each_max = tl.load(maxima + places, split < splits, float("-inf"))
    each_sum = tl.load(sums + places, split < splits, 0.0)
    is_there = (each_sum != 0)[:, None] & (d[None, :] < HEAD_DIM)
    features = places[:, None] * HEAD_DIM + d[None, :]
    each_acc = tl.load(accs + features, is_there, 0.0)
    row_max = tl.max(each_max, 0)
    shares = tl.exp2((each_max - tl.where(row_max == float("-inf"), 0.0, row_max)) * LOG2_E)
    row_sum = tl.sum(each_sum * shares, 0)
    result = tl.sum(each_acc * shares[:, None], 0) * normaliser(row_sum, F)
    h, i = own // call.queries, own % call.queries
    for n in tl.static_range(len(outs)):
        tl.store(addresses(outs[n], b, h, i, d), result, d < HEAD_DIM)
    if F.keeps_residual:
        each_lost = tl.load(parts[1] + features, is_there, 0.0)
        lost = tl.sum(each_lost * shares[:, None], 0) * normaliser(row_sum, F)
        lost += residual_of(result, tl.zeros_like(result), residual.pointer.dtype.element_ty, F)
        tl.store(addresses(residual, b, h, i, d), lost, d < HEAD_DIM)
    tl.store(row_max_ptr + row, row_max, block == 0)
    tl.store(row_sum_ptr + row, row_sum, block == 0)


@triton.jit
def normaliser(row_sum: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return 1 / (tl.where(row_sum == 0, 1.0, row_sum) if F.empty_rows_are_zero else row_sum)

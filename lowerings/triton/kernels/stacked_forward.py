"""The forward pass with heads as rows: for few queries, for keys that are looked up, or wide ones.

Where the stacks cannot fill the card, several programs take turns at each one's tiles, and
`merge_splits` puts their sums together.
"""

import triton
import triton.language as tl

from compile_attn.lowerings.triton.kernels import stacks
from compile_attn.lowerings.triton.kernels.arguments import Place
from compile_attn.lowerings.triton.kernels.forward import LOG2_E, softmax_step
from compile_attn.lowerings.triton.kernels.memory import addresses
from compile_attn.lowerings.triton.kernels.rounding import (
    drift_of,
    no_drift,
    remainder_of,
    rescale_drift,
    track_drift,
)

WHOLE = tl.constexpr(0)
SPLIT = tl.constexpr(1)  # The results are not normalised, and each split is one more batch.
MEND = tl.constexpr(
    2
)  # Redoes stacks that a NaN spread to, or with a faint row that a split missed.

MERGED_FEATURES = tl.constexpr(128)


@triton.jit(do_not_specialize=["splits"])
def stacked_forward(
    q: tl.tuple,
    pools: tl.tuple,
    sink: tl.tuple,
    outs: tl.tuple,
    remainder: tl.tuple,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    splits: tl.tensor,
    call: tl.tuple,
    MODE: tl.constexpr,
    F: tl.constexpr,
    C: tl.constexpr,
) -> None:
    stack, split = stacks.own_stack(call, splits, C)
    if MODE == MEND:
        is_wrong = stacks.is_faint(tl.load(row_max + stack.offsets)) if F.revisits else False
        if F.isolates:
            is_wrong = stacks.is_tainted(outs[0], stack, C) | is_wrong
        if not is_wrong:
            return
    queries = stacks.load_pieces(stacks.row_starts(q, stack, C), q.strides[3], True, C.width, C)
    top, total = tl.full([C.rows], float("-inf"), tl.float32), tl.zeros([C.rows], tl.float32)
    drift, accs = no_drift(total), stacks.zero_pieces(C.value_width, C)
    if F.has_sink:
        logit = tl.load(stacks.row_starts(sink, stack, C)).to(tl.float32)
        logit = tl.where(split == 0, logit, float("-inf"))
        top, total, _, _ = softmax_step(top, total, logit, LOG2_E)

    REVISITS: tl.constexpr = F.revisits and MODE != SPLIT
    ISOLATES: tl.constexpr = F.isolates and MODE == MEND
    hidden, step = stacks.count_hidden(stack.first, call, F), splits * C.columns
    for number in range(hidden * (2 if REVISITS else 1) + 1):
        first, stop = stacks.stretch(stack.first, number, hidden, call, F)
        if REVISITS:
            stop = tl.where((number <= hidden) | stacks.is_faint(top), stop, 0)
        first += (split + splits - first // C.columns % splits) % splits * C.columns
        for column in tl.range(first, stop, step, num_stages=stacks.pipeline_depth(F, C)):
            j = tl.multiple_of(column, C.columns) + tl.arange(0, C.columns)[None, :]
            at = Place(stack.b, stack.h, stack.i, j)
            fetched = F.fetch(at, call, False)  # Under way while the keys are awaited.
            places = stacks.tile_places(stack, column, call, F, C)
            keys, values = stacks.load_keys(pools, stack, places, F, C)
            product = stacks.multiply(queries, keys, C)
            scores = tl.broadcast(F.score(product, fetched, at, call, False), product)[0]
            scores = tl.where(j < call.keys, scores, float("-inf"))
            top, total, shrink, weights = softmax_step(top, total, scores, LOG2_E)
            if F.is_weighted:
                weights = tl.where(j < call.keys, weights * F.weight(at, call, False), 0.0)
            drift = track_drift(rescale_drift(drift, shrink), weights, values[0].dtype, F)
            accs = stacks.add_weighted(stacks.scaled(accs, shrink), weights, values, ISOLATES, C)

    if MODE == SPLIT:
        stack = stacks.in_split(stack, split, splits, call)
    else:
        accs = stacks.scaled(accs, normaliser(total, F))
    if MODE != SPLIT or tl.max((total != 0).to(tl.int32), 0) == 1:  # A split may see nothing.
        for n in tl.static_range(len(outs)):
            stacks.store_pieces(outs[n], stack, accs, C.value_width, C)
        if F.keeps_remainder:
            dtype: tl.constexpr = remainder.pointer.dtype.element_ty
            lost = stacks.remainders(accs, drift_of(drift, total, F), dtype, F)
            stacks.store_pieces(remainder, stack, lost, C.value_width, C)
    tl.store(row_max + stack.offsets, top, stack.is_real)
    tl.store(row_sum + stack.offsets, total, stack.is_real)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    parts: tl.tuple,
    outs: tl.tuple,
    remainder: tl.tuple,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    splits: tl.tensor,
    call: tl.tuple,
    F: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_SPLITS: tl.constexpr,
) -> None:
    """One program for some features of a row. `parts` are the splits' outputs, in their order."""
    accs, tops, totals = parts[0], parts[len(parts) - 2], parts[len(parts) - 1]
    blocks, rows = tl.cdiv(WIDTH, MERGED_FEATURES), call.heads * call.queries
    row, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    b, own = row // rows, row % rows
    split = tl.arange(0, PADDED_SPLITS)
    places = (b.to(tl.int64) * splits + split) * rows + own
    d = block * MERGED_FEATURES + tl.arange(0, MERGED_FEATURES)
    each_top = tl.load(tops + places, split < splits, float("-inf"))
    each_total = tl.load(totals + places, split < splits, 0.0)
    is_there = (each_total != 0)[:, None] & (d[None, :] < WIDTH)
    features = places[:, None] * WIDTH + d[None, :]
    each_acc = tl.load(accs + features, is_there, 0.0)
    top = tl.max(each_top, 0)
    shares = tl.exp2((each_top - tl.where(top == float("-inf"), 0.0, top)) * LOG2_E)
    total = tl.sum(each_total * shares, 0)
    result = tl.sum(each_acc * shares[:, None], 0) * normaliser(total, F)
    h, i = own // call.queries, own % call.queries
    for n in tl.static_range(len(outs)):
        tl.store(addresses(outs[n], b, h, i, d), result, d < WIDTH)
    if F.keeps_remainder:
        each_lost = tl.load(parts[1] + features, is_there, 0.0)
        lost = tl.sum(each_lost * shares[:, None], 0) * normaliser(total, F)
        lost += remainder_of(result, tl.zeros_like(result), remainder.pointer.dtype.element_ty, F)
        tl.store(addresses(remainder, b, h, i, d), lost, d < WIDTH)
    tl.store(row_max + row, top, block == 0)
    tl.store(row_sum + row, total, block == 0)


@triton.jit
def normaliser(total: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return 1 / (tl.where(total == 0, 1.0, total) if F.empty_rows_are_zero else total)

"""The tangent kernel, for forward-mode differentiation. `_ir/tangents.py` has its formula.

It follows the forward pass, whose results it reads, so nothing is rescaled. A step has up to five
matmuls: the product, two for its tangent, and two with the values and their tangents.

Tiles, warps and pipeline: as in `forward`, with stages for the tangents of K and V too.
"""

import triton
import triton.language as tl

from compile_attn._ir.call import RESIDUAL_GAIN
from compile_attn.lowerings.triton.kernels.arguments import Place
from compile_attn.lowerings.triton.kernels.block_masks import (
    EMPTY,
    FULL,
    PARTIAL,
    count_runs,
    run_extent,
)
from compile_attn.lowerings.triton.kernels.forward import LOG2_E, has_masked_row, own_queries
from compile_attn.lowerings.triton.kernels.functions import inside
from compile_attn.lowerings.triton.kernels.isolation import weigh
from compile_attn.lowerings.triton.kernels.memory import (
    addresses,
    load_rows,
    pipeline_depth,
    row_offsets,
    store_rows,
)
from compile_attn.lowerings.triton.kernels.rounding import rounded

_GAIN = tl.constexpr(RESIDUAL_GAIN)


@triton.jit
def tangent(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    t_q: tl.tuple,
    t_k: tl.tuple,
    t_v: tl.tuple,
    out: tl.tuple,
    residual: tl.tuple,
    row_max_ptr: tl.tensor,
    row_sum_ptr: tl.tensor,
    t_out: tl.tuple,
    t_log_sum_ptr: tl.tensor,
    call: tl.tuple,
    T: tl.constexpr,
    F: tl.constexpr,
    C: tl.constexpr,
) -> None:
    own = own_queries(call, C)
    b, h, start = own
    i, key_head = start + tl.arange(0, C.rows), h // call.group
    offsets, is_real = row_offsets(call, b, h, i, call.queries), i < call.queries
    row_max = tl.load(row_max_ptr + offsets, is_real, 0.0)
    shift = tl.where(row_max == float("-inf"), 0.0, row_max)[:, None]
    is_fully_masked = has_masked_row(row_max, is_real)
    queries = load_rows(q, b, h, start, call.queries, C.rows, False, C)
    if T.of_queries:
        t_queries = load_rows(t_q, b, h, start, call.queries, C.rows, False, C)
    acc = tl.zeros([C.rows, C.padded_dim_v], tl.float32)
    t_sum = tl.zeros([C.rows], tl.float32)
    for kind in tl.static_range(FULL, (EMPTY if F.revisits else PARTIAL) + 1):
        for run in range(count_runs(call, own, kind, is_fully_masked | (kind != EMPTY), False, F)):
            first, stop = run_extent(call, own, kind, run, False, F)
            for column in tl.range(
                first, stop, C.columns, num_stages=pipeline_depth(C.stages, kind == FULL)
            ):
                j = tl.multiple_of(column, C.columns) + tl.arange(0, C.columns)
                at = Place(b, h, i[:, None], j[None, :], start, column)
                keys = load_rows(k, b, key_head, column, call.keys, C.columns, False, C)
                fetched = F.fetch(at, call, kind == FULL)
                product = tl.dot(queries, keys.T, input_precision=C.precision)
                t_product = tl.zeros_like(product)
                if T.of_queries:
                    t_product = tl.dot(t_queries, keys.T, t_product, input_precision=C.precision)
                if T.of_keys:
                    t_keys = load_rows(t_k, b, key_head, column, call.keys, C.columns, False, C)
                    t_product = tl.dot(queries, t_keys.T, t_product, input_precision=C.precision)
                weights, t_weights, t_exponentials = _weights(
                    product, t_product, fetched, shift, at, call, kind == FULL, T, F
                )
                if T.of_values:
                    t_values = load_rows(t_v, b, key_head, column, call.keys, C.columns, True, C)
                    acc = weigh(weights, t_values, acc, F.isolates and kind != FULL, C.precision)
                values = load_rows(v, b, key_head, column, call.keys, C.columns, True, C)
                acc = weigh(t_weights, values, acc, F.isolates and kind != FULL, C.precision)
                # Summed as they were multiplied, their rounding cancels in the values' common part.
                if not F.is_weighted:
                    t_exponentials = rounded(t_exponentials, values.dtype, F)
                t_sum += tl.sum(t_exponentials, 1)

    row_sum = tl.load(row_sum_ptr + offsets, is_real, 1.0)
    factor = 1 / (tl.where(row_sum == 0, 1.0, row_sum) if F.empty_rows_are_zero else row_sum)
    result = _load_result(out, own, call, C)
    if residual is not None:
        result += _load_result(residual, own, call, C) / _GAIN
    acc = (acc - t_sum[:, None] * result) * factor[:, None]
    store_rows(t_out, b, h, start, call.queries, C.head_dim_v, acc)
    tl.store(t_log_sum_ptr + offsets, t_sum * factor, is_real)


@triton.jit
def _weights(
    product: tl.tensor,
    t_product: tl.tensor,
    fetched: tl.tuple,
    shift: tl.tensor,
    at: tl.tuple,
    call: tl.tuple,
    IS_FULL: tl.constexpr,
    T: tl.constexpr,
    F: tl.constexpr,
) -> tl.tuple:
    """A tile's weights, their tangents, and those of its exponentials. None is normalised."""
    scores = F.score(product, fetched, at, call, IS_FULL) * (F.gain if IS_FULL else 1.0)
    exponentials = tl.exp2((tl.broadcast(scores, product)[0] - shift) * LOG2_E)
    t_score, t_factor = T.tangents(product, t_product, at, call, IS_FULL)
    t_exponentials = exponentials * t_score
    weights, t_weights = exponentials, t_exponentials
    if F.is_weighted:
        factor = F.weight(at, call, IS_FULL)
        weights, t_weights = weights * factor, t_weights * factor + exponentials * t_factor
    if not IS_FULL:
        counts = inside(at, call)
        if F.isolates:
            counts &= scores != float("-inf")
        weights, t_weights = tl.where(counts, weights, 0.0), tl.where(counts, t_weights, 0.0)
        t_exponentials = tl.where(counts, t_exponentials, 0.0)
    return weights, t_weights, t_exponentials


@triton.jit
def _load_result(x: tl.tuple, own: tl.tuple, call: tl.tuple, C: tl.constexpr) -> tl.tensor:
    i, d = own[2] + tl.arange(0, C.rows)[:, None], tl.arange(0, C.padded_dim_v)[None, :]
    is_there = (i < call.queries) & (d < C.head_dim_v)
    return tl.load(addresses(x, own[0], own[1], i, d), is_there, 0.0).to(tl.float32)

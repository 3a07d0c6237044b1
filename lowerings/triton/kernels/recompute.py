"""Kernels that recompute the tiles to which a NaN may have spread; see `isolation.py`.

Each follows its namesake, or the Hopper kernel that ran in its place, and has the namesake's tiles,
warps and pipeline. A program samples SPAN rows at once, and nearly always ends there.
"""

import triton
import triton.language as tl

from compile_attn.lowerings.triton.kernels.backward import sum_along_keys, sum_along_queries
from compile_attn.lowerings.triton.kernels.forward import attend_block
from compile_attn.lowerings.triton.kernels.isolation import is_tainted

SPAN = tl.constexpr(512)


@triton.jit
def recompute_forward(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    sink: tl.tuple,
    outs: tl.tuple,
    residual: tl.tuple,
    row_max_ptr: tl.tensor,
    row_sum_ptr: tl.tensor,
    call: tl.tuple,
    F: tl.constexpr,
    C: tl.constexpr,
) -> None:
    b, h, first, stop = _suspect_rows(None, outs[0], call.heads, call.queries, C)
    for start in range(first, stop, C.rows):
        own = (b, h, tl.multiple_of(start, C.rows))
        if _either_is_tainted(None, outs[0], own, call.queries, C.rows, C):
            attend_block(own, q, k, v, sink, outs, residual, row_max_ptr, row_sum_ptr, call, F, C)


@triton.jit
def recompute_backward_queries(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    d_out: tl.tuple,
    rows: tl.tuple,
    d_q: tl.tuple,
    call: tl.tuple,
    F: tl.constexpr,
    C: tl.constexpr,
) -> None:
    b, h, first, stop = _suspect_rows(d_q, None, call.heads, call.queries, C)
    for start in range(first, stop, C.rows):
        own = (b, h, tl.multiple_of(start, C.rows))
        if _either_is_tainted(d_q, None, own, call.queries, C.rows, C):
            sum_along_keys(own, q, k, v, d_out, rows, d_q, (), call, F, C)


@triton.jit
def recompute_backward_keys(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    d_out: tl.tuple,
    rows: tl.tuple,
    d_k: tl.tuple,
    d_v: tl.tuple,
    masked_rows: tl.tensor,
    call: tl.tuple,
    F: tl.constexpr,
    C: tl.constexpr,
) -> None:
    b, key_head, first, stop = _suspect_rows(d_k, d_v, call.heads // call.group, call.keys, C)
    for start in range(first, stop, C.columns):
        own = (b, key_head, tl.multiple_of(start, C.columns))
        if _either_is_tainted(d_k, d_v, own, call.keys, C.columns, C):
            sum_along_queries(own, q, k, v, d_out, rows, d_k, d_v, (), masked_rows, call, F, C)


@triton.jit
def _suspect_rows(
    like_keys: tl.tuple, like_values: tl.tuple, heads: tl.tensor, length: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """This program's batch entry and head, and its first and last rows: none unless tainted."""
    spans = tl.cdiv(length, SPAN)
    head, first = tl.program_id(0) // spans, tl.program_id(0) % spans * SPAN
    b, h = head // heads, head % heads
    is_suspect = _either_is_tainted(like_keys, like_values, (b, h, first), length, SPAN, C)
    return b, h, first, tl.where(is_suspect, tl.minimum(first + SPAN, length), first)


@triton.jit
def _either_is_tainted(
    like_keys: tl.tuple,
    like_values: tl.tuple,
    own: tl.tuple,
    length: tl.tensor,
    ROWS: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """`is_tainted` for two results, with the head_dim of K and that of V. One may be None."""
    found = tl.full((), False, tl.int1)
    if like_keys is not None:
        found |= is_tainted(like_keys, own, length, ROWS, C.head_dim, C.padded_dim)
    if like_values is not None:
        found |= is_tainted(like_values, own, length, ROWS, C.head_dim_v, C.padded_dim_v)
    return found

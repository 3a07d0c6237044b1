"""Launches what a backward pass needs first: each row's statistics and delta."""

from __future__ import annotations

import torch
from torch import Tensor

from compile_attn._ir.call import Call, Cotangents, Result, Unreduced
from compile_attn.lowerings.symbolic import cdiv, next_power_of_2
from compile_attn.lowerings.triton import packed_gqa
from compile_attn.lowerings.triton.kernels import backward as backward_kernels
from compile_attn.lowerings.triton.kernels.arguments import RowArguments
from compile_attn.lowerings.triton.kernels.deltas import row_deltas
from compile_attn.lowerings.triton.kernels.preprocess import preprocess
from compile_attn.lowerings.triton.launcher import (
    Launcher,
    head_dims,
    is_aligned,
    room_for_rows,
    strided,
)
from compile_attn.lowerings.triton.launches import Count, Launches

_PREPROCESSED_AT_ONCE = 2048  # Elements of d_out, for one program.


def rows_for(launcher: Launcher, call: Call, cotangents: Cotangents | Unreduced) -> RowArguments:
    """Each row's statistics and delta."""
    if isinstance(cotangents, Unreduced):
        rows = _preprocess(launcher.program, call, cotangents)
    else:
        rows = RowArguments(*map(launcher.program.contiguous, cotangents[1:]))
    # Returned weights are rounded too, and have no residual.
    if call.result and (not call.spec.keeps_residual or call.spec.returned_weights):
        rows = _with_exact_deltas(launcher, call, call.result, rows)
    return rows


def find_masked_rows(launcher: Launcher, rows: RowArguments) -> Tensor | None:
    """Under a finite mask, where each head has the rows that visit empty tiles too."""
    if not launcher.formulas.revisits:
        return None
    batch, heads, queries = rows.delta.shape
    found = launcher.program.empty(batch, heads, 2, dtype=torch.int32)
    args = (rows.row_max, found, queries)
    launcher.program.launch(backward_kernels.find_masked_rows, batch * heads, args)
    return found


def _preprocess(program: Launches, call: Call, given: Unreduced) -> RowArguments:
    assert call.result is not None and given.residual is not None
    (batch, heads, queries, _), head_dim = call.q.shape, head_dims(call)[1]
    rows = room_for_rows(program, call)
    padded = next_power_of_2(head_dim)
    together = max(1, _PREPROCESSED_AT_ONCE // padded)
    residual = strided(given.residual) if call.spec.keeps_residual else None
    results = (strided(given.d_out), strided(call.result.out), residual)
    statistics = map(program.contiguous, (given.row_max, given.row_sum))
    is_hinted = head_dim % 16 == 8 and all(x is None or is_aligned(x.pointer) for x in results)
    sizes = (Count(heads), Count(queries), head_dim, together, padded)
    args = (*results, *statistics, rows, *sizes, is_hinted)
    program.launch(preprocess, batch * heads * cdiv(queries, together), args)
    return rows


def _with_exact_deltas(
    launcher: Launcher, call: Call, result: Result, rows: RowArguments
) -> RowArguments:
    program, (batch, heads, queries, _) = launcher.program, call.q.shape
    d_log_sum = None if result.d_log_sum is None else program.contiguous(result.d_log_sum)
    deltas = program.empty(batch, heads, queries)
    rest = (rows, d_log_sum, deltas, launcher.arguments, min(result.slack, 1.0))
    if packed_gqa.is_needed(call):
        packed_gqa.deltas(launcher, call, rest)
    else:
        launcher.run(
            row_deltas,
            lambda size: batch * heads * cdiv(queries, size.rows),
            rest,
            tiled_like="backward_queries",
        )
    return rows._replace(delta=deltas)

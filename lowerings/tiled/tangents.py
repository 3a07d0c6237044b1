"""The tangent pass, one strip at a time. `_ir/tangents.py` has its formula."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from compile_attn._ir.call import RESIDUAL_GAIN, Call
from compile_attn._ir.tangents import TangentCall
from compile_attn.lowerings.tiled.attention import (
    exp_,
    in_compute_dtype,
    must_revisit,
    score_strip,
    weigh,
)
from compile_attn.lowerings.tiled.keys import StripKeys, joined, matmul
from compile_attn.lowerings.tiled.strips import Strip, strips


def tangent(call: Call, tangents: TangentCall) -> None:
    moves = tangents.in_place_of_operands(call)
    call = replace(call, captured=tangents.captured(call))
    with in_compute_dtype(call) as call, in_compute_dtype(moves) as moves:
        for strip in strips(call):
            if must_revisit(call, strip, tangents.row_max[strip.window.rows]):
                strip = strip.with_all_keys(call.keys)
            _tangent_strip(call, moves, strip, tangents)


def _tangent_strip(call: Call, moves: Call, strip: Strip, tangents: TangentCall) -> None:
    rows, formulas = strip.window.rows, tangents.formulas(call)
    (k, v), (t_k, t_v) = (StripKeys(x, strip).read() for x in (call, moves))
    scores, runs = score_strip(call, strip, k, keeps_runs=True)
    t_products = matmul(moves.q[rows], k.mT) + matmul(call.q[rows], t_k.mT)
    parts = []
    for run in runs:
        t_product = run.evaluate.given["t_product"] = t_products[..., run.columns]
        t_score = formulas.unmasked_score if run.is_unmasked else formulas.score
        found = map(run.evaluate, (t_score, call.spec.weight, formulas.weight))
        parts.append([x.expand_as(t_product) for x in found])
    t_scores, weights, t_weights = (joined(x, -1) for x in zip(*parts, strict=True))
    if call.spec.isolates:
        t_scores = t_scores.masked_fill(scores == -math.inf, 0)

    row_max, row_sum = (x[rows][..., None] for x in (tangents.row_max, tangents.row_sum))
    divisor = row_sum.masked_fill(row_sum == 0, 1) if call.spec.empty_rows_are_zero else row_sum
    probabilities = exp_(scores.sub_(row_max.masked_fill(row_sum == 0, 0))).div_(divisor)
    t_log_sum = (probabilities * t_scores).sum(-1, keepdim=True)
    out = tangents.out[rows].to(call.compute_dtype)
    if tangents.residual is not None:
        out = torch.add(out, tangents.residual[rows], alpha=1 / RESIDUAL_GAIN)
    by_weights = weigh(call, matmul, probabilities * (weights * t_scores + t_weights), v)
    by_values = weigh(call, matmul, probabilities * weights, t_v)
    tangents.t_out[rows] = by_weights + by_values - t_log_sum * out
    tangents.t_log_sum[rows] = t_log_sum[..., 0]

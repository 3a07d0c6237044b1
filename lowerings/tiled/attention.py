"""The forward and backward pass, one strip at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce

import torch
from torch import Tensor

from compile_attn._ir.block_mask import BLOCK
from compile_attn._ir.call import (
    RESIDUAL_GAIN,
    Call,
    Cotangents,
    InputGradients,
    Outputs,
    Result,
    Unreduced,
)
from compile_attn._ir.expr import Expr
from compile_attn._ir.masking import MASKED_ROW
from compile_attn.lowerings.tiled.evaluate import Evaluator, Window
from compile_attn.lowerings.tiled.keys import StripKeys, isolated, joined, matmul, sum_by_key
from compile_attn.lowerings.tiled.strips import Strip, strips


def forward(call: Call, outputs: Outputs) -> None:
    with in_compute_dtype(call) as call:
        for strip in strips(call):
            if outputs.weights is not None:
                strip = strip.with_all_keys(call.keys)
            _forward_strip(call, strip, outputs)


def backward(call: Call, cotangents: Cotangents | Unreduced, gradients: InputGradients) -> None:
    def zeros(like: Tensor) -> Tensor:
        return torch.zeros_like(like, dtype=call.compute_dtype)

    if isinstance(cotangents, Unreduced):  # It stands in for the Triton kernels.
        assert call.result is not None
        residual = cotangents.residual if call.spec.keeps_residual else None
        cotangents = cotangents._replace(residual=residual).reduced(call.result.out)
    operands = (gradients.q, gradients.k, gradients.v, *gradients.further)
    q, k, v, *further = (None if x is None else zeros(x) for x in operands)
    reads = {slot: zeros(x) for slot, x in gradients.reads.items()}
    sums = InputGradients(q, k, v, reads, further)
    with in_compute_dtype(call) as call:
        for strip in strips(call):
            if must_revisit(call, strip, cotangents.row_max[strip.window.rows]):
                strip = strip.with_all_keys(call.keys)
            _backward_strip(call, strip, cotangents, sums)
    for target, total in zip(gradients.listed(), sums.listed(), strict=True):
        target.copy_(total)


def _forward_strip(call: Call, strip: Strip, outputs: Outputs) -> None:
    rows = strip.window.rows
    k, v = StripKeys(call, strip).read()
    scores = score_strip(call, strip, k, keeps_runs=False)[0]
    row_max = scores.amax(-1, keepdim=True)
    sink = None if call.sink is None else strip.window.of(call.sink)
    if sink is not None:
        row_max = torch.maximum(row_max, sink)
    if must_revisit(call, strip, row_max):
        return _forward_strip(call, strip.with_all_keys(call.keys), outputs)

    shift = row_max.masked_fill(row_max == -math.inf, 0)
    weights = exp_(scores.sub_(shift))
    row_sum = weights.sum(-1, keepdim=True)
    if sink is not None:
        row_sum += (sink - shift).exp()
    if not call.spec.weight.equals(1):
        weights *= Evaluator.on(call, strip.window)(call.spec.weight)
    divisor = row_sum.masked_fill(row_sum == 0, 1) if call.spec.empty_rows_are_zero else row_sum
    result = weigh(call, matmul, weights, v) / divisor
    for out in outputs.outs:
        out[rows] = result
    if outputs.residual is not None:
        outputs.residual[rows] = (result - outputs.outs[0][rows]) * RESIDUAL_GAIN
    if outputs.weights is not None:
        outputs.weights[rows] = weights.div_(divisor)
    outputs.row_max[rows], outputs.row_sum[rows] = row_max[..., 0], row_sum[..., 0]


def _backward_strip(call: Call, strip: Strip, cotangents: Cotangents, sums: InputGradients) -> None:
    rows, spec = strip.window.rows, call.spec
    d_out = cotangents.d_out[rows].to(call.compute_dtype)
    statistics = cotangents.row_max, cotangents.log2_sum, cotangents.delta
    row_max, log2_sum, delta = (x[rows][..., None] for x in statistics)
    keys = StripKeys(call, strip)
    k, v = keys.read()
    k_sums, v_sums = zip(*sums.pools, strict=True)
    if spec.lookup and spec.lookup.values_are_keys:
        v_sums = k_sums
    scores, runs = score_strip(call, strip, k, keeps_runs=True)
    is_masked = scores == -math.inf if spec.isolates else None
    probabilities = exp_(scores.sub_(row_max).sub_(log2_sum * math.log(2)))
    weights, d_weights = probabilities, matmul(d_out, v.mT)
    if is_masked is not None:  # A NaN in the row's statistics, or in a value, stops here.
        probabilities.masked_fill_(is_masked, 0)
        d_weights.masked_fill_(is_masked, 0)
    if spec.returned_weights:
        d_weights += Evaluator.on(call, strip.window)(spec.d_returned)
    d_factor = None
    if not spec.weight.equals(1):
        factor = Evaluator.on(call, strip.window)(spec.weight)
        weights, d_factor = probabilities * factor, probabilities * d_weights
        d_weights *= factor
    by_key = partial(sum_by_key, keys=k)
    if any(x is not None for x in v_sums):
        keys.add(v_sums, weigh(call, by_key, weights, d_out))

    if call.result is not None:
        delta = _exact_delta(call.result, strip, probabilities, d_weights, delta)
    d_scores = d_weights.sub_(delta).mul_(probabilities)
    d_product = _through_formulas(call, runs, d_scores, d_factor, sums.reads)
    if sums.q is not None:
        sums.q[rows] = weigh(call, matmul, d_product, k)
    if any(x is not None for x in k_sums):
        keys.add(k_sums, weigh(call, by_key, d_product, call.q[rows]))


def _exact_delta(
    result: Result, strip: Strip, probabilities: Tensor, d_probabilities: Tensor, given: Tensor
) -> Tensor:
    """Each row's delta from its own pairs, where the call has them all; see `Result`."""
    delta = torch.linalg.vecdot(probabilities, d_probabilities)[..., None]
    if result.d_log_sum is not None:
        delta -= result.d_log_sum[strip.window.rows][..., None]
    if result.has_all_keys:
        return delta
    return delta.where((probabilities.sum(-1, keepdim=True) - 1).abs() <= result.slack, given)


def weigh(
    call: Call, product: Callable[[Tensor, Tensor], Tensor], factors: Tensor, rows: Tensor
) -> Tensor:
    return isolated(product, factors, rows) if call.spec.isolates else product(factors, rows)


@dataclass(frozen=True)
class _ScoredRun:
    """A run of a strip. Its evaluator keeps what the scores were made from, for backward."""

    window: Window
    columns: slice  # Within the strip.
    is_unmasked: bool
    evaluate: Evaluator


def score_strip(
    call: Call, strip: Strip, k: Tensor, keeps_runs: bool
) -> tuple[Tensor, list[_ScoredRun]]:
    """The scores of a strip, and how each run of them came about."""
    products = matmul(call.q[strip.window.rows], k.mT)
    runs, scores, columns = [], [], slice(0, 0)
    for keys, is_unmasked in strip.runs:
        window = strip.window._replace(j=keys)
        columns = slice(columns.stop, columns.stop + keys.stop - keys.start)
        run = _ScoredRun(window, columns, is_unmasked, Evaluator.on(call, window))
        product = run.evaluate.given["product"] = products[..., run.columns]
        score = run.evaluate(call.spec.masking.unmasked_score if is_unmasked else call.spec.score)
        scores.append(score.expand_as(product))
        runs.append(run)
    # The caller overwrites the scores, and backward may still need what they were made from.
    is_spare = len(runs) == 1 and not keeps_runs and scores[0].is_contiguous()
    return (scores[0] if is_spare else torch.cat(scores, -1)).to(call.compute_dtype), runs


def _through_formulas(
    call: Call,
    runs: list[_ScoredRun],
    d_scores: Tensor,
    d_factor: Tensor | None,
    d_reads: dict[int, Tensor],
) -> Tensor:
    """Returns the gradient of the products, and adds to those of the captured tensors."""
    spec = call.spec
    d_products = []
    for run in runs:
        formulas = spec.unmasked_gradients if run.is_unmasked else spec.gradients
        d_score = run.evaluate.given["d_score"] = d_scores[..., run.columns]
        if d_factor is not None:
            run.evaluate.given["d_weight"] = d_factor[..., run.columns]
        for slot in d_reads.keys() & formulas.reads.keys():
            gradient = run.evaluate(formulas.reads[slot])
            _add_to_read(d_reads[slot], spec.grad_reads[slot], run, gradient)
        reached = formulas.product
        d_products.append(run.evaluate(reached) if reached else torch.zeros_like(d_score))
    return joined(d_products, -1).to(call.compute_dtype)


def _add_to_read(total: Tensor, leaf: Expr, run: _ScoredRun, gradient: Tensor) -> None:
    if leaf.op == "read":
        part = run.window.of(total)
        part += gradient.sum_to_size(part.shape)
        return
    steps = [run.evaluate(x) * stride for x, stride in zip(leaf.args, total.stride(), strict=True)]
    places = reduce(torch.add, steps)
    gradient = gradient.sum_to_size(places.shape).to(total.dtype)
    total.view(-1).index_add_(0, places.flatten(), gradient.flatten())


def must_revisit(call: Call, strip: Strip, row_max: Tensor) -> bool:
    """Whether masked keys were left out that some row gives weight to."""
    may_count = call.spec.masking.finite and not strip.has_all_keys(call.keys)
    return may_count and bool((row_max <= MASKED_ROW).any())


@contextmanager
def in_compute_dtype(call: Call) -> Iterator[Call]:
    """The call with its operands upcast. Keys that one strip reads are left to that strip.

    Most of a cache may be masked.
    """
    with torch.no_grad(), torch.autocast(call.q.device.type, enabled=False):
        q, k, v = call.q.to(call.compute_dtype), call.k, call.v
        if q.shape[2] > BLOCK and not (call.spec.lookup or call.spec.cache):
            k, v = k.to(q.dtype), v.to(q.dtype)
        yield replace(call, q=q, k=k, v=v)


def exp_(x: Tensor) -> Tensor:
    """`exp` in place, by `exp2`. On a CPU, `exp` is up to 100 times slower where it underflows."""
    return x.mul_(math.log2(math.e)).exp2_()

"""Rules for matmuls, softmaxes and reductions along the keys.

Each becomes a leaf, which `recognition/weights.py` interprets.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from compile_attn._ir.expr import Expr, cast, compute_dtype, node
from compile_attn.patterns.axes import (
    At,
    Axes,
    Span,
    extent,
    identify,
    lies_within,
    same,
    with_position,
)
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.rules.registry import rule
from compile_attn.patterns.sources import Source
from compile_attn.patterns.values import Value

if TYPE_CHECKING:
    from compile_attn.patterns.describe import Describer

CONTRACTIONS = ("mm", "bmm", "addmm", "baddbmm")
MATRIX_BY_VECTOR = "mv"  # It has no rule, since the record has it as an `mm`.
ROW_STATISTICS = {"sum": "row_sum", "amax": "row_max", "max": "row_max", "logsumexp": "row_lse"}
ROW_LEAVES = frozenset(ROW_STATISTICS.values())
SOFTMAXES = ("_softmax", "_safe_softmax", "_log_softmax")
PARTS_OF_SOFTMAX = ("exp", "exp2", "sigmoid")  # Of one that is written by hand, or its stand-in.


@dataclass(frozen=True, eq=False)
class Product:
    """What a `product` leaf stands for: a dot product of queries and keys."""

    query: Source
    key: Source
    features: Axes
    dtype: torch.dtype  # In which the program multiplies them.
    key_numel: int  # Of the matrix that the program multiplies.
    gain: Expr | None = None  # Of the queries, in a sum of products that are scaled differently.


@dataclass(frozen=True)
class Excerpt:
    """One stretch of the keys that a softmax covers, for a call that has only those."""

    softmax: Value
    at: At  # With the stretch along the softmax's dimension.

    @property
    def stretch(self) -> Span:
        span = self.at[self.softmax["dim"]]
        assert isinstance(span, Span)
        return span

    @property
    def row(self) -> Hashable:
        """A key that is the same for all stretches of one softmax."""
        return self.softmax, identify(self.moved(Span()).at)

    def moved(self, stretch: Span) -> Excerpt:
        return Excerpt(self.softmax, with_position(self.at, self.softmax["dim"], stretch))

    def score(self, describer: Describer) -> Expr:
        return cast(describer.element(self.softmax.source, self.at), self.softmax.dtype)


@dataclass(frozen=True)
class Softmax:
    """What a `softmax` leaf stands for."""

    score: Expr
    sink: Expr | None = None  # The logit of one more column, which has no value.
    empty_rows_are_zero: bool = False
    excerpt: Excerpt | None = None


def factors(contraction: Value, at: At, inner: Span) -> list[tuple[Value, At]]:
    """The two matrices of a product, each with its place."""
    left, right = [x for x in contraction.arguments.values() if isinstance(x, Value)][-2:]
    return [(left, (*at[:-1], inner)), (right, (*at[:-2], inner, at[-1]))]


@rule(*CONTRACTIONS)
def _product(describer: Describer, value: Value, at: At) -> Expr:
    fits = (lies_within(x, 0, size) for x, size in zip(at, value.shape, strict=True))
    if not describer.is_scored(value) or not all(fits):
        raise Refusal(Reason.NOT_A_PRODUCT)
    features = Span.over(factors(value, at, Span())[0][0].shape[-1])
    sides = factors(value, at, features)
    query, key = sorted(sides, key=lambda side: describer.varies_with_key(side[1]))
    if describer.varies_with_key(query[1]):
        raise Refusal(Reason.NOT_A_PRODUCT, "both factors vary with the key")
    matrices = describer.matrix(*query), describer.matrix(*key)
    product = Product(*matrices, features.axes, key[0].dtype, key[0].numel)
    x = node("product", compute_dtype(value.dtype), value=product)
    if "alpha" not in value.arguments:
        return x
    x = x * describer.operand(value["alpha"], at, value.dtype)
    beta = describer.operand(value["beta"], at, value.dtype)
    if beta.equals(0):  # The first argument is then not read, and may hold anything.
        return x
    return describer.stored(value, x + describer.operand(value.source, at, value.dtype) * beta)


@rule(*SOFTMAXES)
def _softmax(describer: Describer, value: Value, at: At) -> Expr:
    dim = value["dim"]
    position, size = at[dim], value.shape[dim]
    if not describer.is_along_keys(position) or not lies_within(position, 0, size):
        raise Refusal(Reason.NOT_A_SOFTMAX)
    if describer.varies_with_key(with_position(at, dim, Span())):
        raise Refusal(Reason.NOT_A_SOFTMAX)
    excerpt = Excerpt(value, at)
    score = excerpt.score(describer)
    softmax = Softmax(score, empty_rows_are_zero=value.name == "_safe_softmax")
    if value.name == "_log_softmax":
        if not position.covers(size):
            raise Refusal(Reason.NOT_A_SOFTMAX, "its logarithm covers more than the keys")
        return score - node("row_lse", score.dtype, value=score)
    if same(size, extent(position.axes) + 1):
        column = Span((), size - 1 if same(position.offset, 0) else 0)
        softmax = replace(softmax, sink=excerpt.moved(column).score(describer))
    elif not position.covers(size):
        softmax = replace(softmax, excerpt=excerpt)
    return node("softmax", score.dtype, value=softmax)


@rule(*ROW_STATISTICS)
def _row_statistic(describer: Describer, value: Value, at: At) -> Expr:
    dim, kind = reduced_dim(value), ROW_STATISTICS[value.name]
    if dim is None or not describer.is_scored(value) or describer.varies_with_key(at):
        raise Refusal(Reason.UNKNOWN_STEP, value.name)
    keys, dtype = describer.keys, compute_dtype(value.dtype)
    row = (*at[:dim], keys, *at[dim + bool(value["keepdim"]) :])
    if same(value.source.shape[dim], extent(keys.axes)):
        return node(kind, dtype, value=cast(describer.element(value.source, row), dtype))
    if kind == "row_max":  # With the sink. It only ever cancels, so its identity is enough.
        return node(kind, dtype, value=(value, identify(at)))
    raise Refusal(Reason.NOT_A_SOFTMAX)


def reduced_dim(value: Value) -> int | None:
    """The dimension, if the value is a reduction along exactly one."""
    dims = value.arguments.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or []
    return dims[0] % len(value.source.shape) if len(dims) == 1 and not value.output else None

"""Finds the masks in a score: where a pair is masked, and where no mask has any effect."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import reduce
from operator import and_
from typing import NamedTuple

import torch

from compile_attn._ir.calculus import is_dense, is_per_tile, requires_grad
from compile_attn._ir.expr import (
    FALSE,
    LOADS,
    TRUE,
    Expr,
    apply,
    const,
    positive_factor,
    where,
    with_args,
)

# A score this low is a mask. Next to a score above MASKED_ROW its weight is exactly zero.
MASKED = -1e3
# A finite mask is a value: a row with no score above this is fully masked, so all keys count.
MASKED_ROW = MASKED / 2
# An additive mask removes a pair only if no plausible score could lift it again.
OVERWHELMING = -1e30
_OVERWHELMING_IN_FLOAT16 = 0.9 * torch.finfo(torch.float16).min


@dataclass(frozen=True)
class Masking:
    """A score, split into its mask and the rest.

    A pair may be neither masked nor unmasked, as under a mild additive mask.
    """

    unmasked_score: Expr  # The score, with its masks removed.
    unmasked: Expr = TRUE  # Where `unmasked_score` may stand for the score.
    masked: Expr = FALSE  # Where the score is at most MASKED, whatever the product.
    finite: bool = False  # Whether a masked score may be above -inf.

    @property
    def visible(self) -> Expr:
        """Where a picture of the mask shows a pair. A mild mask masks nothing, and still shows."""
        return self.unmasked if self.masked is FALSE else ~self.masked

    @property
    def conditions(self) -> list[Expr]:
        """What a pair must meet, for estimates. A table of blocks is taken to agree with them."""
        return [y for x in conjuncts(~self.masked) for y in _without_tables(x)]


class TileSplit(NamedTuple):
    """A condition as `listed & (waived | by_pair)`. The first two are the same throughout a tile.

    That is the form of FlexAttention's mask, with its table of blocks.
    """

    listed: Expr
    waived: Expr
    by_pair: Expr


@dataclass(frozen=True)
class _Threshold:
    """How low a subexpression must be, alone or as a term of a sum, to mask the score."""

    alone: float = MASKED
    added: float = OVERWHELMING


def find_masks(score: Expr) -> Masking:
    """Split a score into its mask and the score without it."""
    return _MaskFinder().visit(score, _Threshold())


def may_be_mask(term: Expr) -> bool:
    """Whether adding `term` to a score may mask it."""
    return _MaskFinder().visit_term(term, _Threshold()).unmasked is not TRUE


def conjuncts(x: Expr) -> list[Expr]:
    """Conditions that all hold exactly where `x` does."""
    if x.op == "and":
        return [part for arg in x.args for part in conjuncts(arg)]
    if x.op == "not" and x.args[0].op == "or":
        return [part for arg in x.args[0].args for part in conjuncts(~arg)]
    return [] if x is TRUE else [x]


def split_by_tile(condition: Expr) -> TileSplit:
    """Take out of a condition what a kernel needs to ask only once for a tile."""
    parts = conjuncts(condition)
    listed = reduce(and_, filter(is_per_tile, parts), TRUE)
    rest = reduce(and_, (x for x in parts if not is_per_tile(x)), TRUE)
    for waived, by_pair in (rest.args, rest.args[::-1]) if rest.op == "or" else ():
        if is_per_tile(waived):
            return TileSplit(listed, waived, by_pair)
    return TileSplit(listed, FALSE, rest)


def _without_tables(x: Expr) -> list[Expr]:
    if x.op == "or" and any(map(is_per_tile, x.args)):
        return [y for arg in x.args for part in conjuncts(arg) for y in _without_tables(part)]
    return [] if is_per_tile(x) else [x]


def _is_scored(x: Expr) -> bool:
    """Whether `x` depends on the product of query and key."""
    return "product" in x.ops


def _is_opaque_mask(x: Expr) -> bool:
    """Whether only its values can tell if `x` is a mask.

    That holds for a tensor, or anything times a huge number, that requires no gradient.
    """
    if x.op in ("cast", "narrow", "neg", "detach"):
        return _is_opaque_mask(x.args[0])
    if x.op == "mul":
        is_huge = x.args[1].op == "const" and abs(x.args[1].value) >= -MASKED
        return is_huge and not requires_grad(x)
    return x.op in LOADS and not x.value.requires_grad and x.dtype.is_floating_point


class _MaskFinder:
    """Walks a score from its root, and caches the `Masking` of each subexpression."""

    def __init__(self) -> None:
        self._found: dict[tuple[Expr, _Threshold], Masking] = {}

    def visit(self, x: Expr, threshold: _Threshold) -> Masking:
        if (x, threshold) not in self._found:
            self._found[x, threshold] = self._analyse(x, threshold)
        return self._found[x, threshold]

    def visit_term(self, x: Expr, threshold: _Threshold) -> Masking:
        """Visit one term of a sum, which may be an additive mask."""
        threshold = replace(threshold, alone=min(threshold.alone, threshold.added))
        if _is_scored(x) or not x.indices or not _is_opaque_mask(x):
            return self.visit(x, threshold)
        if is_dense(x):  # Worth not reading where it is zero.
            return Masking(const(0, x.dtype), apply("eq", x, 0), x <= threshold.alone, finite=True)
        return Masking(x, x > MASKED, x <= threshold.alone, finite=True)

    def _analyse(self, x: Expr, threshold: _Threshold) -> Masking:
        if not x.dtype.is_floating_point:
            return Masking(x)
        match x.op, x.args:
            case "const", _ if x.value <= MASKED:
                is_masked = x.value <= threshold.alone
                return Masking(
                    x, FALSE, const(is_masked, torch.bool), is_masked and x.value > -math.inf
                )
            case "where", (condition, _, _) if not _is_scored(condition):
                return self._choice(x, threshold)
            case "add", (a, b):
                return self._sum(a, b, threshold)
            case "sub", (a, b):
                found = self._sum(a, -b, threshold)
                return Masking(x) if found.unmasked is TRUE else found
            case "mul" | "div", _ if gain := positive_factor(x):
                return self._through(x, replace(threshold, alone=threshold.alone / gain))
            case "maximum" | "clamp_min", (_, low) if (
                low.op == "const" and low.value <= threshold.alone
            ):
                return replace(self._through(x, threshold), finite=True)
            case "clamp_max", (_, high) if (
                _is_scored(x) and high.op == "const" and high.value <= threshold.alone
            ):
                return Masking(x, FALSE, TRUE, finite=True)
            case "narrow", (a,):
                if x.value == torch.float16:
                    threshold = _Threshold(
                        max(threshold.alone, _OVERWHELMING_IN_FLOAT16), _OVERWHELMING_IN_FLOAT16
                    )
                found = self.visit(a, threshold)
                # A score is rounded only for the sake of its mask.
                unrounded = _is_scored(a) and found.unmasked is not TRUE
                return found if unrounded else self._through(x, threshold)
            case "cast" | "detach" | "clamp_max" | "minimum" | "log_sigmoid", _:
                return self._through(x, threshold)
        return Masking(x)

    def _through(self, x: Expr, threshold: _Threshold) -> Masking:
        """The masking of an operator that is low wherever its first argument is."""
        found = self.visit(x.args[0], threshold)
        return replace(found, unmasked_score=with_args(x, found.unmasked_score, *x.args[1:]))

    def _sum(self, a: Expr, b: Expr, threshold: _Threshold) -> Masking:
        first, second = self.visit_term(a, threshold), self.visit_term(b, threshold)
        return Masking(
            first.unmasked_score + second.unmasked_score,
            first.unmasked & second.unmasked,
            first.masked | second.masked,
            first.finite or second.finite,
        )

    def _choice(self, x: Expr, threshold: _Threshold) -> Masking:
        """The masking of a `where`, which is what `masked_fill` becomes."""

        def branch(value: Expr) -> Masking:
            if _is_scored(x) and not _is_scored(value) and value.op != "const":  # A run-time fill.
                return Masking(value, FALSE, value <= threshold.alone, finite=True)
            return self.visit(value, threshold)

        condition, chosen, other = x.args[0], branch(x.args[1]), branch(x.args[2])
        if other.unmasked is FALSE:
            unmasked_score, unmasked = chosen.unmasked_score, condition & chosen.unmasked
        elif chosen.unmasked is FALSE:
            unmasked_score, unmasked = other.unmasked_score, ~condition & other.unmasked
        else:
            unmasked_score, unmasked = (
                where(condition, chosen.unmasked_score, other.unmasked_score),
                chosen.unmasked & other.unmasked,
            )
        if chosen.masked is TRUE:
            masked = condition | other.masked
        elif other.masked is TRUE:
            masked = ~condition | chosen.masked
        else:
            masked = where(condition, chosen.masked, other.masked)
        return Masking(unmasked_score, unmasked, masked, chosen.finite or other.finite)

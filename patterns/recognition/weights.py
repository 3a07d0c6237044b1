"""Reads the formula of attention weights as a sum of softmaxes, each with a factor."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from compile_attn._ir.expr import (
    FALSE,
    TRUE,
    Expr,
    apply,
    cast,
    const,
    node,
    substitute,
    walk,
    where,
    with_args,
)
from compile_attn.patterns.axes import Axes, axes_in
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.rules.reductions import ROW_LEAVES, Softmax
from compile_attn.patterns.site import OUT, ROW_MAX, ROW_SUM, Term

_SCORED = ROW_LEAVES | {"product", "softmax"}
_UNBOUNDED = frozenset({"read", "narrow", "log", "log2", "log1p", "pow", "rsqrt"})
_NEGLIGIBLE = 1e-6  # Next to a sum of at least one, in float32.


@dataclass(frozen=True)
class WeightsReader:
    """Matches the spellings of a softmax: the operator, exp over a sum, or exp(x - lse)."""

    keys: Axes
    has_backward: bool

    def terms(self, weights: Expr) -> list[Term]:
        """The softmaxes whose sum `weights` is. Raises `Refusal` if it is no such sum."""
        try:
            return self._matched(weights)
        except Refusal as refusal:
            refusal.formulas.append(weights)
            raise

    def _matched(self, weights: Expr) -> list[Term]:
        match weights.op, weights.args:
            case "softmax", _:
                return [_term_of(weights.value)]
            case "sigmoid", (x,):
                term = _term_of(Softmax(apply("log_sigmoid", x), empty_rows_are_zero=True))
                result = OUT * (ROW_SUM * apply("exp", ROW_MAX))
                return [replace(term, is_normalised=False, result=result)]
            case "exp", (x,) if (
                x.op == "sub" and x.args[1].op == "row_lse" and x.args[1].value is x.args[0]
            ):
                return [_term_of(Softmax(x.args[0]))]
            case "cast", (x,):
                return self.terms(x)
            case "neg", (x,):
                return _scaled(self.terms(x), const(-1, x.dtype))
            case "add", (a, b):
                return self.terms(a) + self.terms(b)
            case "sub", (a, b):
                return self.terms(a) + self.terms(-b)
            case "div", (a, b) if "row_sum" in b.ops:
                return [self._divided_by_sum(a, b)]
            case "div", (a, b) if not _is_scored(b):
                return _scaled(self.terms(a), 1 / b)
            case "mul", (a, b) if b.op == "div" and b.args[0].equals(1):
                return self.terms(a / b.args[1])
            case "mul", (a, b) if _is_scored(a) != _is_scored(b):
                weights, factor = (a, b) if _is_scored(a) else (b, a)
                return _scaled(self.terms(weights), factor)
            case "where", (condition, a, b) if _is_scored(condition):
                return [self._without_nan(condition, a, b)]
            case "where", (condition, a, b) if a.equals(0) != b.equals(0):
                dropped, kept = (condition, b) if a.equals(0) else (~condition, a)
                return [self._zeroed(term, dropped) for term in self.terms(kept)]
        raise Refusal(Reason.NOT_A_SOFTMAX)

    def _without_nan(self, condition: Expr, chosen: Expr, other: Expr) -> Term:
        """Read `nan_to_num`, or a fill where `isnan`. A softmax is NaN in all of a row, or none."""
        weights = condition.args[0]
        if condition is not apply("eq", weights, weights) or not other.equals(0):
            raise Refusal(Reason.UNKNOWN_STEP, "a choice that depends on the weights")
        infinite = [apply("eq", weights, x) for x in (math.inf, -math.inf)]
        while chosen.op == "where" and chosen.args[0] in infinite:
            chosen = chosen.args[2]
        term, *more = self.terms(weights)
        is_plain = term.is_normalised and term.result is OUT and _is_finite(term.factor)
        if more or chosen is not weights or not is_plain or term.softmax.excerpt:
            raise Refusal(Reason.UNKNOWN_STEP, "nan_to_num of weights that are no plain softmax")
        return _with_empty_rows_zero(term, where(apply("eq", ROW_SUM, ROW_SUM), OUT, 0))

    def _zeroed(self, term: Term, dropped: Expr) -> Term:
        """Read a fill with zeros. Unlike a factor of zero, it erases the NaN of an empty row."""
        softmax = term.softmax
        term = replace(term, factor=where(dropped, 0, term.factor))
        if "any_key" in term.result.ops:
            raise Refusal(Reason.NOT_A_SOFTMAX, "a second fill after it may erase its NaN")
        if axes_in(dropped).isdisjoint(self.keys) and softmax.excerpt is None:  # Whole rows.
            return replace(term, softmax=replace(softmax, score=where(dropped, 0, softmax.score)))
        if not _may_be_empty(softmax):
            return term
        if not _may_be_empty(replace(softmax, score=_without_fills(softmax.score, dropped))):
            return _with_empty_rows_zero(term, term.result)
        keeps_a_key = node("any_key", torch.bool, [~dropped], self.keys)
        kept = where(apply("eq", ROW_SUM, 0), math.nan, term.result)
        return _with_empty_rows_zero(term, where(keeps_a_key, kept, 0))

    def _divided_by_sum(self, numerator: Expr, denominator: Expr) -> Term:
        """Read `exp(score) / (sum of exp(score) + something)`."""
        total, extra = denominator, None
        if denominator.op in ("add", "clamp_min", "maximum"):
            total, extra = sorted(denominator.args, key=lambda x: x.op != "row_sum")
        if total.op != "row_sum" or total.value.op != "exp":
            raise Refusal(Reason.NOT_A_SOFTMAX)
        score = total.value.args[0]
        term = (
            _term_of(Softmax(score)) if extra is None else self._joined(score, denominator, extra)
        )
        while numerator is not total.value:  # Dropout may come before the division.
            if numerator.op != "mul" or _is_scored(numerator.args[1]):
                raise Refusal(Reason.NOT_A_SOFTMAX)
            numerator, [term] = numerator.args[0], _scaled([term], numerator.args[1])
        return term

    def _joined(self, score: Expr, denominator: Expr, extra: Expr) -> Term:
        """Read what joins the sum: a sink, or an epsilon that guards the division."""
        if (denominator.op, extra.op) == ("add", "exp"):
            return _term_of(Softmax(score, extra.args[0]))
        term = _term_of(Softmax(score))
        row_max = node("row_max", score.dtype, value=term.softmax.score)
        # After a shift by the maximum, the sum is at least one.
        is_from_max = term.shift in (row_max, apply("detach", row_max))
        if extra.op == "const" and denominator.op == "add" and extra.value > 0:
            if term.shift is None:
                return _term_of(Softmax(score, const(math.log(extra.value), extra.dtype)))
            # The kernel's maximum has no gradient. The program's has one as small as `extra`.
            is_negligible = extra.value <= _NEGLIGIBLE and extra.dtype == torch.float32
            if is_from_max and (
                is_negligible or term.shift is not row_max or not self.has_backward
            ):
                return replace(term, result=OUT * (ROW_SUM / (ROW_SUM + extra)))
        elif extra.op == "const" and denominator.op != "add" and is_from_max and extra.value < 1:
            return term
        raise Refusal(Reason.NOT_A_SOFTMAX, "something other than a sink joins the sum")


def _term_of(softmax: Softmax) -> Term:
    term = unshifted_term(softmax)
    if "product" not in term.softmax.score.ops:
        raise Refusal(Reason.NOT_A_PRODUCT)
    return term


def unshifted_term(softmax: Softmax) -> Term:
    """The term of a softmax, with any shift by a row statistic taken out of its score."""
    (score, shift), sink = _unshifted(softmax.score), softmax.sink
    if sink is not None:
        sink, sink_shift = _unshifted(sink)
        if sink_shift is not shift or _is_scored(sink):
            raise Refusal(Reason.NOT_A_SOFTMAX, "the sink depends on the scores")
    if of_rows := [x for x in walk(score) if x.op in _SCORED - {"product"}]:
        refusal = Refusal(Reason.UNKNOWN_STEP, "a score depends on the rest of its row")
        refusal.formulas += of_rows
        raise refusal
    # Subtracting a maximum of -inf gives NaN before any softmax can give zeros.
    empty_rows_are_zero = softmax.empty_rows_are_zero and shift is None
    softmax = Softmax(score, sink, empty_rows_are_zero, softmax.excerpt)
    return Term(softmax, const(1, score.dtype), shift)


def _with_empty_rows_zero(term: Term, result: Expr) -> Term:
    return replace(term, softmax=replace(term.softmax, empty_rows_are_zero=True), result=result)


def _is_scored(x: Expr) -> bool:
    return not x.ops.isdisjoint(_SCORED)


def _scaled(terms: list[Term], factor: Expr) -> list[Term]:
    return [replace(term, factor=cast(term.factor, factor.dtype) * factor) for term in terms]


def _without_fills(score: Expr, dropped: Expr) -> Expr:
    """The score of a pair that is not dropped."""
    return substitute(score, {dropped: FALSE, ~dropped: TRUE})


def _is_finite(factor: Expr) -> bool:
    floats = [x for x in walk(factor) if x.dtype.is_floating_point]
    is_bounded = all(x.op in ("const", "where", "mul", "cast") for x in floats)
    return is_bounded and all(math.isfinite(x.value) for x in floats if x.op == "const")


def _may_be_empty(softmax: Softmax) -> bool:
    """Whether a row may have only scores of -inf, and so give NaN."""

    def is_suspect(x: Expr) -> bool:
        if x.op == "const":
            return not math.isfinite(x.value)
        return x.op in _UNBOUNDED or (x.op == "div" and x.args[1].op != "const")

    if softmax.sink is not None or softmax.empty_rows_are_zero:
        return False
    return any(x.dtype.is_floating_point and is_suspect(x) for x in walk(softmax.score))


def _unshifted(x: Expr) -> tuple[Expr, Expr | None]:
    """`x` as a difference, where what is taken away comes from a statistic of the row."""
    match x.op, x.args:
        case "sub", (a, b) if _is_row_statistic(b):
            return a, b
        case "neg", (b,) if _is_row_statistic(b):
            return const(0, x.dtype), b
        case (("mul" | "div"), (a, _)) | ("cast", (a,)) if all(b.op == "const" for b in x.args[1:]):
            kept, shift = _unshifted(a)
            if shift is not None:
                return with_args(x, kept, *x.args[1:]), with_args(x, shift, *x.args[1:])
    return x, None


def _is_row_statistic(x: Expr) -> bool:
    """Whether `x` is a row's maximum or log-sum-exp, or the larger of maximum and sink."""
    if x.op in ("detach", "cast"):
        return _is_row_statistic(x.args[0])
    if x.op in ("maximum", "clamp_min"):
        return "row_max" in x.ops and "product" not in x.ops
    return x.op in ("row_max", "row_lse")

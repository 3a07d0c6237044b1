"""Reads the description of attention weights as a sum of softmaxes, each with a factor."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from compile_attn._ir.expr import Expr, apply, cast, const, walk, where, with_args
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.rules.reductions import Softmax

_STATISTICS = frozenset({"row_max", "row_sum", "row_lse"})
_SCORED = _STATISTICS | {"product", "softmax"}


@dataclass(frozen=True)
class Term:
    softmax: Softmax
    factor: Expr  # It does not derive from the product.
    shift: Expr | None  # What the program took from the scores. It must not vary with the key.
    is_normalised: bool = True  # Else the weight is exp(score), and no row sum divides it.


def read_terms(weights: Expr) -> list[Term]:
    match weights.op, weights.args:
        case "softmax", _:
            return [
                _term(weights.value.score, weights.value.sink, weights.value.empty_rows_are_zero)
            ]
        case "sigmoid", (x,):
            return [replace(_term(apply("log_sigmoid", x), None, True), is_normalised=False)]
        case "exp", (x,) if (
            x.op == "sub" and x.args[1].op == "row_lse" and x.args[1].value is x.args[0]
        ):
            return [_term(x.args[0], None)]
        case "cast", (x,):
            return read_terms(x)
        case "neg", (x,):
            return _scaled(read_terms(x), const(-1, x.dtype))
        case "add", (a, b):
            return read_terms(a) + read_terms(b)
        case "sub", (a, b):
            return read_terms(a) + read_terms(-b)
        case "div", (a, b) if "row_sum" in b.ops:
            return [_divided_by_sum(a, b)]
        case "div", (a, b) if not _is_scored(b):
            return _scaled(read_terms(a), 1 / b)
        case "mul", (a, b) if b.op == "div" and b.args[0].equals(1):
            return read_terms(a / b.args[1])
        case "mul", (a, b) if _is_scored(a) != _is_scored(b):
            return _scaled(read_terms(a), b) if _is_scored(a) else _scaled(read_terms(b), a)
        case "where", (condition, a, b) if not _is_scored(condition) and a.equals(0) != b.equals(0):
            dropped, kept = (condition, b) if a.equals(0) else (~condition, a)
            return [_zeroed(term, dropped) for term in read_terms(kept)]
    raise Refusal(Reason.NOT_A_SOFTMAX)


def _is_scored(x: Expr) -> bool:
    return not x.ops.isdisjoint(_SCORED)


def _scaled(terms: list[Term], factor: Expr) -> list[Term]:
    return [replace(term, factor=cast(term.factor, factor.dtype) * factor) for term in terms]


def _zeroed(term: Term, dropped: Expr) -> Term:
    """Unlike a factor of zero, a fill also erases the NaN of a row that has no key."""
    softmax = term.softmax
    if dropped in _where_minus_infinity(softmax.score):
        softmax = replace(softmax, empty_rows_are_zero=True)
    elif (
        softmax.sink is None and not softmax.empty_rows_are_zero and _may_be_infinite(softmax.score)
    ):
        raise Refusal(Reason.NOT_A_SOFTMAX, "a fill after the softmax may erase its NaN")
    return replace(term, softmax=softmax, factor=where(dropped, 0, term.factor))


def _where_minus_infinity(score: Expr) -> set[Expr]:
    """The conditions under which the score's fills apply."""
    fills = [x.args for x in walk(score) if x.op == "where"]
    if_true = {condition for condition, chosen, _ in fills if chosen.equals(-math.inf)}
    return if_true | {~condition for condition, _, other in fills if other.equals(-math.inf)}


def _may_be_infinite(score: Expr) -> bool:
    def is_suspect(x: Expr) -> bool:
        if x.op == "const":
            return not math.isfinite(x.value)
        return x.op in ("read", "log", "narrow") or (x.op == "div" and x.args[1].op != "const")

    return any(x.dtype.is_floating_point and is_suspect(x) for x in walk(score))


def _term(score: Expr, sink: Expr | None, empty_rows_are_zero: bool = False) -> Term:
    """A softmax ignores a shift that its whole row shares."""
    score, shift = _unshifted(score)
    if sink is not None:
        sink, sink_shift = _unshifted(sink)
        if sink_shift is not shift or _is_scored(sink):
            raise Refusal(Reason.NOT_A_SOFTMAX, "the sink depends on the scores")
    if "product" not in score.ops or score.ops & (_SCORED - {"product"}):
        raise Refusal(Reason.NOT_A_SOFTMAX, "a score depends on the rest of its row")
    # Subtracting a maximum of -inf gives NaN before any softmax can give zeros.
    softmax = Softmax(score, sink, empty_rows_are_zero and shift is None)
    return Term(softmax, const(1, score.dtype), shift)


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
    """Such as the maximum, or the larger of it and the sink."""
    if x.op in ("detach", "cast"):
        return _is_row_statistic(x.args[0])
    if x.op in ("maximum", "clamp_min"):
        return "row_max" in x.ops and "product" not in x.ops
    return x.op in ("row_max", "row_lse")


def _divided_by_sum(numerator: Expr, denominator: Expr) -> Term:
    """exp(score) / (sum of exp(score) + exp(sink))."""
    total, sink = denominator, None
    if denominator.op == "add":
        total, extra = sorted(denominator.args, key=lambda x: x.op != "row_sum")
        if extra.op != "exp" and not extra.equals(1):
            raise Refusal(Reason.NOT_A_SOFTMAX, "something other than a sink joins the sum")
        sink = extra.args[0] if extra.op == "exp" else const(0, extra.dtype)
    if total.op != "row_sum" or total.value.op != "exp":
        raise Refusal(Reason.NOT_A_SOFTMAX)
    term = _term(total.value.args[0], sink)
    while numerator is not total.value:  # Dropout may come before the division.
        if numerator.op != "mul" or _is_scored(numerator.args[1]):
            raise Refusal(Reason.NOT_A_SOFTMAX)
        numerator, [term] = numerator.args[0], _scaled([term], numerator.args[1])
    return term

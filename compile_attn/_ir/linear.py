"""Integer expressions as linear forms, from which the bands of a mask are read.

`patterns` uses them to find a sliding window among named axes, and `band.py` to find the diagonals
between which a Spec's keys are visible.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

import torch

from compile_attn._ir.expr import Expr, const

Linear = dict[Expr, int]  # A sum of terms, each with a factor that is not zero.
Leaf = Callable[[Expr], Expr]  # What stands for a term, such as the value of a size.

ONE = const(1, torch.int64)  # The term whose factor is the constant.


def linear_form(x: Expr, leaf: Leaf) -> Linear:
    """`x` as a sum. Whatever is not linear, such as a load or a division, is one term."""
    match x.op, x.args:
        case "add" | "sub", (a, b):
            return added(linear_form(a, leaf), linear_form(b, leaf), 1 if x.op == "add" else -1)
        case "neg", (a,):
            return added({}, linear_form(a, leaf), -1)
        case "mul", (a, b):
            forms = linear_form(a, leaf), linear_form(b, leaf)
            for scaled, other in (forms, forms[::-1]):
                if (factor := constant_of(other)) is not None:
                    return added({}, scaled, factor)
    x = leaf(x)
    return added({}, {ONE: x.value}) if x.op == "const" else {x: 1}


def margin_of(condition: Expr, leaf: Leaf) -> Linear | None:
    """A form that is at least zero exactly where an inequality of integers holds, or None."""
    is_negated = condition.op == "not"
    x = condition.args[0] if is_negated else condition
    if x.op not in ("lt", "le") or x.args[0].dtype != torch.int64:
        return None
    less, more = reversed(x.args) if is_negated else x.args
    is_strict = (x.op == "lt") != is_negated
    return added({ONE: -is_strict}, added(linear_form(more, leaf), linear_form(less, leaf), -1))


def margins_of(condition: Expr, leaf: Leaf) -> list[Linear]:
    """Forms that are all at least zero exactly where the condition holds, or no form at all.

    An `abs`, a `minimum` or a `maximum` that acts as two bounds gives two.
    """

    def split(margin: Linear) -> list[Linear]:
        for term, n in margin.items():
            if term.op in (("abs", "maximum") if n < 0 else ("minimum",)):
                rest = added(margin, {term: -n})
                ends = (term.args[0], -term.args[0]) if term.op == "abs" else term.args
                return [x for end in ends for x in split(added(rest, linear_form(end, leaf), n))]
        return [margin]

    margin = margin_of(condition, leaf)
    return [] if margin is None else split(margin)


def extremes_of(x: Expr) -> tuple[float, float]:
    """The bounds that its own clamps set to `x`, whatever it reads. They may be infinite."""
    match x.op:
        case "const":
            return x.value, x.value
        case "neg":
            low, high = extremes_of(x.args[0])
            return -high, -low
        case "add" | "sub":
            a, b = x.args
            low, high = map(operator.add, extremes_of(a), extremes_of(b if x.op == "add" else -b))
            if math.isfinite(low + high):  # Else it may wrap.
                return low, high
        case "maximum" | "clamp_min" | "minimum" | "clamp_max":
            pick = max if x.op in ("maximum", "clamp_min") else min
            low, high = map(pick, *map(extremes_of, x.args))
            return low, high
    return -math.inf, math.inf


def expression_of(form: Linear) -> Expr:
    return sum((term * factor for term, factor in form.items()), const(0, torch.int64))


def added(a: Linear, b: Linear, factor: int = 1) -> Linear:
    """a + factor * b"""
    factors = {term: a.get(term, 0) + factor * b.get(term, 0) for term in a | b}
    return {term: n for term, n in factors.items() if n}


def constant_of(form: Linear) -> int | None:
    """The value of a form that has no other term."""
    return form.get(ONE, 0) if form.keys() <= {ONE} else None

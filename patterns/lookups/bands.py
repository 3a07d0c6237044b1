"""Finds the band to which some conditions confine the keys of a row."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import torch

from compile_attn._ir.expr import Expr, const, index
from compile_attn.patterns.axes import Axes, atoms, axes_in

_ONE = const(1, torch.int64)

_Sum = dict[Expr, int]  # Of terms, each with its factor.


@dataclass(frozen=True)
class Band:
    first: Expr  # It may lie before the first key.
    width: int
    conditions: list[Expr]  # Those that may still fail within it.


def find_band(conditions: list[Expr], keys: Axes) -> Band | None:
    key = index(keys)
    margins = {x: list(_margins(x)) for x in conditions}
    bounds = [x for found in margins.values() for x in found if _is_bound(x, key)]
    pairs = [
        (width + 1, low, high)
        for low, high in product(bounds, bounds)
        if low[key] == 1 and (width := _number(_added(low, high))) is not None and width >= 0
    ]
    if not pairs:
        return None
    width, low, high = min(pairs, key=lambda pair: pair[0])

    def is_implied(margin: _Sum) -> bool:
        slacks = (_number(_added(margin, bound, -1)) for bound in (low, high))
        return any(slack is not None and slack >= 0 for slack in slacks)

    left = [x for x, found in margins.items() if not (found and all(map(is_implied, found)))]
    terms = (term * -factor for term, factor in low.items() if term is not key)
    return Band(sum(terms, const(0, torch.int64)), width, left)


def _margins(condition: Expr) -> Iterator[_Sum]:
    """Sums of which none is negative exactly where the condition holds."""
    is_negated = condition.op == "not"
    x = condition.args[0] if is_negated else condition
    if x.op not in ("lt", "le") or x.args[0].dtype != torch.int64:
        return
    less, more = reversed(x.args) if is_negated else x.args
    margin = _added({_ONE: -((x.op == "lt") != is_negated)}, _as_sum(more - less))
    size = next((term for term, n in margin.items() if term.op == "abs" and n == -1), None)
    if size is None:
        yield margin
    else:
        rest = _added(margin, {size: 1})
        yield from (_added(rest, _as_sum(size.args[0]), sign) for sign in (1, -1))


def _as_sum(x: Expr) -> _Sum:
    match x.op, x.args:
        case "const", _:
            return {_ONE: x.value}
        case "index", _:
            return {index(atoms(x.value)): 1}
        case "add" | "sub", (a, b):
            return _added(_as_sum(a), _as_sum(b), 1 if x.op == "add" else -1)
        case "neg", (a,):
            return _added({}, _as_sum(a), -1)
        case "mul", (a, b) if b.op == "const":
            return _added({}, _as_sum(a), b.value)
    return {x: 1}


def _added(a: _Sum, b: _Sum, factor: int = 1) -> _Sum:
    factors = {term: a.get(term, 0) + factor * b.get(term, 0) for term in a | b}
    return {term: n for term, n in factors.items() if n}


def _number(x: _Sum) -> int | None:
    return x.get(_ONE, 0) if x.keys() <= {_ONE} else None


def _is_bound(margin: _Sum, key: Expr) -> bool:
    others = (term for term in margin if term is not key)
    return abs(margin.get(key, 0)) == 1 and axes_in(*others).isdisjoint(key.value)

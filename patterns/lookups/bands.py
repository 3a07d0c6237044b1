"""Finds the sliding window to which a mask's conditions confine the keys of a row."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

from compile_attn._ir.expr import Expr, index
from compile_attn._ir.linear import Linear, added, constant_of, expression_of, margins_of
from compile_attn.patterns.axes import Axes, atoms, axes_in


@dataclass(frozen=True)
class Band:
    """`width` keys in a row, from the key `first` on."""

    first: Expr  # It may lie before the first key.
    width: int
    conditions: list[Expr]  # Those that may still fail within it.


def find_band(conditions: list[Expr], keys: Axes) -> Band | None:
    """The narrowest band of constant width between a lower and an upper bound on the key."""
    key = index(keys)
    margins = {x: margins_of(x, _by_atoms) for x in conditions}
    bounds = [x for found in margins.values() for x in found if _is_bound(x, key)]
    pairs = [
        (width + 1, low, high)
        for low, high in product(bounds, bounds)
        if low[key] == 1 and (width := constant_of(added(low, high))) is not None and width >= 0
    ]
    if not pairs:
        return None
    width, low, high = min(pairs, key=lambda pair: pair[0])

    def is_implied(margin: Linear) -> bool:
        slacks = (constant_of(added(margin, bound, -1)) for bound in (low, high))
        return any(slack is not None and slack >= 0 for slack in slacks)

    left = [x for x, found in margins.items() if not (found and all(map(is_implied, found)))]
    return Band(expression_of(added({key: 1}, low, -1)), width, left)


def _by_atoms(x: Expr) -> Expr:
    """An index under its finest axes, so that equal indices are one term."""
    return index(atoms(x.value)) if x.op == "index" else x


def _is_bound(margin: Linear, key: Expr) -> bool:
    """Whether the margin is the key, or its negative, plus terms that do not vary with it."""
    others = (term for term in margin if term is not key)
    return abs(margin.get(key, 0)) == 1 and axes_in(*others).isdisjoint(key.value)

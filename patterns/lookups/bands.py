"""Finds the sliding window to which a mask's conditions confine the keys of a row."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import torch

from compile_attn._ir.expr import Expr, const, index
from compile_attn._ir.linear import Linear, added, constant_of, linear_form, margin_of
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
    margins = {x: list(_margins(x)) for x in conditions}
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
    terms = (term * -factor for term, factor in low.items() if term is not key)
    return Band(sum(terms, const(0, torch.int64)), width, left)


def _margins(condition: Expr) -> Iterator[Linear]:
    """Forms that are all at least zero exactly where the condition holds. `abs` gives two."""
    if (margin := margin_of(condition, _by_atoms)) is None:
        return
    size = next((term for term, n in margin.items() if term.op == "abs" and n == -1), None)
    if size is None:
        yield margin
    else:
        rest = added(margin, {size: 1})
        yield from (added(rest, linear_form(size.args[0], _by_atoms), sign) for sign in (1, -1))


def _by_atoms(x: Expr) -> Expr:
    """An index under its finest axes, so that equal indices are one term."""
    return index(atoms(x.value)) if x.op == "index" else x


def _is_bound(margin: Linear, key: Expr) -> bool:
    """Whether the margin is the key, or its negative, plus terms that do not vary with it."""
    others = (term for term in margin if term is not key)
    return abs(margin.get(key, 0)) == 1 and axes_in(*others).isdisjoint(key.value)

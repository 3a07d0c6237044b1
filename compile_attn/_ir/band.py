"""The diagonals between which a mask leaves keys visible, as in a causal mask or a sliding window.

Where they are the whole mask, a kernel finds its tiles in closed form, and needs no block mask.
"""

from __future__ import annotations

from functools import partial, reduce
from typing import NamedTuple

from compile_attn._ir.expr import TRUE, Expr, apply, index
from compile_attn._ir.linear import added, expression_of, margins_of
from compile_attn._ir.masking import conjuncts

_LARGEST_FACTOR = 2**30  # With it, a limit cannot overflow where its condition did not.


class Band(NamedTuple):
    """A condition as `low <= j - i <= high` and a `rest`. Both limits are formulas of the sizes."""

    low: Expr | None  # None is no limit.
    high: Expr | None
    rest: Expr


def band_of(condition: Expr) -> Band:
    """The narrowest band that the conjuncts of a condition show."""
    i, j = index("i"), index("j")
    limits: dict[int, list[Expr]] = {1: [], -1: []}
    others = TRUE
    for conjunct in conjuncts(condition):
        margins = margins_of(conjunct, lambda x: x)
        is_covered = bool(margins)
        for margin in margins:
            sign = margin.get(j, 0)
            rest = added(margin, {j: 1, i: -1}, -sign)
            is_tame = (
                x.op in ("const", "size") and abs(n) <= _LARGEST_FACTOR for x, n in rest.items()
            )
            if sign in limits and all(is_tame):
                limits[sign].append(expression_of(added({}, rest, -sign)))
            else:
                is_covered = False
        others &= TRUE if is_covered else conjunct
    low, high = (
        reduce(partial(apply, op), limits[sign]) if limits[sign] else None
        for sign, op in ((1, "maximum"), (-1, "minimum"))
    )
    return Band(low, high, others)

"""Restates a masked stretch of keys as runs of those that its mask may leave: a list, a band.

A finite mask is a value: in a fully masked row, every key counts. So all keys follow once more in a
"masked" run, which the kernels visit only for such rows.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from compile_attn._ir.expr import (
    FALSE,
    TRUE,
    Expr,
    apply,
    index,
    node,
    walk,
    with_args,
)
from compile_attn._ir.masking import OVERWHELMING, conjuncts, find_masks
from compile_attn.patterns.axes import (
    Axes,
    Axis,
    Span,
    atoms,
    clamp,
    extent,
    flat_index,
    hint,
    index_expr,
    size_expr,
)
from compile_attn.patterns.diagonals import is_fragile
from compile_attn.patterns.lookups.bands import find_band
from compile_attn.patterns.lookups.listings import Listing
from compile_attn.patterns.lookups.scores import (
    all_of,
    assuming,
    is_void,
    strict_conditions,
    unmasked,
)
from compile_attn.patterns.lookups.tables import Table
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.site import Part

Kind = Literal["list", "band", "whole", "masked"]


@dataclass(frozen=True)
class Run:
    """Some consecutive keys of the call, and which keys of the stretch they are."""

    kind: Kind
    columns: Axes
    key: Expr  # Of the stretch, for each column. It is in range where `keep` holds.
    keep: Expr
    score: Expr
    factor: Expr


@dataclass(frozen=True)
class _Visible:
    conditions: list[Expr] = field(default_factory=lambda: [FALSE])
    score: Expr | None = None  # Where they all hold.


def runs_of(part: Part) -> list[Run]:
    """The runs that cover every key of the part which can have any weight."""
    score, factor = part.term.softmax.score, part.term.factor
    listed = [x for x in walk(score, factor) if x.op == "listed"]
    if len(listed) > 1:
        raise Refusal(Reason.UNKNOWN_STEP, "several lists of keys")
    if any(map(is_fragile, walk(score, factor))):
        raise Refusal(Reason.UNKNOWN_STEP, "a decision that only a table by distance makes exactly")
    scores = [assuming(score, x, holds) for x in listed for holds in (True, False)] or [score]
    strict = [_above_minus_infinity(x) for x in scores]
    if runs := _covering(part, listed, strict):
        return runs
    floor = _floor_of(scores, part.products[0].dtype)
    if floor and "listed" not in factor.ops:
        runs = _covering(part, listed, [_above(floor, x) for x in scores])
        if runs:
            return [*runs, Run("masked", part.keys, index(part.keys), TRUE, floor, factor)]
    if listed or strict[0].score is None:
        raise Refusal(Reason.UNKNOWN_STEP, "keys that are not listed may count")
    keep = all_of(strict[0].conditions)
    return [Run("whole", part.keys, index(part.keys), keep, strict[0].score, factor)]


def moved(root: Expr, axes: Axes, place: Expr) -> Expr:
    """`root`, where `place` stands for the index that counts through `axes`."""
    axes = atoms(axes)

    def own(axis: Axis) -> Expr:
        if axis not in axes:
            return index((axis,))
        x = place // size_expr(extent(axes[axes.index(axis) + 1 :]))
        return x if axis is axes[0] else x % size_expr(axis.size)

    done: dict[Expr, Expr] = {}
    for x in walk(root):
        args = tuple(done[arg] for arg in x.args)
        if x.op == "index" and not set(counted := atoms(x.value)).isdisjoint(axes):
            found = flat_index((own(axis), axis.size) for axis in counted)
            done[x] = place if counted == axes else found
        elif x.op == "read" and args != x.args:
            done[x] = node("read", x.dtype, args, replace(x.value, at=args))
        else:
            done[x] = with_args(x, *args)
    return done[root]


def _above_minus_infinity(score: Expr) -> _Visible:
    if is_void(score):
        return _Visible()
    conditions = strict_conditions(score)
    return _Visible(conditions, unmasked(score, conditions))


def _above(floor: Expr, score: Expr) -> _Visible:
    masking = find_masks(score)
    return (
        _Visible()
        if score is floor
        else _Visible(conjuncts(masking.unmasked), masking.unmasked_score)
    )


def _floor_of(scores: list[Expr], dtype: torch.dtype) -> Expr | None:
    """The score of all masked keys, if it weighs nothing next to that of any other key.

    Then it does no harm that the "masked" run has the other keys too.
    """
    floors = set()
    for score in scores:
        masking = find_masks(score)
        if masking.masked is TRUE:
            floors.add(score)
            continue
        floors |= {assuming(score, x, False) for x in conjuncts(masking.unmasked)}
        biases = (
            x for x in walk(masking.unmasked_score) if x.op == "read" and x.dtype.is_floating_point
        )
        if any(x.indices for x in biases):  # They may be as low as a mask.
            return None
    if len(floors) != 1 or find_masks(floor := floors.pop()).masked is not TRUE:
        return None
    limit = max(OVERWHELMING, 0.9 * torch.finfo(dtype).min)
    return floor if any(x.op == "const" and x.value <= limit for x in walk(floor)) else None


def _covering(part: Part, listed: list[Expr], cases: list[_Visible]) -> list[Run] | None:
    """Runs that have each visible key once. With a list, `cases` are for keys on it, and off it."""
    on, off, factor, runs = cases[0], cases[-1], part.term.factor, []
    if off.score is not None:
        band = find_band(off.conditions, part.keys)
        is_union = on.score is off.score and set(on.conditions) <= set(off.conditions)
        if not (band and is_union) or "listed" in factor.ops:
            return None
        if not listed and band.width >= hint(extent(part.keys)):
            return None
        columns = Span.over(band.width)
        key, keep = band.first + index_expr(columns), all_of(band.conditions)
        runs.append(_run("band", columns.axes, part.keys, key, keep, off.score, factor))
    if listed and on.score is not None:
        key, is_new = _without_repeats(listed[0].value)
        keep = is_new & all_of(on.conditions) & ~all_of(off.conditions)
        factor = assuming(factor, listed[0], True)
        runs.append(_run("list", listed[0].value.columns, part.keys, key, keep, on.score, factor))
    return runs


def _run(kind: Kind, columns: Axes, keys: Axes, key: Expr, *formulas: Expr) -> Run:
    keep, score, factor = (moved(x, keys, clamp(key, extent(keys))) for x in formulas)
    is_in_range = (key >= 0) & (key < size_expr(extent(keys)))
    return Run(kind, columns, key, is_in_range & keep, score, factor)


def _without_repeats(listing: Listing) -> tuple[Expr, Expr]:
    """The listed keys sorted, and whether each differs from the one before."""
    if not listing.columns:
        return listing.key, TRUE
    table, column = Table(listing.key, listing.columns, is_sorted=True), index(listing.columns)
    key, previous = table.at(column), table.at(apply("maximum", column - 1, 0))
    return key, (column <= 0) | (previous < key)

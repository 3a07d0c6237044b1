"""Finds the part of a mask that is a band of diagonals, once the sizes are known."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import NamedTuple

import torch

from compile_attn._ir.expr import Expr, const, index
from compile_attn._ir.linear import ONE, Linear, added, linear_form, margin_of
from compile_attn._ir.masking import conjuncts


class Line(NamedTuple):
    """per_query * i + per_key * j + constant"""

    per_query: int
    per_key: int
    constant: int


@dataclass(frozen=True)
class Band:
    """A pair is visible only if `low <= j - i <= high`, or `j < prefix`."""

    queries: int
    keys: int
    low: int
    high: int
    prefix: int = 0
    is_whole_mask: bool = True
    rest_is_pairwise: bool = False  # Whether the rest of the mask relates queries to keys.

    @property
    def is_open_below(self) -> bool:
        return self.low <= 1 - self.queries

    @property
    def is_open_above(self) -> bool:
        return self.high >= self.keys - 1

    @property
    def masks_nothing(self) -> bool:
        return self.is_whole_mask and self.is_open_below and self.is_open_above

    @property
    def misses_the_row(self) -> Expr:
        """Whether the band holds no key of query i, if there is no prefix."""
        i = index("i")
        return (i < -self.high) | (i >= self.keys - self.low) | (self.low > self.high)

    @property
    def leaves_each_row_a_key(self) -> bool:
        reaches = self.high >= max(self.low, 0) and self.low <= self.keys - self.queries
        return self.is_whole_mask and (reaches or self.prefix > 0)


@lru_cache(maxsize=1024)
def band_of(masked: Expr, sizes: tuple[int, ...], queries: int, keys: int) -> Band:
    """The narrowest band around the visible pairs, and whether it is the whole mask."""
    everything = Band(queries, keys, 1 - queries, keys - 1)
    conditions = conjuncts(~masked)
    if len(conditions) == 1 and (band := _with_prefix(everything, conditions[0], sizes)):
        return band
    band = everything
    for condition in conditions:
        line = _at_most_zero(condition, sizes)
        band = _narrowed(band, line)
        if line is None and condition.indices >= {"i", "j"}:
            band = replace(band, rest_is_pairwise=True)
    return band


def line_of(x: Expr, sizes: tuple[int, ...]) -> Line | None:
    """`x` as a line. None unless it is an integer that is linear in the query and the key."""
    return _as_line(linear_form(x, partial(_sized, sizes))) if x.dtype == torch.int64 else None


def _at_most_zero(condition: Expr, sizes: tuple[int, ...]) -> Line | None:
    """A line that is at most zero exactly where the condition holds."""
    margin = margin_of(condition, partial(_sized, sizes))
    return None if margin is None else _as_line(added({}, margin, -1))


def _sized(sizes: tuple[int, ...], x: Expr) -> Expr:
    return const(sizes[x.value], torch.int64) if x.op == "size" else x


def _as_line(form: Linear) -> Line | None:
    terms = (index("i"), index("j"), ONE)
    return Line(*(form.get(x, 0) for x in terms)) if form.keys() <= set(terms) else None


def _narrowed(band: Band, line: Line | None) -> Band:
    match line:
        case Line(-1, 1, constant):
            return replace(band, high=min(band.high, -constant))
        case Line(1, -1, constant):
            return replace(band, low=max(band.low, constant))
        case Line(per_query, per_key, constant):
            rise = max(per_query * (band.queries - 1), 0) + max(per_key * (band.keys - 1), 0)
            if constant + rise <= 0:
                return band
    return replace(band, is_whole_mask=False)


def _with_prefix(everything: Band, visible: Expr, sizes: tuple[int, ...]) -> Band | None:
    """The band of a prefix LM, or None. Its causal part must end at the bottom right."""
    lines = [_at_most_zero(~x, sizes) for x in conjuncts(~visible)]
    shift = everything.keys - everything.queries
    match sorted(line for line in lines if line):
        case [Line(-1, 1, diagonal), Line(0, 1, edge)] if len(lines) == 2 and diagonal == -shift:
            prefix = min(1 - edge, everything.keys)
            return replace(everything, high=shift, prefix=prefix if prefix > max(shift, 0) else 0)
    return None

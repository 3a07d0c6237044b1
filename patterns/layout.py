"""Sorts the axes of a site into batch, head, query and key. The choice affects only speed."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations, pairwise

import torch

from compile_attn._ir.expr import Expr, walk
from compile_attn.patterns.axes import Axes, Axis, axes_in, hint
from compile_attn.patterns.site import Part, Site
from compile_attn.patterns.sources import Source


@dataclass(frozen=True)
class Layout:
    b: Axes
    key_heads: Axes
    group: Axes  # Along these, queries share their keys and values.
    i: Axes
    j: Axes

    @property
    def h(self) -> Axes:
        return self.key_heads + self.group

    @property
    def rows(self) -> tuple[Axes, Axes, Axes]:
        return self.b, self.h, self.i

    @property
    def dimensions(self) -> dict[str, Axes]:
        return {"b": self.b, "h": self.h, "i": self.i, "j": self.j}

    def lines_up(self, source: Source) -> bool:
        """Whether the tensor has all or none of the axes of each dimension."""
        axes = source.axes
        whole = (axes.isdisjoint(x) or axes.issuperset(x) for x in self.dimensions.values())
        return source.spans is not None and all(whole)


def choose_layout(site: Site, part: Part) -> Layout:
    score = part.term.softmax.score
    keyed = part.keyed_axes
    shared = tuple(axis for axis in site.outer if axis in keyed)
    i = _query_positions(score, tuple(x for x in site.rows if x not in keyed), part.keys)
    group = tuple(axis for axis in site.outer if axis not in keyed and axis not in i)
    sources = part.sources
    # Of equals the first wins: one axis of key heads, the last.
    counts = sorted(range(len(shared) + 1), key=lambda count: abs(count - 1))
    layouts = (
        Layout(tuple(x for x in shared if x not in heads), heads, group, i, part.keys)
        for count in counts
        for heads in reversed(list(combinations(shared, count)))
    )
    return min(layouts, key=lambda layout: sum(_copied(source, layout) for source in sources))


def _query_positions(score: Expr, rows: Axes, keys: Axes) -> Axes:
    """A program may fold heads into its rows. The positions are the rows that its mask looks at."""
    masks = [x for x in walk(score) if x.dtype == torch.bool and not axes_in(x).isdisjoint(keys)]
    for used in (axes_in(*masks), axes_in(score)):
        if first := next((axis for axis in rows if axis in used), None):
            return rows[rows.index(first) :]
    return rows


def _copied(source: Source, layout: Layout) -> int:
    """Roughly how many elements it takes to bring a tensor into the layout."""
    strides = dict(source.strides())
    touched = [axes for axes in (layout.b, layout.h) if not strides.keys().isdisjoint(axes)]

    def merges(axes: Axes) -> bool:
        own = [axis for axis in axes if axis in strides or axis not in layout.group]
        if not strides.keys() >= set(own):
            return False
        return all(strides[a] == strides[b] * hint(b.size) for a, b in pairwise(own))

    return 0 if all(map(merges, touched)) else _count(set(strides).union(*touched))


def _count(axes: Iterable[Axis]) -> int:
    return math.prod(hint(axis.size) for axis in axes)

"""Sorts the axes of a site into batch, head, query and key. The choice affects only speed."""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import combinations

import torch

from compile_attn._ir.expr import Expr, walk
from compile_attn._ir.masking import find_masks
from compile_attn.patterns.axes import Axes, Axis, axes_in, hint
from compile_attn.patterns.site import Layout, Part, Site
from compile_attn.patterns.sources import Source

FEW_ROWS = 128  # Up to this many queries with the same keys fit in one tile.


def choose_layout(site: Site, part: Part) -> Layout:
    """The layout that suits any DTensors, then copies least, then keeps GQA packable."""
    score = part.term.softmax.score
    keyed = part.keyed_axes
    shared = tuple(axis for axis in site.outer if axis in keyed)
    i = _query_positions(part, tuple(x for x in site.rows if x not in keyed))
    group = tuple(axis for axis in site.outer if axis not in keyed and axis not in i)
    sources = part.sources
    # Of equals the first wins: one axis of key heads, the last.
    counts = sorted(range(len(shared) + 1), key=lambda count: abs(count - 1))
    layouts = (
        Layout(tuple(x for x in shared if x not in heads), heads, group, i, part.keys)
        for count in counts
        for heads in reversed(list(combinations(shared, count)))
    )
    return min(
        layouts,
        key=lambda x: (
            _scrambles_shards(sources, x),
            sum(_copied(source, x) for source in sources),
            _prevents_packing(score, x),
            x.b + x.key_heads != shared,  # The result would be copied back into order.
        ),
    )


def lookup_layouts(
    site: Site, part: Part, computed: set[Axis], spanned: set[Axis], are_shared: bool
) -> list[Layout]:
    """The layouts for a call with indexed keys, the best first.

    The places of the keys vary along the axes `computed`, and their pools have the axes `spanned`.
    `are_shared` says that each query picks single keys, out of the same ones as its neighbours.
    """
    score = part.term.softmax.score
    keyed = tuple(axis for axis in site.outer if axis in computed | spanned)
    sharing = tuple(axis for axis in site.outer if axis not in keyed)
    picking = max((x for x in keyed if x not in spanned), key=lambda x: hint(x.size), default=None)

    def layout(heads: Axes) -> Layout:
        b = tuple(axis for axis in keyed if axis not in heads)
        if picking and _count(sharing) <= FEW_ROWS and (are_shared or len(b) > 1):
            return Layout(tuple(x for x in b if x is not picking), heads, sharing, (picking,), j)
        i = _query_positions(part, tuple(x for x in site.rows if x in sharing))
        return Layout(b, heads, tuple(x for x in sharing if x not in i), i, j)

    def cost(layout: Layout) -> tuple[bool, int, int]:
        copied = sum(_copied(x.query, layout) for x in part.latent or part.products)
        return _prevents_packing(score, layout), copied, abs(len(layout.b) - 1)

    j, choices = part.keys, [(axis,) for axis in reversed(keyed) if axis not in computed]
    return sorted(map(layout, [*choices, ()]), key=cost)


def _scrambles_shards(sources: list[Source], layout: Layout) -> bool:
    """Whether an axis along which a DTensor is split would follow another in one dimension."""
    inner = {axis for axes in (layout.b, layout.h) for axis in axes[1:]}
    for source in sources:
        if source.value.distributed is not None and source.spans:
            dims = (x.dim for x in source.value.distributed.placements if x.is_shard())
            if any(inner.intersection(source.spans[dim].atoms[:1]) for dim in dims):
                return True
    return False


def _prevents_packing(score: Expr, layout: Layout) -> bool:
    """Whether the mask would seem to vary within a GQA group, which could then not be packed."""
    masked = axes_in(*_masks(score, layout.j), find_masks(score).masked)
    return (
        bool(layout.group)
        and masked.isdisjoint(layout.group)
        and not masked.isdisjoint(layout.key_heads)
    )


def _masks(score: Expr, keys: Axes) -> list[Expr]:
    return [x for x in walk(score) if x.dtype == torch.bool and not axes_in(x).isdisjoint(keys)]


def _query_positions(part: Part, rows: Axes) -> Axes:
    """The row axes that are query positions: those that the mask looks at.

    A program may have folded heads into its rows. MLA's has them last, behind the positions.
    """
    score = part.term.softmax.score
    in_masks = axes_in(*_masks(score, part.keys))
    if part.latent:
        return tuple(axis for axis in rows if axis in in_masks | axes_in(find_masks(score).masked))
    for used in (in_masks, axes_in(score)):
        if first := next((axis for axis in rows if axis in used), None):
            return rows[rows.index(first) :]
    return rows


def _copied(source: Source, layout: Layout) -> int:
    """Roughly how many elements it takes to bring a tensor into the layout."""
    strides = dict(source.strides())
    touched = [axes for axes in (layout.b, layout.h) if not strides.keys().isdisjoint(axes)]

    def merges(axes: Axes) -> bool:
        own = tuple(axis for axis in axes if axis in strides or axis not in layout.group)
        return strides.keys() >= set(own) and source.merges(own)

    return 0 if all(map(merges, touched)) else _count(set(strides).union(*touched))


def _count(axes: Iterable[Axis]) -> int:
    return math.prod(hint(axis.size) for axis in axes)

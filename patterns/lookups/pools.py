"""Arranges the origins of keys and values as pools of pages and slots."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, combinations

from compile_attn._ir.expr import Expr, index, where
from compile_attn._torch.fakes import symbol_of
from compile_attn.patterns.axes import (
    Axes,
    Axis,
    Position,
    Span,
    agree,
    atoms,
    axes_in,
    extent,
    flat_index,
    size_expr,
)
from compile_attn.patterns.lookups.origins import Follower, Origin
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.site import Part, Pool, Site
from compile_attn.patterns.sources import Source
from compile_attn.patterns.values import Size


@dataclass(frozen=True)
class Store:
    """Tensors with keys and their values at the same places, not yet split into pages."""

    pool: Pool
    formulas: dict[Axis, Expr]  # For the axes of its tensors that are not the site's own.
    is_here: Expr
    is_indexed: bool

    @property
    def axes(self) -> Axes:
        """All its axes but the features, in the order of memory."""
        strides = {a: n for x in reversed(self.pool.sources) for a, n in x.strides()}
        features = atoms(axis for _, axes in self.pool.matrices for axis in axes)
        return tuple(sorted((a for a in strides if a not in features), key=lambda a: -strides[a]))

    def place(self, axes: Axes) -> Expr:
        return flat_index((self.formulas.get(x) or index((x,)), x.size) for x in axes)


def find_stores(site: Site, part: Part) -> list[Store]:
    """The stores behind a part. Refuses keys and values that lie at different places."""
    # Formulas match only once equal sizes have one symbol, and views have split their axes.
    _unify_sizes(_follow(site, part))
    found = _follow(site, part)
    if len({len(origins) for origins in found}) > 1:
        raise Refusal(Reason.NOT_A_PRODUCT)
    return [_store(site, part, origins) for origins in zip(*found, strict=True)]


def paged(store: Store, key_heads: Axes, keys: Axes) -> Pool:
    """The store's axes split into pages and slots, if possible so that no copy is needed."""
    axes = tuple(axis for axis in store.axes if axis not in key_heads)
    pools = [
        replace(store.pool, pages=tuple(x for x in axes if x not in slots), slots=slots)
        for count in range(min(1, len(axes)), len(axes) + 1)
        for slots in combinations(axes, count)
    ]
    return min(pools, key=lambda x: (not x.is_view, keys[-1] not in axes_in(store.place(x.slots))))


def page_and_slot(
    stores: Sequence[Store], pools: Sequence[Pool], first_slot: Size = 0
) -> tuple[Expr, Expr]:
    """The two formulas of a `Lookup`. The slots count on from pool to pool."""
    starts = accumulate((extent(pool.slots) for pool in pools), initial=first_slot)
    *others, (_, page, slot) = (
        (store.is_here, store.place(pool.pages), store.place(pool.slots) + size_expr(start))
        for store, pool, start in zip(stores, pools, starts, strict=False)
    )
    for is_here, own_page, own_slot in reversed(others):
        page, slot = where(is_here, own_page, page), where(is_here, own_slot, slot)
    return page, slot


def _follow(site: Site, part: Part) -> list[list[Origin]]:
    follower = Follower.of(site, part)
    return [
        follower.origins(source.value, source.at, set(atoms(features)))
        for source, features in _as_pool(site, part).matrices
    ]


def _as_pool(site: Site, part: Part) -> Pool:
    return Pool(part.products, part.values, site.features)


def _unify_sizes(found: list[list[Origin]]) -> None:
    """Guard that keys and values are indexed along equal sizes, where they are so now."""
    for origins in zip(*found, strict=False):
        for sizes in zip(*map(_indexed_sizes, origins), strict=False):
            for size in sizes:
                agree(size, sizes[0])


def _indexed_sizes(origin: Origin) -> list[Size]:
    places = zip(origin.source.at, origin.source.value.shape, strict=True)
    return [size for position, size in places if isinstance(position, Expr)]


def _store(site: Site, part: Part, origins: Sequence[Origin]) -> Store:
    if len({(x.is_here, frozenset(x.formulas)) for x in origins}) > 1:
        raise Refusal(Reason.NOT_A_PRODUCT)
    spans: dict[Hashable, Span] = {}
    formulas: dict[Axis, Expr] = {}

    def spanned(position: Position, size: Size) -> Span:
        if isinstance(position, Span):
            return position
        span = spans.setdefault((position, symbol_of(size)), Span.over(size))
        formulas.update(dict.fromkeys(span.axes, position))
        return span

    sources: list[Source] = [
        replace(x, at=tuple(map(spanned, x.at, x.value.shape))) for x in (o.source for o in origins)
    ]
    if any(x.spans is None or not x.axes.issuperset(formulas) for x in sources):
        raise Refusal(Reason.NOT_A_PRODUCT)
    products = tuple(replace(x, key=key) for x, key in zip(part.products, sources, strict=False))
    pool = replace(_as_pool(site, part), products=products, values=part.values and sources[-1])
    is_indexed = any(x.is_indexed for x in origins) or part.products[0].key.spans is None
    return Store(pool, formulas, origins[0].is_here, is_indexed)

"""Reads keys in place that a program copies out of a paged cache, or gathers for each query."""

from __future__ import annotations

from dataclasses import replace

from compile_attn._ir.spec import QUANTISED
from compile_attn.patterns.axes import axes_in, extent, hint
from compile_attn.patterns.describe import has_rule
from compile_attn.patterns.layout import FEW_ROWS, lookup_layouts
from compile_attn.patterns.lookups.pools import Store, find_stores, page_and_slot, paged
from compile_attn.patterns.lookups.tables import masked_by_slot, with_one_load
from compile_attn.patterns.refusal import falling_back
from compile_attn.patterns.rules import VIEWS
from compile_attn.patterns.rules.views import PERMUTATIONS, RESHAPES, SELECTIONS, SLICES
from compile_attn.patterns.site import Part, Places, Site, product_dtype
from compile_attn.patterns.sources import Source
from compile_attn.patterns.values import Value

_PLAIN_VIEWS = (*RESHAPES, *PERMUTATIONS, *SLICES, *SELECTIONS)
_MUCH = 2  # The ratio of two sizes from which one counts as much larger.


def with_indexed_keys(site: Site) -> Site | None:
    """The site with its keys looked up. None where the program's copies are faster."""
    for each in (in_stored_precision(site), site):
        if each is not None:
            parts = tuple(_looked_up(each, part) for part in each.parts)
            if any(part.places for part in parts):
                return replace(each, parts=parts).refined()
    return None


def _looked_up(site: Site, part: Part) -> Part:
    with falling_back("read keys where they lie"):
        stores = find_stores(site, part) if part.products else []
        if any(store.is_indexed for store in stores):
            site, part = site.refined(), part.refined()
            places = _places(site, part, stores)
            if _is_worth_it(site, part, places):
                return _with_short_formulas(part, places)
    return part


def _places(site: Site, part: Part, stores: list[Store]) -> Places:
    computed = axes_in(*(x for store in stores for x in (store.is_here, *store.formulas.values())))
    spanned = {axis for store in stores for axis in store.axes}
    copied = extent([*(computed | spanned).intersection(site.outer), *part.keys])
    stored = sum(hint(extent(store.axes)) for store in stores)
    are_shared = part.keys[-1] in computed and hint(copied) > stored
    found = []
    for layout in lookup_layouts(site, part, computed, spanned, are_shared):
        pools = tuple(paged(store, layout.key_heads, part.keys) for store in stores)
        found.append(Places(layout, pools, *page_and_slot(stores, pools)))
    return min(found, key=lambda places: not all(pool.is_view for pool in places.pools))


def _is_worth_it(site: Site, part: Part, places: Places) -> bool:
    """Whether the lookup pays. Keys that many queries share are better copied once."""
    layout, pools = places.layout, places.pools
    own, sharing = (layout.i, ()) if places.is_by_query else ((), layout.i)
    keys, rows = hint(extent(layout.j)), hint(extent(layout.group + sharing))
    copied = hint(extent(layout.b + own)) * keys
    stored = sum(hint(extent(pool.pages + pool.slots)) for pool in pools)
    if copied >= _MUCH * stored and (rows <= FEW_ROWS or keys >= _MUCH * rows):
        return True
    if site.has_backward or not _are_read_as_they_are(site, part, places):
        return False  # That would be work on all of each pool.
    if any(x.value.memory.placeholder for pool in pools for x in pool.sources):
        return rows <= FEW_ROWS or keys > rows
    return rows <= FEW_ROWS and keys > rows


def _are_read_as_they_are(site: Site, part: Part, places: Places) -> bool:
    """Whether the pools need neither a copy nor a cast."""
    dtype = product_dtype(site, replace(part, places=places))
    stored = QUANTISED if part.dequantised else ()
    return all(
        pool.is_view
        and len(pool.products) == 1
        and pool.products[0].key.value.dtype in (dtype, *stored)
        and (pool.values is None or pool.values.value.dtype in (site.values_dtype, *stored))
        for pool in places.pools
    )


def _with_short_formulas(part: Part, places: Places) -> Part:
    slot, score = with_one_load(places.slot, part.keys), part.term.softmax.score
    if places.is_by_query:
        slot, score = masked_by_slot(places.slot, score, places.layout)
    places = replace(places, page=with_one_load(places.page, part.keys), slot=slot)
    return replace(part.with_score(score), places=places)


def in_stored_precision(site: Site) -> Site | None:
    """The site in 16 bits, if the program upcasts its values only to round the result again."""
    [part, *more], rounded = site.parts, _next_cast(site.result.value)
    if more or site.has_backward or site.byproducts or part.values is None or rounded is None:
        return None
    if part.has_cache:
        return None
    values = _before_upcast(part.values, site)
    if not site.values_dtype != values.value.dtype == rounded.dtype:
        return None
    return replace(site, parts=(replace(part, values=values),), values_dtype=rounded.dtype)


def _before_upcast(values: Source, site: Site) -> Source:
    """The values from before their cast, also where the program slices them out of its result."""
    value, at = values.value, values.at
    while has_rule(value) and value.name in _PLAIN_VIEWS and value.dtype == value.source.dtype:
        value, at = value.source, VIEWS[value.name](value, at)
    if value.dtype != site.values_dtype or not value.is_float_cast:
        return values
    found = replace(values, value=value.source, at=at)
    return found if found.spans and found.value.is_reachable_at(site.step) else values


def _next_cast(value: Value) -> Value | None:
    user = value.sole_user
    if user is not None and user.name in VIEWS:
        return _next_cast(user)
    return user if user is not None and user.is_float_cast else None

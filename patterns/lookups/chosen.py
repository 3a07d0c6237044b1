"""Turns a mask that leaves each query a few keys into one call that looks those up.

The keys of the call are the runs of each stretch, one after the other.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import accumulate

import torch

from compile_attn._ir.block_mask import BLOCK
from compile_attn._ir.expr import Expr, apply, index, where
from compile_attn._torch.fakes import guard_on_range
from compile_attn.patterns.axes import (
    Axes,
    Axis,
    Span,
    atoms,
    axes_in,
    clamp,
    extent,
    hint,
    identify,
    size_expr,
)
from compile_attn.patterns.describe import Describer
from compile_attn.patterns.layout import lookup_layouts
from compile_attn.patterns.limits import MAX_POOLS, WIDE_HEAD_DIM
from compile_attn.patterns.lookups.listings import Lister, is_filled_by_indices
from compile_attn.patterns.lookups.pools import find_stores, page_and_slot, paged
from compile_attn.patterns.lookups.runs import Run, moved, runs_of
from compile_attn.patterns.lookups.tables import count_loads, masked_by_slot, with_one_load
from compile_attn.patterns.recognition.candidates import Candidate
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.rules.pieces import pieced
from compile_attn.patterns.rules.reductions import Softmax
from compile_attn.patterns.site import OUT, Layout, Part, Places, Pool, Site
from compile_attn.patterns.sources import sources_in

_PACKED_ROWS = 64  # Packed GQA loads a key for this many heads. Fewer cost as much.
_NEGLIGIBLE = 2**28  # So many multiplications take less time than storing a mask does.


@dataclass(frozen=True)
class _Keys:
    """Some keys of the call, and their formulas."""

    columns: Axes
    page: Expr
    slot: Expr
    keep: Expr
    score: Expr
    factor: Expr


def lister_for(candidate: Candidate, site: Site) -> Callable[..., Describer] | None:
    """A describer with which to read the candidate again, if its mask may choose keys."""
    seeds = {x for x in candidate.upstream if x.name == "cat" or is_filled_by_indices(x)}
    if not seeds and _head_dim(site.parts[0]) <= WIDE_HEAD_DIM:
        return None
    return partial(Lister, masks=candidate.derived_from(seeds))


def with_chosen_keys(site: Site) -> Site:
    """The site, which a `Lister` has read, as one call on its visible keys.

    Refuses where dense tiles are faster, or where only they are exact.
    """
    parts, softmax = _one_softmax(site)
    stores = [find_stores(site, part) for part in parts]
    site, parts = site.refined(), [part.refined() for part in parts]
    runs = [runs_of(part) for part in parts]

    every_store = [store for own in stores for store in own]
    computed = axes_in(
        *(run.key for own in runs for run in own),
        *(x for store in every_store for x in (store.is_here, *store.formulas.values())),
    )
    spanned = {axis for store in every_store for axis in store.axes}
    layout = lookup_layouts(site, parts[0], computed, spanned, are_shared=True)[0]
    if len(every_store) > MAX_POOLS or not _is_faster(site, parts, runs, layout):
        raise Refusal(Reason.SIZE, "dense tiles are faster")

    pools: list[Pool] = []
    visible: list[_Keys] = []
    masked: list[_Keys] = []
    for part, own_stores, own_runs in zip(parts, stores, runs, strict=True):
        own = [paged(store, layout.key_heads, part.keys) for store in own_stores]
        places = page_and_slot(own_stores, own, sum(extent(pool.slots) for pool in pools))
        pools += own
        for run in own_runs:
            (masked if run.kind == "masked" else visible).append(_keys_of(run, part.keys, *places))
    keys = _joined([_with_short_formulas(_joined(visible), layout), *masked])

    term = replace(parts[0].term, softmax=replace(softmax, score=keys.score), factor=keys.factor)
    found = Places(replace(layout, j=keys.columns), tuple(pools), keys.page, keys.slot)
    return replace(site, parts=(replace(parts[0], term=term, keys=keys.columns, places=found),))


def _one_softmax(site: Site) -> tuple[list[Part], Softmax]:
    """The stretches of keys, if they share their queries and a softmax, with at most one sink."""
    parts = [part for part in site.parts if part.products]
    sinks = [part for part in site.parts if not part.products]
    terms = [part.term for part in site.parts]
    softmax = parts[0].term.softmax
    is_one = all(part.keys and part.values for part in parts) and len(sinks) <= 1
    is_one &= not any(part.keys or part.values for part in sinks)
    if len(terms) > 1:
        is_one &= len({x.softmax.excerpt and x.softmax.excerpt.row for x in terms}) == 1
        is_one &= softmax.excerpt is not None and all(x.result is OUT for x in terms)
        is_one &= len({x.term.softmax.empty_rows_are_zero for x in parts}) == 1
    sink = sinks[0].term.softmax.score if sinks else softmax.sink
    in_graph = (terms[0].result, *([sink] if sink else []))
    share_queries = len(set(map(_queries, parts))) == 1
    if not (is_one and share_queries) or any("listed" in x.ops for x in in_graph):
        raise Refusal(Reason.NOT_A_SOFTMAX)
    return parts, replace(softmax, sink=sink, excerpt=None)


def _queries(part: Part) -> object:
    """A key that parts with the same queries share, though each names their features anew."""
    found = []
    for product in part.latent or part.products:
        features = {axis: (n, hint(axis.size)) for n, axis in enumerate(atoms(product.features))}
        spans = product.query.spans or ()
        axes = tuple(tuple(features.get(axis, axis) for axis in x.atoms) for x in spans)
        offsets = identify(tuple(Span((), x.offset) for x in spans))
        found.append((product.query.value, axes, offsets, product.gain, product.dtype))
    return tuple(found)


def _head_dim(part: Part) -> int:
    return sum(hint(extent(product.features)) for product in part.latent or part.products)


def _is_faster(site: Site, parts: list[Part], runs: list[list[Run]], layout: Layout) -> bool:
    """Whether looking the visible keys up beats dense tiles, by a rough count of products."""
    visible = [run for own in runs for run in own if run.kind != "masked"]
    kinds, head_dim = {run.kind for run in visible}, _head_dim(parts[0])
    is_by_query = not axes_in(*(run.key for run in visible)).isdisjoint(layout.i)
    if "list" not in kinds and not ("band" in kinds and is_by_query and layout.group):
        return False
    read = sources_in(*(x for run in visible for x in (run.score, run.factor)))
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    needs_dense = any(x.requires_grad for x in read) or is_deterministic
    if site.has_backward and needs_dense and head_dim <= WIDE_HEAD_DIM:
        return False  # Only the dense kernels give such gradients.

    def reach(part: Part, own: list[Run]) -> int:
        keys = hint(extent(part.keys))
        is_band = all(run.kind in ("band", "masked") for run in own)
        # Dense tiles overhang a band by about one tile.
        return min(keys, hint(extent(own[0].columns)) + BLOCK) if is_band else keys

    chosen, dense = sum(extent(run.columns) for run in visible), sum(map(reach, parts, runs))
    rows = hint(extent(layout.group)) if is_by_query else _PACKED_ROWS
    cost = chosen * max(rows, _PACKED_ROWS) * (1 if head_dim > WIDE_HEAD_DIM else 2)
    if hint(cost) <= rows * dense:
        return True
    # With dynamic shapes this guards, since a long sequence may follow a short one.
    total = cost * extent(layout.b + layout.key_heads + layout.i) * head_dim
    return ("list" in kinds or len(parts) > 1) and guard_on_range(total <= _NEGLIGIBLE)


def _keys_of(run: Run, keys: Axes, page: Expr, slot: Expr) -> _Keys:
    in_range = clamp(run.key, extent(keys))
    page, slot = (moved(x, keys, in_range if count_loads(x) else run.key) for x in (page, slot))
    return _Keys(run.columns, page, slot, run.keep, run.score, run.factor)


def _with_short_formulas(keys: _Keys, layout: Layout) -> _Keys:
    score = where(keys.keep, keys.score, -math.inf)
    slot, score = masked_by_slot(keys.slot, score, replace(layout, j=keys.columns))
    return replace(keys, page=with_one_load(keys.page, keys.columns), slot=slot, score=score)


def _joined(pieces: Sequence[_Keys]) -> _Keys:
    """The pieces one after the other, along one new axis of keys."""
    if len(pieces) == 1 and pieces[0].columns:
        return replace(pieces[0], columns=atoms(pieces[0].columns))
    edges = list(accumulate((extent(piece.columns) for piece in pieces), initial=0))
    columns = (Axis(edges[-1]),)

    def formula(name: str) -> Expr:
        found = None
        for n, piece in reversed(list(enumerate(pieces))):
            column = index(columns) - size_expr(edges[n])
            if n > 0:
                column = apply("maximum", column, 0)
            if found is not None:
                column = apply("minimum", column, size_expr(extent(piece.columns) - 1))
            x = moved(getattr(piece, name), piece.columns, column)
            is_here = index(columns) < size_expr(edges[n + 1])
            found = x if found is None else pieced(is_here, x, found)
        assert found is not None
        return found

    return _Keys(columns, *(formula(x.name) for x in fields(_Keys)[1:]))

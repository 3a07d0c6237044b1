"""Replaces a recognised site: calls the operator for its parts, and puts the results together."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce

import torch
from torch import fx

from compile_attn._ir.expr import Expr, apply, const, node, substitute, where
from compile_attn._torch.fakes import may_be_zero
from compile_attn.patterns.axes import Axes, Axis, atoms, axes_in, reshape, size_expr
from compile_attn.patterns.emission.arrange import regroup, restore
from compile_attn.patterns.emission.builder import Builder
from compile_attn.patterns.emission.calls import Results, emit_part
from compile_attn.patterns.emission.in_graph import InGraph
from compile_attn.patterns.emission.ranges import assert_indices_in_range
from compile_attn.patterns.policy import Policy
from compile_attn.patterns.site import OUT, ROW_MAX, ROW_SUM, Byproduct, Part, Site
from compile_attn.patterns.sources import Source

aten = torch.ops.aten


def emit(site: Site, builder: Builder, policy: Policy) -> list[fx.Node]:
    """Replace the site in the graph, and return its calls of the operator."""
    site = _unfolded(site)
    builder.step = site.step
    builder.has_backward = site.has_backward
    results = {part: emit_part(site, part, builder, policy) for part in site.parts if part.products}
    first = results[site.parts[0]]
    replacements = []
    for byproduct in site.byproducts:
        source = _own_call(site, byproduct, builder, policy) or first
        with builder.unshared():
            replacements.append((byproduct.value, _byproduct(byproduct, source, builder)))
    statistics = results | _shared_statistics(site, builder, policy)
    if len(site.parts) == 1 and site.parts[0].term.result is OUT:
        out, dimensions = first.out, [*first.layout.rows, site.features]
    else:
        dimensions = [*((axis,) for axis in site.outer), site.features]
        out = _combined(site, results, statistics, dimensions, builder)
    replacements.append((site.result.value, restore(builder, out, dimensions, site.result)))
    for value in builder.bypass(value for value, _ in replacements):
        if not value.step.stores_no_pairs:
            assert_indices_in_range(value, builder)
    for value, replacement in replacements:
        builder.replace(value, replacement)
    return [x.call for x in results.values()]


def _unfolded(site: Site) -> Site:
    """The site up to the view that ends its `matmul`: DTensor may refuse to fold the batch."""
    value, view = site.result.value, site.result.value.sole_user
    if value.distributed is None or not view or view.step is not value.step:
        return site
    if view.name not in ("view", "_unsafe_view") or view.dtype != value.dtype:
        return site
    result = Source(view, reshape(site.result.at, value.shape, view.shape))
    return replace(site, result=result).refined() if result.spans else site


def _own_call(site: Site, byproduct: Byproduct, builder: Builder, policy: Policy) -> Results | None:
    if byproduct.part is None:
        return None
    alone = replace(site, byproducts=(byproduct,))
    return emit_part(alone, byproduct.part.refined(), builder, policy)


def _shared_statistics(site: Site, builder: Builder, policy: Policy) -> dict[Part, Results]:
    """One more call, with no values, for each part that has some; see `Site.shares_statistics`."""
    found = {}
    for part in site.parts if site.shares_statistics else ():
        if part.values and part.products and part.term.softmax.excerpt and not part.places:
            term = replace(part.term, factor=const(1, part.term.softmax.score.dtype))
            found[part] = emit_part(site, replace(part, term=term, values=None), builder, policy)
    return found


def _combined(
    site: Site,
    results: dict[Part, Results],
    statistics: dict[Part, Results],
    dimensions: list[Axes],
    builder: Builder,
) -> fx.Node:
    given: dict[Expr, fx.Node] = {}
    for part in site.parts:
        if found := statistics.get(part):
            for leaf, x in ((ROW_MAX, found.row_max), (ROW_SUM, found.row_sum)):
                given[_of(part, leaf)] = regroup(builder, x, found.layout.rows, dimensions)
            if part.values:
                own = [*results[part].layout.rows, site.features]
                given[_of(part, OUT)] = regroup(builder, results[part].out, own, dimensions)
        else:
            given[_of(part, ROW_MAX)], given[_of(part, ROW_SUM)] = _statistics(site, part, builder)
    total = reduce(Expr.__add__, (_result(part, site.parts) for part in site.parts if part.values))
    return InGraph(builder, dimensions, site.result.value.device, given)(total)


def _of(part: Part, leaf: Expr) -> Expr:
    return node(leaf.op, leaf.dtype, value=part)


def _result(part: Part, parts: tuple[Part, ...]) -> Expr:
    """What a part adds to the site's result. Stretches of one softmax first share out its sum."""
    own = {leaf: _of(part, leaf) for leaf in (OUT, ROW_MAX, ROW_SUM)}
    if excerpt := part.term.softmax.excerpt:
        peers = [x for x in parts if (other := x.term.softmax.excerpt) and other.row == excerpt.row]
        row_max = reduce(lambda a, b: apply("maximum", a, b), (_of(x, ROW_MAX) for x in peers))
        shift = where(apply("eq", row_max, -math.inf), 0, row_max)
        sums = {x: _of(x, ROW_SUM) * apply("exp", _of(x, ROW_MAX) - shift) for x in peers}
        divisor = total = reduce(Expr.__add__, sums.values())
        if part.term.softmax.empty_rows_are_zero:
            divisor = where(apply("eq", total, 0), 1, total)
        elif may_be_zero(keys := excerpt.softmax.shape[excerpt.softmax["dim"]]):
            divisor = where(apply("eq", size_expr(keys), 0), 1, total)  # The result is then zero.
        own = {OUT: own[OUT] * (sums[part] / divisor), ROW_MAX: row_max, ROW_SUM: total}
    return substitute(part.term.result, own)


def _statistics(site: Site, part: Part, builder: Builder) -> tuple[fx.Node, fx.Node]:
    """The row maxima and sums of logits that come from no product, such as several sinks."""
    dimensions = [*((axis,) for axis in site.outer), part.keys]
    device, score = site.result.value.device, part.term.softmax.score
    logits = InGraph(builder, dimensions, device).expanded(score)
    row_max = builder.call(aten.amax.default, builder.call(aten.detach.default, logits), [-1], True)
    shift = where(apply("eq", ROW_MAX, -math.inf), 0, ROW_MAX)
    in_graph = InGraph(builder, dimensions, device, {score: logits, ROW_MAX: row_max})
    return row_max, builder.call(
        aten.sum.dim_IntList, in_graph(apply("exp", score - shift)), [-1], True
    )


def _byproduct(byproduct: Byproduct, results: Results, builder: Builder) -> fx.Node:
    dimensions = list(results.layout.rows)
    if results.weights is not None and byproduct.kind == "weights":
        x, dimensions = results.weights, [*dimensions, results.layout.j]
    elif byproduct.kind == "row_lse":
        is_empty = builder.call(aten.eq.Scalar, results.row_sum, 0)  # Its maximum is -inf.
        row_sum = builder.call(aten.masked_fill.Scalar, results.row_sum, is_empty, 1)
        log_sum = builder.call(aten.log.default, row_sum)
        x = builder.call(aten.add.Tensor, results.row_max, log_sum)
    elif byproduct.kind == "row_sum":  # The program took -inf from the -inf of an empty row.
        is_empty = builder.call(aten.eq.Scalar, results.row_sum, 0)
        x = builder.call(aten.masked_fill.Scalar, results.row_sum, is_empty, math.nan)
    else:
        x, dimensions = _maximum(results, axes_in(*byproduct.at), builder)
    if not byproduct.value.requires_grad:  # The values may still be.
        x = builder.call(aten.detach.default, x)
    return restore(builder, x, dimensions, Source(byproduct.value, byproduct.at))


def _maximum(results: Results, kept: set[Axis], builder: Builder) -> tuple[fx.Node, list[Axes]]:
    """The largest score along all axes but these, and its dimensions."""
    given = {ROW_MAX: results.row_max, ROW_SUM: results.row_sum}
    # A kernel's maximum passes over a NaN, which its sum shows. So it does after an infinity.
    is_true = apply("eq", ROW_SUM, ROW_SUM) | apply("eq", ROW_MAX, math.inf)
    rows, device = list(results.layout.rows), builder.example(results.row_max).device
    x = InGraph(builder, rows, device, given)(where(is_true, ROW_MAX, math.nan))
    axes = atoms(axis for dimension in rows for axis in dimension)
    if not (reduced := tuple(axis for axis in axes if axis not in kept)):
        return x, rows
    dimensions: list[Axes] = [(axis,) for axis in axes if axis in kept]
    x = regroup(builder, x, rows, [*dimensions, reduced])
    return builder.call(aten.amax.default, x, [-1]), dimensions

"""Writes one part of a site into the Dynamo graph, as a call of the operator."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import fx

from compile_attn._ir.expr import Expr, apply, index
from compile_attn._ir.serial import dumps
from compile_attn._ir.spec import PlanSpec, Spec
from compile_attn.patterns.arrange import arrange, converted
from compile_attn.patterns.axes import Axes, Axis, atoms, extent, memory_order
from compile_attn.patterns.binding import Arguments, Binder
from compile_attn.patterns.block_biases import key_axes_of, with_biases_as_features
from compile_attn.patterns.builder import Builder
from compile_attn.patterns.in_graph import InGraph
from compile_attn.patterns.layout import Layout, choose_layout
from compile_attn.patterns.rules import VIEWS
from compile_attn.patterns.site import Part, Site
from compile_attn.patterns.sources import Source
from compile_attn.patterns.values import Value
from compile_attn.patterns.weights import OUT

aten = torch.ops.aten

_IDLE_WIDTH = 8  # Of the values that stand in where only the row statistics are wanted.


class Results(NamedTuple):
    call: fx.Node
    layout: Layout
    out: fx.Node
    row_max: fx.Node
    row_sum: fx.Node
    weights: fx.Node | None


def call(site: Site, part: Part, builder: Builder, backend: str) -> Results:
    part = with_biases_as_features(part)
    softmax, result, layout = part.term.softmax, site.result.value, choose_layout(site, part)
    device = result.device
    binder = Binder(builder, layout, site.outer, device)
    tensors = _operands(site, part, layout, builder)
    if softmax.sink is not None:
        tensors.append(_sink(softmax.sink, layout, builder, device))
    score, weight = binder.bind(softmax.score), binder.bind(part.term.factor)
    if plan := Spec(score, weight).plan:
        tensors.append(_plan(plan, layout, builder, backend, device))
    arguments = Arguments()
    is_final = part.term.result is OUT and softmax.excerpt is None
    returned = next((x.value.dtype for x in site.byproducts if x.kind == "weights"), None)
    spec = Spec(
        arguments.number(score),
        arguments.number(weight),
        has_sink=softmax.sink is not None,
        empty_rows_are_zero=softmax.empty_rows_are_zero or softmax.excerpt is not None,
        heads_last=_wants_heads_last(site.result, layout),
        writes_twice=builder.has_backward and is_final and _leaves_the_graph(result),
        wants_statistics=builder.has_backward or bool(site.byproducts) or not is_final,
        wants_true_maxima=bool(site.byproducts) or not is_final,
        returned_weights=returned,
    )
    tensors += arguments.tensors
    tensors += [x for x in dict.fromkeys(binder.watched) if x not in arguments.tensors]
    # The sites of one joined softmax each need the statistics of all its stretches.
    listed = (builder.call_anew if part.values else builder.call)(
        torch.ops.compile_attn.attention.default,
        dumps(spec),
        backend,
        tensors,
        [builder.number(size) for size in arguments.sizes],
    )
    places = range(len(builder.example(listed)))
    nodes = [builder.call_anew(operator.getitem, listed, n) for n in places]
    weights = nodes.pop(0) if returned else None
    return Results(listed, layout, nodes[0], nodes[-2], nodes[-1], weights)


def _operands(site: Site, part: Part, layout: Layout, builder: Builder) -> list[fx.Node]:
    # The product of two 16-bit numbers is exact in float32, so an upcast before it changes nothing.
    given = {side.value.dtype for x in part.products for side in (x.query, x.key)}
    given |= {bias.value.dtype for bias in part.biases}
    dtype = part.products[0].dtype
    is_scaled = any(x.gain for x in part.products)
    if (
        dtype == torch.float32
        and not is_scaled
        and given == {site.values_dtype}
        and site.values_dtype.itemsize == 2
    ):
        dtype = site.values_dtype
    if dtype == torch.float16 and not all(_keeps_range(x.gain) for x in part.products if x.gain):
        dtype = torch.float32

    def operand(source: Source, dimensions: list[Axes], gain: Expr | None = None) -> fx.Node:
        x = arrange(builder, builder.tensor(source.value), source, dimensions, expand=True)
        if gain is None:
            return x
        factor = InGraph(builder, dimensions, source.value.device)(gain)
        return builder.call(aten.mul.Tensor, converted(builder, x, gain.dtype), factor)

    def joined(pieces: list[fx.Node]) -> fx.Node:
        pieces = [converted(builder, x, dtype) for x in pieces]
        return pieces[0] if len(pieces) == 1 else builder.call(aten.cat.default, pieces, -1)

    keys = (layout.b, layout.key_heads, layout.j)
    queries = [operand(x.query, [*layout.rows, x.features], x.gain) for x in part.products]
    codes = []
    for bias in part.biases:
        features = key_axes_of(bias, part)
        # The zeros of the code would turn an overflow into NaN.
        x = operand(bias, [*layout.rows, features])
        queries.append(builder.call(aten.clamp_min.default, x, torch.finfo(bias.value.dtype).min))
        codes.append(_one_hot(features, keys, builder, bias.value.device))
    q = joined(queries)
    k = joined([*(operand(x.key, [*keys, x.features]) for x in part.products), *codes])
    if part.values is None:
        idle = builder.call(aten.slice.Tensor, k, -1, 0, _IDLE_WIDTH)
        return [q, k, builder.call(aten.detach.default, idle)]
    return [
        q,
        k,
        converted(builder, operand(part.values, [*keys, site.features]), site.values_dtype),
    ]


def _keeps_range(gain: Expr) -> bool:
    """Whether a float16 query times `gain` can neither overflow nor lose many bits."""
    return gain.op == "const" and 2**-6 <= abs(gain.value) <= 1


def _one_hot(axes: Axes, keys: Sequence[Axes], builder: Builder, device: torch.device) -> fx.Node:
    """For each key, its place along `axes`."""
    places = (Axis(extent(axes)),)
    return InGraph(builder, [*keys, places], device).expanded(
        apply("eq", index(axes), index(places))
    )


def _sink(logit: Expr, layout: Layout, builder: Builder, device: torch.device) -> fx.Node:
    x = InGraph(builder, list(layout.dimensions.values()), device)(logit)
    return x if builder.example(x).dim() else builder.call(aten.view.default, x, [1] * 4)


def _plan(
    spec: PlanSpec, layout: Layout, builder: Builder, backend: str, device: torch.device
) -> fx.Node:
    arguments = Arguments()
    numbered = PlanSpec(arguments.number(spec.hidden), arguments.number(spec.clear))
    told_apart = spec.indices | {"i", "j"}
    return builder.call(
        torch.ops.compile_attn.tile_plan.default,
        dumps(numbered),
        backend,
        [builder.call(aten.detach.default, x) for x in arguments.tensors],
        [builder.number(size) for size in arguments.sizes],
        [extent(axes) if name in told_apart else 1 for name, axes in layout.dimensions.items()],
        device,
    )


def _wants_heads_last(result: Source, layout: Layout) -> bool:
    assert result.spans is not None
    order = atoms(x for dim in memory_order(result.value.strides) for x in result.spans[dim].axes)
    return bool(layout.h and layout.i) and order.index(layout.i[0]) < order.index(layout.h[0])


def _leaves_the_graph(value: Value) -> bool:
    """Itself, as a view, or as a copy that Inductor may turn into a view."""
    aliases = (user for user in value.users if user.name in VIEWS or user.name == "detach")
    return value.escapes or any(map(_leaves_the_graph, aliases))

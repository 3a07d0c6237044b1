"""Writes a recognised site into the Dynamo graph, as calls of the operators."""

from __future__ import annotations

import operator
from functools import reduce
from typing import NamedTuple

import torch
from torch import fx

from compile_attn._ir.expr import Expr
from compile_attn._ir.serial import dumps
from compile_attn._ir.spec import PlanSpec, Spec
from compile_attn.patterns.arrange import arrange, converted, restore
from compile_attn.patterns.axes import Axes, atoms, extent, memory_order
from compile_attn.patterns.binding import Arguments, Binder
from compile_attn.patterns.builder import Builder
from compile_attn.patterns.layout import Layout, choose_layout
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.rules import VIEWS
from compile_attn.patterns.site import Part, Site
from compile_attn.patterns.sources import Source
from compile_attn.patterns.values import Value

aten = torch.ops.aten


class _Results(NamedTuple):
    out: fx.Node
    row_max: fx.Node
    row_sum: fx.Node


def emit(site: Site, builder: Builder, backend: str) -> None:
    builder.step = site.step
    builder.has_backward = site.step.modes.grad and site.result.value.is_learned
    outs, replacements = [], []
    for part in site.parts:
        layout = choose_layout(site, part)
        results = _call(site, part, layout, builder, backend)
        rows = (layout.b, layout.h, layout.i)
        out = results.out if part.term.is_normalised else _unnormalised(results, builder)
        outs.append(restore(builder, out, (*rows, site.features), site.result))
        for statistic in site.statistics:
            x, target = (
                _statistic(statistic.kind, results, builder),
                Source(statistic.value, statistic.at),
            )
            replacements.append((statistic.value, restore(builder, x, rows, target)))
    total = reduce(lambda a, b: builder.call(aten.add.Tensor, a, b), outs)
    for value, node in (*replacements, (site.result.value, total)):
        builder.replace(value, node)


def _call(site: Site, part: Part, layout: Layout, builder: Builder, backend: str) -> _Results:
    softmax, result = part.term.softmax, site.result.value
    device = result.device
    binder = Binder(builder, layout, device)
    tensors = _operands(site, part, layout, builder)
    if softmax.sink is not None:
        tensors.append(_sink(softmax.sink, binder, builder, device))
    score, weight = binder.bind(softmax.score), binder.bind(part.term.factor)
    if plan := Spec(score, weight).plan:
        tensors.append(_plan(plan, layout, builder, backend, device))
    arguments = Arguments()
    spec = Spec(
        arguments.number(score),
        arguments.number(weight),
        has_sink=softmax.sink is not None,
        empty_rows_are_zero=softmax.empty_rows_are_zero,
        heads_last=_wants_heads_last(site.result, layout),
        writes_twice=builder.has_backward and _leaves_the_graph(result),
        wants_statistics=builder.has_backward
        or bool(site.statistics)
        or not part.term.is_normalised,
    )
    tensors += dict.fromkeys([*arguments.tensors, *binder.watched])
    results = builder.call_anew(
        torch.ops.compile_attn.attention.default,
        dumps(spec),
        backend,
        tensors,
        [builder.number(size) for size in arguments.sizes],
    )
    places = (0, 1 + spec.writes_twice, 2 + spec.writes_twice)
    return _Results(*(builder.call_anew(operator.getitem, results, n) for n in places))


def _operands(site: Site, part: Part, layout: Layout, builder: Builder) -> list[fx.Node]:
    # The product of two 16-bit numbers is exact in float32, so an upcast before it changes nothing.
    given = {side.value.dtype for x in part.products for side in (x.query, x.key)}
    dtype = part.products[0].dtype
    if dtype == torch.float32 and given == {site.values_dtype} and site.values_dtype.itemsize == 2:
        dtype = site.values_dtype

    def operand(pieces: list[tuple[Source, Axes]], rows: list[Axes], dtype: torch.dtype) -> fx.Node:
        """Each piece comes with its features, along which they are joined."""
        nodes = []
        for source, features in pieces:
            x = arrange(
                builder, builder.tensor(source.value), source, [*rows, features], expand=True
            )
            nodes.append(converted(builder, x, dtype))
        return nodes[0] if len(nodes) == 1 else builder.call(aten.cat.default, nodes, -1)

    queries, keys = [layout.b, layout.h, layout.i], [layout.b, layout.key_heads, layout.j]
    return [
        operand([(x.query, x.features) for x in part.products], queries, dtype),
        operand([(x.key, x.features) for x in part.products], keys, dtype),
        operand([(site.values, site.features)], keys, site.values_dtype),
    ]


def _sink(logit: Expr, binder: Binder, builder: Builder, device: torch.device) -> fx.Node:
    if logit.op == "const":
        return builder.call(
            aten.full.default, [1] * 4, logit.value, dtype=logit.dtype, device=device
        )
    if logit.op == "read" and logit.value.spans is not None:
        return binder.lined_up(logit.value)
    if logit.op in ("cast", "narrow") and logit.args[0].dtype.is_floating_point:
        return converted(
            builder, _sink(logit.args[0], binder, builder, device), logit.value or logit.dtype
        )
    raise Refusal(Reason.NOT_A_SOFTMAX, "the sink is scaled along with the scores")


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


def _statistic(kind: str, results: _Results, builder: Builder) -> fx.Node:
    if kind == "row_lse":
        return builder.call(
            aten.add.Tensor, results.row_max, builder.call(aten.log.default, results.row_sum)
        )
    x = results.row_max if kind == "row_max" else results.row_sum
    # Backward reads `x`, so the program gets a copy that it may overwrite.
    return builder.call(torch.ops.compile_attn.snapshot.default, x)


def _unnormalised(results: _Results, builder: Builder) -> fx.Node:
    total = builder.call(
        aten.mul.Tensor, results.row_sum, builder.call(aten.exp.default, results.row_max)
    )
    return builder.call(
        aten.mul.Tensor, results.out, builder.call(aten.unsqueeze.default, total, -1)
    )

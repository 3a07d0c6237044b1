"""Restates the formulas of a site over the leaves of a Spec."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import fx

from compile_attn._ir.expr import (
    Expr,
    cast,
    const,
    index,
    node,
    substitute,
    with_args,
)
from compile_attn._ir.ops import DRAWS, random_bits
from compile_attn._ir.spec import Slot
from compile_attn.patterns.axes import (
    Axes,
    Axis,
    atoms,
    axes_in,
    extent,
    flat_index,
    hint,
    size_expr,
)
from compile_attn.patterns.diagonals import Distance, find_distance, wants_table
from compile_attn.patterns.emission.arrange import arrange
from compile_attn.patterns.emission.builder import Builder
from compile_attn.patterns.emission.in_graph import InGraph
from compile_attn.patterns.site import Layout
from compile_attn.patterns.sources import Source
from compile_attn.patterns.values import Value

aten = torch.ops.aten


class Binder:
    """In the formulas that it returns, a slot holds a graph node until `Arguments` numbers it."""

    def __init__(self, builder: Builder, layout: Layout, outer: Axes, device: torch.device) -> None:
        self._builder, self._layout, self._outer, self._device = builder, layout, outer, device
        self._bound: dict[Expr, Expr] = {}
        self.watched: list[fx.Node] = []  # Inputs of the graph, of which the call reads views.

    def bind(self, x: Expr) -> Expr:
        if x not in self._bound:
            self._bound[x] = self._bind(x)
        return self._bound[x]

    def pooled(self, value: Value) -> fx.Node:
        """Eager's backward reads its own copy of the keys, so a cache may have changed by then."""
        is_cache = value.memory.placeholder is not None and not value.is_learned
        if self._builder.has_backward and is_cache:
            return self._builder.snapshot(value)
        return self._captured(value) if value.is_learned else self._builder.tensor(value)

    def _lined_up(self, source: Source) -> fx.Node:
        """As [batch, heads, queries, keys], with size 1 where it does not vary."""
        dimensions = list(self._layout.dimensions.values())
        x = arrange(self._builder, self._captured(source.value), source, dimensions, expand=False)
        example = self._builder.example(x)
        if example.device != self._device:  # A single number may lie on the CPU.
            return self._builder.call(aten.to.device, x, self._device, example.dtype)
        is_dense = all(
            not source.axes.isdisjoint(axes) for axes in (self._layout.i, self._layout.j)
        )
        if is_dense and source.value.op and hint(example.stride(3)) > 1:
            return self._builder.call(aten.contiguous.default, x)  # Inductor writes it so at once.
        return x

    def _captured(self, value: Value) -> fx.Node:
        """Backward reads masks and biases again, which eager need not do.

        The caller may reuse their memory by then. A small one is copied. For the others the call
        also takes the input itself, since autograd notices changes to that but not to its views.
        """
        builder, layout = self._builder, self._layout
        if builder.has_backward and not value.is_synthetic:
            longest = max(hint(extent(layout.i)), hint(extent(layout.j)))
            if not value.is_learned and value.numel <= hint(extent(layout.b + layout.h)) * longest:
                return builder.snapshot(value)
            given = value.memory.placeholder
            if given is not None and not value.is_overwritten:
                example = builder.example(given)
                if (example.dtype, example.device) == (value.dtype, self._device):
                    self.watched.append(given)
        return builder.tensor(value)

    def _bind(self, x: Expr) -> Expr:
        if wants_table(x) and (distance := find_distance(x, self._layout.j)):
            return self._by_distance(x, distance)
        match x.op:
            case "index":
                return self._index(atoms(x.value))
            case "read":
                return self._read(x)
            case "table":
                return self._table(x)
            case "cast" if x.args[0].op == "scalar":
                return self._scalar(x.args[0].value, x.dtype)
            case "scalar":
                return self._scalar(x.value, x.dtype)
            case "random":
                return self._random(x.value)
        return with_args(x, *map(self.bind, x.args))

    def _read(self, x: Expr) -> Expr:
        source: Source = x.value
        if self._layout.lines_up(source) or (source.learned and self._is_worth_expanding(source)):
            used = (
                name
                for name, axes in self._layout.dimensions.items()
                if not source.axes.isdisjoint(axes)
            )
            return node(
                "read", x.dtype, map(index, used), Slot(self._lined_up(source), source.learned)
            )
        slot = Slot(self._captured(source.value), source.learned)
        return node("gather", x.dtype, map(self.bind, x.args), slot)

    def _is_worth_expanding(self, source: Source) -> bool:
        """A gathered tensor has a slower gradient, but needs no copy of queries by keys."""
        sides = (self._layout.i, self._layout.j)
        is_dense = not any(source.axes.isdisjoint(axes) for axes in sides)
        grows_dense = is_dense and not all(source.axes.issuperset(axes) for axes in sides)
        is_allowed = not grows_dense or torch.are_deterministic_algorithms_enabled()
        return source.spans is not None and is_allowed

    def _by_distance(self, x: Expr, distance: Distance) -> Expr:
        keys, queries = (atoms(leaf.value) for leaf in distance)
        others = [(axis,) for axis in self._outer + self._layout.j if axis in axes_in(x)]
        others = [axes for axes in others if axes[0] not in keys + queries]
        distances = (Axis(extent(keys) + extent(queries) - 1),)
        last_query = size_expr(extent(queries) - 1)
        formula = substitute(x, {distance.key: index(distances), distance.query: last_query})
        table = InGraph(self._builder, [*others, distances], self._device).expanded(formula)
        place = [*map(index, others), (last_query - distance.query) + distance.key]
        slot = Slot(table, x.op == "read" and x.value.learned)
        return node("gather", x.dtype, map(self.bind, place), slot)

    def _table(self, x: Expr) -> Expr:
        dimensions, varying = self._layout.dimensions, axes_in(x)
        tensor = InGraph(self._builder, list(dimensions.values()), self._device).table(x.value)
        used = [name for name, axes in dimensions.items() if not varying.isdisjoint(axes)]
        if (column := self.bind(x.args[0])) is index("j"):
            return node("read", x.dtype, map(index, used), Slot(tensor))
        row = (index(name) if name in used else const(0, torch.int64) for name in "bhi")
        return node("gather", x.dtype, [*row, column], Slot(tensor))

    def _index(self, axes: Axes) -> Expr:
        return flat_index((x, extent(run)) for run, x in self._runs(axes))

    def _runs(self, axes: Axes) -> Iterator[tuple[Axes, Expr]]:
        """`axes` in runs that are neighbours in a dimension of the layout, with their index."""
        while axes:
            name, whole = next(x for x in self._layout.dimensions.items() if axes[0] in x[1])
            first = whole.index(axes[0])
            length = max(n for n in range(1, len(axes) + 1) if axes[:n] == whole[first : first + n])
            run, axes = axes[:length], axes[length:]
            x = index(name) // size_expr(extent(whole[first + length :]))
            yield run, x % size_expr(extent(run)) if first else x

    def _scalar(self, symbol: Any, dtype: torch.dtype) -> Expr:
        """A Python float that may change from call to call. As a tensor, it needs no guard."""
        stored = dtype if dtype.is_floating_point else torch.float64
        one = self._builder.call(aten.ones.default, [1] * 4, dtype=stored, device=self._device)
        tensor = self._builder.call(aten.mul.Tensor, one, self._builder.number(symbol))
        return cast(node("read", stored, value=Slot(tensor)), dtype)

    def _random(self, dropout: Hashable) -> Expr:
        def draw() -> fx.Node:
            return self._builder.call_anew(
                aten.randint.default, DRAWS, [1] * 4, device=self._device
            )

        seed = node("read", torch.int64, value=Slot(self._builder.shared(("seed", dropout), draw)))
        return random_bits(seed, self._index(self._outer))  # The same in every layout.

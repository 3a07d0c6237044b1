"""Restates the formulas of a site over the leaves of a Spec."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from compile_attn._ir.expr import (
    COMPARISONS,
    Expr,
    cast,
    const,
    index,
    node,
    with_args,
)
from compile_attn._ir.ops import DRAWS, random_bits
from compile_attn._ir.spec import Slot
from compile_attn.patterns.axes import (
    Axes,
    atoms,
    axes_in,
    extent,
    flat_index,
    hint,
    size_expr,
)
from compile_attn.patterns.describe import is_saved_by_a_library_kernel
from compile_attn.patterns.diagonals import Distance, by_distance, find_distance, wants_table
from compile_attn.patterns.emission.arrange import arrange, converted
from compile_attn.patterns.emission.bits import kept_as_bits
from compile_attn.patterns.emission.builder import Builder
from compile_attn.patterns.emission.in_graph import InGraph
from compile_attn.patterns.site import Layout
from compile_attn.patterns.sources import Source
from compile_attn.patterns.values import Value

aten = torch.ops.aten


class Binder:
    """Rewrites formulas from named axes to b, h, i and j, and adds the nodes that they read.

    In its results a slot holds a graph node, until `Arguments` numbers it.
    """

    def __init__(self, builder: Builder, layout: Layout, outer: Axes, device: torch.device) -> None:
        self._builder, self._layout, self._outer, self._device = builder, layout, outer, device
        self._bound: dict[Expr, Expr] = {}
        self.watched: list[fx.Node] = []  # Inputs of the graph, of which the call reads views.

    def bind(self, x: Expr) -> Expr:
        if x not in self._bound:
            self._bound[x] = self._bind(x)
        return self._bound[x]

    def watch(self, value: Value, dtype: torch.dtype) -> None:
        """Take the input that `value` views too: autograd notices changes to that, not to views.

        In another type than the `dtype` that backward reads, it would only be kept alive.
        """
        given = value.memory.placeholder
        if given is not None and not value.is_overwritten:
            example = self._builder.example(given)
            if (example.dtype, example.device) == (dtype, self._device):
                self.watched.append(given)

    def _lined_up(self, source: Source, tensor: fx.Node) -> fx.Node:
        """The tensor as [batch, heads, queries, keys], with size 1 where it does not vary."""
        dimensions = list(self._layout.dimensions.values())
        x = arrange(self._builder, tensor, source, dimensions, expand=False)
        example = self._builder.example(x)
        if example.device != self._device:  # A single number may lie on the CPU.
            return self._builder.call(aten.to.device, x, self._device, example.dtype)
        if self._is_dense(source) and source.value.op and hint(example.stride(3)) > 1:
            return self._builder.call(aten.contiguous.default, x)  # Inductor writes it so at once.
        return x

    def _is_dense(self, source: Source) -> bool:
        return not any(source.axes.isdisjoint(axes) for axes in (self._layout.i, self._layout.j))

    def _captured(self, value: Value) -> fx.Node:
        """The node for a mask or bias: a copy, if it might change before backward.

        Our backward reads it again, which eager's need not do.
        """
        builder, layout = self._builder, self._layout
        # SDPA may not save a mask that requires a gradient.
        is_saved = is_saved_by_a_library_kernel(value) and not value.requires_grad
        if builder.may_change(value) and not is_saved:
            return builder.snapshot(value)
        if builder.has_backward and not value.is_synthetic:
            longest = max(hint(extent(layout.i)), hint(extent(layout.j)))
            if (
                not value.requires_grad
                and value.numel <= hint(extent(layout.b + layout.h)) * longest
            ):
                return builder.snapshot(value)  # Inductor might compute it anew, from the inputs.
            self.watch(value, value.dtype)
        return builder.tensor(value)

    def _lone_dense_read(self, x: Expr) -> Expr | None:
        """The leaf of a dense tensor that has to be copied, if `x` is a condition on it alone."""
        leaves = [part for part in (x.args if x.op in COMPARISONS else [x]) if part.op != "const"]
        if x.dtype != torch.bool or [part.op for part in leaves] != ["read"]:
            return None
        source = leaves[0].value
        is_plain = source.value.distributed is None and self._is_dense(source)
        return leaves[0] if is_plain and self._builder.may_change(source.value) else None

    def _as_bits(self, condition: Expr, read: Expr) -> Expr:
        """A read of the condition's result, which backward keeps as one bit for each pair."""
        builder, source = self._builder, replace(read.value, requires_grad=False)

        def keep(x: fx.Node) -> fx.Node:
            given = {read: converted(builder, x, read.dtype)}
            return kept_as_bits(builder, InGraph(builder, [], self._device, given)(condition))

        mask = node("read", torch.bool, read.args, source)
        return self._read(mask, builder.mapped(keep, source.value))

    def _bind(self, x: Expr) -> Expr:
        if wants_table(x) and (distance := find_distance(x, self._layout.j)):
            return self._by_distance(x, distance)
        if read := self._lone_dense_read(x):
            return self._as_bits(x, read)
        match x.op:
            case "index":
                return self._index(atoms(x.value))
            case "read":
                return self._read(x, self._captured(x.value.value))
            case "table":
                return self._table(x)
            case "cast" if x.args[0].op == "scalar":
                return self._scalar(x.args[0].value, x.dtype)
            case "scalar":
                return self._scalar(x.value, x.dtype)
            case "random":
                return self._random(x.value)
        return with_args(x, *map(self.bind, x.args))

    def _read(self, x: Expr, tensor: fx.Node) -> Expr:
        """A `read` leaf if the tensor lines up with the layout, and else a `gather`."""
        source: Source = x.value
        if self._layout.lines_up(source) or (
            source.requires_grad and self._is_worth_expanding(source)
        ):
            used = (
                name
                for name, axes in self._layout.dimensions.items()
                if not source.axes.isdisjoint(axes)
            )
            return node(
                "read",
                x.dtype,
                map(index, used),
                Slot(self._lined_up(source, tensor), source.requires_grad),
            )
        return node("gather", x.dtype, map(self.bind, x.args), Slot(tensor, source.requires_grad))

    def _is_worth_expanding(self, source: Source) -> bool:
        """Whether to expand a tensor that requires a gradient, which a gather would slow down.

        An expansion to [queries, keys] is allowed only for the sake of determinism.
        """
        sides = (self._layout.i, self._layout.j)
        grows_dense = self._is_dense(source) and not all(
            source.axes.issuperset(axes) for axes in sides
        )
        is_allowed = not grows_dense or torch.are_deterministic_algorithms_enabled()
        return source.spans is not None and is_allowed

    def _by_distance(self, x: Expr, distance: Distance) -> Expr:
        formula, dimensions, place = by_distance(x, distance, self._outer + self._layout.j)
        table = InGraph(self._builder, dimensions, self._device).expanded(formula)
        slot = Slot(table, x.op == "read" and x.value.requires_grad)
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
        """A Python float that may change from call to call, read from a tensor with no guard."""
        stored = dtype if dtype.is_floating_point else torch.float64
        one = self._builder.call(aten.ones.default, [1] * 4, dtype=stored, device=self._device)
        tensor = self._builder.call(aten.mul.Tensor, one, self._builder.number(symbol))
        return cast(node("read", stored, value=Slot(tensor)), dtype)

    def _random(self, dropout: Hashable) -> Expr:
        """The random bits of a dropout, from a seed that the graph draws."""

        def draw() -> fx.Node:
            return self._builder.call_anew(
                aten.randint.default, DRAWS, [1] * 4, device=self._device
            )

        seed = node("read", torch.int64, value=Slot(self._builder.shared(("seed", dropout), draw)))
        return random_bits(seed, self._index(self._outer))  # The same in every layout.

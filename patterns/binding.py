"""Restates the formulas of a site over the leaves of a Spec, and collects what those refer to."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from typing import Any

import torch
from torch import fx

from compile_attn._ir.expr import LOADS, Expr, apply, cast, const, index, node, walk, with_args
from compile_attn._ir.spec import Slot
from compile_attn.patterns.arrange import arrange
from compile_attn.patterns.axes import Axes, extent, hint, size_expr
from compile_attn.patterns.builder import Builder
from compile_attn.patterns.layout import Layout
from compile_attn.patterns.sources import Source
from compile_attn.patterns.values import Value

aten = torch.ops.aten


class Arguments:
    """Numbers the tensors and sizes that formulas use, in the order of their first use."""

    def __init__(self) -> None:
        self.tensors: list[fx.Node] = []
        self.sizes: list[Any] = []  # As sympy expressions.

    def number(self, formula: Expr) -> Expr:
        done: dict[Expr, Expr] = {}
        for x in walk(formula):
            args = [done[arg] for arg in x.args]
            if x.op in LOADS:
                slot = Slot(_place_in(self.tensors, x.value.number), x.value.learned)
                done[x] = node(x.op, x.dtype, args, slot)
            elif x.op == "size":
                done[x] = node("size", x.dtype, value=_place_in(self.sizes, x.value))
            else:
                done[x] = with_args(x, *args)
        return done[formula]


def _place_in(known: list[Any], item: Any) -> int:
    if item not in known:
        known.append(item)
    return known.index(item)


class Binder:
    """In the formulas that it returns, a slot holds a graph node until `Arguments` numbers it."""

    def __init__(self, builder: Builder, layout: Layout, device: torch.device) -> None:
        self._builder, self._layout, self._device = builder, layout, device
        self._bound: dict[Expr, Expr] = {}
        self.watched: list[fx.Node] = []  # Inputs of the graph, of which the call reads views.

    def bind(self, x: Expr) -> Expr:
        if x not in self._bound:
            self._bound[x] = self._bind(x)
        return self._bound[x]

    def lined_up(self, source: Source) -> fx.Node:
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
        match x.op:
            case "index":
                return self._index(x.value)
            case "read":
                return self._read(x)
            case "cast" if x.args[0].op == "scalar":
                return self._scalar(x.args[0].value, x.dtype)
            case "scalar":
                return self._scalar(x.value, x.dtype)
            case "random":
                return self._random(x.value)
        return with_args(x, *map(self.bind, x.args))

    def _read(self, x: Expr) -> Expr:
        source: Source = x.value
        if self._layout.lines_up(source) or (source.learned and self._builder.step.modes.grad):
            used = (
                name
                for name, axes in self._layout.dimensions.items()
                if not source.axes.isdisjoint(axes)
            )
            return node(
                "read", x.dtype, map(index, used), Slot(self.lined_up(source), source.learned)
            )
        slot = Slot(self._captured(source.value), source.learned)
        return node("gather", x.dtype, map(self.bind, x.args), slot)

    def _index(self, axes: Axes) -> Expr:
        def count_on(outer: Expr, run: tuple[Axes, Expr]) -> Expr:
            return run[1] if outer.equals(0) else outer * size_expr(extent(run[0])) + run[1]

        return reduce(count_on, self._runs(axes), const(0, torch.int64))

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

    def _random(self, dropout: Value) -> Expr:
        """31 bits for each pair. Only the last of the hashes is computed for every pair."""

        def draw() -> fx.Node:
            return self._builder.call_anew(
                aten.randint.default, 2**31, [1] * 4, device=self._device
            )

        seed = node("read", torch.int64, value=Slot(self._builder.shared(("seed", dropout), draw)))
        row = reduce(lambda hashed, axis: apply("mix", hashed, index(axis)), "bhi", seed)
        return apply("mix", row, apply("mix", apply("mix", seed, 0x3C6EF372), index("j")))

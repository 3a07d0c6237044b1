"""Computes a formula with ordinary graph nodes, for what is no larger than a table or a result."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from compile_attn._ir.expr import Expr
from compile_attn._ir.ops import OPS
from compile_attn.patterns.axes import Axes, atoms, axes_in, extent, index_expr
from compile_attn.patterns.emission.arrange import arrange, converted, regroup
from compile_attn.patterns.emission.builder import Builder
from compile_attn.patterns.lookups.tables import Table

aten = torch.ops.aten


class InGraph:
    """Turns formulas into graph nodes whose results broadcast to `dimensions`.

    `given` holds the nodes for leaves that only the caller knows.
    """

    def __init__(
        self,
        builder: Builder,
        dimensions: Sequence[Axes],
        device: torch.device,
        given: dict[Expr, fx.Node] | None = None,
    ) -> None:
        self._builder, self._dimensions, self._device = builder, dimensions, device
        self._nodes = dict(given or {})

    def __call__(self, x: Expr) -> fx.Node:
        if x not in self._nodes:
            self._nodes[x] = self._compute(x)
        return self._nodes[x]

    def expanded(self, x: Expr) -> fx.Node:
        shape = [extent(axes) for axes in self._dimensions]
        return self._builder.call(aten.expand.default, self(x), shape)

    def table(self, table: Table) -> fx.Node:
        """The tensor of a `Table`, whose columns take the place of the last dimension."""
        builder, rows, varying = self._builder, self._dimensions[:-1], axes_in(table.formula)
        x = InGraph(builder, [*rows, table.columns], self._device)(table.formula)
        shape = [1 if varying.isdisjoint(atoms(axes)) else extent(axes) for axes in rows]
        x = builder.call(aten.expand.default, x, [*shape, extent(table.columns)])
        x = builder.call(aten.contiguous.default, converted(builder, x, torch.int32))
        if table.is_sorted:
            return builder.call(operator.getitem, builder.call(aten.sort.default, x), 0)
        return x

    def _compute(self, x: Expr) -> fx.Node:
        builder = self._builder
        match x.op:
            case "const":
                return self._number(x.value, x.dtype)
            case "size" | "scalar":  # As a factor, a symbol needs no guard.
                one = self._number(1, x.dtype)
                return builder.call(aten.mul.Tensor, one, builder.number(x.value))
            case "index":
                return self._index(atoms(x.value))
            case "read":
                return self._read(x)
            case "table":
                columns = builder.call(aten.reshape.default, self(x.args[0]), [-1])
                picked = builder.call(aten.index_select.default, self.table(x.value), -1, columns)
                return converted(builder, picked, x.dtype)
            case "any_key":  # The keys stand where the caller has the features.
                by_key = InGraph(builder, [*self._dimensions[:-1], x.value], self._device)
                return builder.call(aten.any.dim, by_key(x.args[0]), -1, True)
            case "cast":
                return converted(builder, self(x.args[0]), x.dtype)
            case "narrow":
                return converted(builder, converted(builder, self(x.args[0]), x.value), x.dtype)
            case "detach":
                return builder.call(aten.detach.default, self(x.args[0]))
            case "clamp_min" | "clamp_max" if x.args[1].op == "const":  # Ties may differ.
                return builder.call(getattr(aten, x.op).default, self(x.args[0]), x.args[1].value)
            case "clamp_min" | "clamp_max":
                return builder.call(getattr(aten, x.op).Tensor, *map(self, x.args))
            case "div" | "pow" if x.args[1].op == "const":  # A number may take another path.
                op = aten.div.Tensor if x.op == "div" else aten.pow.Tensor_Scalar
                return builder.call(op, self(x.args[0]), x.args[1].value)
        return builder.call(_on_tensors(OPS[x.op].value), *map(self, x.args))

    def _number(self, number: float, dtype: torch.dtype) -> fx.Node:
        return self._builder.call(aten.full.default, [], number, dtype=dtype, device=self._device)

    def _index(self, axes: Axes) -> fx.Node:
        builder = self._builder
        counted = builder.call(aten.arange.default, extent(axes), device=self._device)
        return regroup(builder, counted, [axes], self._dimensions)

    def _read(self, x: Expr) -> fx.Node:
        builder, source = self._builder, x.value
        # The result may be a view, or be computed anew in backward. Eager saves its indices too.
        held = builder.kept if x.dtype.is_floating_point else builder.tensor
        tensor = converted(builder, held(source.value), x.dtype)
        if builder.example(tensor).device != self._device:  # A single number may lie on the CPU.
            tensor = builder.call(aten.to.device, tensor, self._device, x.dtype)
        if source.spans is not None and x.args == tuple(map(index_expr, source.at)):
            return arrange(builder, tensor, source, self._dimensions, expand=False)
        return builder.call(aten.index.Tensor, tensor, list(map(self, x.args)))


def _on_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    """The ATen operator behind a function, since an exported graph may hold nothing else."""
    packet = getattr(aten, function.__name__, None)
    overloads = (getattr(packet, x, None) for x in ("Tensor", "Tensor_Tensor", "self", "default"))
    return next(filter(None, overloads), function)

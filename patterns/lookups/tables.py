"""Integers that the graph works out once for each query and chosen key, to spare the kernel."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from compile_attn._ir.expr import LOADS, Expr, index, node, walk
from compile_attn.patterns.axes import Axes, atoms, axes_in


@dataclass(frozen=True, eq=False)
class Table:
    formula: Expr
    columns: Axes
    is_sorted: bool = False  # Along the columns.

    def at(self, column: Expr) -> Expr:
        """The leaf that reads it. `column` is in range, and the same for all rows."""
        rows = (axis for axis in axes_in(self.formula) if axis not in atoms(self.columns))
        return node("table", torch.int64, [column, *(index((axis,)) for axis in rows)], self)


def count_loads(x: Expr) -> int:
    return sum(part.op in (*LOADS, "table") for part in walk(x))


def tabulated(x: Expr, keys: Axes) -> Expr:
    return Table(x, keys).at(index(keys))

"""Tables of slots that the graph precomputes for each query and key, to spare the kernel."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from compile_attn._ir.expr import LOADS, Expr, const, index, node, walk, where
from compile_attn.patterns.axes import Axes, atoms, axes_in
from compile_attn.patterns.lookups.scores import all_of, strict_conditions, unmasked
from compile_attn.patterns.rules.pieces import pieced
from compile_attn.patterns.site import Layout


@dataclass(frozen=True, eq=False)
class Table:
    """An integer formula that the graph evaluates into a tensor."""

    formula: Expr
    columns: Axes
    is_sorted: bool = False  # Along the columns.

    def at(self, column: Expr) -> Expr:
        """The leaf that reads the table. `column` is in range, and the same for all rows."""
        rows = (axis for axis in axes_in(self.formula) if axis not in atoms(self.columns))
        return node("table", torch.int64, [column, *(index((axis,)) for axis in rows)], self)


def count_loads(x: Expr) -> int:
    return sum(part.op in (*LOADS, "table") for part in walk(x))


def with_one_load(x: Expr, keys: Axes) -> Expr:
    """`x`, as a table if it takes several loads: the kernel evaluates it for every key."""
    return Table(x, keys).at(index(keys)) if count_loads(x) > 1 else x


def masked_by_slot(slot: Expr, score: Expr, layout: Layout) -> tuple[Expr, Expr]:
    """The slot and the score, where one table serves both: a masked key has the slot -1."""
    kept = [x for x in strict_conditions(score) if axes_in(x).isdisjoint(atoms(layout.h))]
    keep = all_of(kept)
    if count_loads(masked := where(keep, slot, -1)):
        slot = Table(masked, layout.j).at(index(layout.j))
        keep = ~(slot < 0)
    if kept:  # A masked key may now be zeros, where the score need have no finite derivative.
        score = pieced(keep, unmasked(score, kept), const(-math.inf, score.dtype))
    return slot, score

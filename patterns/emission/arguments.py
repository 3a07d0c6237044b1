"""Collects the tensors and sizes that the formulas of a call refer to."""

from __future__ import annotations

from typing import Any

from torch import fx

from compile_attn._ir.expr import LOADS, Expr, node, walk, with_args
from compile_attn._ir.spec import Slot


class Arguments:
    """Numbers the tensors and sizes that formulas use, in the order of their first use."""

    def __init__(self) -> None:
        self.tensors: list[fx.Node] = []
        self.sizes: list[Any] = []  # As sympy expressions.
        self._slots: list[fx.Node | Expr] = []

    def number(self, formula: Expr) -> Expr:
        """The formula with a place in `tensors` or `sizes` for each graph node or symbol."""
        done: dict[Expr, Expr] = {}
        for x in walk(formula):
            args = [done[arg] for arg in x.args]
            if x.op in LOADS:
                number = _place_in(self._slots, x if x.value.requires_grad else x.value.number)
                self.tensors[number : number + 1] = [x.value.number]
                done[x] = node(x.op, x.dtype, args, Slot(number, x.value.requires_grad))
            elif x.op == "size":
                done[x] = node("size", x.dtype, value=_place_in(self.sizes, x.value))
            else:
                done[x] = with_args(x, *args)
        return done[formula]


def _place_in(known: list[Any], item: Any) -> int:
    if item not in known:
        known.append(item)
    return known.index(item)

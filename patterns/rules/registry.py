"""The table of rules, by the name of the ATen operator."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from compile_attn._ir.expr import Expr
from compile_attn.patterns.axes import At
from compile_attn.patterns.values import Value

if TYPE_CHECKING:
    from compile_attn.patterns.describe import Describer

Rule = Callable[["Describer", Value, At], Expr]
RULES: dict[str, Rule] = {}

_Entry = TypeVar("_Entry")


def entry_for(table: dict[str, _Entry], *operators: str) -> Callable[[_Entry], _Entry]:
    """A decorator that enters a function in `table` under each of these names."""

    def register(entry: _Entry) -> _Entry:
        table.update(dict.fromkeys(operators, entry))
        return entry

    return register


def rule(*operators: str) -> Callable[[Rule], Rule]:
    """A decorator that makes a function the rule for these operators."""
    return entry_for(RULES, *operators)

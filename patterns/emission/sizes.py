"""Finds the nodes of a graph that have its symbolic sizes."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from compile_attn._torch.fakes import is_plain_fake, symbol_of
from compile_attn._torch.nodes import example_of, makes_new_symbols
from compile_attn.patterns.values import Step, Trace


class Holder(NamedTuple):
    """A size, and the earliest step that has it: as a number, or as a dimension of a tensor."""

    value: Any
    step: Step
    dim: int | None = None


class Sizes:
    def __init__(self, trace: Trace) -> None:
        self._known: dict[Any, Holder] = {}
        for step in reversed(trace.steps):
            example = example_of(step.node)
            if isinstance(example, torch.SymInt | torch.SymFloat):
                self._known[symbol_of(example)] = Holder(example, step)
            elif is_plain_fake(example) and (
                step.node.op == "placeholder" or makes_new_symbols(step.node)
            ):
                for dim, size in enumerate(example.shape):
                    self._known[symbol_of(size)] = Holder(size, step, dim)

    def find(self, symbol: Any, before: Step) -> tuple[Holder, int] | None:
        """A size that is a multiple of this sympy expression, and the factor.

        A guard may restate a size at any time: DTensor's turn `s0` into `3 * s1`.
        """
        if (known := self._known.get(symbol)) and known.step.time < before.time:
            return known, 1
        for size in self._known.values() if symbol.is_Symbol else ():
            factor = symbol_of(size.value) / symbol
            if factor.is_Integer and factor and size.step.time < before.time:
                return size, int(factor)
        return None

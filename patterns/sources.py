"""The tensors that a fused call reads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from compile_attn._ir.expr import Expr, walk
from compile_attn.patterns.axes import At, Axes, Axis, Span, axes_in, hint
from compile_attn.patterns.values import Value


@dataclass(frozen=True, eq=False)
class Source:
    """A value, and the place at which the site reads it."""

    value: Value
    at: At
    requires_grad: bool = False  # As for the `Slot` that it becomes.
    is_copied: bool = False  # Whether the program multiplies a copy of it that it has made.
    is_saved: bool = False  # Whether eager's backward reads this operand's own memory.

    @property
    def axes(self) -> set[Axis]:
        return axes_in(*self.at)

    @property
    def spans(self) -> tuple[Span, ...] | None:
        """The place as spans, if views alone can line the tensor up with the site's axes."""
        spans = tuple(x for x in self.at if isinstance(x, Span))
        each_axis_once = sum(len(span.atoms) for span in spans) == len(self.axes)
        return spans if len(spans) == len(self.at) and each_axis_once else None

    def strides(self) -> Iterator[tuple[Axis, int]]:
        """Each axis with its stride in the call being compiled. Only for choices of speed."""
        for span, stride in zip(self.spans or (), map(hint, self.value.strides), strict=False):
            for axis in reversed(span.atoms):
                yield axis, stride
                stride *= hint(axis.size)

    def merges(self, axes: Axes) -> bool:
        """Whether, with those strides, a view can make one dimension of these axes."""
        strides = dict.fromkeys(axes, 0) | dict(self.strides())
        return all(strides[a] == strides[b] * hint(b.size) for a, b in pairwise(axes))


def sources_in(*formulas: Expr) -> list[Source]:
    return [x.value for x in walk(*formulas) if x.op == "read"]

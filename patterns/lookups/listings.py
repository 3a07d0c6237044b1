"""Describes a mask that was filled in at given indices as a list of keys for each row."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from compile_attn._ir.expr import Expr, narrow, node, walk, where
from compile_attn._torch.fakes import may_be_zero
from compile_attn.patterns.axes import (
    At,
    Axes,
    Position,
    Span,
    agree,
    index_expr,
    lies_within,
    size_expr,
    with_position,
)
from compile_attn.patterns.describe import Describer
from compile_attn.patterns.limits import MAX_INLINED
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.rules.indexing import Seam, first_stretch, pieces_of
from compile_attn.patterns.values import Size, Value

_INTEGERS = (torch.int32, torch.int64)


@dataclass(frozen=True, eq=False)
class Listing:
    """What a `listed` leaf stands for: a row's list of keys. The leaf holds for those on it."""

    key: Expr  # It may be out of range, and may repeat.
    columns: Axes


def is_filled_by_indices(value: Value) -> bool:
    if value.name == "index_put":
        indices = (x for x in value["indices"] if x is not None)
        return not value["accumulate"] and all(x.dtype in _INTEGERS for x in indices)
    return value.name == "scatter" and not value.arguments.get("reduce")


@dataclass
class Lister(Describer):
    """A describer that sees through masks which are scattered from indices.

    It also reads masks that are joined along the keys one stretch at a time.
    """

    masks: set[Value] = field(default_factory=set)  # What derives from such a fill or join.

    def _describe(self, value: Value, at: At) -> Expr:
        if value in self.masks and not self.is_scored(value) and self.varies_with_key(at):
            with suppress(Refusal):
                if len(walk(x := self._mask(value, at))) <= MAX_INLINED:
                    return x
        return super()._describe(value, at)

    def _mask(self, value: Value, at: At) -> Expr:
        if value.name == "cat" and self.is_along_keys(position := at[value["dim"]]):
            pieces = ((start, x.shape[value["dim"]]) for x, start in pieces_of(value))
            if not any(lies_within(position, *piece) for piece in pieces):
                raise Seam(first_stretch(value, position))
        if not is_filled_by_indices(value):
            return self._by_rule(value, at)
        dims = [dim for dim, x in enumerate(at) if self.varies_with_key((x,))]
        position = at[dims[0]]
        if len(dims) > 1 or not self.is_along_keys(position) or self.has_gradient(value):
            raise Refusal(Reason.UNKNOWN_STEP, value.name)
        listed_by = self._scattered if value.name == "scatter" else self._put
        place, columns = listed_by(value, at, dims[0])
        listing = Listing(place - size_expr(position.offset), columns)
        is_listed = node("listed", torch.bool, map(index_expr, at), listing)
        return where(is_listed, self._fill(value), self.element(value.source, at))

    def _scattered(self, value: Value, at: At, dim: int) -> tuple[Expr, Axes]:
        """The listed key and the list's axes, for `x.scatter(dim, indices, number)`."""
        indices = value["index"]
        others = (n for n in range(len(at)) if n != dim)
        if value["dim"] % len(at) != dim or may_be_zero(indices.shape[dim]):
            raise Refusal(Reason.UNKNOWN_STEP, value.name)
        if not all(agree(indices.shape[n], value.shape[n]) for n in others):
            raise Refusal(Reason.UNKNOWN_STEP, "a scatter into some of the rows")
        columns = Span.over(indices.shape[dim])
        return self.operand(indices, with_position(at, dim, columns), torch.int64), columns.axes

    def _put(self, value: Value, at: At, dim: int) -> tuple[Expr, Axes]:
        """The same for `x[arange(rows)[:, None], indices] = number`."""
        indices = {n: x for n, x in enumerate(value["indices"]) if x is not None}
        if dim not in indices or any(map(may_be_zero, indices[dim].shape)):
            raise Refusal(Reason.UNKNOWN_STEP, value.name)
        shape = torch.broadcast_shapes(*(x.shape for x in indices.values()))
        spans = tuple(map(Span.over, shape))
        rows: dict[Span, Position] = {}
        for n in indices.keys() - {dim}:
            x = self.operand(indices[n], spans, torch.int64)
            if not (x.equals(0) and agree(value.shape[n], 1)):
                rows[_counted_by(x, value.shape[n], [s for s in spans if s not in rows])] = at[n]
        x = self.operand(indices[dim], tuple(rows.get(s, s) for s in spans), torch.int64)
        columns = tuple(axis for span in spans if span not in rows for axis in span.axes)
        return where(x < 0, x + size_expr(value.shape[dim]), x), columns

    def _fill(self, value: Value) -> Expr:
        given: Any = next(value[x] for x in ("value", "src", "values") if x in value.arguments)
        anywhere = tuple(map(Span.over, given.shape)) if isinstance(given, Value) else ()
        x = narrow(self.operand(given, anywhere, value.dtype), value.dtype)
        if x.op != "const":
            raise Refusal(Reason.UNKNOWN_STEP, "a fill that varies")
        return x


def _counted_by(x: Expr, size: Size, spans: list[Span]) -> Span:
    """The span that `x` is the index of. It must pass over all `size` places."""
    for span in spans:
        if x is index_expr(span) and span.covers(size):
            return span
    raise Refusal(Reason.UNKNOWN_STEP, "assignment by indices")

"""Operators that choose elements by their indices."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from compile_attn._ir.expr import Expr, apply, narrow, where
from compile_attn.patterns.axes import At, Position, Span, extent, index_expr, same, size_expr
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.rules.registry import rule
from compile_attn.patterns.rules.views import replaced, shifted
from compile_attn.patterns.values import Size, Value

if TYPE_CHECKING:
    from compile_attn.patterns.describe import Describer


@rule("tril", "triu")
def _triangle(describer: Describer, value: Value, at: At) -> Expr:
    column, edge = index_expr(at[-1]), index_expr(at[-2]) + size_expr(value["diagonal"])
    kept = column <= edge if value.name == "tril" else column >= edge
    return where(kept, describer.element(value.source, at), 0)


@rule("cat")
def _concatenate(describer: Describer, value: Value, at: At) -> Expr:
    dim, position = value["dim"], at[value["dim"]]
    pieces: list[tuple[Value, Size]] = []
    start: Size = 0
    for piece in value["tensors"]:
        if not any(same(size, 0) for size in piece.shape):
            pieces.append((piece, start))
            start += piece.shape[dim]
    for piece, start in pieces:
        if _lies_within(position, start, piece.shape[dim]):
            return describer.operand(
                piece, replaced(at, dim, shifted(position, -start)), value.dtype
            )
    found = None
    for piece, start in reversed(pieces):
        own = _clamped(index_expr(shifted(position, -start)), piece.shape[dim])
        x = describer.operand(piece, replaced(at, dim, own), value.dtype)
        is_here = index_expr(position) < size_expr(start + piece.shape[dim])
        found = x if found is None else where(is_here, x, found)
    assert found is not None
    return found


@rule("constant_pad_nd")
def _pad(describer: Describer, value: Value, at: At) -> Expr:
    fill = narrow(describer.operand(value["value"], at, value.dtype), value.dtype)
    conditions = []
    for n, before in enumerate(value["pad"][::2]):
        position, size = shifted(at[-1 - n], -before), value.source.shape[-1 - n]
        if _lies_within(position, -before, before) or _lies_within(
            position, size, value.shape[-1 - n]
        ):
            return fill
        if not _lies_within(position, 0, size):
            own = index_expr(position)
            conditions.append((own >= 0) & (own < size_expr(size)))
            position = _clamped(own, size)
        at = replaced(at, -1 - n, position)
    x = describer.element(value.source, at)
    for is_inside in conditions:
        x = where(is_inside, x, fill)
    return x


@rule("index")
def _index(describer: Describer, value: Value, at: At) -> Expr:
    indices = {dim: x for dim, x in enumerate(value["indices"]) if x is not None}
    if any(x.dtype not in (torch.int32, torch.int64) for x in indices.values()):
        raise Refusal(Reason.UNKNOWN_STEP, "indexing by a mask")
    # The indices' dimensions stand for the ones they index, or come first if those are apart.
    first = min(indices) if max(indices) - min(indices) < len(indices) else 0
    stop = first + max(len(x.shape) for x in indices.values())
    others = iter(at[:first] + at[stop:])
    source = tuple(
        _looked_up(describer, indices[dim], at[first:stop], size)
        if dim in indices
        else next(others)
        for dim, size in enumerate(value.source.shape)
    )
    return describer.element(value.source, source)


@rule("embedding")
def _embedding(describer: Describer, value: Value, at: At) -> Expr:
    if describer.has_gradient(value):  # It has options that change only the gradient.
        raise Refusal(Reason.UNKNOWN_STEP, "a learned embedding")
    row = _looked_up(describer, value["indices"], at[:-1], value.source.shape[0])
    return describer.element(value.source, (row, at[-1]))


@rule("gather", "index_select")
def _gather(describer: Describer, value: Value, at: At) -> Expr:
    dim = value["dim"]
    index_at = at if value.name == "gather" else (at[dim],)
    position = _looked_up(describer, value["index"], index_at, value.source.shape[dim])
    return describer.element(value.source, replaced(at, dim, position))


def _looked_up(describer: Describer, indices: Value, at: At, size: Size) -> Position:
    """The place that a tensor of indices points to. It is clamped, so that it is safe to read."""
    x = describer.operand(indices, at, torch.int64)
    if describer.reads_dense(x):
        raise Refusal(Reason.UNKNOWN_STEP, "the indices are as large as the result")
    if x.op == "index" and _lies_within(Span(x.value), 0, size):
        return Span(x.value)
    if (
        x.op == "const"
        and statically_known_true(x.value >= 0)
        and statically_known_true(x.value < size)
    ):
        return Span((), x.value)
    return _clamped(where(x < 0, x + size_expr(size), x), size)


def _lies_within(span: Position, start: Size, size: Size) -> bool:
    if not isinstance(span, Span):
        return False
    stop = span.offset + extent(span.axes)
    return statically_known_true(span.offset >= start) and statically_known_true(
        stop <= start + size
    )


def _clamped(x: Expr, size: Size) -> Expr:
    return apply("minimum", apply("maximum", x, 0), size_expr(size - 1))

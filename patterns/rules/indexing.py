"""Rules for the operators that choose elements by their indices."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch

from compile_attn._ir.expr import Expr, apply, narrow, where
from compile_attn._ir.linear import extremes_of
from compile_attn.patterns.axes import (
    At,
    Position,
    Span,
    hint,
    index_expr,
    lies_within,
    same,
    shifted,
    size_expr,
    with_position,
)
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.rules.pieces import along_all_keys, check_readable, pieced
from compile_attn.patterns.rules.registry import entry_for, rule
from compile_attn.patterns.values import Size, Value

if TYPE_CHECKING:
    from compile_attn.patterns.describe import Describer

# Like a view, each maps a place in the result to a place in the source.
INDEXINGS: dict[str, Callable[[Describer, Value, At], At]] = {}
indexing = partial(entry_for, INDEXINGS)


class Seam(Exception):
    """Raised where the scores change from one product, or mask, to another after `length` keys.

    `Reading` then describes the two stretches apart.
    """

    def __init__(self, length: Size) -> None:
        self.length = length


@rule("tril", "triu")
def _triangle(describer: Describer, value: Value, at: At) -> Expr:
    column, edge = index_expr(at[-1]), index_expr(at[-2]) + size_expr(value["diagonal"])
    kept = column <= edge if value.name == "tril" else column >= edge
    return where(kept, describer.element(value.source, at), 0)


def pieces_of(cat: Value) -> list[tuple[Value, Size]]:
    """The operands of a `cat` that are not empty, each with its start."""
    pieces: list[tuple[Value, Size]] = []
    start: Size = 0
    for piece in cat["tensors"]:
        if not any(same(size, 0) for size in piece.shape):
            pieces.append((piece, start))
            start += piece.shape[cat["dim"]]
    return pieces


def first_stretch(cat: Value, position: Span) -> Size:
    """For how many elements the position stays within the piece where it starts."""
    ends = (start + piece.shape[cat["dim"]] - position.offset for piece, start in pieces_of(cat))
    return next(end for end in ends if hint(end) > 0)


@rule("cat")
def _concatenate(describer: Describer, value: Value, at: At) -> Expr:
    dim, position, pieces = value["dim"], at[value["dim"]], pieces_of(value)
    for piece, start in pieces:
        if lies_within(position, start, piece.shape[dim]):
            return describer.operand(
                piece, with_position(at, dim, shifted(position, -start)), value.dtype
            )
    found = None
    for piece, start in reversed(pieces):
        try:
            x = describer.operand(
                piece, with_position(at, dim, shifted(position, -start)), value.dtype
            )
            check_readable(x, piece.shape[dim])
        except Refusal:
            if describer.is_scored(value) and describer.is_along_keys(position):
                raise Seam(first_stretch(value, position)) from None
            raise
        if same(piece.shape[dim], 1):
            x = along_all_keys(describer, x, shifted(position, -start))
        is_here = index_expr(position) < size_expr(start + piece.shape[dim])
        found = x if found is None else pieced(is_here, x, found)
    assert found is not None
    return found


@rule("stack")
def _stack(describer: Describer, value: Value, at: At) -> Expr:
    dim = value["dim"] % len(at)
    place = (*at[:dim], *at[dim + 1 :])
    *others, found = (describer.operand(x, place, value.dtype) for x in value["tensors"])
    for n, x in enumerate(others):
        found = where(apply("eq", index_expr(at[dim]), n), x, found)
    return found


@rule("constant_pad_nd")
def _pad(describer: Describer, value: Value, at: At) -> Expr:
    fill = narrow(describer.operand(value["value"], at, value.dtype), value.dtype)
    conditions = []
    for n, before in enumerate(value["pad"][::2]):
        position, size = shifted(at[-1 - n], -before), value.source.shape[-1 - n]
        is_before = lies_within(position, -before, before)
        if is_before or lies_within(position, size, value.shape[-1 - n]):
            return fill
        if not lies_within(position, 0, size):
            own = index_expr(position)
            conditions.append(((own >= 0) & (own < size_expr(size)), size))
        at = with_position(at, -1 - n, position)
    x = describer.element(value.source, at)
    for is_inside, size in conditions:
        check_readable(x, size)
        x = pieced(is_inside, x, fill)
    return x


@indexing("index")
def _index(describer: Describer, value: Value, at: At) -> At:
    indices = {dim: x for dim, x in enumerate(value["indices"]) if x is not None}
    if any(x.dtype not in (torch.int32, torch.int64) for x in indices.values()):
        raise Refusal(Reason.UNKNOWN_STEP, "indexing by a mask")
    # The indices' dimensions stand for the ones they index, or come first if those are apart.
    first = min(indices) if max(indices) - min(indices) < len(indices) else 0
    stop = first + max(len(x.shape) for x in indices.values())
    others = iter(at[:first] + at[stop:])
    return tuple(
        _looked_up(describer, indices[dim], at[first:stop], size)
        if dim in indices
        else next(others)
        for dim, size in enumerate(value.source.shape)
    )


@indexing("embedding")
def _embedding(describer: Describer, value: Value, at: At) -> At:
    options = value["padding_idx"] != -1 or value["scale_grad_by_freq"] or value["sparse"]
    if options and describer.has_gradient(value):
        raise Refusal(Reason.UNKNOWN_STEP, "an embedding whose options change its gradient")
    row = _looked_up(describer, value["indices"], at[:-1], value.source.shape[0])
    return row, at[-1]


@indexing("gather", "index_select")
def _gather(describer: Describer, value: Value, at: At) -> At:
    dim = value["dim"]
    index_at = at if value.name == "gather" else (at[dim],)
    position = _looked_up(describer, value["index"], index_at, value.source.shape[dim])
    return with_position(at, dim, position)


@rule(*INDEXINGS)
def _indexed(describer: Describer, value: Value, at: At) -> Expr:
    return describer.element(value.source, INDEXINGS[value.name](describer, value, at))


def _looked_up(describer: Describer, indices: Value, at: At, size: Size) -> Position:
    """The place that a tensor of indices points to."""
    x = describer.operand(indices, at, torch.int64)
    if describer.reads_dense(x):
        raise Refusal(Reason.UNKNOWN_STEP, "the indices are as large as the result")
    if x.op == "index" and lies_within(Span(x.value), 0, size):
        return Span(x.value)
    if x.op == "const" and lies_within(Span((), x.value), 0, size):
        return Span((), x.value)
    return x if extremes_of(x)[0] >= 0 else where(x < 0, x + size_expr(size), x)

"""Operators that only move elements: each maps a place in the result to a place in the source."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from compile_attn.patterns.axes import At, Position, Span, broadcast, index_expr, reshape, size_expr
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.rules.registry import entry_for
from compile_attn.patterns.values import Size, Value

VIEWS: dict[str, Callable[[Value, At], At]] = {}
view = partial(entry_for, VIEWS)

RESHAPES = ("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "clone")
PERMUTATIONS = ("permute", "transpose", "t")


def replaced(at: At, dim: int, position: Position) -> At:
    dim %= len(at)
    return (*at[:dim], position, *at[dim + 1 :])


def shifted(position: Position, by: Size) -> Position:
    if isinstance(position, Span):
        return Span(position.axes, position.offset + by)
    return position + size_expr(by)


@view(*RESHAPES)
def _reshape(value: Value, at: At) -> At:
    if value.dtype != value.source.dtype:
        raise Refusal(Reason.UNKNOWN_STEP, "a view as another dtype")
    return reshape(at, value.shape, value.source.shape)


@view("expand")
def _expand(value: Value, at: At) -> At:
    return broadcast(at, value.source.shape)


@view("permute")
def _permute(value: Value, at: At) -> At:
    dims = [dim % len(at) for dim in value["dims"]]
    return tuple(at[dims.index(dim)] for dim in range(len(at)))


@view("transpose")
def _transpose(value: Value, at: At) -> At:
    first, second = value["dim0"], value["dim1"]
    return replaced(replaced(at, first, at[second]), second, at[first]) if at else at


@view("t")
def _reverse_dimensions(value: Value, at: At) -> At:
    return at[::-1]


@view("slice")
def _slice(value: Value, at: At) -> At:
    dim, start, step = value["dim"], value["start"], value["step"]
    size = value.source.shape[dim]
    start = 0 if start is None else start
    if start < 0:  # The fake kernel has already guarded on these.
        start = 0 if start + size < 0 else start + size
    position = at[dim] if step == 1 else index_expr(at[dim]) * size_expr(step)
    return replaced(at, dim, shifted(position, start))


@view("split", "unsafe_split")
def _split(value: Value, at: At) -> At:
    return replaced(at, value["dim"], shifted(at[value["dim"]], value["split_size"] * value.output))


@view("split_with_sizes")
def _split_with_sizes(value: Value, at: At) -> At:
    start = sum(value["split_sizes"][: value.output])
    return replaced(at, value["dim"], shifted(at[value["dim"]], start))


@view("select", "unbind")
def _select(value: Value, at: At) -> At:
    dim = value["dim"] % (len(at) + 1)
    chosen = value["index"] if value.output is None else value.output
    offset = chosen + value.source.shape[dim] if chosen < 0 else chosen
    return (*at[:dim], Span((), offset), *at[dim:])


@view("flip")
def _flip(value: Value, at: At) -> At:
    for dim in value["dims"]:
        at = replaced(at, dim, size_expr(value.shape[dim] - 1) - index_expr(at[dim]))
    return at


@view("repeat")
def _repeat(value: Value, at: At) -> At:
    shape = (1,) * (len(at) - len(value.source.shape)) + value.source.shape
    copies_and_sizes = [n for pair in zip(value["repeats"], shape, strict=True) for n in pair]
    return broadcast(reshape(at, value.shape, copies_and_sizes)[1::2], value.source.shape)

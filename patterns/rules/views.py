"""Rules for the operators that only move elements.

Each maps a place in the result to a place in the source.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

from compile_attn.patterns.axes import (
    At,
    Span,
    broadcast,
    index_expr,
    reshape,
    shifted,
    size_expr,
    with_position,
)
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.rules.registry import entry_for
from compile_attn.patterns.values import Size, Value

VIEWS: dict[str, Callable[[Value, At], At]] = {}
view = partial(entry_for, VIEWS)

RESHAPES = ("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "clone")
PERMUTATIONS = ("permute", "transpose", "t")
SLICES = ("slice", "split", "unsafe_split", "split_with_sizes")
SELECTIONS = ("select", "unbind")


def place_behind(views: Iterable[Value], at: At) -> At:
    """The place in the source of a chain of views, which are given last first."""
    for each in views:
        at = VIEWS[each.name](each, at)
    return at


def start_of(value: Value) -> Size:
    """Where a slice or a selection begins, in its source."""
    start: Size | None
    if "split_sizes" in value.arguments:
        start = sum(value["split_sizes"][: value.output])
    elif value.output is not None:
        start = value.output * value.arguments.get("split_size", 1)
    else:
        start = value.arguments.get("start", value.arguments.get("index"))
    size = value.source.shape[value["dim"]]
    if start is None:
        return 0
    if start < 0:  # The fake kernel has already guarded on these.
        return 0 if start + size < 0 else start + size
    return start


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
    return with_position(with_position(at, first, at[second]), second, at[first]) if at else at


@view("t")
def _reverse_dimensions(value: Value, at: At) -> At:
    return at[::-1]


@view(*SLICES)
def _slice(value: Value, at: At) -> At:
    dim, step = value["dim"], value.arguments.get("step", 1)
    position = at[dim] if step == 1 else index_expr(at[dim]) * size_expr(step)
    return with_position(at, dim, shifted(position, start_of(value)))


@view(*SELECTIONS)
def _select(value: Value, at: At) -> At:
    dim = value["dim"] % (len(at) + 1)
    return (*at[:dim], Span((), start_of(value)), *at[dim:])


@view("diagonal")
def _diagonal(value: Value, at: At) -> At:
    rank, offset = len(at) + 1, value["offset"]
    along = {
        value["dim1"] % rank: shifted(at[-1], max(-offset, 0)),
        value["dim2"] % rank: shifted(at[-1], max(offset, 0)),
    }
    others = iter(at)
    return tuple(along[dim] if dim in along else next(others) for dim in range(rank))


@view("unfold")
def _windows(value: Value, at: At) -> At:
    if not value.source.shape:
        return ()
    dim = value["dimension"] % (len(at) - 1)
    return with_position(
        at[:-1], dim, index_expr(at[dim]) * size_expr(value["step"]) + index_expr(at[-1])
    )


@view("roll")
def _roll(value: Value, at: At) -> At:
    if not value["dims"]:
        raise Refusal(Reason.UNKNOWN_STEP, "a roll of all elements")
    for dim, shift in zip(value["dims"], value["shifts"], strict=True):
        at = with_position(
            at, dim, index_expr(shifted(at[dim], -shift)) % size_expr(value.shape[dim])
        )
    return at


@view("flip")
def _flip(value: Value, at: At) -> At:
    for dim in value["dims"]:
        at = with_position(at, dim, size_expr(value.shape[dim] - 1) - index_expr(at[dim]))
    return at


@view("repeat")
def _repeat(value: Value, at: At) -> At:
    shape = (1,) * (len(at) - len(value.source.shape)) + value.source.shape
    copies_and_sizes = [n for pair in zip(value["repeats"], shape, strict=True) for n in pair]
    return broadcast(reshape(at, value.shape, copies_and_sizes)[1::2], value.source.shape)

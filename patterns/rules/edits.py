"""The rule for a tensor after an in-place edit of one of its views.

An element comes from the edited view if that holds it, and else from the old tensor.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from compile_attn._ir.expr import FALSE, TRUE, Expr, apply
from compile_attn.patterns.axes import (
    At,
    index_expr,
    lies_within,
    reshape,
    same,
    shifted,
    size_expr,
    with_position,
)
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.rules.pieces import along_all_keys, check_readable, pieced
from compile_attn.patterns.rules.registry import rule
from compile_attn.patterns.rules.views import (
    RESHAPES,
    SELECTIONS,
    SLICES,
    VIEWS,
    start_of,
)
from compile_attn.patterns.values import Size, Value

if TYPE_CHECKING:
    from compile_attn.patterns.describe import Describer


@rule("written_through")
def _written_through(describer: Describer, value: Value, at: At) -> Expr:
    assert value.view is not None
    if value.view.dtype != value.dtype:
        raise Refusal(Reason.UNKNOWN_STEP, "an edit through a view as another dtype")
    is_edited, place = _place_in(value.view, at)
    if is_edited is FALSE:
        return describer.element(value.source, at)
    edited = describer.element(value["part"], place)
    if is_edited is TRUE:
        return edited
    if value.view.name in SLICES:
        check_readable(edited, _length_of(value.view))
    if value.view.name in (*SLICES, *SELECTIONS) and same(_length_of(value.view), 1):
        position = shifted(at[value.view["dim"]], -start_of(value.view))
        edited = along_all_keys(describer, edited, position)
    return pieced(is_edited, edited, describer.element(value.source, at))


def _place_in(view: Value, at: At) -> tuple[Expr, At]:
    """Whether the view holds the element at this place of its source, and where."""
    if view.name in RESHAPES:
        return TRUE, reshape(at, view.source.shape, view.shape)
    if view.name in ("transpose", "t"):  # Each is its own inverse.
        return TRUE, VIEWS[view.name](view, at)
    if view.name == "permute":
        return TRUE, tuple(at[dim] for dim in view["dims"])
    if view.name in SLICES or view.name in SELECTIONS:
        return _place_in_slice(view, at)
    if view.name == "diagonal":
        first, second, offset = view["dim1"] % len(at), view["dim2"] % len(at), view["offset"]
        is_on_it = apply("eq", index_expr(at[first]) + offset, index_expr(at[second]))
        others = (x for dim, x in enumerate(at) if dim not in (first, second))
        return is_on_it, (*others, at[first if offset >= 0 else second])
    raise Refusal(Reason.UNKNOWN_STEP, f"an edit through {view.name}")


def _length_of(view: Value) -> Size:
    return 1 if view.name in SELECTIONS else view.shape[view["dim"]]


def _place_in_slice(view: Value, at: At) -> tuple[Expr, At]:
    """`_place_in` for a slice or a selection."""
    dim, step = view["dim"] % len(at), view.arguments.get("step", 1)
    position, whole = shifted(at[dim], -start_of(view)), view.source.shape[dim]
    length = _length_of(view)
    own = index_expr(position)
    is_inside = (own >= 0) & (own < size_expr(length * step))
    if step != 1:
        is_inside &= apply("eq", own % size_expr(step), 0)
        position = own // size_expr(step)
    elif lies_within(position, 0, length):
        is_inside = TRUE
    elif lies_within(position, -whole, whole) or lies_within(position, length, whole):
        is_inside = FALSE
    if view.name in SELECTIONS:
        return is_inside, (*at[:dim], *at[dim + 1 :])
    return is_inside, with_position(at, dim, position)

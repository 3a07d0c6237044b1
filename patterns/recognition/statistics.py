"""Finds the row sums and log-sum-exps that a program takes of the scores of a site."""

from __future__ import annotations

from collections.abc import Iterator

from compile_attn._ir.expr import apply, node
from compile_attn.patterns.axes import At, Span, axes_in, is_whole
from compile_attn.patterns.describe import Describer
from compile_attn.patterns.rules.reductions import ROW_STATISTICS, reduced_dim
from compile_attn.patterns.site import Byproduct, Term
from compile_attn.patterns.values import FLOATS, Value


def find_statistics(describer: Describer, term: Term) -> Iterator[Byproduct]:
    """The statistics that are used outside the site, and that the kernel can give."""
    score = term.softmax.score
    if term.softmax.sink is not None or not term.is_normalised:
        return
    inside = {element.value for element in describer.described.values()}
    row_max = node("row_max", score.dtype, value=score)
    shifts = [apply("detach", row_max), *([] if describer.step.modes.differentiates else [row_max])]
    kinds = {apply("exp", score - x): "row_sum" for x in shifts} | {score: "row_lse"}
    seen = set()
    for value, at, x in describer.described.values():
        is_each_row_once = is_whole(at, value.shape) and axes_in(*at) >= axes_in(*describer.outer)
        if x not in kinds or not is_each_row_once:
            continue
        for reduction, place in _reductions(value, at, describer):
            if ROW_STATISTICS[reduction.name] == kinds[x] and reduction not in seen:
                seen.add(reduction)
                if is_used_outside(reduction, inside):
                    yield Byproduct(kinds[x], reduction, place)


def _reductions(value: Value, at: At, describer: Describer) -> Iterator[tuple[Value, At]]:
    for user in value.users:
        if user.step.modes != describer.step.modes or user.dtype not in FLOATS:
            continue
        if user.is_float_cast:
            if user.dtype.itemsize >= 4:
                yield from _reductions(user, at, describer)
        elif user.name in ROW_STATISTICS:
            dim = reduced_dim(user)
            if dim is not None and describer.is_along_keys(at[dim]):
                kept = [Span()] if user["keepdim"] else []
                yield user, (*at[:dim], *kept, *at[dim + 1 :])


def is_used_outside(value: Value, inside: set[Value]) -> bool:
    if value.escapes or (value.is_live and value not in inside):
        return True
    return any(
        is_used_outside(user, inside)
        for user in value.users
        if len(user.inputs) == 1 or user not in inside
    )

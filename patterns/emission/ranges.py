"""Checks the indices of an indexing operator that a fused call has taken over.

The call clamps them, and eager would raise. So the graph asserts that they are in range, as
Inductor does: on a CPU that raises, and another device fails with no wait on the host.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import fx

from compile_attn._ir.expr import Expr, node
from compile_attn._torch.fakes import guard_on_range
from compile_attn.patterns.axes import Axes, Span, atoms, axes_in, extent, size_expr
from compile_attn.patterns.describe import Describer
from compile_attn.patterns.diagonals import by_distance, find_distance
from compile_attn.patterns.emission.builder import Builder
from compile_attn.patterns.emission.in_graph import InGraph
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.values import Size, Value

aten = torch.ops.aten

_UPPER = ("maximum", "clamp_min")
_LOWER = ("minimum", "clamp_max")

# A claim (x, sign, limit) says that sign * x <= limit, for every element.
_Claim = tuple[Expr, int, Size]


def assert_indices_in_range(value: Value, builder: Builder) -> None:
    """Add the assertions for `value`, at its own step: the indices may change after that."""
    for indices, least, size in _indices_of(value):
        spans = tuple(map(Span.over, indices.shape))
        *outer, keys = [Span()] + [span for span in spans if span.axes]
        rows = Span(tuple(axis for span in outer for axis in span.axes))
        describer = Describer(value.step, indices.device, indices.dtype, (rows,), keys, set())
        x = describer.operand(indices, spans, torch.int64)
        dimensions = [span.axes for span in spans]
        with builder.at(value.step):
            for claim in (*_unproven(x, 1, size - 1), *_unproven(x, -1, -least)):
                if value.step.modes.batch_sizes and "read" in claim[0].ops:
                    raise Refusal(
                        Reason.TRANSFORMED, "vmap cannot assert that indices are in range"
                    )
                holds = _tested(claim, dimensions, keys, builder, indices.device)
                message = f"index out of range in {value.name}"
                builder.call(aten._assert_async.msg, builder.call(aten.all.default, holds), message)


def _indices_of(value: Value) -> Iterator[tuple[Value, Size, Size]]:
    """Each tensor of indices, the least that it may hold, and the size that it indexes."""
    if value.name in ("index", "index_put"):
        dim = 0
        for x in value["indices"]:
            is_mask = x is not None and x.dtype in (torch.bool, torch.uint8)
            if x is not None and not is_mask:
                yield x, -value.source.shape[dim], value.source.shape[dim]
            dim += len(x.shape) if is_mask else 1
    elif value.name == "embedding":
        yield value["indices"], 0, value.source.shape[0]
    elif value.name in ("gather", "index_select", "scatter") and value.source.shape:
        yield value["index"], 0, value.source.shape[value["dim"]]


def _unproven(x: Expr, sign: int, limit: Size) -> list[_Claim]:
    """Claims that all hold exactly if this one does. There are none if the formula shows it."""
    if (known := _largest(x, sign)) is not None and guard_on_range(known <= limit):
        return []
    picks_largest, picks_least = (_UPPER, _LOWER) if sign > 0 else (_LOWER, _UPPER)
    match x.op, x.args:
        case "neg", (a,):
            return _unproven(a, -sign, limit)
        case "abs", (a,) if sign > 0:
            return _unproven(a, 1, limit) + _unproven(a, -1, limit)
        case "narrow", (a,) if x.value == torch.int32:
            return _unproven(a, sign, limit)
        case "add" | "sub", (a, b) if axes_in(a).isdisjoint(axes_in(b)):
            terms = [(a, sign), (b, sign if x.op == "add" else -sign)]
            for known_term, other in (terms, terms[::-1]):
                if not known_term[0].args and (reached := _largest(*known_term)) is not None:
                    return _unproven(*other, limit - reached)
        case op, args if op in picks_largest:
            return [claim for arg in args for claim in _unproven(arg, sign, limit)]
        case op, args if op in picks_least and not all(_unproven(y, sign, limit) for y in args):
            return []
        case "where", (_, *branches) if not any(_unproven(y, sign, limit) for y in branches):
            return []
    return [(x, sign, limit)]


def _largest(x: Expr, sign: int) -> Size | None:
    """A bound on sign * x that its operator alone gives. For a leaf, it is reached."""
    match x.op, x.args:
        case "const", _:
            return sign * x.value
        case "index", _:
            return extent(x.value) - 1 if sign > 0 else 0
        case "remainder", (_, divisor) if divisor.op == "const" and divisor.value > 0:
            return divisor.value - 1 if sign > 0 else 0
        case "abs", _ if sign < 0:
            return 0
    return None


def _tested(
    claim: _Claim, dimensions: list[Axes], keys: Span, builder: Builder, device: torch.device
) -> fx.Node:
    """A node that tests a claim. It takes linear time for a distance, or a row plus a column."""
    x, sign, limit = claim
    given: dict[Expr, fx.Node] = {}
    if distance := find_distance(x, keys.atoms):
        x, dimensions, _ = by_distance(x, distance, atoms(a for axes in dimensions for a in axes))
    elif x.op in ("add", "sub"):
        terms = []
        signs = (sign, sign if x.op == "add" else -sign)
        for term, other, own_sign in zip(x.args, x.args[::-1], signs, strict=True):
            own = [n for n, axes in enumerate(dimensions) if _only_in(axes, term, other)]
            if own:
                whole = InGraph(builder, dimensions, device)(term)
                extreme = aten.amax.default if own_sign > 0 else aten.amin.default
                term = node("extreme", term.dtype, value=(term, own_sign))
                given[term] = builder.call(extreme, whole, own, True)
            terms.append(term)
        x = node(x.op, x.dtype, terms)
    return InGraph(builder, dimensions, device, given)(x * sign <= size_expr(limit))


def _only_in(axes: Axes, x: Expr, other: Expr) -> bool:
    return not axes_in(x).isdisjoint(atoms(axes)) and axes_in(other).isdisjoint(atoms(axes))

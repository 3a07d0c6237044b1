"""Finds formulas that depend only on the distance from query to key, such as T5's bias.

The graph computes one entry for each distance, and the kernel reads that table. It is linear in the
length. It also has the very bits of PyTorch's operators, which matters where a rounding picks a
bucket.
"""

from __future__ import annotations

from itertools import product
from typing import NamedTuple

import torch

from compile_attn._ir.expr import COMPARISONS, Expr, index, substitute, walk
from compile_attn.patterns.axes import (
    Axes,
    Axis,
    are_fixed,
    atoms,
    axes_in,
    clamp,
    extent,
    size_expr,
)

_EXACT = frozenset(
    {"const", "cast", "narrow", "read", "where", "neg", "abs", "detach", "floor"}
    | {"add", "sub", "mul", "maximum", "minimum", "clamp_min", "clamp_max"}
)
# The rules use these only where the program does.
_REPRODUCIBLE = _EXACT | {"div", "log", "log2", "log1p", "sqrt", "rsqrt", "pow"}


class Distance(NamedTuple):
    """key - query, where both are `index` leaves."""

    key: Expr
    query: Expr


def is_fragile(x: Expr) -> bool:
    """Whether `x` is a comparison, or a cut to an integer, that a rounding error could change."""
    if x.op in COMPARISONS and x.args[0] is x.args[1]:  # A test for NaN.
        return False
    decides = x.op in COMPARISONS or x.op == "floor" or (x.op, x.dtype) == ("cast", torch.int64)
    return decides and not _float_operators(x) <= _EXACT


def wants_table(x: Expr) -> bool:
    """Whether `x` is better read from a table by distance, if it has one."""
    if x.op == "read":
        return x.value.requires_grad or any(map(is_fragile, walk(x)))
    return is_fragile(x)


def find_distance(x: Expr, keys: Axes) -> Distance | None:
    """The pair of indices that `x` uses only as their difference, if it can be tabulated."""
    floats = (part for part in walk(x) if part.dtype.is_floating_point)
    if any(part.op not in _REPRODUCIBLE for part in floats) or "random" in x.ops:
        return None
    of_keys = [axes for axes in x.indices if set(atoms(axes)) <= set(keys)]
    of_queries = [axes for axes in x.indices if set(atoms(axes)).isdisjoint(keys)]
    for key, query in product(of_keys, of_queries):
        others = atoms(axis for axes in x.indices - {key, query} for axis in axes)
        distance = Distance(index(key), index(query))
        if set(others).isdisjoint(atoms(key + query)) and _drift(x, distance) == 0:
            return distance
    return None


def by_distance(x: Expr, distance: Distance, axes: Axes) -> tuple[Expr, list[Axes], list[Expr]]:
    """`x` as a table: its formula, its dimensions, and the place of each pair in it.

    The dimensions are those of `axes` that `x` also varies with, and then the distance.
    """
    keys, queries = (atoms(leaf.value) for leaf in distance)
    others: list[Axes] = [(axis,) for axis in axes if axis in axes_in(x) - {*keys, *queries}]
    count, last_query = extent(keys) + extent(queries) - 1, size_expr(extent(queries) - 1)
    # With no token the count would be -1. So the last entry of a table that varies stands twice.
    distances = (Axis(count if are_fixed(count) else count + 1),)
    key = index(distances) if are_fixed(count) else clamp(index(distances), count)
    formula = substitute(x, {distance.key: key, distance.query: last_query})
    place = [*map(index, others), (last_query - distance.query) + distance.key]
    return formula, [*others, distances], place


def _float_operators(root: Expr) -> set[str]:
    """The floating-point operators between `root` and the nearest integers and conditions."""
    found = [root]
    for x in found:
        found += [arg for arg in x.args if arg.dtype.is_floating_point and arg not in found]
    return {x.op for x in found[1:]}


def _drift(root: Expr, distance: Distance) -> int | None:
    """By how much `root` grows when both indices grow by one. None if that varies."""
    drifts: dict[Expr, int | None] = dict.fromkeys(distance, 1)
    for x in walk(root):
        if x not in drifts:
            args = [drift for arg in x.args if (drift := drifts[arg]) is not None]
            drifts[x] = _combined(x, args) if len(args) == len(x.args) else None
    return drifts[root]


def _combined(x: Expr, drifts: list[int]) -> int | None:
    match x.op, drifts:
        case _ if not any(drifts):
            return 0
        case "add", [a, b]:
            return a + b
        case "sub", [a, b]:
            return a - b
        case "neg", [a]:
            return -a
        case "mul", [a, 0] if x.args[1].op == "const":
            return int(a * x.args[1].value)
        case "narrow", [a] if x.value == torch.int32 and abs(a) == 1:
            return a  # No length is so large as to wrap around.
        case "lt" | "le" | "eq", [a, b] if a == b:
            return 0
    return None

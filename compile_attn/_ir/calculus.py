"""Formulas derived from other formulas: gradients, tangents, and bounds over a tile."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import torch

from compile_attn._ir.block_mask import BLOCK
from compile_attn._ir.expr import COMPARISONS, LOADS, Expr, cast, index, node, substitute, walk
from compile_attn._ir.ops import OPS, Bounds


def backpropagate(seeds: Mapping[Expr, Expr]) -> dict[Expr, Expr]:
    """Reverse-mode differentiation: from the gradients of some roots, those of their parts.

    Every backward formula comes from here, such as a soft cap's. The derivatives are in `OPS`.
    """
    cotangents = dict(seeds)
    for x in reversed(walk(*seeds)):
        if x not in cotangents or x.op in LOADS:
            continue
        parts: tuple[Expr | None, ...] = ()
        if x.op in ("cast", "narrow"):
            parts = (cast(cotangents[x], x.args[0].dtype),)
        elif x.args and (derivative := OPS[x.op].derivative):
            parts = derivative(cotangents[x], x, *x.args)
        for arg, part in zip(x.args, parts, strict=False):
            if part is not None and arg.dtype.is_floating_point:
                cotangents[arg] = cotangents[arg] + part if arg in cotangents else part
    return cotangents


def push_forward(roots: Iterable[Expr], seeds: Mapping[Expr, Expr]) -> dict[Expr, Expr]:
    """Forward-mode differentiation: from the tangents of some leaves, those of what they reach.

    On scalars, an operator scales a tangent just as it scales a gradient, so `OPS` serves both.
    """
    tangents = dict(seeds)
    for x in walk(*roots):
        if x.op in LOADS or not x.dtype.is_floating_point:
            continue
        for n, arg in ((n, arg) for n, arg in enumerate(x.args) if arg in tangents):
            part = None
            if x.op in ("cast", "narrow"):
                part = cast(tangents[arg], x.dtype)
            elif derivative := OPS[x.op].derivative:
                part = derivative(tangents[arg], x, *x.args)[n]
            if part is not None:
                tangents[x] = tangents[x] + part if x in tangents else part
    return tangents


def is_dense(x: Expr) -> bool:
    """Whether `x` varies with both the query and the key."""
    return {"i", "j"} <= x.indices


def dense_reads(*formulas: Expr) -> list[Expr]:
    return [x for x in walk(*formulas) if x.op == "read" and is_dense(x)]


def period_of(x: Expr, axis: str) -> int | None:
    """A step along `axis` after which `x` repeats, as a mask for each window of an image does."""
    periods: dict[Expr, int | None] = {}
    for part in walk(x):
        inner = [periods[arg] for arg in part.args]
        if None not in inner:
            periods[part] = None if part is index(axis) else math.lcm(*filter(None, inner))
            continue
        counted, period = part, 1
        while counted.op == ("remainder" if counted is part else "floor_div"):
            counted, divisor = counted.args
            period *= max(0, divisor.value) if divisor.op == "const" else 0
        periods[part] = period if counted is index(axis) and period > 0 else None
    return periods[x]


def is_per_tile(x: Expr) -> bool:
    """Whether `x` is dense, and yet the same throughout a tile, as a table of blocks is."""
    if not is_dense(x) or "product" in x.ops:
        return False
    blocks = {part for part in walk(x) if _is_block_number(part)}
    return all(part.op != "index" or part.value in "bh" for part in walk(x, leaves=blocks))


def _is_block_number(x: Expr) -> bool:
    if x.op != "floor_div" or [arg.op for arg in x.args] != ["index", "const"]:
        return False
    return bool(x.args[1].value % BLOCK == 0)


def requires_grad(x: Expr) -> bool:
    """Whether `x` reads a tensor that requires a gradient."""
    return any(part.op in LOADS and part.value.requires_grad for part in walk(x))


def throughout_tile(condition: Expr) -> Expr:
    """A condition that implies that `condition` holds for every pair of a tile.

    What varies along one side is reduced exactly, and the results are combined as intervals. The
    cost follows the area of the tile only where a dense tensor or an unbounded operator forces it.
    """
    bounds: dict[Expr, Bounds] = {}
    corner = {index(side): node("tile_min", torch.int64, [index(side)]) for side in "ij"}
    for x in walk(condition):
        rule = OPS[x.op].bounds if x.op in OPS else None
        if not x.indices & {"i", "j"}:
            bounds[x] = Bounds(x, x)
        elif is_per_tile(x):
            bounds[x] = Bounds(*[substitute(x, corner)] * 2)
        elif rule and is_dense(x) and _suits_intervals(x):
            bounds[x] = rule(*(bounds[arg] for arg in x.args))
        else:
            bounds[x] = Bounds(node("tile_min", x.dtype, [x]), node("tile_max", x.dtype, [x]))
    return bounds[condition].low


def _suits_intervals(x: Expr) -> bool:
    """Whether to bound `x` by interval arithmetic, and not by a reduction over the tile."""
    if x.op not in COMPARISONS:
        return not x.dtype.is_floating_point
    # A NaN has no place in an interval, and a dense tensor has to be read in full anyway.
    reads_dense = any(part.op in LOADS and is_dense(part) for part in walk(x))
    return x.args[0].dtype == torch.int64 and not reads_dense

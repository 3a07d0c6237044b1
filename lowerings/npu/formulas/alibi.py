"""Finds ALiBi, which the vendor computes by itself from one slope for each head."""

from __future__ import annotations

from functools import lru_cache, reduce
from typing import NamedTuple

from compile_attn._ir.expr import Expr, cast, const
from compile_attn.lowerings.npu.formulas.band import Band, Line, line_of


class Alibi(NamedTuple):
    """-slope * |j - i + shift|, or with the root of that distance."""

    slope: Expr
    shift: int
    takes_root: bool


@lru_cache(maxsize=1024)
def alibi_of(bias: Expr, sizes: tuple[int, ...], band: Band) -> Alibi | None:
    factors = _factors(bias)
    by_pair = [x for x in factors if x.indices & {"i", "j"}]
    if len(by_pair) != 1 or band.queries != band.keys:
        return None
    [distance] = by_pair
    slope = reduce(Expr.__mul__, (x for x in factors if x is not distance), const(-1, bias.dtype))
    takes_root = distance.op == "sqrt"
    distance = _uncast(distance.args[0] if takes_root else distance)
    is_absolute = distance.op == "abs"
    match line_of(_uncast(distance.args[0]) if is_absolute else distance, sizes):
        case Line(per_query, (1 | -1) as sign, constant) if per_query == -sign:
            shift = sign * constant
            if is_absolute:
                return Alibi(slope, shift, takes_root)
            if not takes_root and not band.prefix and band.high + shift <= 0:  # It keeps its sign.
                return Alibi(slope * -sign, shift, takes_root)
    return None


def _factors(x: Expr) -> list[Expr]:
    if x.op == "cast" and x.args[0].op == "neg":
        return _factors(-cast(x.args[0].args[0], x.dtype))
    if x.op == "mul":
        return [factor for arg in x.args for factor in _factors(arg)]
    return [const(-1, x.dtype), *_factors(x.args[0])] if x.op == "neg" else [x]


def _uncast(x: Expr) -> Expr:
    return x.args[0] if x.op == "cast" and x.dtype.is_floating_point else x

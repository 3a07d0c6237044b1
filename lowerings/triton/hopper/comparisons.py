"""Cheaper forms of a mask's comparisons, for limits that hold for a whole row or column.

Each instruction for a pair is 64 in a consumer's loop, which must fit the instruction cache.
"""

from __future__ import annotations

from typing import Any

import torch

from compile_attn._ir.calculus import is_dense
from compile_attn._ir.expr import COMPARISONS, Expr, apply, const, node, walk, with_args
from compile_attn.lowerings.triton.printer import SATURATED, Printer


def cheapened(root: Any) -> Any:
    """An expression, or nested tuples of them, with cheaper comparisons."""
    if not isinstance(root, Expr):
        return tuple(map(cheapened, root))
    done: dict[Expr, Expr] = {}
    for x in walk(root):
        done[x] = _as_one_range(
            _in_32_bits(_without_abs(with_args(x, *(done[arg] for arg in x.args))))
        )
    return done[root]


def _without_abs(x: Expr) -> Expr:
    """`abs(distance) <= reach`, or its negation, as one unsigned comparison."""
    if x.op not in ("le", "lt") or not is_dense(x):
        return x
    if (x.args[0].op, x.args[1].op) == ("const", "abs"):
        opposite = apply("lt" if x.op == "le" else "le", *reversed(x.args))
        return x if (found := _without_abs(opposite)) is opposite else ~found
    if (x.args[0].op, x.args[1].op) != ("abs", "const"):
        return x
    (distance,), reach = x.args[0].args, x.args[1].value - (x.op == "lt")
    if not (_is_small(distance) and 0 <= reach < SATURATED):
        return x
    return ~node("outside", torch.bool, [distance + reach, const(2 * reach + 1, torch.int64)])


def _in_32_bits(x: Expr) -> Expr:
    """A comparison with its 64-bit limit saturated, which changes nothing for a small integer."""
    if x.op not in COMPARISONS or not is_dense(x) or x.args[0].dtype != torch.int64:
        return x
    a, b = x.args
    return apply(x.op, _saturated(a) if _is_small(b) else a, _saturated(b) if _is_small(a) else b)


def _as_one_range(x: Expr) -> Expr:
    """`place < first or last < place` as one unsigned comparison."""
    if x.op != "or" or not is_dense(x) or any(arg.op != "lt" for arg in x.args):
        return x
    (place, first), (last, same) = (arg.args for arg in x.args)
    if place is not same or not all(
        _is_small(y) or y.op == "saturate" for y in (place, first, last)
    ):
        return x
    count = apply("maximum", last - first + 1, 0)
    return x if is_dense(count) else node("outside", torch.bool, [place - first, count])


def _saturated(x: Expr) -> Expr:
    return x if _is_small(x) or is_dense(x) else node("saturate", x.dtype, [x])


def _is_small(x: Expr) -> bool:
    return x.dtype == torch.int64 and Printer().magnitude_of(x) < SATURATED

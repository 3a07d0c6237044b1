"""Reads a sum of products as one, with queries and keys concatenated along head_dim.

MLA's scores are such a sum, of a latent part and a rotary part.
"""

from __future__ import annotations

from dataclasses import replace

from compile_attn._ir.expr import Expr, const, node, substitute, walk, with_args
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.rules.reductions import Product

_Summands = list[tuple[Product, Expr]]  # Each with its factor, which is a single number.


def as_one_product(score: Expr) -> tuple[Expr, tuple[Product, ...]]:
    """The score over one `product` leaf, and the products whose sum that is."""
    count = len(leaves := [x for x in walk(score) if x.op == "product"])
    sums: dict[Expr, _Summands] = {}
    for x in walk(score):
        sums[x] = _summands(x, sums)
        if len({product for product, _ in sums[x]}) == count:
            one = node("product", leaves[0].dtype)
            if len(factors := {factor for _, factor in sums[x]}) == 1:
                joined, products = one * factors.pop(), [product for product, _ in sums[x]]
            else:
                joined, products = one, [replace(each, gain=gain) for each, gain in sums[x]]
            score = substitute(score, {x: joined})
            if set(leaves).isdisjoint(walk(score)):
                return score, tuple(products)
            break
    raise Refusal(Reason.NOT_A_PRODUCT)


def _summands(x: Expr, sums: dict[Expr, _Summands]) -> _Summands:
    """The products that `x` is a sum of, or none. `sums` has the same for its arguments."""
    match x.op, x.args:
        case "product", _:
            return [(x.value, const(1, x.dtype))]
        case "add" | "sub", (a, b) if sums[a] and sums[b]:
            return sums[a] + [(each, -gain if x.op == "sub" else gain) for each, gain in sums[b]]
        case "mul" | "div", (a, b) if _is_number(b):
            return [(each, with_args(x, gain, b)) for each, gain in sums[a]]
        case "mul", (a, b) if _is_number(a):
            return [(each, gain * a) for each, gain in sums[b]]
    return []


def _is_number(x: Expr) -> bool:
    return not x.indices and x.ops.isdisjoint({"product", "random"})

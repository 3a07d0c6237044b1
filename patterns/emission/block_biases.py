"""Folds a bias by row or column of a grid of keys, as in SAM, into the product.

Such a bias is a product too: of its numbers, as more features of the query, and a one-hot code of
the key. Tensor cores then add it and sum its gradient, several times faster than a lookup for each
pair.
"""

from __future__ import annotations

from dataclasses import replace

from compile_attn._ir.expr import Expr, const, positive_factor, substitute, walk
from compile_attn.patterns.axes import Axes, extent, hint
from compile_attn.patterns.rules import VIEWS
from compile_attn.patterns.site import Part
from compile_attn.patterns.sources import Source

_MAX_HEAD_DIM = 256  # A larger one has no fast kernel.


def with_biases_as_features(part: Part) -> Part:
    """The part with each such bias moved from its score to its `biases`."""
    score = part.term.softmax.score
    for x in walk(score):
        if x.op != "add" or sum("product" in arg.ops for arg in x.args) != 1:
            continue
        added, scaled = sorted(x.args, key=lambda arg: "product" in arg.ops)
        product = scaled.args[0] if positive_factor(scaled) else scaled
        biases = [leaf.value for leaf in walk(added) if leaf.op == "read"]
        is_only_use = "product" not in substitute(score, {x: added}).ops
        is_unscaled = scaled is product or not part.biases  # A gain would miss the earlier biases.
        if (
            product.op == "product"
            and is_only_use
            and is_unscaled
            and _is_sum_of(added, biases, part)
        ):
            return with_biases_as_features(_folded(part, x, scaled, product, biases))
    return part


def key_axes_of(bias: Source, part: Part) -> Axes:
    return tuple(axis for axis in part.keys if axis in bias.axes)


def _is_sum_of(x: Expr, biases: list[Source], part: Part) -> bool:
    def summands(x: Expr) -> list[Expr]:
        return [y for arg in x.args for y in summands(arg)] if x.op in ("add", "narrow") else [x]

    features = [each.features for each in part.products]
    features += [key_axes_of(bias, part) for bias in (*part.biases, *biases)]
    is_plain_sum = [y.op for y in summands(x)] == ["read"] * len(biases)
    fits = sum(hint(extent(axes)) for axes in features) <= _MAX_HEAD_DIM
    return is_plain_sum and fits and all(_suits(bias, part) for bias in biases)


def _suits(bias: Source, part: Part) -> bool:
    """Whether a bias can be folded. It must come from a matmul, and so hold no mask of -inf.

    It is then as precise as the scores, too.
    """
    origin = bias.value
    while origin.name in VIEWS:
        origin = origin.source
    is_by_block = 0 < len(key_axes_of(bias, part)) < len(part.keys)
    is_product = origin.name in ("mm", "bmm") and origin.dtype == part.products[0].dtype
    return is_by_block and is_product and bias.spans is not None


def _folded(part: Part, total: Expr, scaled: Expr, product: Expr, biases: list[Source]) -> Part:
    products = part.products
    if scaled is not product:
        products = tuple(
            replace(x, gain=substitute(scaled, {product: x.gain or const(1, product.dtype)}))
            for x in products
        )
    softmax = part.term.softmax
    sums = {x: product for x in walk(softmax.score) if x.op == "narrow" and x.args[0] is total}
    softmax = replace(softmax, score=substitute(softmax.score, sums | {total: product}))
    term = replace(part.term, softmax=softmax)
    return replace(part, term=term, products=products, biases=(*part.biases, *biases))

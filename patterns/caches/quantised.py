"""Finds keys and values that the program computes from 8 bits, as in `cache.to(q.dtype) * scale`.

The steps become a formula of each stored element, with the program's own roundings.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch

from compile_attn._ir.expr import Expr, cast, compute_dtype, narrow, node, substitute, walk
from compile_attn._ir.spec import QUANTISED, STORED
from compile_attn.patterns.axes import At, Axes, Axis, atoms, axes_in
from compile_attn.patterns.lookups.origins import Follower
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.rules import VIEWS
from compile_attn.patterns.rules.indexing import INDEXINGS
from compile_attn.patterns.site import Part, Site
from compile_attn.patterns.sources import Source
from compile_attn.patterns.values import Value

# The pointwise operators that are cheap enough to evaluate on each element of a cache.
STEPS = (
    *("_to_copy", "detach", "add", "sub", "rsub", "neg", "mul", "div", "addcmul"),
    *("clamp", "clamp_min", "clamp_max", "where", "masked_fill", "nan_to_num"),
)
_MOVES = (*VIEWS, *INDEXINGS, "_to_copy")


def with_quantised_cache(site: Site, part: Part) -> Part:
    """The part with the tensors of 8 bits in place of the keys and values that come from them."""
    [product, *more] = part.products
    if more or part.values is None:
        return part
    dequantiser = _Dequantiser.of(site, part)
    key, of_keys = dequantiser.stored_form(product.key, product.features)
    values, of_values = dequantiser.stored_form(part.values, site.features)
    if key is product.key and values is part.values:
        return part
    products = (replace(product, key=key),)
    return replace(part, products=products, values=values, dequantised=(of_keys, of_values))


@dataclass
class _Dequantiser(Follower):
    """Describes an element of the keys or values, as far back as a tensor of 8 bits.

    Its scales and zero points are read where they lie, also through the table of a paged cache.
    """

    _features: set[Axis] = field(default_factory=set)

    def stored_form(self, source: Source, features: Axes) -> tuple[Source, Expr]:
        """The tensor of 8 bits and the formula, or the source itself and `STORED`."""
        if _comes_from_8_bits(source.value):
            with suppress(Refusal):
                for _ in range(2):  # Places match only once views have split their axes.
                    self._features = set(atoms(features))
                    formula = self.element(source.value, source.at)
                return self._separated(formula)
        return source, STORED

    def _separated(self, formula: Expr) -> tuple[Source, Expr]:
        steps = [x for x in walk(formula) if "stored" in x.ops]
        if sum(x.op == "stored" for x in steps) != 1 or any(
            x.dtype == torch.float64 for x in steps
        ):
            raise Refusal(Reason.NOT_A_PRODUCT)
        leaf = steps[0]
        if not axes_in(formula) <= leaf.value.axes:  # The keys would gain an axis.
            raise Refusal(Reason.NOT_A_PRODUCT)
        own = {cast(leaf, torch.float32): STORED, leaf: node("stored", leaf.dtype)}
        return leaf.value, substitute(formula, own)

    def _describe(self, value: Value, at: At) -> Expr:
        if not self.varies_with_key(at) or self._features.isdisjoint(axes_in(*at)):
            return self._scale(value, at)
        if value.dtype in QUANTISED:
            return node("stored", compute_dtype(value.dtype), value=self._reachable(value, at, 0))
        if value.name not in (*_MOVES, *STEPS):
            raise Refusal(Reason.UNKNOWN_STEP, value.name)
        return self._by_rule(value, at)

    def _scale(self, value: Value, at: At) -> Expr:
        """A scale, a zero point or an index. Its `narrow` tells a kernel that 16 bits hold it."""
        if value.name in _MOVES:
            with suppress(Refusal):
                return self._by_rule(value, at)
        x = super()._describe(value, at)
        return narrow(x, value.dtype) if value.dtype.is_floating_point else x


def _comes_from_8_bits(value: Value, steps: int = 12) -> bool:
    if value.dtype in QUANTISED or not steps or value.name not in (*_MOVES, *STEPS):
        return value.dtype in QUANTISED
    return any(_comes_from_8_bits(x, steps - 1) for x in value.inputs)

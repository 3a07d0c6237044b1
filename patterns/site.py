"""An attention site, as recognised: all that `emit` needs to replace it."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from compile_attn.patterns.axes import At, Axes, Axis
from compile_attn.patterns.describe import sources_in
from compile_attn.patterns.rules.reductions import Product
from compile_attn.patterns.sources import Source
from compile_attn.patterns.values import Step, Value
from compile_attn.patterns.weights import Term


@dataclass(frozen=True, eq=False)
class Part:
    """One call of the operator. The results of a site's parts are added up."""

    term: Term  # Its score has one `product` leaf,
    products: tuple[Product, ...]  # which is the sum of these. With none, it needs no call.
    keys: Axes
    values: Source | None  # None: these keys only add to the sum of a softmax that others share.
    biases: tuple[Source, ...] = ()  # They join the product; see `block_biases`.

    @property
    def sources(self) -> list[Source]:
        """What the call reads, other than its sink."""
        gains = (x.gain for x in self.products if x.gain is not None)
        captured = sources_in(self.term.softmax.score, self.term.factor, *gains)
        sides = [side for product in self.products for side in (product.query, product.key)]
        return [*([self.values] if self.values else []), *captured, *sides, *self.biases]

    @property
    def keyed_axes(self) -> set[Axis]:
        """Those along which the keys or the values vary."""
        axes = self.values.axes if self.values else set()
        return axes.union(*(product.key.axes for product in self.products))


@dataclass(frozen=True)
class Byproduct:
    """Something between the two products that the program uses elsewhere, and the call gives."""

    kind: str  # "row_max", "row_sum", "row_lse" or "weights"
    value: Value
    at: At


@dataclass(frozen=True)
class Site:
    step: Step  # Before which the call will stand.
    parts: tuple[Part, ...]
    values_dtype: torch.dtype
    outer: Axes  # All axes but the keys and the features.
    rows: Axes  # Those of them that the program has as rows of its matrices.
    features: Axes  # Of the values.
    result: Source  # The value that the call replaces.
    byproducts: tuple[Byproduct, ...] = ()

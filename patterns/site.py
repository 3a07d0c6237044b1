"""An attention site, as recognised: all that `emit` needs to replace it."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from compile_attn.patterns.axes import At, Axes
from compile_attn.patterns.describe import sources_in
from compile_attn.patterns.rules.reductions import Product
from compile_attn.patterns.sources import Source
from compile_attn.patterns.values import Step, Value
from compile_attn.patterns.weights import Term


@dataclass(frozen=True)
class Part:
    """One call of the operator. The results of a site's parts are added up."""

    term: Term  # Its score has one `product` leaf,
    products: tuple[Product, ...]  # which is the sum of these.


@dataclass(frozen=True)
class Statistic:
    """A reduction of the scores that the program uses elsewhere, and the kernel gives for free."""

    kind: str  # "row_max", "row_sum" or "row_lse"
    value: Value
    at: At


@dataclass(frozen=True)
class Site:
    step: Step  # Before which the call will stand.
    parts: tuple[Part, ...]
    values: Source
    values_dtype: torch.dtype
    outer: Axes  # All axes but the keys and the features.
    rows: Axes  # Those of them that the program has as rows of its matrices.
    keys: Axes
    features: Axes  # Of the values.
    result: Source  # The value that the call replaces.
    statistics: tuple[Statistic, ...]

    def sources(self, part: Part) -> list[Source]:
        """What a part reads, other than its sink."""
        captured = sources_in(part.term.softmax.score, part.term.factor)
        sides = [side for product in part.products for side in (product.query, product.key)]
        return [self.values, *captured, *sides]

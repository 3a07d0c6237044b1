"""Evaluates formulas over a call's pairs, a few rows at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from compile_attn._ir.expr import Expr
from compile_attn._ir.spec import AXES
from compile_attn.lowerings.tiled.evaluate import Evaluator, Window

MOST_STORED = 2**31  # Elements of a mask or bias. Past it, linear memory is worth more than speed.
_PAIRS_AT_ONCE = 2**26  # Bounds what a formula's intermediate values take.


class Extents(NamedTuple):
    batch: int
    heads: int
    queries: int
    keys: int

    def of(self, x: Expr) -> Extents:
        """The shape of a formula's values: 1 along the axes that it does not vary with."""
        return Extents(*(n if axis in x.indices else 1 for axis, n in zip(AXES, self, strict=True)))

    def of_mask(self, masked: Expr) -> Extents:
        """The smallest shape in which the vendor takes this mask."""
        if "h" in masked.indices:
            return self
        return self._replace(batch=self.of(masked).batch, heads=1)


class Values(NamedTuple):
    """What the formulas of one call read."""

    extents: Extents
    captured: Sequence[Tensor]
    sizes: Sequence[int]
    device: torch.device

    def stored(self, x: Expr, dtype: torch.dtype | None = None) -> Tensor:
        return self.by_row(x, lambda values: values.to(dtype or x.dtype))

    def by_row(self, x: Expr, summarise: Callable[[Tensor], Tensor]) -> Tensor:
        """What `summarise` makes of a formula's values, which it gets a few rows at a time."""
        batch, heads, queries, keys = self.extents.of(x)
        whole = Window(*(slice(0, n) for n in self.extents))
        step, parts = max(1, _PAIRS_AT_ONCE // (batch * heads * keys)), []
        for start in range(0, queries, step):
            stop = min(start + step, queries)
            window = whole._replace(i=slice(start, stop))
            values = Evaluator(window, self.captured, self.sizes, self.device)(x)
            parts.append(summarise(values.expand(batch, heads, stop - start, keys)))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 2)

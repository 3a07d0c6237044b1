"""Finds how far from its query a key may lie and still have weight."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from compile_attn._ir.expr import LOADS, Expr, walk
from compile_attn._ir.masking import MASKED, OVERWHELMING
from compile_attn._ir.spec import Spec

# On dynamic sizes `max` and `min` leave guards, and so the shares have simple sizes.
_FOLDS: dict[str, Callable[[Iterable[int]], int]] = {
    "add": sum,
    "mul": math.prod,
    "maximum": max,
    "minimum": min,
}


class Window(NamedTuple):
    """A pair has weight only if `low <= j - i <= high`."""

    low: int
    high: int


def window_of(spec: Spec, sizes: Sequence[int], queries: int, keys: int) -> Window | None:
    """The window of a call, or None if a row's result may depend on keys at any distance."""
    if (mask := spec.block_mask) is None or (band := mask.band).low is None or band.high is None:
        return None
    low, high = _value(band.low, sizes), _value(band.high, sizes)
    if spec.masking.finite:  # A fully masked row would average all values.
        leaves_each_row_a_key = mask.is_band and high >= 0 and low <= keys - queries
        if not (leaves_each_row_a_key and _outweighs_its_fill(spec)):
            return None
    return Window(low, high) if low <= high else None


def _value(limit: Expr, sizes: Sequence[int]) -> int:
    if limit.op in _FOLDS:
        return _FOLDS[limit.op](_value(x, sizes) for x in limit.args)
    return sizes[limit.value] if limit.op == "size" else limit.value


def _outweighs_its_fill(spec: Spec) -> bool:
    """Whether any plausible score in the window leaves the masked pairs no weight."""

    def is_mild_fill(x: Expr) -> bool:
        return x.op == "const" and x.dtype.is_floating_point and OVERWHELMING < x.value <= MASKED

    return not spec.score.ops & LOADS and not any(map(is_mild_fill, walk(spec.score)))

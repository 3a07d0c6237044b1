"""Reads a Spec as the one variant that PyTorch's CPU kernel has: a scaled product plus a mask."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

from compile_attn._ir.expr import Expr, const, positive_factor, where
from compile_attn._ir.masking import MASKED
from compile_attn._ir.spec import Spec


class Variant(NamedTuple):
    """score = product * scale + mask"""

    scale: float = 1.0
    mask: Expr | None = None
    # Whether the program overwrites scores, where the mask adds -inf. They differ on a NaN score,
    # and in a row with no other key.
    fills: bool = False


@lru_cache(maxsize=1024)
def variant_of(spec: Spec) -> Variant | None:
    is_more = spec.has_sink or spec.lookup or spec.returned_weights or not spec.weight.equals(1)
    if is_more or (spec.wants_statistics and (spec.wants_true_maxima or spec.grad_reads)):
        return None
    return _read(spec.score)


def _read(x: Expr) -> Variant | None:
    scored = [n for n, arg in enumerate(x.args) if "product" in arg.ops]
    if x.op == "product":
        return Variant()
    if len(scored) != 1 or (inner := _read(x.args[scored[0]])) is None:
        return None
    mask = inner.mask or const(0, x.dtype)
    if (factor := positive_factor(x)) and inner.mask is None:
        return Variant(inner.scale * factor)
    if x.op == "add":
        return inner._replace(mask=mask + x.args[1 - scored[0]])
    if x.op == "where" and scored[0] > 0:
        condition, fill = x.args[0], x.args[3 - scored[0]]
        if fill.op == "const" and fill.value <= MASKED:
            keeps = condition if scored[0] == 1 else ~condition
            return inner._replace(mask=where(keeps, mask, -math.inf), fills=True)
    return None

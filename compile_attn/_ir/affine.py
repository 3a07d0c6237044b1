"""Reads a score as `scale * product + bias`, which is all that PyTorch's own kernels compute."""

from __future__ import annotations

import math
from typing import NamedTuple

from compile_attn._ir.expr import Expr, const, positive_factor, with_args
from compile_attn._ir.masking import MASKED, OVERWHELMING


class Affine(NamedTuple):
    scale: float
    bias: Expr  # A fill stands in it as a term.
    mask: Expr  # The same, with -inf for each fill that is too mild to absorb a product.
    # Whether the program overwrites scores, where a kernel would add to them. The two differ on a
    # NaN score, and in a row with no other key.
    fills: bool = False
    rounds_alike: bool = True  # Else the program narrows the score, or scales it after a bias.


def as_affine(x: Expr, gain: float = 1.0) -> Affine | None:
    """`x` in that form, or None. `gain` is the factor that follows it."""
    if x.op == "product":
        return Affine(gain, const(0, x.dtype), const(0, x.dtype))
    scored = [arg for arg in x.args if "product" in arg.ops]
    factor = positive_factor(x)
    if len(scored) != 1 or (inner := as_affine(scored[0], gain * (factor or 1))) is None:
        return None
    if factor and inner.bias.equals(0):
        return inner
    bias, mask = ([y if arg is scored[0] else arg for arg in x.args] for y in inner[1:3])
    if x.op == "where":
        place = 2 if scored[0] is x.args[1] else 1
        if x.args[place].op != "const" or not (fill := x.args[place].value * gain) <= MASKED:
            return None
        if fill > OVERWHELMING:
            mask[place] = const(-math.inf, x.dtype)
        inner = inner._replace(fills=True)
    elif factor or x.op == "narrow":
        inner = inner._replace(rounds_alike=False)
    elif not (x.op == "add" or (x.op == "sub" and scored[0] is x.args[0])):
        return None
    return inner._replace(bias=with_args(x, *bias), mask=with_args(x, *mask))

"""The scalar operators of the expression language, each defined once in `OPS`.

An entry gives the printed form, the value on tensors, the derivative and the interval bounds.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from compile_attn._ir.expr import Expr, apply, const, index, where

DRAWS = 2**31  # A seed, and a random number of a Spec, is below this.
RANDOM = ("mix", "draw")  # The operators that give such a number.
# Before 2.14 a value at the bound of a clamp keeps its gradient. From then on it has none if the
# bound is a number, and shares it if the bound is a tensor, as under `maximum`.
CLAMP_STOPS_TIES = TorchVersion(torch.__version__) >= "2.14.dev0"


class Bounds(NamedTuple):
    """The least and greatest value. Of a condition: whether it always holds, and whether it may."""

    low: Expr
    high: Expr


@dataclass(frozen=True)
class Op:
    """One operator. Its printed name must exist in `lowerings/triton/kernels/functions.py`."""

    form: str  # As Python source, with the arguments in braces.
    value: Callable[..., Tensor]
    # (cotangent, result, *arguments) -> the cotangent of each argument. None: nothing flows back.
    derivative: Callable[..., tuple[Expr | None, ...]] | None = None
    # For integers and conditions: (*bounds of the arguments) -> bounds of the result.
    bounds: Callable[..., Bounds] | None = None


def _rising(op: str) -> Callable[..., Bounds]:
    """The bounds rule of an operator that never decreases in any argument."""
    return lambda *args: Bounds(*(apply(op, *ends) for ends in zip(*args, strict=True)))


def _spanning(*candidates: Expr) -> Bounds:
    """The smallest interval that holds all the candidates."""

    def pick(op: str) -> Expr:
        return reduce(lambda a, b: apply(op, a, b), candidates)

    return Bounds(pick("minimum"), pick("maximum"))


def _abs_bounds(x: Bounds) -> Bounds:
    least = apply("maximum", apply("maximum", x.low, -x.high), 0)
    return Bounds(least, apply("maximum", -x.low, x.high))


def _eq_bounds(a: Bounds, b: Bounds) -> Bounds:
    return Bounds((a.high <= b.low) & (b.high <= a.low), (a.low <= b.high) & (b.low <= a.high))


def _to_value_or_bound(g: Expr, lesser: Expr, greater: Expr) -> tuple[Expr, Expr]:
    """The gradients of a clamp, which lets a value through if these two are in order."""
    passes = lesser < greater if CLAMP_STOPS_TIES else lesser <= greater
    return where(passes, g, 0), where(lesser > greater, g, 0)


def _share_ties(g: Expr, y: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The gradients of a maximum or minimum. As in PyTorch, equal arguments get half each."""
    shared = where(apply("eq", a, b), g * 0.5, g)
    return where(apply("eq", a, y), shared, 0), where(apply("eq", b, y), shared, 0)


def _power_derivative(g: Expr, y: Expr, base: Expr, exponent: Expr) -> tuple[Expr, Expr]:
    """The gradients of a power. As in PyTorch, zero times infinity gives zero."""
    by_base = where(apply("eq", exponent, 0), 0, exponent * apply("pow", base, exponent - 1))
    by_exponent = where(apply("eq", base, 0) & (exponent >= 0), 0, y * apply("log", base))
    return g * by_base, g * by_exponent


def random_bits(seed: Expr, row: Expr) -> Expr:
    """Dropout's 31 random bits for each pair. Its row and its column have a hash each."""
    column = apply("mix", apply("mix", seed, 0x3C6EF372), index("j"))
    return apply("draw", apply("mix", seed, row), column)


def _mix(a: Tensor, b: Tensor) -> Tensor:
    """A 31-bit hash of two integers, with the multipliers of MurmurHash3."""
    x = (a ^ b) & 0xFFFFFFFF
    x = (x ^ x >> 16) * 0x85EBCA6B & 0xFFFFFFFF
    return ((x ^ x >> 13) * 0xC2B2AE35 & 0xFFFFFFFF) >> 1


def _draw(a: Tensor, b: Tensor) -> Tensor:
    """The upper bits of the product of two hashes, made odd: one multiplication for each pair.

    As in multiply-shift hashing, it is uniform and independent along a row or a column.
    """
    return ((2 * a + 1) * b + a) & (DRAWS - 1)  # (2a + 1) * (2b + 1) >> 1, within 63 bits.


OPS: dict[str, Op] = {
    "add": Op("{} + {}", torch.add, lambda g, y, a, b: (g, g), _rising("add")),
    "sub": Op(
        "{} - {}",
        torch.sub,
        lambda g, y, a, b: (g, -g),
        lambda a, b: Bounds(a.low - b.high, a.high - b.low),
    ),
    "mul": Op(
        "{} * {}",
        torch.mul,
        lambda g, y, a, b: (g * b, g * a),
        lambda a, b: _spanning(*(x * y for x in a for y in b)),
    ),
    "div": Op("{} / {}", torch.div, lambda g, y, a, b: (g / b, -g * (y / b))),
    "neg": Op("-{}", torch.neg, lambda g, y, x: (-g,), lambda x: Bounds(-x.high, -x.low)),
    "abs": Op(
        "absolute({})",
        torch.abs,
        lambda g, y, x: (where(x < 0, -g, where(x > 0, g, 0)),),
        _abs_bounds,
    ),
    "maximum": Op("maximum({}, {})", torch.maximum, _share_ties, _rising("maximum")),
    "minimum": Op("minimum({}, {})", torch.minimum, _share_ties, _rising("minimum")),
    "clamp_min": Op(
        "maximum({}, {})",
        torch.clamp_min,
        lambda g, y, x, low: _to_value_or_bound(g, low, x),
        _rising("maximum"),
    ),
    "clamp_max": Op(
        "minimum({}, {})",
        torch.clamp_max,
        lambda g, y, x, high: _to_value_or_bound(g, x, high),
        _rising("minimum"),
    ),
    "exp": Op("exp({})", torch.exp, lambda g, y, x: (g * y,)),
    "log": Op("log({})", torch.log, lambda g, y, x: (g / x,)),
    "log2": Op("log2({})", torch.log2, lambda g, y, x: (g / (x * math.log(2)),)),
    "log1p": Op("log(1 + {})", torch.log1p, lambda g, y, x: (g / (x + 1),)),
    "pow": Op("power({}, {})", torch.pow, _power_derivative),
    "sin": Op("sin({})", torch.sin, lambda g, y, x: (g * apply("cos", x),)),
    "cos": Op("cos({})", torch.cos, lambda g, y, x: (-g * apply("sin", x),)),
    "floor": Op("floor({})", torch.floor, lambda g, y, x: (const(0, g.dtype),)),
    "rsqrt": Op("1 / sqrt({})", torch.rsqrt, lambda g, y, x: (g * y * y * y * -0.5,)),
    "sqrt": Op("sqrt({})", torch.sqrt, lambda g, y, x: (g / (y * 2),)),
    "tanh": Op("tanh({})", torch.tanh, lambda g, y, x: (g * (1 - y * y),)),
    "erf": Op(
        "erf({})", torch.erf, lambda g, y, x: (g * apply("exp", -x * x) * (2 / math.sqrt(math.pi)),)
    ),
    "sigmoid": Op("sigmoid({})", torch.sigmoid, lambda g, y, x: (g * (1 - y) * y,)),
    "log_sigmoid": Op(
        "log_sigmoid({})",
        torch.nn.functional.logsigmoid,
        lambda g, y, x: (g * apply("sigmoid", -x),),
    ),
    "detach": Op("{}", Tensor.detach),
    "where": Op(
        "where({}, {}, {})",
        torch.where,
        lambda g, y, c, a, b: (None, where(c, g, 0), where(c, 0, g)),
        lambda c, a, b: _spanning(*a, *b),
    ),
    "floor_div": Op("floor_div({}, {})", torch.floor_divide),
    "remainder": Op("remainder({}, {})", torch.remainder),
    "mix": Op("mix({}, {})", _mix),
    "draw": Op("draw({}, {})", _draw),
    "lt": Op("{} < {}", torch.lt, bounds=lambda a, b: Bounds(a.high < b.low, a.low < b.high)),
    "le": Op("{} <= {}", torch.le, bounds=lambda a, b: Bounds(a.high <= b.low, a.low <= b.high)),
    "eq": Op("{} == {}", torch.eq, bounds=_eq_bounds),
    "and": Op("{} & {}", torch.logical_and, bounds=_rising("and")),
    "or": Op("{} | {}", torch.logical_or, bounds=_rising("or")),
    "not": Op("{} == 0", torch.logical_not, bounds=lambda x: Bounds(~x.high, ~x.low)),
}

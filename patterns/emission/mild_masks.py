"""Lets kernels skip the tiles under a mild added mask, such as -1e4 or -1e9.

A large product could lift such a pair again. So the graph bounds the products by the longest query
and key, and where the sum is surely a mask, the score says so: clamped to MASKED, it has the
same value there. With longer vectors nothing is skipped.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from functools import cached_property, reduce
from itertools import permutations

import torch
from torch import fx

from compile_attn._ir.calculus import is_dense
from compile_attn._ir.expr import FALSE, Expr, apply, const, node, positive_factor, walk, where
from compile_attn._ir.masking import MASKED, OVERWHELMING
from compile_attn._ir.spec import Slot
from compile_attn.patterns.axes import extent, hint
from compile_attn.patterns.emission.builder import Builder
from compile_attn.patterns.emission.in_graph import InGraph
from compile_attn.patterns.site import Layout
from compile_attn.patterns.values import Value

aten = torch.ops.aten

# The bound reads the queries and keys once more. At half this length, even a causal training step
# loses by it.
LEAST_KEYS = 2048
_LOW = -8000.0  # A term this low is a mask,
_HEADROOM = 6000.0  # if the others add no more. That leaves as much as MASKED for rounding.
_MAX_STEPS = 6  # From a constant to the tensor that is added.


def mild_terms(score: Expr, layout: Layout) -> list[Expr]:
    """What a site adds that the program makes from a mild constant. None if it is too short."""
    terms = [x for x in _terms(_unfilled(score)) if "product" not in x.ops]
    mild = [x for x in terms if any(map(_is_mild, _constants_in(x)))]
    return mild if min(hint(extent(layout.i)), hint(extent(layout.j))) >= LEAST_KEYS else []


def with_mild_masks(
    score: Expr, mild: Collection[Expr], q: fx.Node, k: fx.Node, builder: Builder
) -> Expr:
    """The same score, over the leaves of a Spec, in a form that shows where it is masked."""
    bounds, terms, is_masked = _Bounds(q, k, builder), list(_terms(_unfilled(score))), FALSE
    for n, term in enumerate(terms):
        if term in mild and (is_low := _is_low(term)) is not FALSE:
            rest = reduce(Expr.__add__, terms[:n] + terms[n + 1 :])
            if (bound := bounds.above(rest)) is not None:
                is_masked |= is_low & bounds.as_read(bound <= _HEADROOM)
    return where(is_masked, apply("clamp_max", score, MASKED), score)


class _Bounds:
    """Upper bounds over all pairs, as formulas of numbers that the graph computes."""

    def __init__(self, q: fx.Node, k: fx.Node, builder: Builder) -> None:
        self._operands, self._builder = (q, k), builder
        self._given: dict[Expr, fx.Node] = {}

    def above(self, x: Expr) -> Expr | None:
        match x.op:
            case "const":
                return const(x.value, torch.float32)
            case "tanh":
                return const(1, torch.float32)
            case "read" if not is_dense(x):
                return self._largest(x.value.number)
            case "cast" | "narrow" if x.args[0].dtype.is_floating_point:
                return self.above(x.args[0])
            case "mul" | "div" if factor := positive_factor(x):
                return (bound := self.above(x.args[0])) and bound * factor
            case "add" | "where":
                a, b = map(self.above, x.args[-2:])
                return a and b and (a + b if x.op == "add" else apply("maximum", a, b))
        return self._magnitude(x) if "product" in x.ops else None

    def _magnitude(self, x: Expr) -> Expr | None:
        """A bound on `abs(x)`, for a product with scales that only the run knows."""
        call = self._builder.call
        match x.op, x.args:
            case "const", _:
                return const(abs(x.value), torch.float32)
            case "product", _:
                return self._largest_product
            case "read", _ if x.dtype.is_floating_point and not is_dense(x):
                return self._largest(call(aten.abs.default, x.value.number))
            case "mul", _:
                a, b = map(self._magnitude, x.args)
                return a and b and a * b
            case "div", (dividend, divisor) if divisor.op == "read" and not is_dense(divisor):
                inverse = call(aten.reciprocal.default, divisor.value.number)
                a = self._magnitude(dividend)
                return a and a * self._largest(call(aten.abs.default, inverse))
        return None

    def as_read(self, condition: Expr) -> Expr:
        if condition.op == "const":
            return condition
        builder = self._builder
        device = builder.example(self._operands[0]).device
        holds = builder.call(
            aten.view.default, InGraph(builder, [], device, self._given)(condition), [1] * 4
        )
        return node("read", torch.bool, value=Slot(holds))

    @cached_property
    def _largest_product(self) -> Expr:
        call = self._builder.call
        floats = (
            call(aten.to.dtype, call(aten.detach.default, x), torch.float32) for x in self._operands
        )
        q, k = (self._largest(call(aten.linalg_vector_norm.default, x, 2, [-1])) for x in floats)
        return q * k

    def _largest(self, x: fx.Node) -> Expr:
        """The largest element, or zero if that is more. A tensor may be empty."""
        call, leaf = self._builder.call, node("largest", torch.float32, value=x)
        flat = call(aten.reshape.default, call(aten.detach.default, x), [-1])
        padded = call(
            aten.constant_pad_nd.default, call(aten.to.dtype, flat, torch.float32), [0, 1]
        )
        self._given[leaf] = call(aten.amax.default, padded)
        return leaf


def _unfilled(score: Expr) -> Expr:
    """The score before its last fills. The clamp does not change what those have masked."""
    if score.op in ("cast", "narrow") and score.args[0].dtype.is_floating_point:
        return _unfilled(score.args[0])
    for fill, other in permutations(score.args[1:] if score.op == "where" else (), 2):
        if fill.op == "const" and fill.value <= MASKED:
            return _unfilled(other)
    return score


def _terms(x: Expr) -> Iterator[Expr]:
    """What `x` is the sum of, up to rounding."""
    if x.op in ("cast", "narrow") and x.args[0].dtype.is_floating_point:
        yield from _terms(x.args[0])
    elif x.op in ("add", "sub") and all(arg.op != "const" for arg in x.args):
        yield from _terms(x.args[0])
        yield from _terms(x.args[1] if x.op == "add" else -x.args[1])
    else:
        yield x


def _is_low(term: Expr) -> Expr:
    """The condition for it. A choice between constants stays a condition on positions."""
    if term.op == "where":
        return where(term.args[0], *map(_is_low, term.args[1:]))
    return term <= _LOW


def _constants_in(term: Expr) -> Iterator[object]:
    for x in walk(term):
        if x.op == "const":
            yield x.value
        elif x.op == "read" and not x.value.requires_grad:
            yield from _arguments_behind(x.value.value, _MAX_STEPS)


def _arguments_behind(value: Value, steps: int) -> Iterator[object]:
    yield from (value.arguments.get(x) for x in ("other", "value", "s", "fill_value"))
    yield value.literal
    for source in value.inputs if steps else ():
        yield from _arguments_behind(source, steps - 1)


def _is_mild(number: object) -> bool:
    """float16's own minimum is a mask already."""
    if not isinstance(number, int | float):
        return False
    is_minimum = math.isclose(abs(number), torch.finfo(torch.float16).max)
    return -_LOW <= abs(number) < -OVERWHELMING and not is_minimum

"""Says what one element of a recorded tensor is, as a formula over named axes.

What derives from the product of queries and keys must have a rule. What does not is inlined where
that saves storing a tensor of queries by keys, and is otherwise captured and read as it is.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from compile_attn import _torch
from compile_attn._ir.expr import (
    LOADS,
    TRUE,
    Expr,
    apply,
    cast,
    compute_dtype,
    const,
    narrow,
    node,
    walk,
)
from compile_attn._ir.masking import find_masks
from compile_attn.patterns.axes import (
    At,
    Axis,
    Span,
    axes_in,
    broadcast,
    identify,
    index_expr,
    is_whole,
    size_expr,
)
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.rules import RULES, VIEWS
from compile_attn.patterns.sources import Source
from compile_attn.patterns.values import FLOATS, READABLE, Step, Value

MAX_DEPTH = 64  # Operators from the weights to anything that is inlined.
MAX_INLINED = 200  # Nodes in the formula of a mask or a bias.


@dataclass
class Describer:
    step: Step  # Before which the call will stand.
    device: torch.device
    dtype: torch.dtype  # Of the weights, as they meet the values.
    outer: At  # The places along all but the keys.
    rows: Span  # Those among them that the program has as rows of its matrices.
    keys: Span
    scored: set[Value]  # The values that derive from the product.
    described: dict[Hashable, tuple[Value, At, Expr]] = field(default_factory=dict)
    _failed: dict[Hashable, Refusal] = field(default_factory=dict)
    _depth: int = 0

    # For the rules

    def element(self, value: Value, at: At) -> Expr:
        key = (value, identify(at))
        if key in self._failed:
            raise self._failed[key]
        if key not in self.described:
            self._depth += 1
            try:
                self.described[key] = (value, at, self._describe(value, at))
            except Refusal as refusal:
                self._failed[key] = refusal
                raise
            finally:
                self._depth -= 1
        return self.described[key][2]

    def operand(self, given: Any, at: At, dtype: torch.dtype | None = None) -> Expr:
        """A tensor or a number, broadcast to `at` and converted as an operator of `dtype` would."""
        if not isinstance(given, Value):
            x = self._number(given)
            return x if dtype is None else cast(x, dtype)
        x = self.element(given, broadcast(at, given.shape))
        if dtype is None or dtype == given.dtype or self.is_scored(given):
            return cast(x, dtype or x.dtype)
        # A single number joins in at the precision of the arithmetic, not of the result.
        is_widened = torch.promote_types(given.dtype, dtype) == dtype and given.dtype in FLOATS
        keeps_value = is_widened or not given.shape or not dtype.is_floating_point
        return cast(x, dtype) if keeps_value else narrow(x, dtype)

    def stored(self, value: Value, x: Expr) -> Expr:
        """The result of arithmetic, rounded to the type of `value` where that decides something.

        Masks and biases are computed exactly as eager does. Scores keep their extra precision,
        except next to a mask, where rounding and overflow decide what a fully masked row returns.
        """
        if not self.is_scored(value):
            return x if value.dtype == torch.int32 else narrow(x, value.dtype)
        if value.is_float_cast and value.dtype.itemsize < self.dtype.itemsize:
            return narrow(x, value.dtype)  # It loses more than the rest of the site does.
        if any(op == "softmax" or op.startswith("row_") for op in x.ops):
            return x
        adds_tensor = value.dtype == torch.float16 and x.op == "add" and bool(x.ops & LOADS)
        return narrow(x, value.dtype) if adds_tensor or find_masks(x).clear is not TRUE else x

    def matrix(self, value: Value, at: At) -> Source:
        """An operand of a product, from before the views, copies and one cast that led up to it."""
        return self._reachable(value, at, casts=1)

    def is_scored(self, value: Value) -> bool:
        return value in self.scored

    def has_gradient(self, value: Value) -> bool:
        return value.is_learned and self.step.modes.grad

    def varies_with_key(self, at: At) -> bool:
        return not axes_in(*at).isdisjoint(self.keys.atoms)

    def draws_for_each_pair(self, value: Value, at: At) -> bool:
        return self.is_scored(value) and axes_in(*at) >= axes_in(*self.outer, self.keys)

    def reads_dense(self, x: Expr) -> bool:
        return any(self._is_dense(source.axes) for source in sources_in(x))

    # The policy

    def _describe(self, value: Value, at: At) -> Expr:
        if self.is_scored(value):
            return self._by_rule(value, at)
        is_dense = self._is_dense(axes_in(*at))
        if is_dense or value.is_synthetic:
            try:
                inlined = self._by_rule(value, at)
            except Refusal:
                return self._capture(value, at)
            if self._is_worth_inlining(value, inlined, is_dense):
                return inlined
            try:
                return self._capture(value, at)
            except Refusal:
                return inlined
        return self._capture(value, at)

    def _by_rule(self, value: Value, at: At) -> Expr:
        if not has_rule(value) or self._depth > MAX_DEPTH:
            raise Refusal(Reason.UNKNOWN_STEP, value.name)
        is_detached = self._is_detached(value)
        if is_detached and value.in_place:  # The gradient flows on as if nothing had happened.
            raise Refusal(Reason.UNKNOWN_STEP, "an in-place edit under no_grad")
        if value.name in VIEWS:
            x = self.element(value.source, VIEWS[value.name](value, at))
        else:
            x = RULES[value.name](self, value, at)
        return apply("detach", x) if is_detached and x.dtype.is_floating_point else x

    def _is_worth_inlining(self, value: Value, x: Expr, is_dense: bool) -> bool:
        if not is_dense:  # Index arithmetic is free; anything else is computed once, in the graph.
            return x.op == "const" or not any(
                p.op in LOADS or p.dtype.is_floating_point for p in walk(x)
            )
        stored = {s.value for s in sources_in(x) if self._is_dense(s.axes) and s.value.op}
        saves_memory = value.name in VIEWS or sum(map(_bytes, stored)) <= _bytes(value)
        return saves_memory and len(walk(x)) <= MAX_INLINED

    def _capture(self, value: Value, at: At) -> Expr:
        source = self._reachable(value, at, casts=0)
        is_elsewhere = source.value.device != self.device and source.value.shape != ()
        if value.dtype not in READABLE or is_elsewhere:
            raise Refusal(Reason.UNKNOWN_STEP, f"a {value.dtype} tensor on {value.device}")
        if self.has_gradient(value) and source.spans is None:
            raise Refusal(Reason.UNKNOWN_STEP, "a learned tensor at computed indices")
        return node("read", compute_dtype(value.dtype), map(index_expr, source.at), source)

    def _reachable(self, value: Value, at: At, casts: int) -> Source:
        """The earliest tensor that the graph still has, of those that `value` merely rearranges."""
        origins = list(self._origins(value, at, casts))[::-1]
        for origin, place in sorted(origins, key=lambda x: x[0].holder is None):
            if origin.is_reachable_at(self.step):
                return Source(origin, place, origin.is_learned)
        raise Refusal(Reason.OVERWRITTEN if value.is_plain else Reason.TRANSFORMED)

    def _origins(self, value: Value, at: At, casts: int) -> Iterator[tuple[Value, At]]:
        yield value, at
        if not has_rule(value) or self._is_detached(value) or not is_whole(at, value.shape):
            return
        if value.name in VIEWS and value.dtype == value.source.dtype:
            place = VIEWS[value.name](value, at)
            if is_whole(place, value.source.shape):
                yield from self._origins(value.source, place, casts)
        elif casts and value.is_float_cast:
            yield from self._origins(value.source, at, casts - 1)

    def _number(self, number: Any) -> Expr:
        if isinstance(number, torch.SymInt):
            return size_expr(number)
        if isinstance(number, torch.SymFloat):
            symbol = _torch.symbol_of(number)
            if not symbol.is_number:
                return node("scalar", torch.float64, value=symbol)
            number = float(symbol)
        if not isinstance(number, int | float):
            raise Refusal(Reason.UNKNOWN_STEP, f"an argument of type {type(number).__name__}")
        return const(number, torch.float64 if isinstance(number, float) else torch.int64)

    def _is_detached(self, value: Value) -> bool:
        return self.step.modes.grad and not value.step.modes.grad and value.is_learned

    def _is_dense(self, axes: set[Axis]) -> bool:
        return not axes.isdisjoint(self.keys.atoms) and not axes.isdisjoint(self.rows.atoms)


def has_rule(value: Value) -> bool:
    is_known = value.name in VIEWS or value.name in RULES
    # What lies behind the result of a fused site is gone.
    return is_known and value.dtype in READABLE and not value.is_replaced


def sources_in(*formulas: Expr) -> list[Source]:
    return [x.value for x in walk(*formulas) if x.op == "read"]


def _bytes(value: Value) -> int:
    return value.numel * value.dtype.itemsize

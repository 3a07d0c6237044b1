"""Describes one element of a recorded tensor as a formula over named axes.

What derives from the product of queries and keys must have a rule. Anything else is inlined if that
saves storing a [queries, keys] tensor. Otherwise it is captured: the kernel loads it.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeGuard

import torch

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
from compile_attn._ir.spec import QUANTISED
from compile_attn._torch.fakes import symbol_of
from compile_attn._torch.nodes import calls_sdpa
from compile_attn.patterns.axes import (
    At,
    Axis,
    Position,
    Span,
    axes_in,
    broadcast,
    clamped,
    hint,
    identify,
    index_expr,
    size_expr,
)
from compile_attn.patterns.diagonals import find_distance, is_fragile
from compile_attn.patterns.limits import MAX_DEPTH, MAX_INLINED, chain_too_long
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.rules import RULES, VIEWS
from compile_attn.patterns.rules.indexing import INDEXINGS
from compile_attn.patterns.rules.reductions import CONTRACTIONS, ROW_LEAVES
from compile_attn.patterns.sources import Source, sources_in
from compile_attn.patterns.values import FLOATS, READABLE, Step, Value


class Element(NamedTuple):
    value: Value
    at: At
    formula: Expr


@dataclass
class Describer:
    """Builds the formulas of one stretch of keys, by applying the rules from result to operand.

    The rules call back into it for the elements of their operands.
    """

    step: Step  # The call goes before it.
    device: torch.device
    dtype: torch.dtype  # Of the weights, as they meet the values.
    outer: tuple[Span, ...]  # The places along all but the keys. The program's rows come last.
    keys: Span
    scored: set[Value]  # The values that derive from the product.
    described: dict[Hashable, Element] = field(default_factory=dict)
    _failed: dict[Hashable, Refusal] = field(default_factory=dict)
    _depth: int = 0

    # For the rules

    def element(self, value: Value, at: At) -> Expr:
        """The formula of `value[at]`. Raises `Refusal` if there is none."""
        key = (value, identify(at))
        if key in self._failed:
            raise self._failed[key]
        if key not in self.described:
            self._depth += 1
            try:
                self.described[key] = Element(value, at, self._describe(value, at))
            except Refusal as refusal:
                refusal.location = refusal.location or (value.step.location if value.op else None)
                refusal.elements.append((value, at))
                self._failed[key] = refusal
                raise
            finally:
                self._depth -= 1
        return self.described[key].formula

    def operand(self, given: Any, at: At, dtype: torch.dtype | None = None) -> Expr:
        """A tensor or a number, broadcast to `at` and converted as an operator of `dtype` would."""
        if not isinstance(given, Value):
            x = self._number(given)
            return x if dtype is None else cast(x, dtype)
        x = self.element(given, broadcast(at, given.shape))
        if dtype is None or dtype == given.dtype or self.is_scored(given):
            return cast(x, dtype or x.dtype)
        is_widened = torch.promote_types(given.dtype, dtype) == dtype
        if not dtype.is_floating_point:  # Only a single number can be of a wider type. It wraps.
            fits = is_widened or (dtype == torch.int32 and not _may_wrap(x))
            return cast(x, dtype) if fits else narrow(x, dtype)
        # A single number joins in at the precision of the arithmetic, not of the result.
        keeps_value = (is_widened and given.dtype in FLOATS) or not given.shape
        return cast(x, dtype) if keeps_value else narrow(x, dtype)

    def stored(self, value: Value, x: Expr) -> Expr:
        """The result of arithmetic, rounded to the type of `value` where that decides something.

        Masks and biases are computed exactly as eager does. Scores keep their extra precision,
        except next to a mask, where rounding and overflow decide what a fully masked row returns.
        """
        if not self.is_scored(value):
            return x if value.dtype == torch.int32 and not _may_wrap(x) else narrow(x, value.dtype)
        if value.is_float_cast and value.dtype.itemsize < self.dtype.itemsize:
            return narrow(x, value.dtype)  # It loses more than the rest of the site does.
        if "softmax" in x.ops or x.ops & ROW_LEAVES:
            return x
        adds_tensor = value.dtype == torch.float16 and x.op == "add" and bool(x.ops & LOADS)
        return narrow(x, value.dtype) if adds_tensor or find_masks(x).unmasked is not TRUE else x

    def matrix(self, value: Value, at: At) -> Source:
        """An operand of a matmul, from before the views, copies and one cast that led up to it."""
        source = self._reachable(value, at, casts=1)
        if source.spans is None:
            raise Refusal(Reason.NOT_A_PRODUCT)
        is_copied, is_saved = _is_named_copy(value, source.value), _is_saved(value, source.value)
        return replace(source, is_copied=is_copied, is_saved=is_saved)

    def decided(self, x: Expr) -> Expr:
        """Check a comparison or a cut to an integer, whose input must match eager bit for bit."""
        if any(
            find_distance(part, self.keys.atoms) is None for part in filter(is_fragile, walk(x))
        ):
            raise Refusal(Reason.UNKNOWN_STEP, "a decision that rounding could change")
        return x

    def is_scored(self, value: Value) -> bool:
        """Whether `value` derives from the product of queries and keys."""
        return value in self.scored

    def has_gradient(self, value: Value) -> bool:
        return value.requires_grad and self.step.modes.differentiates

    def varies_with_key(self, at: At) -> bool:
        return not axes_in(*at).isdisjoint(self.keys.atoms)

    def is_along_keys(self, position: Position) -> TypeGuard[Span]:
        return isinstance(position, Span) and position.atoms == self.keys.atoms

    def draws_for_each_pair(self, value: Value, at: At) -> bool:
        """Whether a dropout on `value` draws one number for each pair of query and key."""
        return self.is_scored(value) and axes_in(*at) >= axes_in(*self.outer, self.keys)

    def reads_dense(self, x: Expr) -> bool:
        return any(self._is_dense(source.axes) for source in sources_in(x))

    # Inline or capture

    def _describe(self, value: Value, at: At) -> Expr:
        """Inline `value` by its rule, or capture it, whichever is cheaper."""
        if self.is_scored(value):
            return self._by_rule(value, at)
        # To read one edited line of a mask, we would have to store all of it.
        is_dense = self._is_dense(axes_in(*at)) or value.memory.is_edited_in_part
        # A decoding step is so short that one more kernel for its mask would show.
        is_mask = value.dtype == torch.bool or value.name == "where"
        is_dense |= is_mask and not self.outer[-1].atoms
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
        if value.is_replaced:
            raise Refusal(Reason.WEIGHTS_USED)
        if not has_rule(value):
            raise Refusal(Reason.UNKNOWN_STEP, value.name)
        if self._depth > MAX_DEPTH:
            raise chain_too_long()
        is_detached = self._is_detached(value)
        if is_detached and value.in_place:  # The gradient flows on as if nothing had happened.
            raise Refusal(Reason.UNKNOWN_STEP, "an in-place edit under no_grad")
        if is_detached and value.step.modes.has_tangents:
            raise Refusal(Reason.UNKNOWN_STEP, "no_grad, which stops gradients and no tangents")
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
        tables = [s.value for s in sources_in(x) if s.requires_grad and s.spans is None]
        if tables and torch.are_deterministic_algorithms_enabled():
            return False  # Their gradients are summed in no fixed order.
        tables += [s.value for s in sources_in(x) if s.value.op and self._is_skewed(s)]
        if any(2 * table.numel > value.numel for table in tables):
            return False  # A copy is no larger, and faster to read and to differentiate.
        stored = {s.value for s in sources_in(x) if self._is_dense(s.axes) and s.value.op}
        saves_memory = value.name in VIEWS or sum(map(_bytes, stored)) <= _bytes(value)
        return saves_memory and len(walk(x)) <= MAX_INLINED

    def _is_skewed(self, source: Source) -> bool:
        """Whether each pair would divide to find its place, as after a pad and a reshape."""
        parts = walk(*map(index_expr, source.at))
        return any(x.op in ("floor_div", "remainder") and self._is_dense(axes_in(x)) for x in parts)

    def _capture(self, value: Value, at: At) -> Expr:
        """A `read` leaf, by which the kernel loads `value` from memory."""
        source = self._reachable(value, tuple(map(clamped, at, value.shape)), casts=0)
        is_elsewhere = source.value.device != self.device and source.value.shape != ()
        if value.dtype not in READABLE or is_elsewhere:
            raise Refusal(Reason.UNKNOWN_STEP, f"a {value.dtype} tensor on {value.device}")
        is_stored = source.spans is not None and self._is_dense(source.axes)
        if is_stored and source.value.step.stores_no_pairs:
            raise Refusal(Reason.UNKNOWN_STEP, value.name)
        return node("read", compute_dtype(value.dtype), map(index_expr, source.at), source)

    def _reachable(self, value: Value, at: At, casts: int) -> Source:
        """The earliest tensor that the graph still has, of those that `value` merely rearranges."""
        origins = list(self._origins(value, at, casts))[::-1]
        for origin, place in sorted(origins, key=lambda x: x[0].holder is None):
            if origin.is_reachable_at(self.step):
                return Source(origin, place, self._requires_grad(origin, place))
        raise Refusal(Reason.OVERWRITTEN if value.is_plain else Reason.TRANSFORMED)

    def _requires_grad(self, value: Value, at: At) -> bool:
        """Whether to mark a read as requiring a gradient, which also rules it out as a mask.

        A dense parameter counts under `no_grad` too, so that no block mask has to scan it.
        """
        is_dense = Source(value, at).spans is not None and self._is_dense(axes_in(*at))
        return self.has_gradient(value) or (value.requires_grad and is_dense)

    def _origins(self, value: Value, at: At, casts: int) -> Iterator[tuple[Value, At]]:
        """`value`, and the earlier tensors that it is a view or a cast of, each with the place."""
        yield value, at
        if not has_rule(value) or self._is_detached(value) or _cuts(value, at) == math.inf:
            return
        if (place := self._place_in_source(value, at)) is not None:
            if _cuts(value.source, place) <= _cuts(value, at):
                yield from self._origins(value.source, place, casts)
        elif casts and value.is_float_cast:
            yield from self._origins(value.source, at, casts - 1)

    def _place_in_source(self, value: Value, at: At) -> At | None:
        """For a view, and for `x[b, i]` in a function of FlexAttention's, which copies nothing."""
        if value.name in VIEWS and value.dtype == value.source.dtype:
            return VIEWS[value.name](value, at)
        if value.name in INDEXINGS and value.step.stores_no_pairs:
            with suppress(Refusal):
                return INDEXINGS[value.name](self, value, at)
        return None

    def _number(self, number: Any) -> Expr:
        if isinstance(number, torch.SymInt):
            return size_expr(number)
        if isinstance(number, torch.SymFloat):
            symbol = symbol_of(number)
            if not symbol.is_number:
                return node("scalar", torch.float64, value=symbol)
            number = float(symbol)
        if not isinstance(number, int | float):
            raise Refusal(Reason.UNKNOWN_STEP, f"an argument of type {type(number).__name__}")
        return const(number, torch.float64 if isinstance(number, float) else torch.int64)

    def _is_detached(self, value: Value) -> bool:
        return self.step.modes.grad and not value.step.modes.grad and value.requires_grad

    def _is_dense(self, axes: set[Axis]) -> bool:
        return not axes.isdisjoint(self.keys.atoms) and not axes.isdisjoint(self.outer[-1].atoms)


def has_rule(value: Value) -> bool:
    is_known = value.name in VIEWS or value.name in RULES
    is_moved = value.name in VIEWS or value.name in INDEXINGS
    is_readable = value.dtype in READABLE or (is_moved and value.dtype in QUANTISED)
    # What lies behind the result of a fused site is gone.
    return is_known and is_readable and not value.is_replaced


def is_saved_by_a_library_kernel(value: Value) -> bool:
    """Whether a kernel of `scaled_dot_product_attention` saves `value` for backward."""
    views = (x for x in value.users if x.name in VIEWS and x.memory is value.memory)
    kernels = (x for x in value.users if x.name.startswith("_scaled_dot_product"))
    is_saved = any(x.step.modes.grad and x.requires_grad for x in kernels)
    return is_saved or any(map(is_saved_by_a_library_kernel, views))


def _is_saved(factor: Value, origin: Value) -> bool:
    """Whether eager keeps `origin` itself, for the gradient of the other factor of a product."""
    products = [x for x in factor.users if x.name in CONTRACTIONS]
    if any(calls_sdpa(x.step.node) for x in products):  # Those are only our spelling.
        return is_saved_by_a_library_kernel(origin)
    others = (y for x in products for y in x.inputs[-2:] if y is not factor)
    return factor.memory is origin.memory and any(x.requires_grad for x in others)


def _is_named_copy(value: Value, origin: Value) -> bool:
    """Whether the program copies `origin` on the way to `value`, other than within the product.

    A copy with the same type and layout does not count, since Inductor removes it.
    """

    def form(x: Value) -> tuple[object, ...]:
        steps = (
            hint(step) for size, step in zip(x.shape, x.strides, strict=True) if hint(size) > 1
        )
        return x.dtype, x.numel, *steps

    is_named = False
    while value is not origin:
        is_named |= value.holder is not None
        if (
            is_named
            and value.memory is not value.source.memory
            and form(value) != form(value.source)
        ):
            return True
        value = value.source
    return False


def _may_wrap(x: Expr) -> bool:
    """Whether `x` may overflow 32 bits. Sums of positions and small numbers do not."""
    integers = [part for part in walk(x) if part.dtype == torch.int64]
    is_large = any(part.op == "const" and abs(part.value) > 2**26 for part in integers)
    return is_large or any(part.op in ("mul", "read", "cast") for part in integers)


def _cuts(value: Value, at: At) -> float:
    """How many slices it takes to get the places. Infinite if slices will not do."""
    spans = Source(value, at).spans
    if spans is None:
        return math.inf
    return sum(not span.covers(size) for span, size in zip(spans, value.shape, strict=True))


def _bytes(value: Value) -> int:
    return value.numel * value.dtype.itemsize

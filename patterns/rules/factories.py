"""Rules for the operators that make a tensor out of numbers."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from compile_attn._ir.expr import Expr, apply, const, narrow
from compile_attn.patterns.axes import At, index_expr
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.rules.registry import rule
from compile_attn.patterns.values import Value

if TYPE_CHECKING:
    from compile_attn.patterns.describe import Describer


@rule("zeros", "zeros_like", "new_zeros", "zero", "ones", "ones_like", "new_ones")
def _zeros_or_ones(describer: Describer, value: Value, at: At) -> Expr:
    return const(int("ones" in value.name), value.dtype)


@rule("full", "full_like", "new_full", "fill", "scalar_tensor")
def _full(describer: Describer, value: Value, at: At) -> Expr:
    number = next(value[name] for name in ("fill_value", "value", "s") if name in value.arguments)
    return narrow(describer.operand(number, at, value.dtype), value.dtype)


@rule("lift_fresh", "lift_fresh_copy")
def _literal(describer: Describer, value: Value, at: At) -> Expr:
    if value.literal is None:
        raise Refusal(Reason.UNKNOWN_STEP, "a literal tensor")
    return const(value.literal, value.dtype)


@rule("arange")
def _arange(describer: Describer, value: Value, at: At) -> Expr:
    start, step = value.arguments.get("start", 0), value.arguments.get("step", 1)
    if not all(isinstance(x, int | torch.SymInt) for x in (start, step)):
        raise Refusal(Reason.UNKNOWN_STEP, "arange in fractions")
    start, step = (describer.operand(x, at, torch.int64) for x in (start, step))
    return narrow(index_expr(at[0]) * step + start, value.dtype)


@rule("eye")
def _eye(describer: Describer, value: Value, at: At) -> Expr:
    return narrow(apply("eq", *map(index_expr, at)), value.dtype)

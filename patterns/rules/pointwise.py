"""Rules for the pointwise operators. Most are one line of `_ARITHMETIC`."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

import torch

from compile_attn._ir.calculus import requires_grad
from compile_attn._ir.expr import FALSE, Expr, apply, cast, const, narrow, node, where
from compile_attn._ir.ops import CLAMP_STOPS_TIES, DRAWS
from compile_attn.patterns.axes import At, identify
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.rules.registry import rule
from compile_attn.patterns.values import Value

if TYPE_CHECKING:
    from compile_attn.patterns.describe import Describer


def _power(base: Expr, exponent: Expr) -> Expr:
    if exponent.op == "const" and exponent.value in (1, 2, 3, 4):
        return reduce(Expr.__mul__, [base] * int(exponent.value))
    if exponent.equals(0.5):
        return apply("sqrt", base)
    if not base.dtype.is_floating_point:
        raise Refusal(Reason.UNKNOWN_STEP, "a power of integers")
    return apply("pow", base, exponent)


def _logaddexp(a: Expr, b: Expr) -> Expr:
    gap = where(apply("eq", a, b), 0, apply("abs", a - b))  # Equal infinities have none.
    return apply("maximum", a, b) - apply("log_sigmoid", gap)


def _expm1(x: Expr) -> Expr:
    return apply("tanh", x * 0.5) * (apply("exp", x) + 1)  # exp(x) - 1 would cancel near zero.


def _elu(x: Expr, alpha: Expr, scale: Expr | float, input_scale: Expr) -> Expr:
    negative = where(x > 0, 0, x)  # Else `exp` may overflow, and its gradient be 0 * inf.
    return where(x > 0, x, _expm1(negative * input_scale) * alpha) * scale


# By ATen name. The arguments come in the order of the schema, all in the type of the result.
_ARITHMETIC: dict[str, Callable[..., Expr]] = {
    "add": lambda a, b, alpha: a + b * alpha,
    "sub": lambda a, b, alpha: a - b * alpha,
    "rsub": lambda a, b, alpha: b - a * alpha,
    "reciprocal": lambda x: 1 / x,
    "addcmul": lambda x, a, b, factor: x + factor * a * b,
    "addcdiv": lambda x, a, b, factor: x + factor * a / b,
    "logaddexp": _logaddexp,
    "exp2": lambda x: apply("exp", x * math.log(2)),
    "expm1": _expm1,
    "elu": _elu,
    "celu": lambda x, alpha: _elu(x, alpha, 1, 1 / alpha),
    "softplus": lambda x, beta, limit: where(
        x * beta > limit, x, -apply("log_sigmoid", -x * beta) / beta
    ),
    "silu": lambda x: x * apply("sigmoid", x),
    "log_sigmoid_forward": partial(apply, "log_sigmoid"),
    "pow": _power,
    "relu": lambda x: where(x <= 0, 0, x),
    "leaky_relu": lambda x, slope: where(x > 0, x, x * slope),
    "hardtanh": lambda x, low, high: where(x <= low, low, where(x >= high, high, x)),
    **{
        name: partial(apply, name)
        for name in (
            *("mul", "neg", "abs", "exp", "log", "log2", "log1p", "sqrt", "rsqrt"),
            *("sin", "cos", "tanh", "erf", "sigmoid"),
            *("maximum", "minimum"),
        )
    },
}
_STAIRCASES: dict[str, Callable[[Expr], Expr]] = {
    "floor": partial(apply, "floor"),
    "ceil": lambda x: -apply("floor", -x),
    "trunc": lambda x: where(x < 0, -apply("floor", -x), apply("floor", x)),
    "sign": lambda x: cast(x > 0, x.dtype) - cast(x < 0, x.dtype),
}
_SPECIAL_VALUES: dict[str, Callable[[Expr], Expr]] = {
    "isnan": lambda x: ~apply("eq", x, x),
    "isinf": lambda x: apply("eq", apply("abs", x), math.inf),
    "isposinf": lambda x: apply("eq", x, math.inf),
    "isneginf": lambda x: apply("eq", x, -math.inf),
}
_LOGIC: dict[str, Callable[..., Expr]] = {
    "and": Expr.__and__,
    "or": Expr.__or__,
    "xor": lambda a, b: (a | b) & ~(a & b),
    "not": Expr.__invert__,
}
_COMPARISONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "lt": Expr.__lt__,
    "le": Expr.__le__,
    "gt": Expr.__gt__,
    "ge": Expr.__ge__,
    "eq": partial(apply, "eq"),
    "ne": lambda a, b: ~apply("eq", a, b),
}


@rule(*_ARITHMETIC)
def _arithmetic(describer: Describer, value: Value, at: At) -> Expr:
    if value.output:
        raise Refusal(Reason.UNKNOWN_STEP, value.name)
    # Between booleans, + is `or` and * is `and`.
    dtype = torch.int64 if value.dtype == torch.bool else value.dtype
    operands = [
        None if x is None else describer.operand(x, at, dtype) for x in value.arguments.values()
    ]
    return describer.stored(value, _ARITHMETIC[value.name](*operands))


@rule("lerp")
def _lerp(describer: Describer, value: Value, at: At) -> Expr:
    """From the nearer end, as in PyTorch. That fuses a multiply-add, so a mask's stays stored."""
    if not describer.is_scored(value):
        raise Refusal(Reason.UNKNOWN_STEP, value.name)
    start, end, weight = (describer.operand(x, at, value.dtype) for x in value.arguments.values())
    from_start, from_end = start + weight * (end - start), end - (end - start) * (1 - weight)
    return describer.stored(value, where(apply("abs", weight) < 0.5, from_start, from_end))


@rule("gelu")
def _gelu(describer: Describer, value: Value, at: At) -> Expr:
    x = describer.element(value.source, at)
    if value["approximate"] == "tanh":
        step = apply("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi))
    else:
        step = apply("erf", x * math.sqrt(0.5))
    return describer.stored(value, x * 0.5 * (step + 1))


@rule("clamp", "clamp_min", "clamp_max")
def _clamp(describer: Describer, value: Value, at: At) -> Expr:
    dtype = torch.int64 if value.dtype == torch.bool else value.dtype
    x = describer.operand(value.source, at, dtype)
    given = {side: y for side in ("min", "max") if (y := value.arguments.get(side)) is not None}
    bounds = {side: describer.operand(bound, at, dtype) for side, bound in given.items()}
    has_tensors = any(isinstance(y, Value) for y in given.values())
    if CLAMP_STOPS_TIES and has_tensors and dtype.is_floating_point:
        return describer.stored(value, _clamp_sharing_ties(x, bounds.get("min"), bounds.get("max")))
    if len(bounds) == 2 and requires_grad(low := bounds["min"]):
        # PyTorch gives the lower bound no gradient where it equals the upper one.
        bounds["min"] = where(apply("eq", low, bounds["max"]), apply("detach", low), low)
    for side, bound in bounds.items():
        x = apply(f"clamp_{side}", x, bound)
    return describer.stored(value, x)


def _clamp_sharing_ties(x: Expr, low: Expr | None, high: Expr | None) -> Expr:
    """A value shares its gradient with a bound that it equals, unless the two bounds meet."""
    raised = x if low is None else apply("maximum", x, low)
    clamped = raised if high is None else apply("minimum", raised, high)
    if low is None or high is None:
        return clamped
    return where(apply("eq", low, high), where(x < low, low, where(x > high, high, x)), clamped)


@rule("div", "floor_divide", "remainder")
def _divide(describer: Describer, value: Value, at: At) -> Expr:
    a, b = (_wrapped(describer, value[name], at, value.dtype) for name in ("self", "other"))
    rounding = value.arguments.get("rounding_mode", None if value.name == "div" else "floor")
    if rounding is None:
        return describer.stored(value, a / b)
    if value.dtype.is_floating_point:
        raise Refusal(Reason.UNKNOWN_STEP, value.name)
    if rounding == "trunc":
        size = apply("abs", a) // apply("abs", b)
        return where(_LOGIC["xor"](a < 0, b < 0), -size, size)
    return a % b if value.name == "remainder" else a // b


@rule(*_STAIRCASES)
def _staircase(describer: Describer, value: Value, at: At) -> Expr:
    x = describer.element(value.source, at)
    if value.dtype == torch.bool or not (value.dtype.is_floating_point or value.name == "sign"):
        return x
    return describer.decided(_STAIRCASES[value.name](x))


@rule(*_SPECIAL_VALUES)
def _is_special(describer: Describer, value: Value, at: At) -> Expr:
    if describer.is_scored(value) and value.name != "isnan":  # Our scores overflow later.
        raise Refusal(Reason.UNKNOWN_STEP, value.name)
    x = describer.element(value.source, at)
    return _SPECIAL_VALUES[value.name](x) if x.dtype.is_floating_point else FALSE


@rule("nan_to_num")
def _nan_to_num(describer: Describer, value: Value, at: At) -> Expr:
    found = x = describer.element(value.source, at)
    if not x.dtype.is_floating_point:
        return x
    largest = torch.finfo(value.dtype).max
    for name, default in (("neginf", -largest), ("posinf", largest), ("nan", 0.0)):
        given = default if value[name] is None else value[name]
        found = where(_SPECIAL_VALUES[f"is{name}"](x), const(given, value.dtype), found)
    return found


@rule(*(f"{kind}_{name}" for kind in ("logical", "bitwise") for name in _LOGIC))
def _logic(describer: Describer, value: Value, at: At) -> Expr:
    kind, name = value.name.split("_")
    if kind == "bitwise" and value.dtype != torch.bool:
        raise Refusal(Reason.UNKNOWN_STEP, value.name)
    operands = (describer.operand(x, at, torch.bool) for x in value.arguments.values())
    return narrow(_LOGIC[name](*map(describer.decided, operands)), value.dtype)


@rule(*_COMPARISONS)
def _compare(describer: Describer, value: Value, at: At) -> Expr:
    operands = list(value.arguments.values())
    dtype = torch.result_type(*map(_type_example, operands))
    dtype = torch.int64 if dtype == torch.bool else dtype
    a, b = (_wrapped(describer, x, at, dtype) for x in operands)
    if dtype.is_floating_point:
        a, b = narrow(a, dtype), narrow(b, dtype)
    return narrow(describer.decided(_COMPARISONS[value.name](a, b)), value.dtype)


@rule("where")
def _where(describer: Describer, value: Value, at: At) -> Expr:
    return _choose(describer, value, at, value["condition"], value["self"], value["other"])


@rule("masked_fill")
def _masked_fill(describer: Describer, value: Value, at: At) -> Expr:
    return _choose(describer, value, at, value["mask"], value["value"], value["self"])


@rule("index_put")
def _assign_under_mask(describer: Describer, value: Value, at: At) -> Expr:
    """The rule for `x[..., mask] = number`."""
    *skipped, mask = value["indices"]
    is_fill = not value["accumulate"] and value["values"].shape == ()
    if any(skipped) or mask is None or mask.dtype != torch.bool or not is_fill:
        raise Refusal(Reason.UNKNOWN_STEP, "assignment by indices")
    condition = describer.element(mask, at[len(skipped) :][: len(mask.shape)])
    return where(
        condition,
        describer.operand(value["values"], at, value.dtype),
        describer.element(value.source, at),
    )


@rule("_to_copy", "copy")
def _convert(describer: Describer, value: Value, at: At) -> Expr:
    source = value.arguments.get("src") or value.source
    if source.device != value.device and not source.is_synthetic:
        raise Refusal(Reason.UNKNOWN_STEP, "a move between devices")
    x = describer.operand(source, at)
    if not value.dtype.is_floating_point:
        return describer.decided(narrow(x, value.dtype))
    return describer.stored(value, cast(x, value.dtype))


@rule("detach")
def _detach(describer: Describer, value: Value, at: At) -> Expr:
    x = describer.element(value.source, at)
    return apply("detach", x) if x.dtype.is_floating_point else x


@rule("native_dropout")
def _dropout(describer: Describer, value: Value, at: At) -> Expr:
    """Dropout as a factor. The kernel draws its own random numbers, one for each pair."""
    rate, x = value["p"], describer.element(value.source, at)
    if value.output != 0 or not describer.draws_for_each_pair(value, at):
        raise Refusal(Reason.UNKNOWN_STEP, "dropout that is not over the pairs")
    if value["train"] is False or rate == 0:
        return x
    bits = node("random", torch.int64, value=(value, identify(at)))
    kept = bits >= min(round(rate * DRAWS), DRAWS)
    return x * where(kept, const(1 / (1 - rate) if rate < 1 else 0, x.dtype), 0)


def _choose(describer: Describer, value: Value, at: At, condition: Value, *branches: Any) -> Expr:
    def branch(given: Any) -> Expr:
        x = describer.operand(given, at, value.dtype)
        is_stored_so = isinstance(given, Value) and (
            given.dtype == value.dtype or describer.is_scored(given)
        )
        return x if is_stored_so else narrow(x, value.dtype)

    return where(describer.operand(condition, at, torch.bool), *map(branch, branches))


def _wrapped(describer: Describer, given: Any, at: At, dtype: torch.dtype) -> Expr:
    """An operand that is compared or divided in `dtype`. An int wraps: as a uint8, -1 is 255."""
    x = describer.operand(given, at, dtype)
    return x if isinstance(given, Value) or dtype.is_floating_point else narrow(x, dtype)


def _type_example(operand: Any) -> Any:
    """A stand-in with all that `torch.result_type` needs to know of an operand."""
    if isinstance(operand, Value):
        return torch.empty((1,) * len(operand.shape), dtype=operand.dtype, device="meta")
    return 0.0 if isinstance(operand, float | torch.SymFloat) else 0

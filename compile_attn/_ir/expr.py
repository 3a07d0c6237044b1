"""Scalar expressions: what one element of a tensor is, as a formula of its indices.

Expressions are interned, so equal formulas are the same object. Each is computed in bool, int64,
float32 or float64; the operator `narrow` rounds to a smaller type where the program does.
"""

from __future__ import annotations

import math
import operator
import struct
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

Number = bool | int | float

COMPARISONS = frozenset({"lt", "le", "eq"})
LOADS = frozenset({"read", "gather"})


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    """A node of a formula. Build one with `apply`, `where` or `node`, and compare with `is`."""

    op: str
    args: tuple[Expr, ...]
    dtype: torch.dtype
    value: Any  # What a leaf stands for, or the type that `narrow` rounds to.
    ops: frozenset[str]  # Every operator in the formula.
    indices: frozenset[Any]  # The value of every `index` leaf in it.

    def __add__(self, other: Expr | Number) -> Expr:
        return apply("add", self, other)

    def __sub__(self, other: Expr | Number) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: Number) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Expr | Number) -> Expr:
        return apply("mul", self, other)

    def __truediv__(self, other: Expr | Number) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: Number) -> Expr:
        return apply("div", other, self)

    def __floordiv__(self, other: Expr | Number) -> Expr:
        return apply("floor_div", self, other)

    def __mod__(self, other: Expr | Number) -> Expr:
        return apply("remainder", self, other)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __and__(self, other: Expr | Number) -> Expr:
        return apply("and", self, other)

    def __or__(self, other: Expr | Number) -> Expr:
        return apply("or", self, other)

    def __invert__(self) -> Expr:
        return apply("not", self)

    def __lt__(self, other: Expr | Number) -> Expr:
        return apply("lt", self, other)

    def __le__(self, other: Expr | Number) -> Expr:
        return apply("le", self, other)

    def __gt__(self, other: Expr | Number) -> Expr:
        return apply("lt", other, self)

    def __ge__(self, other: Expr | Number) -> Expr:
        return apply("le", other, self)

    def __repr__(self) -> str:
        parts = [*([] if self.value is None else [self.value]), *self.args]
        return f"{self.op}({', '.join(map(str, parts))})"

    def equals(self, number: Number) -> bool:
        """Whether this is the constant `number`."""
        return self.op == "const" and self.value == number


_interned: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()


def node(op: str, dtype: torch.dtype, args: Iterable[Expr] = (), value: Any = None) -> Expr:
    """The expression exactly as given, with nothing simplified."""
    args = tuple(args)
    key = (op, args, dtype, repr(value) if op == "const" else value)  # repr: NaN equals itself.
    found = _interned.get(key)
    if found is None:
        ops = frozenset({op}).union(*(arg.ops for arg in args))
        own = frozenset({value} if op == "index" else ())
        indices = own.union(*(arg.indices for arg in args))
        found = _interned.setdefault(key, Expr(op, args, dtype, value, ops, indices))
    return found


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which values that are stored as `dtype` are computed."""
    if dtype in (torch.bool, torch.float64):
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int64


def _rounded(number: Number, dtype: torch.dtype) -> Number:
    """`number` as a tensor of `dtype` would hold it."""
    if dtype == torch.bool:
        return bool(number)
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        return (int(number) - limits.min) % (1 << limits.bits) + limits.min
    if dtype == torch.float64 or not math.isfinite(number):
        return float(number)
    code = "<e" if dtype == torch.float16 else "<f"
    try:
        packed = struct.pack(code, number)
    except OverflowError:
        return math.copysign(math.inf, number)
    if dtype == torch.bfloat16:  # The upper half of a float32, with ties to even.
        bits = int.from_bytes(packed, "little")
        packed = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).to_bytes(4, "little")
    return float(struct.unpack(code, packed)[0])


def const(number: Number, dtype: torch.dtype) -> Expr:
    return node("const", compute_dtype(dtype), value=_rounded(number, dtype))


def index(axis: Hashable) -> Expr:
    return node("index", torch.int64, value=axis)


TRUE, FALSE = const(True, torch.bool), const(False, torch.bool)


def cast(x: Expr, dtype: torch.dtype) -> Expr:
    """`x` converted to the compute type of `dtype`, with no rounding to `dtype` itself."""
    dtype = compute_dtype(dtype)
    if x.dtype == dtype:
        return x
    if x.op == "const" and (dtype != torch.int64 or math.isfinite(x.value)):
        return const(x.value, dtype)
    return ~apply("eq", x, 0) if dtype == torch.bool else node("cast", dtype, [x])


def narrow(x: Expr, dtype: torch.dtype) -> Expr:
    """`x` rounded as if it were stored in a tensor of `dtype`, and loaded again."""
    is_exact = x.dtype == torch.bool or (x.op == "narrow" and x.value == dtype)
    x = cast(x, dtype)
    if is_exact or x.dtype == dtype:
        return x
    return const(x.value, dtype) if x.op == "const" else node("narrow", x.dtype, [x], dtype)


def where(condition: Expr, chosen: Expr | Number, other: Expr | Number) -> Expr:
    chosen, other = _alike(chosen, other)
    if condition.op == "const" or chosen is other:
        return other if condition is FALSE else chosen
    if condition.op == "not":
        return where(condition.args[0], other, chosen)
    if other.op == "where" and other.args[0] is condition:
        return where(condition, chosen, other.args[2])
    if chosen.dtype == torch.bool:
        return (condition & chosen) | (~condition & other)
    return node("where", chosen.dtype, [condition, chosen, other])


def apply(op: str, *operands: Expr | Number) -> Expr:
    """An operator on operands of one type. Only exact simplifications are made."""
    args = _alike(*operands)
    dtype = torch.bool if op in COMPARISONS else args[0].dtype
    if op in _FOLDED and all(arg.op == "const" for arg in args):
        return const(_FOLDED[op](*(arg.value for arg in args)), dtype)
    return _simplified(op, *args) or node(op, dtype, args)


def _alike(*operands: Expr | Number) -> list[Expr]:
    """The operands as expressions. A number takes the type of the first expression."""
    dtype = next(x.dtype for x in operands if isinstance(x, Expr))
    return [x if isinstance(x, Expr) else const(x, dtype) for x in operands]


_FOLDED: dict[str, Callable[..., Number]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "detach": lambda x: x,
}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "floor_div": 1, "and": True, "or": False}


def _simplified(op: str, first: Expr, second: Expr | None = None) -> Expr | None:
    """The result of an exact identity, or None. A constant operand moves to the right."""
    if second is None:
        return first.args[0] if op == first.op and op in ("not", "neg") else None
    if op in ("add", "mul", "and", "or") and first.op == "const":
        return _simplified(op, second, first) or node(op, second.dtype, [second, first])
    if op in _NEUTRAL and second.equals(_NEUTRAL[op]):
        return first
    if op == "eq" and second.equals(0) and first.op == "cast" and first.args[0].dtype == torch.bool:
        return ~first.args[0]
    if op in ("and", "or") and (second.op == "const" or first is second):
        return second
    return None


def clamp_to(x: Expr, most: Expr) -> Expr:
    """The nearest integer from 0 to `most`."""
    return apply("minimum", apply("maximum", x, 0), most)


def positive_factor(x: Expr) -> float | None:
    """The positive constant that `x` is last multiplied or divided by."""
    if x.op not in ("mul", "div") or x.args[1].op != "const" or not 0 < x.args[1].value < math.inf:
        return None
    return float(const(x.args[1].value ** (1 if x.op == "mul" else -1), x.dtype).value)


def walk(*roots: Expr, leaves: Container[Expr] = ()) -> list[Expr]:
    """Every subexpression once, each after its arguments. It does not look into `leaves`."""
    seen: dict[Expr, None] = {}

    def visit(x: Expr) -> None:
        if x not in seen:
            for arg in () if x in leaves else x.args:
                visit(arg)
            seen[x] = None

    for root in roots:
        visit(root)
    return list(seen)


def with_args(x: Expr, *args: Expr) -> Expr:
    """The operator of `x` on other arguments."""
    if args == x.args:
        return x
    if x.op == "where":
        return where(*args)
    if x.op == "narrow":
        return narrow(args[0], x.value)
    if x.op == "cast":
        return cast(args[0], x.dtype)
    return node(x.op, x.dtype, args, x.value) if x.value is not None else apply(x.op, *args)


def substitute(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    """`root` with parts replaced. A part that is mapped to itself is spared, with all in it."""
    done = dict(replacements)
    for x in walk(root, leaves=replacements):
        if x not in done:
            done[x] = with_args(x, *(done[arg] for arg in x.args))
    return done[root]

"""Prints expressions as Triton statements."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from compile_attn._ir.calculus import is_dense, is_per_tile
from compile_attn._ir.expr import Expr, index, positive_factor, substitute, walk
from compile_attn._ir.ops import OPS
from compile_attn._ir.spec import AXES

MAX_SIZE = 2**26  # Of a length or a run-time integer. Sums of a few then fit in 32 bits.
SATURATED = 2**29

_INT32_MAX = 2**31 - 1
_CORNER = {index(side): index(f"first_{side}") for side in "ij"}


def triton_type(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch.", "tl.")


class Printer:
    """Prints one function body. Integers stay in 32 bits wherever their bounds allow it."""

    bounded = "ij"  # The indices that may overhang a captured tensor.

    def __init__(self, rough_tanh: bool = False, given: Mapping[Expr, str] | None = None) -> None:
        """Start a body. `given` has the source for subexpressions that are computed elsewhere."""
        self._rough_tanh, self._given = rough_tanh, given or {}
        self._lines: list[str] = []
        self._names: dict[Expr, str] = {}
        self._magnitudes: dict[Expr, float] = {}

    def body(self, results: Any, wrapper: str = "{}") -> list[str]:
        """Statements that leave an expression, or nested tuples of them, in `result`."""

        def show(part: Any) -> str:
            if isinstance(part, Expr):
                return wrapper.format(self._name(part))
            return "(" + "".join(f"{show(x)}, " for x in part) + ")"

        result = show(results)
        return [*self._lines, f"result = {result}"]

    def _name(self, root: Expr) -> str:
        for x in walk(root, leaves=self._given):
            if x not in self._names:
                source = self._source(x)
                self._names[x] = f"x{len(self._lines)}"
                self._lines.append(f"{self._names[x]} = {source}")
        return self._names[root]

    def type_of(self, root: Expr) -> str:
        is_small = root.dtype == torch.int64 and self.magnitude_of(root) <= _INT32_MAX
        return "tl.int32" if is_small else triton_type(root.dtype)

    def magnitude_of(self, root: Expr) -> float:
        """A bound on the absolute value of an integer."""
        for x in walk(root, leaves=self._magnitudes):
            if x not in self._magnitudes:
                self._magnitudes[x] = self._magnitude(x)
        return self._magnitudes[root]

    def _source(self, x: Expr) -> str:
        dtype = self.type_of(x)
        if x in self._given:
            return f"{self._given[x]}.to({dtype})"
        args = [self._names[arg] for arg in x.args]
        scored = "product" in x.ops
        match x.op:
            case "const":
                return f"constant({_literal(x.value)}, {dtype})"
            case "index" if x in _CORNER.values():
                return f"first_of(at.{x.value}, at.{x.value[-1]})"
            case "index":
                return f"at.{x.value}"
            case "size":
                return f"constant(0, tl.int32) + call.sizes[0][{x.value}]"
            case "product" | "t_product" | "d_score" | "d_weight":
                return x.op
            case "gather" if is_per_tile(x):  # One load serves the whole tile.
                return self._name(substitute(x, _CORNER))
            case "read" | "gather":
                return f"{self._load(x)}.to({dtype})"
            case "cast":
                return f"{args[0]}.to({dtype})"
            case "narrow" if x.value == torch.bfloat16:
                return f"round_to_bfloat16({args[0]})"
            case "narrow":
                return f"{args[0]}.to({triton_type(x.value)}).to({dtype})"
            case "tile_min" | "tile_max":
                return f"{x.op}({args[0]})"
            case "saturate":
                return f"tl.maximum(tl.minimum({args[0]}, {SATURATED}), {-SATURATED}).to({dtype})"
            case "outside":
                return f"{args[0]}.to(tl.uint32) >= {args[1]}.to(tl.uint32)"
            case "where" if _is_masked_twice(x):
                return f"select_once({', '.join(args)})"
            case "floor_div" | "remainder" if _is_count(x):
                # Triton knows which neighbours these make consecutive, and loads those at once.
                return f"{args[0]} {'%' if x.op == 'remainder' else '//'} {args[1]}"
            case "tanh" if scored and self._rough_tanh:
                return f"rough_tanh({args[0]})"
            case "div" if scored and (factor := positive_factor(x)):
                return f"{args[0]} * constant({factor}, {dtype})"
            case "add" if scored and (term := next(filter(self._is_own_product, x.args), None)):
                other = args[1] if term is x.args[0] else args[0]
                return f"tl.fma({', '.join(self._names[a] for a in term.args)}, {other})"
        if dtype == "tl.int64":
            args = [
                f"{n}.to({dtype})" if a.dtype == x.dtype else n
                for a, n in zip(x.args, args, strict=True)
            ]
        return OPS[x.op].form.format(*args)

    def _is_own_product(self, x: Expr) -> bool:
        return x.op == "mul" and x not in self._given

    def _load(self, x: Expr) -> str:
        by_query, by_key = (axis in x.indices and axis in self.bounded for axis in "ij")
        return f"load_captured({self._address(x)}, at, call, {by_query}, {by_key}, FULL)"

    def _address(self, x: Expr) -> str:
        tensor = f"call.captured[{x.value.number}]"
        dims = [AXES.index(a.value) for a in x.args] if x.op == "read" else range(len(x.args))
        # Apart, the query's and the key's share of an index are scaled once for each line.
        steps = [
            f"{self._names[term]}.to(tl.int64) * {tensor}.strides[{dim}]"
            for place, dim in zip(x.args, dims, strict=True)
            for term in (place.args if place.op == "add" and is_dense(place) else [place])
        ]
        return " + ".join([f"{tensor}.pointer", *steps])

    def _magnitude(self, x: Expr) -> float:
        args = [self._magnitudes[arg] for arg in x.args]
        if x.dtype != torch.int64:
            return 1 if x.dtype == torch.bool else math.inf
        match x.op:
            case "const":
                return float(abs(x.value))
            case "size":
                return MAX_SIZE
            case "index":
                return _INT32_MAX if x.value in "bh" else 2 * MAX_SIZE  # Tiles overhang.
            case "add" | "sub":
                return sum(args)
            case "mul":
                return math.prod(args) if all(args) else 0
            case "stored":
                return 255
            case "saturate":
                return SATURATED
            case "mix" | "draw":
                return _INT32_MAX
            case "read" | "gather":
                return math.inf
        return max(args)  # The rest pick, divide or convert their arguments.


def _is_masked_twice(x: Expr) -> bool:
    """Whether a `where` has a compound condition on the pair; see `select_once`."""
    condition = x.args[0]
    return x.dtype == torch.float32 and condition.op in ("and", "or") and is_dense(condition)


def _is_count(x: Expr) -> bool:
    """Whether `x` is an index, or parts of one, and so is never negative."""
    if x.op in ("floor_div", "remainder"):
        return _is_count(x.args[0]) and x.args[1].op == "const" and x.args[1].value > 0
    return x.op == "index"


def _literal(number: float) -> str:
    return repr(number) if math.isfinite(number) else f"float('{number}')"

"""Prints the formulas of a Spec as Triton functions, which the kernel templates call.

Every function takes `at`, the indices of a tile, and `call`, the run-time arguments. `FULL` says
that the tile is full: it needs neither masks nor bounds checks.
"""

from __future__ import annotations

import hashlib
import linecache
import logging
import math
from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from compile_attn._ir.calculus import is_dense
from compile_attn._ir.expr import LOADS, Expr, const, positive_factor, walk
from compile_attn._ir.ops import OPS
from compile_attn._ir.spec import AXES, Gradients, PlanSpec, Spec
from compile_attn.lowerings.triton.kernels import functions

MAX_SIZE = 2**26  # Of a length or a run-time integer. Sums of a few then fit in 32 bits.

_log = logging.getLogger("compile_attn.kernels")
_INT32_MAX = 2**31 - 1
_GENERATED = ("classify", "fetch", "score", "weight", "gradients", "d_returned", "table_indices")


@dataclass(frozen=True, eq=False, repr=False)
class Formulas:
    """A compile-time argument of the kernels."""

    cache_key: str  # Triton keys its caches on this, and on the `repr`.
    has_plan: bool
    plan_by_batch: bool
    plan_by_head: bool
    classify: Any = None  # -> is the tile hidden, is it clear
    fetch: Any = None  # -> what `score` reads from memory
    score: Any = None  # Of a full tile, it is still to be multiplied by `gain`.
    weight: Any = None
    gradients: Any = None  # -> of the product, and of the reads by row, by column and dense
    d_returned: Any = None
    table_indices: Any = None  # -> for each of `dense`, where a table is read
    gain: float = 1.0
    reads_dense: bool = False  # Even in full tiles.
    is_weighted: bool = False
    revisits: bool = False
    has_sink: bool = False
    empty_rows_are_zero: bool = False
    by_row: tuple[int, ...] = ()  # The slots of the learned reads, in the order of `gradients`.
    by_column: tuple[int, ...] = ()
    dense: tuple[int, ...] = ()  # With the tables, which may be read at any index.
    returns_weights: bool = False

    def __repr__(self) -> str:
        return self.cache_key


@lru_cache(maxsize=1024)
def plan_formulas(spec: PlanSpec) -> Formulas:
    source = _function("classify(at, call, FULL: tl.constexpr)", _Printer().body(spec.tile_tests))
    return _build(source, spec)


@lru_cache(maxsize=1024)
def attention_formulas(spec: Spec, rough_tanh: bool) -> Formulas:
    def sides(slot: int) -> Set[str]:
        leaf = spec.learned_reads[slot]
        return {"i", "j"} if leaf.op == "gather" else leaf.indices & {"i", "j"}

    slots = sorted(spec.learned_reads)
    by_row = tuple(n for n in slots if "j" not in sides(n))
    by_column = tuple(n for n in slots if sides(n) == {"j"})
    dense = tuple(n for n in slots if sides(n) == {"i", "j"})

    def gradients(found: Gradients) -> list[str]:
        zero = const(0, torch.float32)
        reads = [
            tuple(found.reads.get(n, zero) for n in part) for part in (by_row, by_column, dense)
        ]
        return _Printer(rough_tanh).body(
            (found.product or zero, *reads), "tile({}, product, at, call, FULL)"
        )

    bare, gain = spec.masking.bare, 1.0
    while scale := positive_factor(bare):
        bare, gain = bare.args[0], gain * scale
    source = "\n".join([
        _function(
            "fetch(at, call, FULL: tl.constexpr)",
            _by_kind(*(_Printer().body(_fetched(x)) for x in (bare, spec.score))),
        ),
        _function(
            "score(product, fetched, at, call, FULL: tl.constexpr)",
            _by_kind(*(_Printer(rough_tanh, _fetched(x)).body(x) for x in (bare, spec.score))),
        ),
        _function("weight(at, call, FULL: tl.constexpr)", _Printer().body(spec.weight)),
        _function(
            "gradients(product, d_score, d_weight, at, call, FULL: tl.constexpr)",
            _by_kind(gradients(spec.bare_gradients), gradients(spec.gradients)),
        ),
        _function("d_returned(at, call, FULL: tl.constexpr)", _Printer().body(spec.d_returned)),
        _function(
            "table_indices(at, call, FULL: tl.constexpr)",
            _Printer().body([spec.learned_reads[n].args for n in dense]),
        ),
    ])  # fmt: skip
    return _build(
        source,
        spec.plan,
        gain=gain,
        reads_dense=any(x.op in LOADS and is_dense(x) for x in walk(bare, spec.weight)),
        is_weighted=not spec.weight.equals(1),
        revisits=spec.masking.finite and spec.plan is not None,
        has_sink=spec.has_sink,
        empty_rows_are_zero=spec.empty_rows_are_zero,
        by_row=by_row,
        by_column=by_column,
        dense=dense,
        returns_weights=spec.returned_weights is not None,
    )


def _fetched(score: Expr) -> list[Expr]:
    return [x for x in walk(score) if x.op in LOADS and "product" not in x.ops]


def _build(source: str, plan: PlanSpec | None, **facts: Any) -> Formulas:
    facts |= {
        "has_plan": plan is not None,
        "plan_by_batch": plan is not None and "b" in plan.indices,
        "plan_by_head": plan is not None and "h" in plan.indices,
    }
    library = "".join(linecache.getlines(functions.__file__))
    key = "formulas_" + hashlib.sha256(f"{source}{facts}{library}".encode()).hexdigest()[:24]
    _log.debug("generated %s:\n%s", key, source)
    filename = f"<{key}>"  # Triton reads a function's source through `inspect`.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    scope = vars(functions) | {"__name__": key}
    exec(compile(source, filename, "exec"), scope)
    facts |= {name: scope.get(name) for name in _GENERATED}
    return Formulas(key, **facts)


def _function(signature: str, body: Sequence[str]) -> str:
    return "\n    ".join([f"@triton.jit\ndef {signature}:", *body, "return result\n"])


def _by_kind(full: Sequence[str], partial: Sequence[str]) -> list[str]:
    return ["if FULL:", *(f"    {x}" for x in full), "else:", *(f"    {x}" for x in partial)]


def _type(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch.", "tl.")


class _Printer:
    """Integers are kept in 32 bits wherever their magnitude is known to allow it."""

    def __init__(self, rough_tanh: bool = False, fetched: Sequence[Expr] = ()) -> None:
        self._rough_tanh, self._fetched = rough_tanh, fetched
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
        for x in walk(root):
            if x not in self._names:
                self._magnitudes[x] = self._magnitude(x)
                self._lines.append(f"x{len(self._names)} = {self._source(x)}")
                self._names[x] = f"x{len(self._names)}"
        return self._names[root]

    def _source(self, x: Expr) -> str:
        args = [self._names[arg] for arg in x.args]
        is_small = self._magnitudes[x] <= _INT32_MAX
        dtype = "tl.int32" if x.dtype == torch.int64 and is_small else _type(x.dtype)
        scored = "product" in x.ops
        varies = scored or not x.indices.isdisjoint("ij")
        match x.op:
            case "const":
                return f"constant({_literal(x.value)}, {dtype})"
            case "index":
                return f"at.{x.value}"
            case "size":
                return f"constant(0, tl.int32) + call.sizes[0][{x.value}]"
            case "product" | "d_score" | "d_weight":
                return x.op
            case "read" | "gather" if x in self._fetched:
                return f"fetched[{self._fetched.index(x)}]"
            case "read" | "gather":
                return f"{self._load(x)}.to({dtype})"
            case "cast":
                return f"{args[0]}.to({dtype})"
            case "narrow" if x.value == torch.bfloat16:
                return f"round_to_bfloat16({args[0]})"
            case "narrow":
                return f"{args[0]}.to({_type(x.value)}).to({dtype})"
            case "tile_min" | "tile_max":
                return f"{x.op}({args[0]})"
            case "lt" | "le" | "eq" if x.args[0].dtype.is_floating_point and not varies:
                # Triton's interpreter would broadcast such a condition as a float.
                return f"where({OPS[x.op].form.format(*args)}, 1, 0) != 0"
            case "floor_div" | "remainder" if _is_count(x):
                # Triton knows which neighbours these make consecutive, and loads those at once.
                return f"{args[0]} {'%' if x.op == 'remainder' else '//'} {args[1]}"
            case "tanh" if scored and self._rough_tanh:
                return f"rough_tanh({args[0]})"
            case "div" if scored and (factor := positive_factor(x)):
                return f"{args[0]} * constant({factor}, {dtype})"
            case "add" if scored and (term := next((a for a in x.args if a.op == "mul"), None)):
                other = args[1] if term is x.args[0] else args[0]
                return f"tl.fma({', '.join(self._names[a] for a in term.args)}, {other})"
        if x.dtype == torch.int64 and not is_small:
            args = [
                f"{n}.to({dtype})" if a.dtype == x.dtype else n
                for a, n in zip(x.args, args, strict=True)
            ]
        return OPS[x.op].form.format(*args)

    def _load(self, x: Expr) -> str:
        tensor = f"call.captured[{x.value.number}]"
        dims = [AXES.index(a.value) for a in x.args] if x.op == "read" else range(len(x.args))
        # Apart, the query's and the key's share of an index are scaled once for each line.
        steps = [
            f"{self._names[term]}.to(tl.int64) * {tensor}.strides[{dim}]"
            for index, dim in zip(x.args, dims, strict=True)
            for term in (index.args if index.op == "add" and is_dense(index) else [index])
        ]
        address = " + ".join([f"{tensor}.pointer", *steps])
        return f"load_captured({address}, at, call, {'i' in x.indices}, {'j' in x.indices}, FULL)"

    def _magnitude(self, x: Expr) -> float:
        """A bound on the absolute value of an integer."""
        args = [self._magnitudes[arg] for arg in x.args]
        if x.dtype != torch.int64:
            return 1 if x.dtype == torch.bool else math.inf
        match x.op:
            case "const":
                return float(abs(x.value))
            case "size":
                return MAX_SIZE
            case "index":
                return 2 * MAX_SIZE if x.value in "ij" else _INT32_MAX  # Tiles overhang.
            case "add" | "sub":
                return sum(args)
            case "mul":
                return math.prod(args) if all(args) else 0
            case "mix":
                return _INT32_MAX
            case "read" | "gather":
                return math.inf
        return max(args)  # The rest pick, divide or convert their arguments.


def _is_count(x: Expr) -> bool:
    """Whether `x` is an index, or parts of one, and so is never negative."""
    if x.op in ("floor_div", "remainder"):
        return _is_count(x.args[0]) and x.args[1].op == "const" and x.args[1].value > 0
    return x.op == "index"


def _literal(number: float) -> str:
    return repr(number) if math.isfinite(number) else f"float('{number}')"

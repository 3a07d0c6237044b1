"""Prints the formulas of a quantised `Cache`, which a kernel evaluates for every element it loads.

A step has only a few instructions to spare for each. So what the program rounds to 16 bits is
computed in 16 bits, two elements at once. For +, - and * that gives the same bits.
"""

from __future__ import annotations

import torch

from compile_attn._ir.expr import Expr, const, narrow, walk
from compile_attn._ir.ops import OPS
from compile_attn._ir.spec import STORED
from compile_attn.lowerings.triton.printer import Printer, triton_type

_HALVES = (torch.float16, torch.bfloat16)


def decoded_dtype(formula: Expr, dtype: torch.dtype) -> torch.dtype:
    """The type in which the formula wants its `stored` element. `dtype` is that of its result."""
    if formula is STORED:
        return dtype
    users = {x for x in walk(formula) if STORED in x.args}
    return next((x for x in _HALVES if users == {narrow(STORED, x)}), torch.float32)


def body_of(formula: Expr) -> list[str]:
    """The function's statements. Past the last key they must give a finite number."""
    wrapper = "where(at.j < call.keys, {}, 0.0)" if _may_overflow_on_zeros(formula) else "{}"
    return _ElementPrinter().body(formula, wrapper)


def prefetching(*formulas: Expr) -> list[str]:
    """Statements that prefetch the scales and zero points which vary with the key."""
    reads = [x for x in walk(*formulas) if x.op == "read" and "j" in x.indices]
    return _Prefetcher().body(reads) if reads else []


def _may_overflow_on_zeros(formula: Expr) -> bool:
    """Past the last key, an element reads as zero, and so does a scale that varies with the key."""
    parts = walk(formula)
    divisors = (x.args[1] for x in parts if x.op == "div")
    has_zero_point = any(x.op in ("add", "sub") and "stored" in x.ops for x in parts)
    is_float16 = any(x.op == "narrow" and x.value == torch.float16 for x in parts)
    return (has_zero_point and is_float16) or any(
        "j" in x.indices or "stored" in x.ops for x in divisors
    )


class _ElementPrinter(Printer):
    bounded = "j"  # Here i is a feature, which the kernel keeps in range.

    def _source(self, x: Expr) -> str:
        if x.op == "stored":
            return f"stored.to({self.type_of(x)})"
        if x.op == "narrow" and x.value in _HALVES and x.args[0].op in ("add", "sub", "mul"):
            operands = x.args[0].args
            if all(_fits(arg, x.value) for arg in operands):
                halves = (f"{self._names[arg]}.to({triton_type(x.value)})" for arg in operands)
                return f"({OPS[x.args[0].op].form.format(*halves)}).to(tl.float32)"
        return super()._source(x)

    def _address(self, x: Expr) -> str:
        """Never a scalar, which would send the whole tile through shared memory once more."""
        return f"{super()._address(x)} + tl.zeros([1, 1], tl.int32)"


class _Prefetcher(Printer):
    def _load(self, x: Expr) -> str:
        return f"prefetch({self._address(x)})"


def _fits(x: Expr, dtype: torch.dtype) -> bool:
    return const(x.value, dtype) is x if x.op == "const" else narrow(x, dtype) is x

"""Follows elements through operators that only move them, and checks claims about where they go.

Padding, skewing and edits of slices give floors and remainders that no rule simplifies. At fixed
sizes, a claim about them is checked by trying every index.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from compile_attn._ir.expr import Expr, apply, compute_dtype, index, node, substitute, walk
from compile_attn._ir.linear import expression_of, linear_form
from compile_attn._ir.ops import OPS
from compile_attn._torch.fakes import real_execution
from compile_attn.patterns.axes import At, Span, are_fixed, atoms, flat_index, index_expr
from compile_attn.patterns.describe import Describer
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.values import Step, Value

_AT_ONCE = 2**17  # Indices. So few keep the partial results in the cache.


@dataclass
class _Follower(Describer):
    """Describes by the rules alone, as far as the values that are origins."""

    is_origin: Callable[[Value], bool] = bool

    def is_scored(self, value: Value) -> bool:
        return not value.is_synthetic

    def stored(self, value: Value, x: Expr) -> Expr:
        return x if self.is_scored(value) else super().stored(value, x)

    def _describe(self, value: Value, at: At) -> Expr:
        if not are_fixed(*value.shape) or (self.is_scored(value) and value.dtype != self.dtype):
            raise Refusal(Reason.UNKNOWN_STEP)
        if self.is_scored(value) and self.is_origin(value):
            return node("element", compute_dtype(value.dtype), map(index_expr, at), value)
        return self._by_rule(value, at)


class Moved:
    """One element of a tensor, as a choice among `origins`: numbers, and elements of others."""

    def __init__(
        self, value: Value, at: At, is_origin: Callable[[Value], bool], step: Step
    ) -> None:
        follower = _Follower(step, value.device, value.dtype, (Span(),), Span(), set())
        follower.is_origin = is_origin
        self._formula = follower.element(value, at)
        reached = [self._formula]
        for x in reached:
            reached += [y for y in x.args[1:] if x.op == "where" and y not in reached]
        self.origins = [x for x in reached if x.op != "where"]
        self._conditions = {x.args[0]: x.args[0] for x in reached if x.op == "where"}
        if any(x.op not in ("const", "element") for x in self.origins):
            raise Refusal(Reason.UNKNOWN_STEP)

    def satisfies(self, claims: Mapping[Expr, Expr]) -> bool:
        """Whether each origin's claim holds wherever it is chosen."""
        claim = _by_atoms(substitute(self._formula, {**self._conditions, **claims}))
        leaves = [x for x in walk(claim) if x.op == "index"]
        numbered = substitute(claim, {x: index(n) for n, x in enumerate(leaves)})
        return _always(numbered, tuple(x.value[0].size for x in leaves) or (1,))


def equal(a: Expr, b: Expr) -> Expr:
    """`a == b`, without the terms that cancel. Their axes then need not be tried."""
    return apply("eq", expression_of(linear_form(_by_atoms(a - b), lambda x: x)), 0)


def _by_atoms(x: Expr) -> Expr:
    flat = {
        index(axes): flat_index((index((axis,)), axis.size) for axis in atoms(axes))
        for axes in x.indices
    }
    return substitute(x, flat)


@lru_cache(maxsize=256)  # All layers make the same claims.
def _always(claim: Expr, sizes: tuple[int, ...]) -> bool:
    longest = sizes.index(max(sizes))
    steps, values = walk(claim), dict[Expr, Tensor]()
    with real_execution():
        indices = [torch.arange(n, device="cpu").view(-1, *[1] * d) for d, n in enumerate(sizes)]
        for part in indices[longest].chunk(1 + math.prod(sizes) // _AT_ONCE):
            for x in steps:
                if x.op == "index":
                    values[x] = part if x.value == longest else indices[x.value]
                elif x not in values or longest in x.indices:
                    values[x] = _computed(x, [values[arg] for arg in x.args])
            if not values[claim].all():
                return False
    return True


def _computed(x: Expr, args: list[Tensor]) -> Tensor:
    if x.op == "const":
        return torch.tensor(x.value, dtype=x.dtype, device="cpu")
    if x.op in ("cast", "narrow"):
        return args[0].to(x.value or x.dtype).to(x.dtype)
    if x.op not in OPS:
        raise Refusal(Reason.UNKNOWN_STEP, x.op)
    return OPS[x.op].value(*args)

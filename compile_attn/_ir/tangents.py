"""Forward-mode differentiation of a Spec: how its results move with its inputs.

With `p` the softmax, `w` the weight, and `t_x` the tangent of `x`:

    t_log_sum = sum over j of p * t_score
    t_out     = sum over j of p * ((w * t_score + t_weight) * v + w * t_v) - t_log_sum * out
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from compile_attn._ir.calculus import push_forward
from compile_attn._ir.call import Call
from compile_attn._ir.expr import LOADS, Expr, const, node, walk
from compile_attn._ir.spec import Slot, Spec


class TangentFormulas(NamedTuple):
    """Over the Spec's leaves, `t_product`, and slots that follow its own."""

    score: Expr
    unmasked_score: Expr
    weight: Expr


@lru_cache(maxsize=1024)
def tangent_formulas(spec: Spec, slots: tuple[int, ...], of_product: bool) -> TangentFormulas:
    """The formulas for tangents of these captured tensors, and perhaps of the product."""
    seeds = {}
    for x in walk(spec.score, spec.weight, spec.masking.unmasked_score):
        if x.op == "product" and of_product:
            seeds[x] = node("t_product", x.dtype)
        elif x.op in LOADS and x.value.number in slots:
            slot = Slot(spec.captures + slots.index(x.value.number))
            seeds[x] = node(x.op, x.dtype, x.args, slot)
    # An added mask is left out of a full tile, and may still have a tangent there.
    unmasked = spec.masking.unmasked_score if spec.grad_reads.keys() >= {*slots} else spec.score
    roots = (spec.score, unmasked, spec.weight)
    found = push_forward(roots, seeds)
    return TangentFormulas(*(found.get(x, const(0, x.dtype)) for x in roots))


@dataclass(frozen=True, slots=True)
class TangentCall:
    """The tensors of one call of `attention_tangent`, other than the forward pass's inputs."""

    given: dict[int, Tensor]  # The tangents, by their places in the operator's list. No sink's.
    out: Tensor
    row_max: Tensor
    row_sum: Tensor
    residual: Tensor | None
    t_out: Tensor  # These two are to be written.
    t_log_sum: Tensor

    @classmethod
    def unlisted(cls, places: Sequence[int], listed: Sequence[Tensor]) -> TangentCall:
        out, row_max, row_sum, *residual, t_out, t_log_sum = listed[len(places) :]
        given = dict(zip(places, listed, strict=False))
        return cls(given, out, row_max, row_sum, next(iter(residual), None), t_out, t_log_sum)

    def listed(self) -> list[Tensor]:
        results = (self.out, self.row_max, self.row_sum, self.residual, self.t_out, self.t_log_sum)
        return [*self.given.values(), *(x for x in results if x is not None)]

    def slots(self, call: Call) -> tuple[int, ...]:
        """The captured tensors that have a tangent."""
        return tuple(n - call.first_captured for n in self.given if n >= call.first_captured)

    def formulas(self, call: Call) -> TangentFormulas:
        moves_operands = any(n != 2 and n < call.first_captured for n in self.given)
        return tangent_formulas(call.spec, self.slots(call), moves_operands)

    def captured(self, call: Call) -> list[Tensor]:
        """The tensors that the formulas read."""
        tangents = (self.given[call.first_captured + slot] for slot in self.slots(call))
        return [*call.captured[: call.spec.captures], *tangents]

    def in_place_of_operands(self, call: Call) -> Call:
        """The call with the tangents of its queries, keys and values, or with zeros."""
        first = call.first_captured
        places = (0, 1, 2, *range(first - len(call.further), first))
        pairs = zip(places, (call.q, call.k, call.v, *call.further), strict=True)
        q, k, v, *further = (
            self.given[n] if n in self.given else torch.zeros_like(x) for n, x in pairs
        )
        return replace(call, q=q, k=k, v=v, further=further)

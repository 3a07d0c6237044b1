"""Finds where attention may end: matmuls with an operand that comes shortly after a softmax."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from compile_attn._torch.nodes import calls_in_custom_function
from compile_attn.patterns.describe import has_rule
from compile_attn.patterns.limits import MAX_CHAIN, MAX_CHAIN_AFTER_SOFTMAX
from compile_attn.patterns.rules.reductions import CONTRACTIONS, PARTS_OF_SOFTMAX, SOFTMAXES
from compile_attn.patterns.rules.views import PERMUTATIONS, RESHAPES
from compile_attn.patterns.values import Trace, Value

_MAX_PRODUCTS_TRIED = 3


@dataclass(frozen=True, eq=False)
class Candidate:
    """A matmul that may be the product of attention weights and values."""

    contraction: Value
    side: int  # Which of its two factors would be the weights.
    path: tuple[Value, ...]  # From the contraction to the value that a fused call would replace.
    # What the rules can see behind the weights, in the order it ran, and how many steps behind.
    upstream: Mapping[Value, int]

    @property
    def softmaxes(self) -> list[Value]:
        """The softmaxes behind the weights. The `exp` stands for one that is written by hand."""
        has_logsumexp = any(x.name == "logsumexp" for x in self.upstream)

        def is_normalised(exp: Value) -> bool:
            return has_logsumexp or any(x.name == "sum" for x in self.derived_from({exp}))

        return [x for x in self.upstream if is_softmax(x) or (x.name == "exp" and is_normalised(x))]

    def product_choices(self) -> list[set[Value]]:
        """Which earlier products might be those of queries and keys, the likeliest first."""
        found = [value for value in self.upstream if value.name in CONTRACTIONS]
        found.sort(key=lambda value: -value.numel)
        largest = {value for value in found if value.numel == found[0].numel}
        alone = [{value} for value in found[:_MAX_PRODUCTS_TRIED]]
        choices = [largest, *alone] if len(largest) > 1 else alone
        scored = self.derived_from(set(found))
        joins = (x for x in self.upstream if x.name == "cat")
        if any(len(scored.intersection(x.inputs)) > 1 for x in joins) and set(found) not in choices:
            choices.insert(0, set(found))
        return choices

    def derived_from(self, products: set[Value]) -> set[Value]:
        """`products`, and the upstream values that are computed from them with no other matmul."""
        scored = set(products)
        for value in self.upstream:
            if value.name not in CONTRACTIONS and not scored.isdisjoint(value.inputs):
                scored.add(value)
        return scored


def find_candidates(trace: Trace) -> list[Candidate]:
    found = []
    for value in trace.values:
        if value.name in ("mm", "bmm") and value.is_live and not value.in_place:
            for side in (n for n, factor in enumerate(value.inputs) if is_weighed(factor)):
                path = _path_to_result(value)
                divisors = [x["other"] for x in path if x.name == "div"]
                found.append(Candidate(value, side, path, _upstream(value.inputs[side], *divisors)))
    return found


def is_softmax(value: Value) -> bool:
    """Whether `value` is a softmax, or the result of a custom autograd function with one."""
    if value.op is None:
        return any("softmax" in name for name in calls_in_custom_function(value.step.node))
    return value.name in SOFTMAXES


def is_weighed(value: Value) -> bool:
    """Whether `value` comes shortly after a softmax, or a part of one, with no matmul between."""
    seen, reached = set(), {value}
    for _ in range(MAX_CHAIN_AFTER_SOFTMAX + 1):
        if any(x.name in PARTS_OF_SOFTMAX or is_softmax(x) for x in reached):
            return True
        seen |= reached
        reached = {y for x in reached if is_passable(x) for y in x.inputs} - seen
    return False


def is_passable(value: Value) -> bool:
    """Whether a search goes on through `value`.

    It passes pointwise operators with no rule too, so that a refusal can name them.
    """
    is_pointwise = value.op is not None and torch.Tag.pointwise in value.op.tags
    return value.name not in CONTRACTIONS and (has_rule(value) or is_pointwise)


def _upstream(*roots: Value) -> dict[Value, int]:
    distances = dict.fromkeys(roots, 0)
    queue = list(distances)
    for value in queue:
        if distances[value] < MAX_CHAIN:
            added = value.inputs[:1] if value.name == "baddbmm" else ()  # It may be a product too.
            inputs = value.inputs if is_passable(value) else added
            new = dict.fromkeys((x for x in inputs if x not in distances), distances[value] + 1)
            distances |= new
            queue += new
    return {x: distances[x] for x in sorted(distances, key=lambda value: value.number)}


def _path_to_result(contraction: Value) -> tuple[Value, ...]:
    """The matmul and the later steps that a fused call takes over.

    Those are a late division by the row sums, and a copy that the right layout saves.
    """
    path = [contraction]
    steps = _views_after(contraction, casts=True)
    if (last := _next_step(steps[-1] if steps else contraction)) and last.name == "div":
        divides_rows = last.source in (contraction, *steps) and last.numel == contraction.numel
        is_late = divides_rows and isinstance(last["other"], Value) and is_weighed(last["other"])
        if is_late and not last.arguments.get("rounding_mode"):
            path += [*steps, last]
    steps = _views_after(path[-1], casts=False)
    if (last := _next_step(steps[-1] if steps else path[-1])) and last.name == "clone":
        path += [*steps, last]
    return tuple(path)


def _views_after(value: Value, casts: bool) -> list[Value]:
    """The views, and perhaps casts, that are all that is done with a value at first."""
    user = _next_step(value)
    if user is None or user.name == "clone":
        return []
    is_view = user.name in (*RESHAPES, *PERMUTATIONS) and user.dtype == value.dtype
    return [user, *_views_after(user, casts)] if is_view or (casts and user.is_float_cast) else []


def _next_step(value: Value) -> Value | None:
    """The sole user of `value`, if a fused call could take it over."""
    user = value.sole_user
    return user if user and not user.in_place and user.step.modes == value.step.modes else None

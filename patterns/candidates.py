"""Finds the places where attention may end: matrix products with something like weights in them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from compile_attn import _torch
from compile_attn.patterns.describe import has_rule
from compile_attn.patterns.rules.reductions import CONTRACTIONS, SOFTMAXES
from compile_attn.patterns.rules.views import PERMUTATIONS, RESHAPES
from compile_attn.patterns.values import Trace, Value

# These bound the search around each site, which keeps the pass linear in the size of the graph.
_MAX_STEPS_AFTER_SOFTMAX = 24
_MAX_STEPS_FROM_PRODUCT = 56
_MAX_PRODUCTS_TRIED = 3

_WEIGHING = (*SOFTMAXES, "exp", "exp2", "sigmoid")


@dataclass(frozen=True)
class Candidate:
    contraction: Value
    side: int  # Which of its two factors would be the weights.
    path: tuple[Value, ...]  # From the contraction to the value that a fused call would replace.
    upstream: tuple[Value, ...]  # What the rules can see behind the weights, in the order it ran.

    @property
    def has_softmax(self) -> bool:
        return any(value.name in SOFTMAXES for value in self.upstream)

    def product_choices(self) -> list[set[Value]]:
        """Which earlier products might be those of queries and keys, the likeliest first."""
        found = [value for value in self.upstream if value.name in CONTRACTIONS]
        found.sort(key=lambda value: -_numel(value))
        largest = {value for value in found if _numel(value) == _numel(found[0])}
        alone = [{value} for value in found[:_MAX_PRODUCTS_TRIED]]
        return [largest, *alone] if len(largest) > 1 else alone

    def derived_from(self, products: set[Value]) -> set[Value]:
        scored = set(products)
        for value in self.upstream:
            if value.name not in CONTRACTIONS and not scored.isdisjoint(value.inputs):
                scored.add(value)
        return scored


def find_candidates(trace: Trace) -> list[Candidate]:
    weighed, found = _weighed(trace), []
    for value in trace.values:
        if value.name in ("mm", "bmm") and value.is_live and not value.in_place:
            for side in (n for n, factor in enumerate(value.inputs) if factor in weighed):
                path = _path_to_result(value, weighed)
                divisors = [x["other"] for x in path if x.name == "div"]
                found.append(Candidate(value, side, path, _upstream(value.inputs[side], *divisors)))
    return found


def _weighed(trace: Trace) -> set[Value]:
    """The values that come shortly after a softmax, or after a part of one."""
    distances: dict[Value, int] = {}
    for value in trace.values:
        if value.name in _WEIGHING:
            distances[value] = 0
        elif has_rule(value) and value.name not in CONTRACTIONS:
            steps = [distances[x] + 1 for x in value.inputs if x in distances]
            if steps and min(steps) <= _MAX_STEPS_AFTER_SOFTMAX:
                distances[value] = min(steps)
    return set(distances)


def _upstream(*roots: Value) -> tuple[Value, ...]:
    seen, frontier = set(roots), list(roots)
    for _ in range(_MAX_STEPS_FROM_PRODUCT):
        passable = (x for x in frontier if has_rule(x) and x.name not in CONTRACTIONS)
        frontier = list(
            {source: None for x in passable for source in x.inputs if source not in seen}
        )
        seen.update(frontier)
    return tuple(sorted(seen, key=lambda value: value.time))


def _path_to_result(contraction: Value, weighed: set[Value]) -> tuple[Value, ...]:
    """Take in a late division by the row sums, and a copy that the kernel can save by its layout."""
    path, kept = [contraction], 1
    while not path[-1].escapes and path[-1].name != "clone":
        users = [user for user in path[-1].users if user.is_live]
        if (
            len(users) != 1
            or (user := users[0]).in_place
            or user.step.modes != contraction.step.modes
        ):
            break
        is_view = user.name in (*RESHAPES, *PERMUTATIONS) and user.dtype == path[-1].dtype
        is_cast = (
            user.name == "_to_copy"
            and user.dtype.is_floating_point
            and user.device == contraction.device
        )
        divides = (
            user.name == "div"
            and user.source is path[-1]
            and not user.arguments.get("rounding_mode")
        )
        is_normalisation = divides and isinstance(user["other"], Value) and user["other"] in weighed
        if not (
            is_view
            or is_cast
            or (is_normalisation and kept == 1 and _numel(user) == _numel(contraction))
        ):
            break
        path.append(user)
        if is_normalisation or (
            user.name == "clone" and all(x.name != "_to_copy" for x in path[kept:])
        ):
            kept = len(path)
    return tuple(path[:kept])


def _numel(value: Value) -> int:
    return math.prod(_torch.hint_of(size) or 0 for size in value.shape)

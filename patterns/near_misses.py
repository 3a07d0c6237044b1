"""Accounts for the softmaxes that were not fused: which are attention, and what is in the way."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from torch import fx, nn

from compile_attn._torch.nodes import break_after, example_of, is_transparent, location_of
from compile_attn.patterns.by_hand import is_multiplied_and_summed
from compile_attn.patterns.candidates import (
    MAX_STEPS_AFTER_SOFTMAX,
    MAX_STEPS_FROM_PRODUCT,
    Candidate,
    is_passable,
    is_softmax,
)
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.rules import VIEWS
from compile_attn.patterns.rules.reductions import CONTRACTIONS
from compile_attn.patterns.values import Trace, Value

_MAX_FOLLOWED = 150
_SMALLEST_SHARE = 16  # A tensor this many times smaller than the weights holds no scores.


def cause_of(candidate: Candidate, refusal: Refusal) -> Refusal:
    """The recogniser sees only as far as the rules reach. This looks further."""
    if refusal.reason in (Reason.SIZE, Reason.ONE_KEY, Reason.TRANSFORMED, Reason.NOT_ATTENTION):
        return refusal
    behind = [x for softmax in candidate.softmaxes for x in _behind(softmax)]
    if any(_is_product(x) and x.name in CONTRACTIONS for x in candidate.upstream if x in behind):
        return refusal
    if any(map(_is_product, behind)):
        return _obstacle(behind) or _out_of_reach(behind, MAX_STEPS_FROM_PRODUCT, "before")
    if len(behind) >= _MAX_FOLLOWED and not any(x.name in CONTRACTIONS for x in behind):
        return _out_of_reach(behind, MAX_STEPS_FROM_PRODUCT, "before")
    size = min(softmax.numel for softmax in candidate.softmaxes)
    unseen = [x for x in behind if x.op is None and x.numel >= size and not _is_parameter(x)]
    if any(x.name in CONTRACTIONS for x in behind) or not unseen:
        return Refusal(Reason.NOT_ATTENTION)
    return _obstacle(x for x in unseen if not x.memory.placeholder) or Refusal(Reason.GRAPH_BREAK)


def loose_ends(trace: Trace, candidates: list[Candidate]) -> Iterator[tuple[Value, Refusal]]:
    """Softmaxes of a product, whose weights reach no second product that the rules can see."""
    claimed = {value for candidate in candidates for value in candidate.upstream}
    for softmax in trace.values:
        if softmax in claimed or not (softmax.is_live and is_softmax(softmax)):
            continue
        if not any(map(_is_product, _behind(softmax))):
            continue
        ahead = _ahead(softmax)
        if any(x.name in CONTRACTIONS or _is_product(x) for x in ahead):
            yield (
                softmax,
                _obstacle(ahead) or _out_of_reach(ahead, MAX_STEPS_AFTER_SOFTMAX, "after"),
            )
        elif len(ahead) >= _MAX_FOLLOWED:
            yield softmax, _out_of_reach(ahead, MAX_STEPS_AFTER_SOFTMAX, "after")
        elif unseen := next(filter(None, map(_unseen_reader, ahead)), None):
            yield softmax, Refusal(Reason.OPAQUE_CODE, location=location_of(unseen))
        elif any(x.escapes for x in ahead) and break_after(trace.module):
            yield softmax, Refusal(Reason.GRAPH_BREAK)


def products_by_hand(trace: Trace) -> Iterator[fx.Node]:
    """The sums of multiplications that stand where attention has its two products."""
    if not any(map(is_multiplied_and_summed, trace.values)):
        return
    for softmax in (x for x in trace.values if is_softmax(x) or x.name == "exp"):
        first = [x for x in _behind(softmax) if _is_product(x)]
        second = [x for x in _ahead(softmax) if _is_product(x)]
        if first and second:
            yield from (x.step.node for x in first + second if is_multiplied_and_summed(x))


def _ahead(softmax: Value) -> list[Value]:
    return _followed(softmax, lambda x: (user for user in x.users if user.is_live))


def _behind(softmax: Value) -> list[Value]:
    """What its scores may come from."""

    def sources(value: Value) -> Iterable[Value]:
        return (x for x in value.inputs if x.numel * _SMALLEST_SHARE >= softmax.numel)

    if softmax.op is None:  # A custom function, whose inputs nothing links to it.
        return [softmax, *(x for read in softmax.step.reads for x in _followed(read, sources))]
    return _followed(softmax, sources)


def _followed(start: Value, neighbours: Callable[[Value], Iterable[Value]]) -> list[Value]:
    """As far as the next matrix products."""
    found = {start: None}
    queue = [start]
    for value in queue:
        is_end = _is_product(value) or (value.name in CONTRACTIONS and not _mixes_heads(value))
        if not is_end and len(queue) < _MAX_FOLLOWED:
            queue += (new := [x for x in dict.fromkeys(neighbours(value)) if x not in found])
            found |= dict.fromkeys(new)
    return queue


def _obstacle(values: Iterable[Value]) -> Refusal | None:
    for value in values:
        if value.op is None and value.memory.placeholder is None:
            return Refusal(Reason.OPAQUE_CODE, location=value.step.location)
        if value.name == "sum" and _is_product(value):
            detail = "a product is written as a multiplication and a sum"
            return Refusal(Reason.NOT_A_PRODUCT, detail, value.step.location)
        if value.op is not None and not is_passable(value) and value.name not in ("mm", "bmm"):
            return Refusal(Reason.UNKNOWN_STEP, value.name, value.step.location)
    return None


def _out_of_reach(steps: list[Value], limit: int, side: str) -> Refusal:
    if len(steps) <= limit:
        return Refusal(Reason.NOT_A_PRODUCT)
    return Refusal(Reason.SIZE, f"more than {limit} steps in a row {side} the softmax")


def _unseen_reader(value: Value) -> fx.Node | None:
    users = value.holder.node.users if value.holder and value.escapes else ()
    return next((x for x in users if x.op != "output" and not is_transparent(x)), None)


def _is_product(value: Value) -> bool:
    """Of two activations, unlike a linear layer."""
    if value.name == "sum":
        return is_multiplied_and_summed(value)
    is_linear = value.name in ("mm", "addmm") and any(map(_is_parameter, value.inputs[-2:]))
    return value.name in CONTRACTIONS and not is_linear


def _mixes_heads(linear: Value) -> bool:
    """Whether it is applied to the result of a product, which has at most been scaled."""
    value = linear.inputs[-2]
    while value.inputs and (value.name in (*VIEWS, "mul", "div") or value.is_float_cast):
        value = max(value.inputs, key=lambda x: x.numel)
    return value.name in CONTRACTIONS and _is_product(value) and value.numel == linear.numel


def _is_parameter(value: Value) -> bool:
    while value.name in VIEWS or value.is_float_cast:
        value = value.source
    given = value.memory.placeholder
    return given is not None and isinstance(example_of(given), nn.Parameter)

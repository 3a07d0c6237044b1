"""Finds the step that is in the way of a site whose two products the rules can see.

A rule refuses where it can go no further, which is often a softmax or a product that is right.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch

from compile_attn.patterns.axes import At, Span, are_fixed, extent, hint
from compile_attn.patterns.recognition.candidates import Candidate
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.rules import VIEWS
from compile_attn.patterns.rules.reductions import CONTRACTIONS
from compile_attn.patterns.tracing.chunked_bands import reads_chunks
from compile_attn.patterns.values import Step, Value

_RANDOM = torch.Tag.nondeterministic_seeded
_MASK_THE_WINDOW = "write the window as a mask on plain attention, whose empty tiles are skipped."
_LEAVE_IN_PLACE = (
    "Leave each score and weight at its query and key. Move the keys and values instead, or look"
    " relative positions up by index: table[(j - i).clamp(low, high)]."
)


def with_culprit(candidate: Candidate, refusal: Refusal) -> Refusal:
    """`refusal`, or a truer one that names another step."""
    match refusal.reason:
        case Reason.NOT_A_SOFTMAX | Reason.NOT_A_PRODUCT if mover := _mover(refusal):
            return _moved(candidate, mover)
        case Reason.WEIGHTS_USED if not refusal.location:
            refusal.location = next((x.location for x in _other_uses(candidate)), None)
        case Reason.OVERWRITTEN if refusal.elements:
            return _out_of_reach(candidate, refusal.elements[0][0]) or refusal
    return refusal


def _mover(refusal: Refusal) -> Value | None:
    """The step that takes the refused element from another place than its own."""
    is_in_place = [_is_regular(*element) for element in refusal.elements]
    if True not in is_in_place or is_in_place[0]:
        return None
    return refusal.elements[is_in_place.index(True)][0]


def _is_regular(value: Value, at: At) -> bool:
    """Whether the place counts through the value in order, and stays within it."""
    return all(
        isinstance(x, Span) and 0 <= hint(x.offset) <= hint(size) - hint(extent(x.axes))
        for x, size in zip(at, value.shape, strict=True)
    )


def _moved(candidate: Candidate, mover: Value) -> Refusal:
    product, location = candidate.contraction, mover.step.location
    if not reads_chunks(product):
        detail = "it skews, pads or reorders the scores or the weights"
        return Refusal(Reason.UNKNOWN_STEP, detail, location, _LEAVE_IN_PLACE)
    if are_fixed(*(size for x in product.inputs for size in x.shape)):
        detail = "it skews chunks of a window that is no plain band"
        return Refusal(Reason.UNKNOWN_STEP, detail, location, _MASK_THE_WINDOW.capitalize())
    detail = "a window in overlapping chunks is followed only at fixed sizes"
    remedy = f"Compile with dynamic=False, and mark no size as dynamic. Or {_MASK_THE_WINDOW}"
    return Refusal(Reason.SIZE, detail, location, remedy)


def _other_uses(candidate: Candidate) -> Iterator[Step]:
    """The steps that read the weights outside the site, or that make a form which is returned."""
    weights = candidate.derived_from(set(candidate.softmaxes))
    for value in sorted(weights, key=lambda x: x.number):
        others = (x for x in value.live_users if x not in weights and x not in candidate.path)
        yield from (x.step for x in others)
        if value.escapes:
            yield value.step


def _out_of_reach(candidate: Candidate, reader: Value) -> Refusal | None:
    """Why the graph no longer has `reader`, or a factor of it, at the second product."""
    read = list(reader.inputs) if reader.name in CONTRACTIONS else [reader]
    for value in read:
        if value.name in VIEWS or value.is_float_cast or (value.op and not value.holder):
            read += [x for x in value.inputs if x not in read]
    step: Step | None = candidate.path[-1].step
    while step and step.time > reader.time:
        if any(x.memory in step.written for x in read):
            return Refusal(Reason.OVERWRITTEN, location=step.location)
        step = step.previous
    if noise := next((x for x in read if x.op and _RANDOM in x.op.tags), None):
        remedy = "Draw the random numbers in a call of their own, such as torch.rand_like."
        return Refusal(Reason.UNKNOWN_STEP, noise.name, noise.step.location, remedy)
    if reader.step.modes != candidate.contraction.step.modes:
        remedy = "Run the whole site under one grad mode and autocast state. detach() is fused."
        detail = "it is computed under another grad mode or autocast state"
        return Refusal(Reason.OVERWRITTEN, detail, reader.step.location, remedy)
    return None

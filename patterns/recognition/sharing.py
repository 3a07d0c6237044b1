"""Finds the uses of a site's weights outside the site. The call then has to write the weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from compile_attn._ir.expr import Expr
from compile_attn.patterns.axes import axes_in, is_whole
from compile_attn.patterns.recognition.candidates import Candidate, is_passable
from compile_attn.patterns.recognition.reading import Reading
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.rules.reductions import CONTRACTIONS
from compile_attn.patterns.site import OUT, Byproduct
from compile_attn.patterns.values import Value

_MAX_FOLLOWED = 100


def find_shared_weights(
    candidate: Candidate, reading: Reading, can_fuse: Callable[[Value], bool]
) -> list[Byproduct]:
    """The weights that the call must return, as a list of at most one.

    Computing them beside the call would be slower, and dropout would draw other numbers. The call
    gives only the first use, so the program's own views and copies alias as they did.
    """
    used = sorted(_used_outside(candidate, reading, can_fuse), key=lambda x: x.value.number)
    if used and not candidate.derived_from({used[0].value}).issuperset(x.value for x in used):
        raise Refusal(Reason.WEIGHTS_USED)
    return used[:1]


def _used_outside(
    candidate: Candidate, reading: Reading, can_fuse: Callable[[Value], bool]
) -> Iterator[Byproduct]:
    site = reading.site
    # No one call has all the weights of such a softmax, so the program goes on computing them.
    is_joined = any(part.term.softmax.excerpt for part in site.parts)
    described = [element for x in reading.describers for element in x.described.values()]
    inside = {element.value for element in described} | set(candidate.path)
    for value, at, x in described:
        outside = [user for user in value.live_users if user not in inside]
        if not _is_weights(x) or not (value.escapes or outside):
            continue
        is_recomputed = is_joined or (not value.escapes and _end_in_sites(outside, can_fuse))
        if is_recomputed and "random" not in x.ops:
            continue
        is_each_pair_once = axes_in(*at) == {*site.outer, *site.parts[0].keys}
        if not (is_each_pair_once and is_whole(at, value.shape)) or value.in_place:
            raise Refusal(Reason.WEIGHTS_USED)
        if not _are_as_multiplied(reading, x):
            raise Refusal(Reason.WEIGHTS_USED)
        yield Byproduct("weights", value, at)


def _is_weights(x: Expr) -> bool:
    is_normalised = "product" in x.ops and not x.ops.isdisjoint({"row_sum", "row_lse", "sigmoid"})
    return is_normalised or not x.ops.isdisjoint({"softmax", "random"})


def _are_as_multiplied(reading: Reading, weights: Expr) -> bool:
    """Whether `weights` are exactly those that one call multiplies with the values."""
    [part, *more], describer = reading.site.parts, reading.describers[0]
    if more or part.term.result is not OUT:
        return False
    try:
        return reading.terms_of(describer, weights) == reading.terms_of(describer, reading.weights)
    except Refusal:
        return False


def _end_in_sites(users: list[Value], can_fuse: Callable[[Value], bool]) -> bool:
    """Whether `users` lead only to other sites, each of which recomputes the weights."""
    followed = list(users)
    for value in followed:
        if value.name in CONTRACTIONS:
            if not can_fuse(value):
                return False
        elif value.escapes or not is_passable(value) or len(followed) > _MAX_FOLLOWED:
            return False
        else:
            followed += [user for user in value.live_users if user not in followed]
    return True

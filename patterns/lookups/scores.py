"""Takes the masks out of a score, so that a lookup can leave the masked keys out."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import reduce

from compile_attn._ir.expr import FALSE, TRUE, Expr, positive_factor, substitute
from compile_attn._ir.masking import conjuncts, find_masks


def is_void(score: Expr) -> bool:
    """Whether the score is -inf for any finite product."""
    match score.op, score.args:
        case "const", _:
            return bool(score.value == -math.inf)
        case "add", args:
            return any(map(is_void, args))
        case "sub", (a, b):
            return is_void(a) or is_void(-b)
        case "where", (_, a, b):
            return is_void(a) and is_void(b)
        case "cast" | "narrow" | "detach", (a,):
            return is_void(a)
    return positive_factor(score) is not None and is_void(score.args[0])


def assuming(x: Expr, condition: Expr, holds: bool) -> Expr:
    """`x` simplified by the knowledge that the condition holds, or that it fails."""
    yes, no = (TRUE, FALSE) if holds else (FALSE, TRUE)
    return substitute(x, {condition: yes, ~condition: no})


def all_of(conditions: Iterable[Expr]) -> Expr:
    return reduce(Expr.__and__, conditions, TRUE)


def strict_conditions(score: Expr) -> list[Expr]:
    """The conditions of the mask whose failure makes the score -inf."""
    found = dict.fromkeys(conjuncts(find_masks(score).unmasked))
    return [x for x in found if is_void(assuming(score, x, False))]


def unmasked(score: Expr, conditions: list[Expr]) -> Expr:
    """The score where the conditions hold."""
    masking = find_masks(score)
    if set(conditions) >= set(conjuncts(masking.unmasked)):
        return masking.unmasked_score
    return reduce(lambda x, condition: assuming(x, condition, True), conditions, score)

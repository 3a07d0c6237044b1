"""Reads a Spec as the one formula that the vendor offers:

dropout(softmax(product * scale + bias, over the pairs that are not masked))
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from compile_attn._ir.expr import FALSE, TRUE, Expr, cast, const, substitute, walk, with_args
from compile_attn._ir.masking import MASKED
from compile_attn._ir.ops import DRAWS, RANDOM
from compile_attn._ir.spec import Spec
from compile_attn.lowerings.npu.formulas.conditions import assuming, implies, without_round_trips


class UnsupportedVariant(Exception):
    """Raised for a Spec that the vendor's operators cannot compute. It says why."""


class Dropout(NamedTuple):
    keep_prob: float
    seed_slot: int


class Floor(NamedTuple):
    """The one number that every masked pair is filled with, or has added to its score."""

    value: float
    is_added: bool


_NO_WEIGHT = Floor(-math.inf, is_added=False)


@dataclass(frozen=True)
class SupportedVariant:
    """A Spec in the vendor's terms."""

    scale: Expr  # The same for all keys of a row.
    bias: Expr | None
    masked: Expr
    floor: Floor | None  # None where it takes the tensors to tell.
    bias_may_be_mask: bool  # An opaque tensor, which is often zero on all visible pairs.
    dropout: Dropout | None


def variant_of(spec: Spec) -> SupportedVariant:
    """The Spec in the vendor's terms. Raises `UnsupportedVariant`."""
    found = _read_once(spec)
    if isinstance(found, str):
        raise UnsupportedVariant(found)
    return found


@lru_cache(maxsize=1024)
def _read_once(spec: Spec) -> SupportedVariant | str:
    """The variant, or the reason that there is none: a cache would not keep an exception."""
    try:
        return _read(spec)
    except UnsupportedVariant as cause:
        return str(cause)


def _read(spec: Spec) -> SupportedVariant:
    if spec.returned_weights:
        raise UnsupportedVariant(
            "the program uses the attention weights, which Ascend does not return"
        )
    score, masked, unmasked, unmasked_score = map(
        without_round_trips,
        (spec.score, spec.masking.masked, spec.masking.unmasked, spec.masking.unmasked_score),
    )
    visible = assuming(~masked, score)
    scale, bias = _affine(_unclamped(visible))
    dropout = _dropout(spec.weight if spec.masking.finite else assuming(~masked, spec.weight))
    if spec.grad_reads and dropout:  # Its gradient needs to know what the vendor dropped.
        raise UnsupportedVariant(
            "Ascend gives no gradient for a bias or scale that is learned under dropout"
        )
    if "j" in scale.indices:
        raise UnsupportedVariant("the scale differs from key to key")
    may_be_mask = not implies(TRUE, masked | unmasked) and _is_unbiased(unmasked_score)
    if not may_be_mask and not dropout:  # Dropout needs both passes to find the same empty rows.
        masked = _less_what_the_bias_masks(masked, score)
    floor = _floor(assuming(masked, score), visible) if spec.masking.finite else _NO_WEIGHT
    if _unclamped(visible) is not visible:
        floor = None
    return SupportedVariant(
        scale, None if bias.equals(0) else bias, masked, floor, may_be_mask, dropout
    )


def _less_what_the_bias_masks(masked: Expr, score: Expr) -> Expr:
    """The mask without the tests on a bias that is passed anyway, and masks by itself."""
    own = set(walk(score))
    tests = (x for x in walk(masked) if x.op == "le" and x not in own and _is_low(x.args[1]))
    return substitute(masked, {x: FALSE for x in tests if x.args[0].dtype.is_floating_point})


def _is_scored(x: Expr) -> bool:
    return "product" in x.ops


def _affine(x: Expr) -> tuple[Expr, Expr]:
    """The scale and bias of a score. Roundings are ignored: rows that show them are recomputed."""
    match x.op, [_is_scored(arg) for arg in x.args]:
        case "product", _:
            return const(1, x.dtype), const(0, x.dtype)
        case "narrow", [True]:
            return _affine(x.args[0])
        case "cast", [True] if x.args[0].dtype.is_floating_point:
            scale, bias = _affine(x.args[0])
            return cast(scale, x.dtype), cast(bias, x.dtype)
        case "add" | "sub", [True, False]:
            scale, bias = _affine(x.args[0])
            return scale, bias + (x.args[1] if x.op == "add" else -x.args[1])
        case "add", [False, True]:
            return _affine(x.args[1] + x.args[0])
        case "mul" | "div", [True, False]:
            scale, bias = _affine(x.args[0])
            scaled = bias if bias.equals(0) else with_args(x, bias, x.args[1])
            return with_args(x, scale, x.args[1]), scaled
        case "mul", [False, True]:
            return _affine(x.args[1] * x.args[0])
    if "tanh" in x.ops:
        raise UnsupportedVariant("Ascend has no soft cap")
    raise UnsupportedVariant("the score is more than a scaled product, a bias and a mask")


def _unclamped(score: Expr) -> Expr:
    """The score without a last clamp at a mask's level, which shows only in recomputed rows."""
    x = _unrounded(score)
    return x.args[0] if x.op in ("maximum", "clamp_min") and _is_low(x.args[1]) else score


def _is_low(x: Expr) -> bool:
    return x.op == "const" and x.value <= MASKED


def _is_unbiased(score: Expr) -> bool:
    try:
        return _affine(_unclamped(score))[1].equals(0)
    except UnsupportedVariant:
        return False


def _floor(masked_score: Expr, visible_score: Expr) -> Floor | None:
    if masked_score.op == "narrow":  # The lowest float32 becomes -inf in 16 bits.
        floor = _floor(masked_score.args[0], visible_score)
        return floor and floor._replace(value=const(floor.value, masked_score.value).value)
    x, visible = masked_score, _unrounded(visible_score)
    if x.op == "const":
        return Floor(x.value, is_added=False)
    if x.op == "add" and _is_low(x.args[1]) and _unrounded(x.args[0]) is visible:
        return Floor(x.args[1].value, is_added=True)
    return None


def _unrounded(x: Expr) -> Expr:
    return _unrounded(x.args[0]) if x.op == "narrow" else x


def _dropout(weight: Expr) -> Dropout | None:
    if weight.equals(1):
        return None
    if weight.op == "where" and weight.args[2].equals(0) and weight.args[0].op == "le":
        (threshold, draw), gain = weight.args[0].args, weight.args[1]
        if draw.op in RANDOM and threshold.op == gain.op == "const":
            keep_prob = 1 - threshold.value / DRAWS
            if math.isclose(gain.value * keep_prob, 1, rel_tol=1e-6):
                seed = next(x for x in walk(draw) if x.op == "read")
                return Dropout(keep_prob, seed.value.number)
    raise UnsupportedVariant("the weights are changed after the softmax, by more than dropout")

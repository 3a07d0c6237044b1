"""Counts the work that the original program does for a site, for the choice of whether to fuse."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import torch

from compile_attn._ir.original import Original
from compile_attn.patterns.axes import are_fixed, hint
from compile_attn.patterns.recognition.candidates import Candidate
from compile_attn.patterns.rules import VIEWS
from compile_attn.patterns.rules.reductions import CONTRACTIONS
from compile_attn.patterns.tracing.library_calls import mask_of
from compile_attn.patterns.values import Size, Value

_COPIES = ("clone", "repeat")  # Among `VIEWS`, since their rules only rearrange.


def original_of(
    group: Sequence[Candidate], replaced: Collection[Value], sdpa: Value | None
) -> Original:
    """The work of the values `replaced`, which only the original computes.

    `sdpa` is the result of its SDPA kernel, if it calls one.
    """
    contraction = group[0].contraction
    weights = contraction.inputs[group[0].side]
    # What only the record has must not make the original look slower.
    respelled = {x.contraction: y.stands_for for x in group for y in x.softmaxes if y.stands_for}
    weights = respelled.get(contraction, weights)
    products = [
        x.stands_for or x for x in replaced if x.name in CONTRACTIONS and x not in respelled
    ]
    operands = [x for product in products for x in (*product.inputs[-2:], product)]
    operands = [x for x in operands if x.numel != weights.numel] or operands
    stored = _bytes(weights)
    mask_bytes = 0
    if sdpa is not None:
        operands = [sdpa["query"], sdpa["key"], sdpa["value"], contraction]
        mask = mask_of(sdpa)
        stored = 0 if mask is None else _distinct_bytes(mask)
        mask_bytes = hint(stored)
    elif mask := _added_mask(replaced):
        mask_bytes = hint(_distinct_bytes(mask))
    if copies := [x for x in operands if _is_copy(x, replaced)]:  # Such as each query's own keys.
        stored = torch.sym_max(stored, _bytes(max(copies, key=lambda x: x.numel)))
    modes = contraction.step.modes
    samples = math.prod(modes.batch_sizes)
    return Original(
        sdpa_kernel=None if sdpa is None else sdpa.name,
        is_causal=sdpa is not None and bool(sdpa.arguments.get("is_causal")),
        mask_bytes=mask_bytes,
        is_textbook=sdpa is None and not modes.entered and _is_textbook(weights, replaced),
        has_backward=modes.differentiates and contraction.requires_grad,
        lengths_vary=not are_fixed(*weights.shape[-2:]),
        pairs=hint(samples) * weights.numel,
        flops=hint(samples) * sum(2 * x.numel * hint(x.inputs[-2].shape[-1]) for x in products),
        operand_bytes=hint(samples)
        * sum(hint(_bytes(x)) * (3 if x in copies else 1) for x in operands),
        stored_bytes=samples * stored,
        has_tangents=modes.has_tangents,
        samples=hint(samples),
    )


def _distinct_bytes(value: Value) -> Size:
    sizes = (size for size, step in zip(value.shape, value.strides, strict=True) if hint(step))
    return math.prod(sizes) * value.dtype.itemsize


def _bytes(value: Value) -> Size:
    return math.prod(value.shape) * value.dtype.itemsize


def _is_copy(operand: Value, replaced: Collection[Value]) -> bool:
    """Whether only the original stores it. Then it is read, written, and read again."""
    origin = operand
    while origin in replaced and origin.name in VIEWS and origin.name not in _COPIES:
        origin = origin.source
    return origin in replaced and origin.name not in CONTRACTIONS


def _is_textbook(weights: Value, replaced: Collection[Value]) -> bool:
    """Whether Inductor's SDPA patterns match: no cast, and only a division after a copy.

    They want a batch and heads. An added mask is one of their inputs, however it is built.
    """
    mask = _added_mask(replaced)
    behind = [mask] if mask else []
    for value in behind:
        behind += [x for x in value.inputs if x in replaced and x not in behind]
    replaced = [x for x in replaced if x not in behind]
    steps = [x for x in replaced if x.name not in VIEWS]
    scales_scores = all(x.numel == weights.numel for x in steps if x.name in ("mul", "div"))
    has_heads = all(len(x.shape) == 4 for x in steps if x.name == "_softmax")
    is_copied = any(x.name in _COPIES and x.numel != weights.numel for x in replaced)
    scalings = ("div",) if is_copied else ("div", "mul")
    wanted = [sorted(["bmm", x, *["add"] * bool(mask), "_softmax", "bmm"]) for x in scalings]
    return scales_scores and has_heads and sorted(x.name for x in steps) in wanted


def _added_mask(replaced: Collection[Value]) -> Value | None:
    """The mask of `softmax(scores / scale + mask)`, the form that every release rewrites."""
    for add in (x.source for x in replaced if x.name == "_softmax"):
        is_added = add.name == "add" and add.source.name == "div" and add["alpha"] == 1
        if is_added and isinstance(mask := add["other"], Value) and not mask.requires_grad:
            return mask
    return None

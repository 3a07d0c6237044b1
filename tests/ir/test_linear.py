"""Linear forms of integers, and the bounds that clamps set to them."""

import math

import pytest
import torch

from compile_attn._ir.expr import apply, cast, index
from compile_attn._ir.linear import ONE, extremes_of, margin_of

i, j = index("i"), index("j")


@pytest.mark.parametrize(
    ("condition", "margin"),
    [
        (j <= i, {i: 1, j: -1}),
        (i - j < 8, {i: -1, j: 1, ONE: 7}),
        (~(i - j < 8), {i: 1, j: -1, ONE: -8}),
        (~(-j * 2 <= (i + 1) * 3), {i: -3, j: -2, ONE: -4}),
        (j // 4 + i <= i + 2, {j // 4: -1, ONE: 2}),
        (i * j <= 0, {i * j: -1}),
        (apply("eq", i, j), None),
        (cast(j, torch.float32) < 3, None),
    ],
    ids=str,
)
def test_margin(condition, margin):
    assert margin_of(condition, lambda x: x) == margin


def clamped(x, low, high):
    return apply("clamp_max", apply("clamp_min", x, low), high)


@pytest.mark.parametrize(
    ("x", "extremes"),
    [
        (clamped(j - i, -3, 4) + 3, (0, 7)),
        (5 - clamped(j, 1, 2), (3, 4)),
        (clamped(j, 5, 2), (2, 2)),
        (apply("maximum", j, 0), (0, math.inf)),
        (apply("maximum", j, 0) + 1, (-math.inf, math.inf)),  # The sum may wrap around.
        (clamped(j, 0, i), (-math.inf, math.inf)),
    ],
    ids=str,
)
def test_extremes(x, extremes):
    assert extremes_of(x) == extremes

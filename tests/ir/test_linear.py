"""An inequality of integers becomes a linear form that is at least zero exactly where it holds."""

import pytest
import torch

from compile_attn._ir.expr import apply, cast, index
from compile_attn._ir.linear import ONE, margin_of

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

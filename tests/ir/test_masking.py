"""Which parts of a score count as masks."""

import math

import pytest
import torch

from compile_attn._ir.expr import FALSE, TRUE, apply, const, index, narrow, node, where
from compile_attn._ir.masking import find_masks
from compile_attn._ir.spec import Slot

F32 = torch.float32
i, j, product = index("i"), index("j"), node("product", F32)
MIN = torch.finfo(F32).min


def mask(fill):
    return where(j <= i, const(0, F32), fill)


@pytest.mark.parametrize(
    ("score", "hides", "finite"),
    [
        (where(j <= i, product, -math.inf), True, False),
        (where(j <= i, product, -1e4), True, True),
        (product + mask(MIN), True, True),
        ((product + mask(-math.inf)) * 0.5, True, False),
        (narrow(product + mask(-65504), torch.float16), True, True),
        (product + mask(-1e9), False, False),  # A large score could lift it.
        (where(j <= i, product, -math.inf) * -1, False, False),
        (apply("tanh", product + mask(-math.inf)), False, False),
        (where(j <= i, product, 0), False, False),
    ],
)
def test_only_masks_that_leave_no_weight_count_as_masked(score, hides, finite):
    found = find_masks(score)
    assert (found.masked, found.finite) == (~(j <= i) if hides else FALSE, finite)


def test_a_learned_bias_is_no_mask():
    assert find_masks(product + node("read", F32, [i, j], Slot(0, True))).unmasked is TRUE

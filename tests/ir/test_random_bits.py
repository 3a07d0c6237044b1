"""Dropout's draws are uniform, and show no pattern along rows, columns or rectangles."""

import pytest
import torch

from compile_attn._ir.expr import const, index
from compile_attn._ir.ops import DRAWS, random_bits
from compile_attn.lowerings.tiled.evaluate import Evaluator, Window

N = 1024


@pytest.mark.parametrize("seed", [0, 1, DRAWS - 1])
@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropped_pairs_look_independent(seed, rate):
    whole = Window(slice(0, 1), slice(0, 1), slice(0, N), slice(0, N))
    bits = random_bits(const(seed, torch.int64), index("i"))
    draws = Evaluator(whole, [], [], torch.device("cpu"))(bits).view(N, N)
    x = ((draws < rate * DRAWS).float() - rate) / (rate * (1 - rate)) ** 0.5
    rectangles = x[::2, ::2] * x[1::2, ::2] * x[::2, 1::2] * x[1::2, 1::2]
    for terms in (x, rectangles):
        assert terms.sum().abs() < 5 * terms.numel() ** 0.5
    for lines in (x, x.T):
        assert lines.sum(1).abs().max() < 5 * N**0.5
        assert (lines @ lines.T).triu(1).square().sum() / (N * (N - 1) / 2) == pytest.approx(
            N, rel=0.05
        )

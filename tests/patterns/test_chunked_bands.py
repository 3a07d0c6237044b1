"""A sliding window that is computed in overlapping chunks is fused, and its near misses are not."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import compile_attn
from tests.harness import DEVICE, check, observe
from tests.programs.case import INF, Maker

N, W = 28, 7


def windowed(q, k, v, bias, *, edge=-INF, skew=1, first=0, v_step=W, after=lambda x: x):
    """Each query sees itself and the W keys before it. The keywords spoil that, or add to it."""

    def chunks(x, step=W):
        return x.unfold(2, 2 * W, step).mT[:, :, : N // W]

    products = chunks(q) @ chunks(k).mT
    start = F.pad(products[:, :, first : first + 1, :W, :W], (W, 0), value=edge)
    rows = torch.cat([start, products[..., W:, :]], 2).flatten(3)
    band = F.pad(rows, (0, W * skew)).unflatten(3, (W, -1))[..., : W + 1].flatten(2, 3)
    weights = after((band / 4 + bias).softmax(-1))
    rows = F.pad(weights.unflatten(2, (-1, W)), (0, W)).flatten(3)
    skewed = rows[..., : 2 * W * W].unflatten(3, (W, -1))
    return (skewed @ chunks(F.pad(v, (0, 0, W, 0), value=3), v_step)).flatten(2, 3), weights


def inputs(m):
    return *m.qkv(N, d=16), m.randn(3, 1, W + 1)


def result_of(**options):
    return lambda *x: windowed(*x, **options)[0]


@pytest.mark.parametrize(
    ("options", "backend"),
    [
        ({}, "triton"),
        ({"edge": -2.0}, "tiled"),  # The values' padding then counts.
        ({"after": lambda x: x.masked_fill(x.new_ones(N, 1).cumsum(0) > 20, 0)}, "tiled"),
    ],
)
def test_it_is_fused(options, backend):
    observed = check(result_of(**options), inputs, backend=backend)
    assert observed.sites == 1 and not observed.stores(N, W + 1) and not observed.stores(N, N + W)


NEAR_MISSES = {
    "another skew": result_of(skew=0),
    "another first chunk": result_of(first=1),
    "other values": result_of(v_step=W - 1),
    "weights that grow": result_of(after=lambda x: x + 0.1),
    "weights that are returned": windowed,
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left(name):
    assert check(NEAR_MISSES[name], inputs, train=False).sites == 0


def test_dropout_keeps_its_mean():
    q, k, v, bias = inputs(Maker(DEVICE, torch.float32))
    compile_attn.enable("tiled")
    with observe() as observed:
        program = torch.compile(result_of(after=partial(F.dropout, p=0.5)))
        out = program(q, k, torch.ones_like(v), bias)
    assert observed.sites == 1 and out.std() > 0.2
    assert out.mean().item() == pytest.approx(1, abs=0.15)

"""Tiles under an added mask of -1e4 or -1e9 are skipped only where their weights are zero."""

import pytest
import torch

import compile_attn
from compile_attn.patterns.emission import mild_masks
from tests.harness import DEVICE, RUNS_ALL, check
from tests.programs.case import Maker, causal, grid, logits

N = 260


@pytest.fixture(autouse=True)
def at_any_length(monkeypatch):
    monkeypatch.setattr(mild_masks, "LEAST_KEYS", 0)


def future(s, keep):
    i, j = grid(s)
    return s + torch.where(j <= i, 0.0, -1e4).to(s.dtype)


def padding(s, keep):
    return s + (1 - keep[:, None, None].to(s.dtype)) * -1e9


def subtracted(s, keep):
    return s - 1e4 * (1 - s.new_ones(s.shape[-2:]).tril() * keep[:, None, None])


def both(s, keep):
    return padding(future(s, keep), keep)


def filled_afterwards(s, keep):
    return causal(padding(s, keep), -1e9)


def tempered(s, keep):
    return future(s / -keep.sum().to(s.dtype).log(), keep)


def attending(mask):
    return lambda q, k, v, keep: mask(logits(q, k), keep).softmax(-1) @ v


def inputs(m, std=1.0):
    """The second sequence is padded on the left, which gives fully masked rows."""
    q, k, v = m.qkv(N, h=1, d=16)
    return q, (k * std).detach().requires_grad_(), v, ~m.first([0, 140], N)


def skipped(mask, **options):
    tensors = inputs(Maker(DEVICE, torch.float32), **options)
    [site] = compile_attn.explain(attending(mask))(*tensors).sites
    assert mask is not future or site.features == "causal"
    return site.mask.skipped


@pytest.mark.parametrize(
    ("mask", "tiles"),
    [(future, 3), (padding, 3), (subtracted, 9), (both, 9), (filled_afterwards, 9), (tempered, 3)],
)
def test_tiles_are_skipped_and_the_result_is_the_same(mask, tiles):
    assert check(attending(mask), inputs, floor=2e-3).sites == 1
    assert skipped(mask) == tiles


def test_in_the_kernels_and_with_lengths_that_vary():
    check(attending(future), inputs, backend="triton", dtype=torch.float16, dynamic=RUNS_ALL)


def test_nothing_is_skipped_where_a_product_could_lift_a_masked_pair():
    check(attending(future), lambda m: inputs(m, std=8192.0), train=False, floor=1e-2)
    assert skipped(future, std=8192.0) == skipped(tempered, std=2.0**16) == 0


def test_a_short_site_takes_no_bound(monkeypatch):
    monkeypatch.setattr(mild_masks, "LEAST_KEYS", N + 1)
    compile_attn.enable("tiled")
    assert skipped(future) == 0

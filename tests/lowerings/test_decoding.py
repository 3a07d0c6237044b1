"""The forward kernel with heads as rows, also where several programs share a row's keys."""

import math
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import compile_attn
from compile_attn.lowerings import dispatch
from compile_attn.lowerings.triton import targets, tiles
from tests.harness import DEVICE, KERNEL_DTYPES, check, observe, run
from tests.programs.case import Maker, grid, logits

N, HEADS = (700, 6) if DEVICE == "cuda" else (400, 3)  # The interpreter is slow.


@contextmanager
def split_into(count):
    """Yields the names of the kernels that are started."""
    names, build = [], targets.build

    def spy(kernel, *args, **options):
        compiled = build(kernel, *args, **options)
        names.append(kernel.__name__)
        return compiled

    dispatch.forget()
    with (
        mock.patch.object(tiles, "count_splits", lambda *_: count),
        mock.patch.object(targets, "build", spy),
    ):
        yield names


def repeated(x, like):
    return x.repeat_interleave(like.shape[1] // x.shape[1], 1)


def attend(s, v):
    return s.softmax(-1).to(v.dtype) @ repeated(v, s)


def unmasked(q, k, v):
    return attend(logits(q, repeated(k, q)), v)


def filled(q, k, v, keep):
    return attend(logits(q, repeated(k, q)).masked_fill(~keep, -math.inf), v)


def added(q, k, v, bias):
    return attend(logits(q, repeated(k, q)) + bias, v)


def everything(q, k, v, lengths, slopes, sink):
    i, j = grid(s := 3 * torch.tanh(logits(q, repeated(k, q)) / 3))
    back = i + lengths[:, None, None, None] - q.shape[2] - j
    s = (s - slopes * back).masked_fill((back < 0) | (back > 300), -math.inf)
    s = torch.cat([s, sink.expand(*s.shape[:-1], 1)], -1)
    return s.softmax(-1)[..., :-1].to(v.dtype) @ repeated(v, q)


def with_statistics(q, k, v, factor):
    s = logits(q, repeated(k, q))
    return (s.softmax(-1) * factor) @ repeated(v, q), s.logsumexp(-1)


def no_keys_for_one(q, k, v, keep):
    return F.scaled_dot_product_attention(q, k, v, keep, enable_gqa=True)


VARIANTS = {
    "unmasked": (unmasked, lambda m: ()),
    "lengths": (filled, lambda m: (m.first([N - 50, 130], N)[:, None, None],)),
    "by_head": (filled, lambda m: (m.first([5, 140, N, 300, 2, 513][:HEADS], N)[:, None],)),
    "bias": (added, lambda m: (m.randn(2, HEADS, 1, N),)),
    "everything": (
        everything,
        lambda m: (m.ints([N, 0]), m.randn(HEADS, 1, 1, mean=0.02, std=0.01), m.randn(HEADS, 1, 1)),
    ),
    "statistics": (with_statistics, lambda m: (m.randn(N),)),
    "empty": (no_keys_for_one, lambda m: (m.first([0, 300], N)[:, None, None],)),
}


SIZES = [(1, 3), (5, 1), *[(3, 35)] * (DEVICE == "cuda")]  # Queries and splits.
CASES = [(name, *size) for name in VARIANTS for size in SIZES]


@pytest.mark.parametrize(
    ("name", "queries", "splits"), CASES if DEVICE == "cuda" else [*CASES[::2], *CASES[5::4]]
)
def test_variants(name, queries, splits):
    program, more = VARIANTS[name]
    dtype = KERNEL_DTYPES[(len(name) + queries) % len(KERNEL_DTYPES)]

    def inputs(m):
        return *m.qkv(
            queries, N, h=HEADS, hk=HEADS // 3, d=40, dv=136 if DEVICE == "cuda" else 8
        ), *more(m)

    with split_into(splits) as names:
        assert check(program, inputs, backend="triton", dtype=dtype, train=False).sites == 1
    assert "packed_gqa_forward" in names
    assert ("merge_splits" in names) == (splits > 1)


@pytest.mark.parametrize("splits", [1, 3])
def test_a_row_under_a_finite_mask_averages_all_values(splits):
    m = Maker(DEVICE, torch.float32)
    mask = m.additive(m.first([0, 200], N)[:, None, None], torch.finfo(torch.float32).min)
    q, k, v = m.qkv(2, N, h=2, hk=1, grad=False)
    want = added(q, k, v, mask)
    v[1, :, 256:] = math.nan  # The other row must not read its empty tiles.
    compile_attn.enable("triton")
    with split_into(splits), observe():
        got = run(torch.compile(added), (q, k, v, mask))["output 0"]
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


def test_backward_takes_the_merged_statistics():
    with split_into(3) as names:
        check(unmasked, lambda m: m.qkv(2, 300, b=1, h=2, hk=1), backend="triton")
    assert {"merge_splits", "backward_keys"} <= set(names)


def test_keys_are_split_only_until_the_card_is_full():
    card = targets.Target("nvidia", 90, 132)
    assert 120 < tiles.count_splits(8, 32768, False, card) * 8 <= 132
    assert tiles.count_splits(2048, 32768, False, card) == 1
    assert tiles.count_splits(8, 200, False, card) == 1

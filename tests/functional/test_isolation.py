"""Packed sequences never touch: a NaN or infinity in one, or in padding, stays there."""

import math
from unittest import mock

import pytest
import torch

from compile_attn.functional import _site, attn_decoding_one_step, flash_attn_varlen_func
from compile_attn.lowerings.triton import tiles
from tests.functional import plain
from tests.functional.plain import TOLERANCES, boundaries, grid, maker
from tests.functional.test_gated import operands as gated_operands
from tests.harness import DEVICE, KERNEL_DTYPES, cotangent, observe

ON_GPU = DEVICE == "cuda"
SETTINGS = [("tiled", torch.float32), *(("triton", x) for x in KERNEL_DTYPES[not ON_GPU :])]
each_setting = pytest.mark.parametrize(("backend", "dtype"), SETTINGS, ids=str)


@pytest.fixture(autouse=True)
def on_the_backend(backend, monkeypatch):
    monkeypatch.setattr(_site, "BACKEND", backend)
    with observe() as observed:
        yield
    assert observed.lowerings == {backend}


def results(call, tensors):
    """The last tensor is the result's cotangent."""
    leaves = [x.detach().requires_grad_() for x in tensors[:-1]]
    torch.manual_seed(0)
    out = call(*leaves)
    return [*torch.autograd.grad(out, leaves, tensors[-1]), out.detach()]


def assert_isolated(call, tensors, spoilt, kept, poisons):
    """`spoilt` and `kept` are tokens, for each tensor. A poison is a value, and its tensors."""
    wanted, tolerance = results(call, tensors), TOLERANCES[tensors[0].dtype]
    for value, which in poisons:
        given = [x.detach().clone() for x in tensors]
        for n in which:
            given[n][spoilt[n]] = value
        for n, (got, clean) in enumerate(zip(results(call, given), wanted)):
            torch.testing.assert_close(
                got[kept[n]], clean[kept[n]], atol=tolerance, rtol=tolerance, msg=f"{which}: {n}"
            )


def packed(tokens, dtype, head_dim=32):
    q, k, v = (x[0] for x in maker(dtype).qkv(tokens, b=1, h=2, hk=1, d=head_dim, order="blhd"))
    return q, k, v, cotangent(q, 0)


def tokens_but(count, others):
    return [n for n in range(count) if n not in range(count)[others]]


EACH_ALONE = [(math.nan, [0]), (math.inf, [1]), (math.nan, [2]), (-math.inf, [3])]
ALL_AT_ONCE = [(math.nan, range(4))]


@each_setting
@grid(lengths=[[37, 6, 90], [3, 2, 4]], options=[{"causal": True}, {"softcap": 5.0}])
def test_one_token_of_a_sequence(dtype, lengths, options):
    ends, own = boundaries(lengths), slice(lengths[0], sum(lengths[:2]))

    def call(*qkv):
        return flash_attn_varlen_func(*qkv, ends, ends, 90, 90, **options)

    kept = tokens_but(sum(lengths), own)
    assert_isolated(call, packed(sum(lengths), dtype), [own.start + 1] * 4, [kept] * 4, EACH_ALONE)


@each_setting
@grid(head_dim=[32, 160], options=[{"causal": True, "dropout_p": 0.2}, {"softcap": 5.0}])
def test_padding_gets_zeros_whatever_it_holds(dtype, head_dim, options):
    tokens = 1200 if ON_GPU else 100
    ends, padding = boundaries([40, tokens - 49]), slice(tokens - 9, None)

    def call(*qkv):
        return flash_attn_varlen_func(*qkv, ends, ends, tokens, tokens, **options)

    poisons = ALL_AT_ONCE + (EACH_ALONE if ON_GPU or head_dim == 32 else [])
    assert_isolated(
        call, packed(tokens, dtype, head_dim), [padding] * 4, [slice(None)] * 4, poisons
    )


@each_setting
def test_a_nan_still_shows_in_its_own_sequence(dtype):
    q, k, v, _ = (x.detach() for x in packed(80, dtype))
    v[35], ends = math.nan, boundaries([30, 20, 30])
    is_nan = flash_attn_varlen_func(q, k, v, ends, ends, 30, 30).isnan().flatten(1).any(1)
    assert is_nan.tolist() == [False] * 30 + [True] * 20 + [False] * 30


@each_setting
@pytest.mark.parametrize("splits", [1, 2])
def test_paged_keys(dtype, splits):
    lengths, table = [5, 7, 4], plain.shuffled_table(3, 2)
    ends = boundaries(lengths)

    def call(q, k, v):
        pages = (plain.paged(x.split(lengths), table, 4) for x in (k, v))
        return flash_attn_varlen_func(q, *pages, ends, ends, 7, 7, block_table=table)

    kept = tokens_but(16, slice(5, 12))
    with mock.patch.object(tiles, "count_splits", return_value=splits):
        assert_isolated(call, packed(16, dtype), [6] * 4, [kept] * 4, EACH_ALONE)


@each_setting
def test_gated_decoding(dtype):
    lengths = [6, 9, 5]
    q, k, v, g = (x[0] for x in gated_operands(lengths, dtype=dtype))

    def call(*operands):
        return attn_decoding_one_step(*(x[None] for x in operands), None, boundaries(lengths))[0]

    tensors, keys = (q, k, v, g, cotangent(q[..., :8], 0)), tokens_but(20, slice(6, 15))
    poisons = [(math.nan, [n]) for n in range(5)]
    assert_isolated(call, tensors, [1, 8, 8, 8, 1], [[0, 2], keys, keys, keys, [0, 2]], poisons)

"""flash_attn_func, flash_attn_varlen_func and their qkvpacked forms, against a plain formula."""

import math

import numpy as np
import pytest
import torch

from compile_attn import functional
from compile_attn._ir import invoke
from compile_attn._ir.block_mask import EMPTY
from compile_attn.functional import flash_attn_func, flash_attn_varlen_func
from compile_attn.lowerings.tiled.block_masks import kinds_of
from tests.functional import plain
from tests.functional.plain import (
    HEAD_DIM,
    HEADS,
    KEY_HEADS,
    as_flash,
    assert_agree,
    boundaries,
    grid,
    maker,
    slopes_of,
)
from tests.harness import DEVICE

MASKS = [
    {},
    {"causal": True},
    {"window_size": (3, 2)},
    {"window_size": (0, -1)},
    {"window_size": (-1, 1)},
    {"causal": True, "window_size": (2, 5)},
]
QUERIES, KEYS = [5, 0, 9, 1, 3], [7, 4, 4, 6, 0]


def dense(queries=7, keys=11, dtype=torch.float32, **sizes):
    sizes = {"h": HEADS, "hk": KEY_HEADS, "d": HEAD_DIM} | sizes
    return maker(dtype).qkv(queries, keys, order="blhd", **sizes)


def packed(queries, keys, **sizes):
    operands = dense(sum(queries), sum(keys), b=1, **sizes)
    return [x[0].detach().requires_grad_() for x in operands]


def packing(queries, keys):
    return boundaries(queries), boundaries(keys), max(queries), max(keys)


def scoring(slopes, softcap, batch):
    shape = {"none": None, "shared": (HEADS,), "own": (batch, HEADS)}[slopes]
    return {"alibi_slopes": shape and slopes_of(*shape), "softcap": softcap}


@grid(mask=MASKS, slopes=["none", "shared", "own"], softcap=[0.0, 1.5])
def test_dense(mask, slopes, softcap):
    for lengths in ((7, 11), (11, 4), (1, 9)):
        qkv, options = dense(*lengths), mask | scoring(slopes, softcap, 2)
        got = flash_attn_func(*qkv, **options, return_attn_probs=True)
        wanted = plain.batched(*qkv, **as_flash(options))
        assert_agree(got[:2], wanted[:2], [*qkv, options["alibi_slopes"]])


@pytest.mark.parametrize("window", [(-1, 0), (11, 0)])
def test_a_window_that_only_masks_the_future_has_the_causal_log_sum_exp(window):
    qkv, options = dense(), {"alibi_slopes": slopes_of(HEADS)}
    got = flash_attn_func(*qkv, **options, window_size=window, return_attn_probs=True)
    assert_agree(got[:2], plain.batched(*qkv, **options, causal=True, alibi_by_key=True)[:2])


@grid(dtype=[torch.float16, torch.bfloat16, torch.float64], key_heads=[1, HEADS])
def test_types_and_heads(dtype, key_heads):
    qkv = dense(dtype=dtype, hk=key_heads, dv=24)
    options = {"softmax_scale": 0.2, "causal": True}
    out, lse, probs = got = flash_attn_func(*qkv, **options, return_attn_probs=True)
    assert_agree(got[:2], plain.batched(*qkv, **options)[:2], qkv)
    assert (out.dtype, probs.dtype, probs.shape) == (dtype, dtype, (0,))
    assert lse.dtype == torch.promote_types(dtype, torch.float32)
    assert out.is_contiguous()


@grid(mask=[{}, {"causal": True, "window_size": (200, 0)}], trains=[False, True])
def test_many_tiles(mask, trains):
    qkv = dense(300, 530, b=1, grad=trains)
    wanted = plain.batched(*qkv, **mask)[:1]
    assert_agree([flash_attn_func(*qkv, **mask)], wanted, qkv * trains)


def test_a_window_may_be_of_any_size():
    qkv = dense(11, 4)
    got = flash_attn_func(*qkv, window_size=(2**63 - 1, 2**31 - 1))
    assert_agree([got], plain.batched(*qkv)[:1], qkv)


def test_numpy_integers_and_an_endless_soft_cap():
    qkv = dense()
    got = flash_attn_func(*qkv, window_size=(np.int64(2), np.int32(1)), softcap=math.inf)
    assert torch.equal(got, flash_attn_func(*qkv, window_size=(2, 1)))


@pytest.mark.parametrize("lengths", [(0, 5), (5, 0), (0, 0)])
def test_no_queries_or_no_keys(lengths):
    qkv = dense(*lengths)
    got = flash_attn_func(*qkv, causal=True, return_attn_probs=True)
    assert_agree(got[:2], plain.batched(*qkv)[:2], qkv)


def test_an_empty_batch():
    assert flash_attn_func(*dense(b=0)).shape == (0, 7, HEADS, HEAD_DIM)


def test_dropout_is_shown_by_the_signs_of_the_probabilities():
    qkv = dense(40, 50)
    out, lse, probs = flash_attn_func(*qkv, 0.25, return_attn_probs=True)
    assert (probs < 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    found = [plain.attention(*x[:3], factor=(x[3] > 0) / 0.75) for x in zip(*qkv, probs)]
    assert_agree([out, lse, probs.abs()], [torch.stack(x) for x in zip(*found)], qkv)
    assert not torch.equal(flash_attn_func(*qkv, 0.25), out)
    torch.manual_seed(0)
    assert torch.equal(flash_attn_func(*qkv, 0.25), out)


def test_deterministic_gradients_repeat():
    qkv = dense(200, 300)
    outs = [flash_attn_func(*qkv, causal=True, deterministic=True) for _ in range(2)]
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), qkv) for x in outs), atol=0, rtol=0)


@pytest.mark.parametrize("compiles", [False, True])
def test_out_is_written_and_may_be_used_again(compiles):
    call = torch.compile(flash_attn_func, fullgraph=True, backend="aot_eager", disable=not compiles)
    out = torch.full((2, HEADS, 7, HEAD_DIM), math.nan, device=DEVICE).transpose(1, 2)
    for size in (1.0, 0.5, 2.0):
        qkv = dense(std=size)
        got = call(*qkv, out=out)
        assert_agree([got], plain.batched(*qkv)[:1], qkv)
        assert torch.equal(out, got)
    buffer = torch.empty_like(out)
    assert call(*qkv, out=buffer) is buffer


@grid(mask=MASKS, slopes=["none", "shared", "own"], softcap=[0.0, 1.5])
def test_packed(mask, slopes, softcap):
    q, k, v = qkv = packed(QUERIES, KEYS)
    options = mask | scoring(slopes, softcap, len(KEYS)) | {"softmax_scale": 0.3}
    got = flash_attn_varlen_func(*qkv, *packing(QUERIES, KEYS), **options, return_attn_probs=True)
    wanted = plain.packed(q, k.split(KEYS), v.split(KEYS), QUERIES, **as_flash(options))
    assert_agree(got[:2], wanted[:2], [*qkv, options["alibi_slopes"]])
    assert got[2].shape == (0,)


@pytest.mark.parametrize(
    ("queries", "keys"), [([6], [9]), ([1], [3]), ([0, 0], [2, 3]), ([2, 3], [0, 0])]
)
def test_packed_with_few_tokens(queries, keys):
    q, k, v = qkv = packed(queries, keys)
    out = torch.empty_like(q)
    options = {"causal": True, "return_attn_probs": True, "out": out}
    got = flash_attn_varlen_func(*qkv, *packing(queries, keys), **options)
    wanted = plain.packed(q, k.split(keys), v.split(keys), queries, causal=True)
    assert_agree(got[:2], wanted[:2], qkv)
    assert got[0] is out


def test_packed_sequences_are_one_call_that_skips_the_tiles_between_them(monkeypatch):
    calls, make_block_mask = [], invoke.block_mask

    def spy(spec, backend, operands, *rest):
        calls.append((spec, operands + make_block_mask(spec, backend, operands, *rest)))
        return calls[-1][1][len(operands) :]

    monkeypatch.setattr(invoke, "block_mask", spy)
    lengths = [256, 100, 156]
    q, k, v = qkv = packed(lengths, lengths)
    got = flash_attn_varlen_func(*qkv, *packing(lengths, lengths), causal=True)
    wanted = plain.packed(q, k.split(lengths), v.split(lengths), lengths, causal=True)
    assert_agree([got], wanted[:1], qkv)
    [(spec, tensors)] = calls
    assert [x.data_ptr() for x in tensors[:3]] == [x.data_ptr() for x in qkv]
    is_visited = kinds_of(tensors[3], spec.block_mask_shape(1, HEADS, 512, 512)) != EMPTY
    assert is_visited[0, 0].tolist() == [[1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 1, 1]]


def test_tokens_outside_all_sequences_take_no_part():
    q, k, v = qkv = packed([12], [14])
    given = boundaries([3, 4], start=2), boundaries([5, 6], start=1), 4, 6
    out, lse, _ = flash_attn_varlen_func(*qkv, *given, return_attn_probs=True)
    wanted = plain.packed(q[2:9], k[1:12].split([5, 6]), v[1:12].split([5, 6]), [3, 4])[0]
    assert_agree([out], [torch.cat([q[:2] * 0, wanted, q[9:] * 0])], qkv)
    assert lse.isinf().all(0).tolist() == [True] * 2 + [False] * 7 + [True] * 3


def test_packed_dropout():
    lengths = [20, 31]
    q, k, v = qkv = packed(lengths, lengths)
    given = packing(lengths, lengths)
    out, _, probs = flash_attn_varlen_func(*qkv, *given, 0.5, return_attn_probs=True)
    factors = [(x[:, :n, :n] > 0) * 2 for x, n in zip(probs, lengths)]
    parts = zip(q.split(lengths), k.split(lengths), v.split(lengths), factors)
    assert_agree([out], [torch.cat([plain.attention(*x[:3], factor=x[3])[0] for x in parts])], qkv)
    assert factors[1].float().mean().item() == pytest.approx(1, abs=0.06)


@grid(page_size=[1, 3, 16], mask=[MASKS[0], MASKS[2], MASKS[5]])
def test_packed_queries_with_paged_keys(page_size, mask):
    q, k, v = qkv = packed(QUERIES, KEYS)
    table = plain.shuffled_table(len(KEYS), 8)
    pages = [plain.paged(x.split(KEYS), table, page_size) for x in (k, v)]
    table[-1], table[:, 7] = -1, 10**6
    options = mask | scoring("own", 0.0, len(KEYS))
    given = {"block_table": table, "return_attn_probs": True}
    got = flash_attn_varlen_func(q, *pages, *packing(QUERIES, KEYS), **options, **given)
    wanted = plain.packed(q, k.split(KEYS), v.split(KEYS), QUERIES, **options)
    assert_agree(got[:2], wanted[:2], qkv)
    probs = flash_attn_varlen_func(q, *pages, *packing(QUERIES, KEYS), 0.5, **options, **given)[2]
    assert_agree([probs.abs()], wanted[2:])


def test_qkvpacked_and_kvpacked_forms():
    qkv, slopes, lengths = maker().randn(2, 9, 3, HEADS, HEAD_DIM), slopes_of(HEADS), [4, 5]
    options = {"softmax_scale": 0.2, "window_size": (3, 1), "softcap": 2.0, "alibi_slopes": slopes}
    q, k, v = qkv.unbind(2)
    for causal in (False, True):
        in_order = (0.0, 0.2, causal, (3, 1), 2.0, slopes, False, True)
        for got in (
            functional.flash_attn_qkvpacked_func(qkv, *in_order),
            functional.flash_attn_kvpacked_func(q, qkv[:, :, 1:], *in_order),
        ):
            wanted = plain.batched(*qkv.unbind(2), causal=causal, **options)
            assert_agree(got[:2], wanted[:2], [qkv])
        ends = boundaries(lengths)
        for got in (
            functional.flash_attn_varlen_qkvpacked_func(qkv[0], ends, 5, *in_order),
            functional.flash_attn_varlen_kvpacked_func(
                q[0], qkv[0, :, 1:], ends, ends, 5, 5, *in_order
            ),
        ):
            keys = (x[0].split(lengths) for x in (k, v))
            wanted = plain.packed(q[0], *keys, lengths, causal=causal, **options)
            assert_agree(got[:2], wanted[:2], [qkv])

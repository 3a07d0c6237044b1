"""flash_attn_with_kvcache against a plain formula. Every unused slot of a cache holds NaN."""

import math

import pytest
import torch

from compile_attn.functional import flash_attn_with_kvcache
from tests.functional import plain
from tests.functional.plain import (
    HEAD_DIM,
    HEADS,
    KEY_HEADS,
    as_flash,
    assert_agree,
    grid,
    ints,
    maker,
    slopes_of,
)
from tests.harness import DEVICE

CAPACITY, LENGTHS = 20, [9, 0, 17]
STORES = ["rows", "indexed rows", 1, 5, 20]  # A number is the size of a page.
MASKS = [{}, {"causal": True}, {"window_size": (3, 1)}, {"causal": True, "window_size": (4, -1)}]


class Store:
    """Lays sequences out as a cache, and knows the arguments that say how."""

    def __init__(self, kind, batch=3, capacity=CAPACITY):
        self.size, self.count, self.arguments = capacity, batch + 2, {}
        self.table = torch.arange(batch, device=DEVICE)[:, None]
        if kind == "indexed rows":
            self.table = plain.shuffled_table(batch, 1)
            self.arguments = {"cache_batch_idx": self.table[:, 0]}
        elif kind != "rows":
            self.size, self.count = kind, None
            self.table = plain.shuffled_table(batch, capacity // kind)
            self.arguments = {"block_table": self.table}

    def of(self, sequences):
        return plain.paged(sequences, self.table, self.size, self.count)


def history(make, lengths, **options):
    """The keys and the values of each sequence."""
    return [[make.randn(n, KEY_HEADS, HEAD_DIM, **options) for n in lengths] for _ in "kv"]


def joined(sequences, new):
    return [torch.cat(x) for x in zip(sequences, new)]


def with_nan_before(sequences, counts):
    places = [torch.arange(len(x), device=DEVICE)[:, None, None] for x in sequences]
    return [x.masked_fill(at < n, math.nan) for x, at, n in zip(sequences, places, counts)]


def assert_same(got, wanted):
    torch.testing.assert_close(got, wanted, atol=0, rtol=0, equal_nan=True)


def rotated(x, cos, sin, positions, interleaved):
    """As a product of complex numbers."""
    pairs, x = torch.arange(cos.shape[1]), x.double().clone()
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turn = torch.complex(cos.double(), sin.double())[positions][:, None]
    turned = torch.complex(x[..., real], x[..., imaginary]) * turn
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


@grid(kind=STORES, mask=MASKS, lengths=[LENGTHS, 6])
def test_reading_has_gradients(kind, mask, lengths):
    for queries in (1, 11):
        make, store, is_int = maker(), Store(kind), isinstance(lengths, int)
        q = make.randn(3, queries, HEADS, HEAD_DIM)
        ks, vs = history(make, [lengths] * 3 if is_int else lengths)
        options = mask | {"alibi_slopes": slopes_of(3, HEADS), "softcap": 2.0, "softmax_scale": 0.3}
        given = store.arguments | {"cache_seqlens": lengths if is_int else ints(lengths)}
        got = flash_attn_with_kvcache(
            q, store.of(ks), store.of(vs), **given, **options, return_softmax_lse=True
        )
        leaves = [q, *ks, *vs, options["alibi_slopes"]]
        assert_agree(got, plain.batched(q, ks, vs, **as_flash(options))[:2], leaves)


@grid(kind=STORES, mask=MASKS, lengths=[LENGTHS, 6])
def test_appending(kind, mask, lengths):
    for queries, new in ((1, 1), (3, 3), (5, 2), (2, 0)):
        make, store, is_int = maker(), Store(kind), isinstance(lengths, int)
        q, (k, v) = (
            make.randn(3, queries, HEADS, HEAD_DIM),
            make.many(2, 3, new, KEY_HEADS, HEAD_DIM),
        )
        ks, vs = history(make, [lengths] * 3 if is_int else lengths, grad=False)
        caches, given = [store.of(ks), store.of(vs)], lengths if is_int else ints(lengths)
        options = mask | store.arguments | {"cache_seqlens": given, "return_softmax_lse": True}
        got = flash_attn_with_kvcache(q, *caches, k, v, **options)
        ks, vs = joined(ks, k), joined(vs, v)
        assert_agree(got, plain.batched(q, ks, vs, **mask)[:2])
        assert_same(caches, [store.of(ks), store.of(vs)])
        assert not any(x.requires_grad for x in (*got, *caches))
        assert is_int or given.tolist() == lengths


def test_without_lengths_the_whole_cache_is_used():
    qkv = maker().qkv(2, 9, h=HEADS, hk=1, dv=8, order="blhd")
    out = torch.empty(2, 2, HEADS, 8, device=DEVICE)
    assert flash_attn_with_kvcache(*qkv, causal=True, num_splits=3, out=out) is out
    assert_agree([out], plain.batched(*qkv, causal=True)[:1], qkv)


@grid(
    interleaved=[False, True],
    pairs=[3, HEAD_DIM // 2],
    mask=MASKS[:3],
    lengths=[LENGTHS, 6],
    dtype=[torch.float32, torch.bfloat16],
)
def test_rotary(interleaved, pairs, mask, lengths, dtype):
    make, store, is_int = maker(dtype), Store(5), isinstance(lengths, int)
    starts = [lengths] * 3 if is_int else lengths
    q, (k, v) = make.randn(3, 3, HEADS, HEAD_DIM), make.many(2, 3, 3, KEY_HEADS, HEAD_DIM)
    ks, vs = history(make, starts, grad=False)
    angles = make.randn(CAPACITY, pairs, std=3, grad=False)
    tables, caches = (angles.cos(), angles.sin()), [store.of(ks), store.of(vs)]
    options = mask | store.arguments | {"rotary_interleaved": interleaved}
    got = flash_attn_with_kvcache(
        q, *caches, k, v, *tables, lengths if is_int else ints(lengths), **options
    )
    steps = torch.arange(3)
    k = [rotated(x, *tables, n + steps, interleaved).to(dtype) for x, n in zip(k, starts)]
    q = [rotated(x, *tables, n + steps * bool(mask), interleaved) for x, n in zip(q, starts)]
    assert_agree([got], plain.batched(q, joined(ks, k), joined(vs, v), **mask)[:1])
    torch.testing.assert_close(caches[0], store.of(joined(ks, k)), equal_nan=True)


@grid(kind=["rows", "indexed rows", 5], mask=MASKS, lengths=[LENGTHS, 6])
def test_left_padding(kind, mask, lengths):
    make, store, is_int, pads = maker(), Store(kind), isinstance(lengths, int), [4, 0, 6]
    q, (k, v) = make.randn(3, 4, HEADS, HEAD_DIM), make.many(2, 3, 2, KEY_HEADS, HEAD_DIM)
    ks, vs = history(make, [lengths] * 3 if is_int else lengths, grad=False)
    caches = [store.of(with_nan_before(x, pads)) for x in (ks, vs)]
    options = mask | {"alibi_slopes": slopes_of(HEADS)}
    given = {"cache_seqlens": lengths if is_int else ints(lengths), "cache_leftpad": ints(pads)}
    given |= store.arguments | {"return_softmax_lse": True}
    got = flash_attn_with_kvcache(q, *caches, k, v, **options, **given)
    ks, vs = ([x[n:] for x, n in zip(joined(*pair), pads)] for pair in ((ks, k), (vs, v)))
    assert_agree(got, plain.batched(q, ks, vs, **as_flash(options))[:2])


@pytest.mark.parametrize("lengths", [[12, 12, 12], 12])
def test_slots_that_a_window_has_passed_are_unused(lengths):
    make, store = maker(), Store(5)
    q, (ks, vs) = make.randn(3, 2, HEADS, HEAD_DIM), history(make, [12] * 3)
    caches = [store.of(with_nan_before(x, [7] * 3)) for x in (ks, vs)]
    store.table[:, 0] = -1  # The page was given away.
    given = store.arguments | {"cache_seqlens": lengths if lengths == 12 else ints(lengths)}
    got = flash_attn_with_kvcache(q, *caches, window_size=(3, 0), **given)
    assert_agree([got], plain.batched(q, ks, vs, window_size=(3, 0))[:1], [q, *ks, *vs])


def test_a_cache_of_many_tiles():
    make, store, lengths = maker(), Store(7, capacity=700), [300, 5, 699]
    q, (k, v) = make.randn(3, 1, HEADS, HEAD_DIM), make.many(2, 3, 1, KEY_HEADS, HEAD_DIM)
    ks, vs = history(make, lengths, grad=False)
    given = store.arguments | {"cache_seqlens": ints(lengths)}
    got = flash_attn_with_kvcache(q, store.of(ks), store.of(vs), k, v, **given)
    assert_agree([got], plain.batched(q, joined(ks, k), joined(vs, v))[:1])


@grid(
    padding=[("rows", -1, None), (5, -(2**31), 10**6), (5, 0, -1), ("indexed rows", 7, -1)],
    new=[0, 2],
)
def test_a_request_that_is_padding_writes_nothing_and_gives_zeros(padding, new):
    kind, length, page = padding
    make, store = maker(), Store(kind)
    q, (k, v) = make.randn(3, 1, HEADS, HEAD_DIM), make.many(2, 3, new, KEY_HEADS, HEAD_DIM)
    ks, vs = history(make, LENGTHS, grad=False)
    caches = [store.of(ks), store.of(vs)]
    ks, vs = ([x[0], x[1][:0], x[2]] for x in (joined(ks, k), joined(vs, v)))
    afterwards = [store.of(ks), store.of(vs)]
    if page is not None:
        store.table[1] = page
    given = store.arguments | {"cache_seqlens": ints([9, length, 17])}
    got = flash_attn_with_kvcache(q, *caches, *[k, v] * bool(new), **given)
    assert_same(caches, afterwards)
    assert_agree([got], plain.batched(q, ks, vs)[:1])


def test_pages_past_a_sequence_may_be_anything():
    make, store = maker(), Store(5)
    q, (ks, vs) = make.randn(3, 1, HEADS, HEAD_DIM), history(make, [10, 0, 11])
    caches = [store.of(ks), store.of(vs)]
    store.table[0, 2:], store.table[1], store.table[2, 3] = -1, 10**6, 2**31 - 1
    got = flash_attn_with_kvcache(q, *caches, cache_seqlens=ints([10, 0, 11]), **store.arguments)
    assert_agree([got], plain.batched(q, ks, vs)[:1])


@pytest.mark.parametrize("lengths", [4, [4, 4, 4]], ids=str)
def test_new_keys_may_be_views_of_the_cache(lengths):
    q, (k_cache, v_cache) = maker().randn(3, 1, HEADS, HEAD_DIM), torch.randn(2, 3, 9, 1, HEAD_DIM)
    k_cache, v_cache = k_cache.to(DEVICE), v_cache.to(DEVICE)
    new = k_cache[:, 2:5], k_cache[:, 3:6]
    wanted = [torch.cat([x[:, :4], y], 1) for x, y in zip((k_cache, v_cache), new)]
    given = lengths if isinstance(lengths, int) else ints(lengths)
    got = flash_attn_with_kvcache(q, k_cache, v_cache, *new, cache_seqlens=given)
    assert_same([k_cache[:, :7], v_cache[:, :7]], wanted)
    assert_agree([got], plain.batched(q, *wanted)[:1])

"""A wrong argument is refused by name, before anything is written."""

import re

import pytest
import torch

from compile_attn import functional
from compile_attn.functional import MetaData
from tests.functional.plain import ints
from tests.harness import DEVICE


def ones(*shape, dtype=torch.float32, device=DEVICE):
    return torch.ones(shape, dtype=dtype, device=device)


def cases(*pairs):
    return pytest.mark.parametrize(("wrong", "message"), pairs, ids=[x[1] for x in pairs])


def refusal(message):
    return pytest.raises((ValueError, TypeError), match="^" + re.escape(message))


@cases(
    ({"q": ones(2, 5, 8)}, "q must have the shape [batch, length, heads, head_dim], not [2, 5, 8]"),
    ({"q": ones(2, 5, 4, 8, dtype=torch.int32)}, "q must have the dtype torch.float16 or"),
    ({"q": ones(2, 5, 4, 0)}, "q must have a head_dim of at least 1"),
    ({"k": None}, "k must be a tensor, not NoneType"),
    ({"k": ones(3, 7, 2, 8)}, "k must have the shape [2, length, heads, 8], not [3, 7, 2, 8]"),
    ({"k": ones(2, 7, 2, 9)}, "k must have the shape [2, length, heads, 8], not [2, 7, 2, 9]"),
    ({"k": ones(2, 7, 2, 8).half()}, "k must have the dtype torch.float32, not torch.float16"),
    ({"v": ones(2, 6, 2, 8)}, "v must have the shape [2, 7, 2, head_dim]"),
    ({"v": ones(2, 7, 2, 8, device="meta")}, "v must be on the query's device"),
    ({"q": ones(2, 5, 3, 8)}, "the 2 heads of k must divide the 3 heads of q"),
    ({"out": ones(2, 4, 5, 8)}, "out must have the shape [2, 5, 4, 8]"),
    ({"out": ones(8).expand(2, 5, 4, 8)}, "out must not be expanded"),
    ({"alibi_slopes": ones(2)}, "alibi_slopes must have the shape [4] or [2, 4], not [2]"),
    ({"alibi_slopes": ones(4).half()}, "alibi_slopes must have the dtype torch.float32"),
    ({"dropout_p": 1.0}, "dropout_p must be at least 0 and below 1"),
    ({"window_size": 3}, "window_size must be two ints"),
    ({"window_size": (3, 0.5)}, "window_size must be two ints"),
    ({"window_size": ones(2)}, "window_size must be two ints"),
    ({"softmax_scale": ones(4)}, "softmax_scale must have the shape [] or [1], not [4]"),
    ({"s_aux": ones(2)}, "s_aux must have the shape [4], not [2]"),
    ({"s_aux": ones(4), "learnable_sink": ones(4)}, "s_aux and learnable_sink name the same"),
    ({"causal": ones(5, 7).bool()}, "causal must be True or False, not Tensor"),
    ({"causal": 0.125}, "causal must be True or False, not float"),
    ({"deterministic": "no"}, "deterministic must be True or False, not str"),
)
def test_dense(wrong, message):
    given = {"q": ones(2, 5, 4, 8), "k": ones(2, 7, 2, 8), "v": ones(2, 7, 2, 8)}
    with refusal(message):
        functional.flash_attn_func(**given | wrong)


PAGES = {"k": ones(6, 4, 2, 8), "v": ones(6, 4, 2, 8)}


@cases(
    ({"q": ones(1, 5, 4, 8)}, "q must have the shape [tokens, heads, head_dim]"),
    ({"cu_seqlens_q": [0, 2, 5]}, "cu_seqlens_q must be a tensor, not list"),
    ({"cu_seqlens_q": ones(3)}, "cu_seqlens_q must have the dtype torch.int32 or torch.int64"),
    ({"cu_seqlens_q": ints([0])}, "cu_seqlens_q must have at least 2 entries"),
    ({"cu_seqlens_k": ints([0, 7])}, "cu_seqlens_k must have the shape [3], not [2]"),
    ({"cu_seqlens_k": ints([0, 3, 7]).to("meta")}, "cu_seqlens_k must be on the query's device"),
    ({"alibi_slopes": ones(3, 4)}, "alibi_slopes must have the shape [4] or [2, 4]"),
    (PAGES, "k must have the shape [tokens, heads, 8]"),
    ({"block_table": ints([[0], [1]])}, "k must have the shape [pages, length, heads, 8]"),
    (PAGES | {"block_table": ints([[0]])}, "block_table must have the shape [2, pages]"),
    (PAGES | {"block_table": ints([[0], [1]]), "max_seqlen_k": -5}, "max_seqlen_k must be an int"),
    ({"max_seqlen_q": None, "return_attn_probs": True}, "max_seqlen_q must be an int of at least"),
)
def test_packed(wrong, message):
    given = {"q": ones(5, 4, 8), "k": ones(7, 2, 8), "v": ones(7, 2, 8)}
    given |= {"cu_seqlens_q": ints([0, 2, 5]), "cu_seqlens_k": ints([0, 3, 7])}
    with refusal(message):
        functional.flash_attn_varlen_func(**given | {"max_seqlen_q": 3, "max_seqlen_k": 4} | wrong)


def test_qkvpacked():
    with refusal("qkv must have the shape [batch, length, 3, heads, head_dim]"):
        functional.flash_attn_qkvpacked_func(ones(2, 5, 2, 4, 8))
    with refusal("kv must have the shape [tokens, 2, heads, head_dim]"):
        ends = ints([0, 5])
        functional.flash_attn_varlen_kvpacked_func(ones(5, 4, 8), ones(5, 4, 8), ends, ends, 5, 5)


@cases(
    ({"q": ones(2, 1, 3, 8)}, "the 2 heads of k_cache must divide the 3 heads of q"),
    ({"q": ones(3, 1, 4, 8)}, "k_cache must have a first dimension of at least 3, not 2"),
    ({"v_cache": ones(2, 9, 2, 8).half()}, "v_cache must have the dtype torch.float32"),
    ({"k": ones(2, 1, 1, 8)}, "k must have the shape [2, length, 2, 8]"),
    ({"v": ones(2, 2, 2, 8)}, "v must have the shape [2, 1, 2, 8]"),
    ({"v": ones(2, 1, 2, 8).half()}, "v must have the dtype torch.float32"),
    ({"v": None}, "v must be a tensor"),
    ({"cache_seqlens": None}, "cache_seqlens must be given"),
    ({"cache_seqlens": 9}, "cache_seqlens must be at least 0, and leave room for 1 new keys in 9"),
    ({"cache_seqlens": -1}, "cache_seqlens must be at least 0"),
    ({"cache_seqlens": ints([3])}, "cache_seqlens must have the shape [2]"),
    ({"cache_seqlens": ones(2)}, "cache_seqlens must have the dtype torch.int32 or torch.int64"),
    ({"cache_leftpad": ints([[0, 0]])}, "cache_leftpad must have the shape [2]"),
    ({"cache_batch_idx": ints([0])}, "cache_batch_idx must have the shape [2]"),
    ({"block_table": ints([0, 1])}, "block_table must have the shape [2, pages]"),
    (
        {"block_table": ints([[0], [1]]), "cache_batch_idx": ints([0, 1])},
        "cache_batch_idx cannot go with block_table",
    ),
    ({"rotary_cos": ones(9, 4)}, "rotary_sin must be a tensor"),
    ({"rotary_cos": ones(9, 4), "rotary_sin": ones(9, 2)}, "rotary_sin must have the shape [9, 4]"),
    ({"rotary_cos": ones(8, 4), "rotary_sin": ones(8, 4)}, "rotary_cos must have at least 9 rows"),
    (
        {"rotary_cos": ones(9, 5), "rotary_sin": ones(9, 5)},
        "rotary_cos must have at least 9 rows and at most 4 columns",
    ),
    ({"k": None, "v": None, "rotary_cos": ones(9, 4)}, "rotary_cos and rotary_sin need the new"),
    ({"alibi_slopes": ones(4, device="meta")}, "alibi_slopes must be on the query's device"),
    ({"num_splits": -1}, "num_splits must be an int of at least 0"),
    ({"softcap": "30"}, "softcap must be a Python number"),
    ({"out": ones(2, 1, 4, 8).half()}, "out must have the dtype torch.float32"),
)
def test_cache(wrong, message):
    caches = {"k_cache": ones(2, 9, 2, 8) * 0, "v_cache": ones(2, 9, 2, 8) * 0}
    given = {"q": ones(2, 1, 4, 8), "k": ones(2, 1, 2, 8), "v": ones(2, 1, 2, 8)}
    with refusal(message):
        functional.flash_attn_with_kvcache(
            **caches | given | {"cache_seqlens": ints([3, 4])} | wrong
        )
    assert not any(x.any() for x in caches.values())


@pytest.mark.parametrize(
    "rest",
    [
        (ints([0, 1]),),
        (None, ints([[0], [1]])),
        (None, None, 0.3),
        (None, None, 1),
        (None, None, None, True),
    ],
    ids=["cache_leftpad", "block_table", "softmax_scale", "whole scale", "causal"],
)
def test_the_newer_positional_order_is_refused_with_its_cause(rest):
    q, cache = ones(2, 1, 4, 8), ones(2, 9, 2, 8)
    with pytest.raises((TypeError, ValueError), match="newer order has cache_leftpad"):
        functional.flash_attn_with_kvcache(q, cache, cache, *[None] * 4, 3, None, *rest)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch 2.16 has no torch.jit.trace")
def test_jit_trace():
    with pytest.raises(RuntimeError, match=r"use torch\.export"):
        torch.jit.trace(lambda q: functional.flash_attn_func(q, q, q), ones(2, 5, 4, 8))


def test_no_metadata():
    with refusal("metadata must be a MetaData"):
        functional.attention_prefill(*[ones(2, 5, 4, 8)] * 3, None, None)


@cases(
    ({"layout": None}, "layout must be bshd or bhsd or thd, not None"),
    ({"layout": "thd"}, "q must have the shape [tokens, heads, head_dim]"),
    ({"layout": "bshd"}, "the 8 heads of k must divide the 5 heads of q"),
    ({"bias": ones(1, 4, 8, 5)}, "bias must have the shape [1, 4, 5, 8] or"),
    ({"cu_seqlens_q": ints([0, 5])}, "cu_seqlens_q and cu_seqlens_k go with the layout thd"),
    ({"dropout_p": -0.1}, "dropout_p must be at least 0"),
)
def test_prefill(wrong, message):
    q, k, o = ones(2, 4, 5, 8), ones(2, 2, 8, 8), ones(2, 4, 5, 8) * 0
    with refusal(message):
        functional.attention_prefill(q, k, k, o, MetaData(**{"layout": "bhsd"} | wrong))
    assert not o.any()


def test_packed_prefill():
    q, metadata = ones(5, 4, 8), MetaData(layout="thd")
    with refusal("cu_seqlens_q must be a tensor"):
        functional.attention_prefill(q, q, q, None, metadata)
    with refusal("cu_seqlens_k must have the shape [2]"):
        metadata.set_varlen_params(ints([0, 5]), ints([0, 2, 5]))
    metadata.need_bias(ones(1, 4, 5, 5), 1, 4, 5, 5)
    with refusal("bias cannot go with the layout thd"):
        functional.attention_prefill(q, q, q, None, metadata)


@cases(
    ({"layout": "thd"}, "layout must be bshd or bhsd or bsghd, not thd"),
    ({"k_new": None}, "k_new must be a tensor"),
    ({"k_new": ones(2, 1, 2, 8)}, "k_new must have the shape [2, 2, length, 8]"),
    ({"v_new": ones(2, 2, 2, 8)}, "v_new must have the shape [2, 2, 1, 8]"),
    ({"cache_seqlens": ints([1, 2, 3])}, "cache_seqlens must have the shape [2]"),
    ({"alibi_slopes": ones(2, 2)}, "alibi_slopes must have the shape [4] or [2, 4]"),
    ({"sm_scale": ones()}, "sm_scale must be a Python number"),
)
def test_decode(wrong, message):
    cache, new = ones(2, 2, 9, 8) * 0, ones(2, 2, 1, 8)
    given = {"layout": "bhsd", "new_kv": True, "k_new": new, "v_new": new, "cache_seqlens": 3}
    with refusal(message):
        functional.attention_decode(ones(2, 4, 1, 8), cache, cache, MetaData(**given | wrong))
    assert not cache.any()


@cases(
    ({"cu_seqlens": None}, "cu_seqlens must be given"),
    ({"cu_seqlens": ints([0, 7])}, "cu_seqlens must have the shape [3]"),
    (
        dict.fromkeys("qkv", ones(2, 2, 4, 8)),
        "q must have the shape [1, sequences, heads, head_dim]",
    ),
    ({"g": ones(1, 7, 3)}, "g must have the shape [1, 7, 4] or [1, 7, 2]"),
    ({"sink_bias": ones(2)}, "sink_bias must have the shape [4]"),
)
def test_gated(wrong, message):
    given = {"q": ones(1, 2, 4, 8), "k": ones(1, 7, 2, 8), "v": ones(1, 7, 2, 8)}
    with refusal(message):
        functional.attn_decoding_one_step(**given | {"cu_seqlens": ints([0, 3, 7])} | wrong)

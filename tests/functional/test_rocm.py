"""attention_prefill, attention_decode and MetaData, against a plain formula."""

import math
from types import SimpleNamespace

import pytest
import torch

from compile_attn.functional import MetaData, attention_decode, attention_prefill
from tests.functional import plain
from tests.functional.plain import HEAD_DIM, HEADS, assert_agree, boundaries, grid, ints, maker
from tests.functional.test_flash import KEYS, QUERIES, dense, packed
from tests.functional.test_flash_cache import LENGTHS, Store, assert_same, history, joined


def laid_out(x, layout):
    """From [batch, length, heads, head_dim]. Of five dimensions, there are two groups."""
    if layout == "bsghd":
        return x.unflatten(2, (2, -1))
    return x.transpose(1, 2) if layout == "bhsd" else x


def metadata_for(layout, causal, alibi, batch, heads=HEADS):
    metadata = MetaData(sm_scale=0.3)
    metadata.layout = layout
    if causal:
        metadata.need_causal()
    if alibi:
        metadata.need_alibi(plain.slopes_of(batch, heads), batch, heads)
    return metadata, {"softmax_scale": 0.3, "causal": causal, "alibi_slopes": metadata.alibi_slopes}


@grid(layout=["bshd", "bhsd"], causal=[False, True], alibi=[False, True], biased=[False, True])
def test_prefill(layout, causal, alibi, biased):
    for lengths in ((7, 11), (11, 4), (3, 0)):
        qkv, bias = dense(*lengths), maker().randn(1, HEADS, *lengths)
        metadata, options = metadata_for(layout, causal, alibi, 2)
        metadata.need_dropout(0.0, return_scores=True)
        if biased:
            metadata.need_bias(bias, 2, HEADS, *lengths)
        operands = [laid_out(x, layout) for x in qkv]
        o = torch.empty_like(operands[0])
        got = attention_prefill(*operands, o, metadata)
        out, *rest = plain.batched(*qkv, **options, bias=bias[0] * biased, empty_lse=0)
        assert_agree(got, [laid_out(out, layout), *rest], [*qkv, bias, metadata.alibi_slopes])
        assert got[0] is o


def test_a_bias_may_mask_a_whole_row():
    qkv = dense()
    bias = maker().additive(maker().keep(1, HEADS, 7, 11, empty=(2,)))
    *got, scores = attention_prefill(*qkv, None, MetaData(0.3, "bshd", bias=bias, use_exp2=True))
    assert_agree(got, plain.batched(*qkv, softmax_scale=0.3, bias=bias[0], empty_lse=0)[:2], qkv)
    assert scores is None


@grid(causal=[False, True], alibi=[False, True])
def test_packed_prefill(causal, alibi):
    q, k, v = qkv = packed(QUERIES, KEYS)
    metadata, options = metadata_for(None, causal, alibi, len(KEYS))
    metadata.set_varlen_params(boundaries(QUERIES), boundaries(KEYS))
    metadata.return_scores = True
    got = attention_prefill(*qkv, torch.empty_like(q), SimpleNamespace(**vars(metadata)))
    out, lse, probs = plain.packed(q, k.split(KEYS), v.split(KEYS), QUERIES, **options, empty_lse=0)
    assert_agree(got, [out, lse.T, probs], [*qkv, metadata.alibi_slopes])


def test_prefill_gradients_follow_dropout():
    qkv = dense(30, 30, torch.float16)
    metadata, options = metadata_for("bshd", True, False, 2)
    metadata.need_dropout(0.4, return_scores=True)
    out, _, scores = attention_prefill(*qkv, torch.empty_like(qkv[0]), metadata)
    outs = [
        plain.attention(*x[:3], factor=(x[3] > 0) / 0.6, **options)[0] for x in zip(*qkv, scores)
    ]
    assert_agree([out], [torch.stack(outs)], qkv)
    assert scores.dtype == torch.float32
    assert ((scores < 0).sum() / (scores != 0).sum()).item() == pytest.approx(0.4, abs=0.03)


@grid(
    layout=["bshd", "bhsd", "bsghd"],
    causal=[False, True],
    alibi=[False, True],
    kind=["rows", "indexed rows"],
    new=[0, 2],
)
def test_decode(layout, causal, alibi, kind, new):
    make, store, groups = maker(), Store(kind), 2 if layout == "bsghd" else 1
    q, (ks, vs) = make.randn(3, 3, HEADS, HEAD_DIM), history(make, LENGTHS, grad=not new)
    metadata, options = metadata_for(layout, causal, alibi, 3, HEADS // groups)
    vars(metadata).update(store.arguments, cache_seqlens=ints(LENGTHS))
    caches = [store.of(ks), store.of(vs)]
    leaves = [] if new else [q, *ks, *vs, metadata.alibi_slopes]
    if new:
        k, v = make.many(2, 3, new, *ks[0].shape[1:])
        vars(metadata).update(new_kv=True, k_new=laid_out(k, layout), v_new=laid_out(v, layout))
        ks, vs = joined(ks, k), joined(vs, v)
    got = attention_decode(*(laid_out(x, layout) for x in (q, *caches)), metadata)
    if alibi:
        options["alibi_slopes"] = metadata.alibi_slopes.repeat(1, groups)
    out, lse, _ = plain.batched(q, ks, vs, **options, empty_lse=-math.inf)
    assert_agree(got, [laid_out(out, layout), lse.unflatten(1, (groups, -1))], leaves)
    assert_same(caches, [store.of(ks), store.of(vs)])


def test_without_lengths_new_keys_take_the_last_slots():
    q, k, v = (x.detach() for x in dense(2, 9))
    caches = [x.index_fill(1, ints([7, 8]).long(), math.nan) for x in (k, v)]
    metadata = MetaData(0.3, "bshd", new_kv=True, k_new=k[:, 7:], v_new=v[:, 7:])
    out, _ = attention_decode(q, *caches, metadata)
    assert_agree([out], plain.batched(q, k, v, softmax_scale=0.3)[:1])
    assert_same(caches, [k, v])

"""A mask that holds packed documents becomes TND, with no mask stored."""

import math
from contextlib import nullcontext

import pytest
import torch

from compile_attn._ir.expr import TRUE, apply, index, where
from compile_attn.functional import _site, flash_attn_varlen_func
from compile_attn.lowerings.npu import limits, values
from tests.harness import DEVICE, cotangent
from tests.npu.by_hand import attend, compare
from tests.npu.emulator import LOWEST, UNLIMITED
from tests.programs.case import Maker

i, j = index("i"), index("j")
PACKED = [[0] * 5 + [1] + [2] * 6, [7] * 9 + [3] * 3]
ENDS = [5, 6, 12, 21, 24]


def compare_by_ids(within, query_ids=PACKED, key_ids=PACKED, fill=-math.inf, has_sink=False):
    def program(q, k, v, sink, query_ids, key_ids):
        def describe(site):
            own, other = site.read(query_ids[:, None, :, None]), site.read(key_ids[:, None, None])
            return {"score": where(apply("eq", own, other) & within, site.product * 0.3, fill)}

        return attend(describe, q, k, v, sink=sink if has_sink else None, with_log_sum=has_sink)

    def inputs(m):
        operands = m.qkv(len(query_ids[0]), len(key_ids[0]), h=4, hk=2)
        return *operands, m.randn(1, 4, 1, 1), m.ints(query_ids), m.ints(key_ids)

    compare(program, inputs)


def packing(call):
    return call.input_layout, call.actual_seq_qlen, call.actual_seq_kvlen


@pytest.mark.parametrize(
    ("within", "wanted"),
    [
        (TRUE, (0, UNLIMITED, UNLIMITED)),
        (j <= i, (3, UNLIMITED, UNLIMITED)),
        ((j <= i + 1) & (j >= i - 2), (4, 2, 1)),
        (j >= i, (4, 0, 12)),
    ],
    ids=["whole", "causal", "window", "anticausal"],
)
def test_a_band_within_each_document(calls, within, wanted):
    compare_by_ids(within)
    assert [packing(x) for x in calls] == [("TND", ENDS, ENDS)] * 2
    assert [(x.sparse_mode, x.pre_tokens, x.next_tokens) for x in calls] == [wanted] * 2


@pytest.mark.parametrize("fill", [-math.inf, LOWEST, -1e4])
@pytest.mark.parametrize("has_sink", [False, True])
def test_tokens_in_no_document_are_left_out(calls, fill, has_sink):
    query_ids, key_ids = (
        [[8, 0, 0, 1, 8], [0, 0, 0, 0, 2]],
        [[0, 9, 9, 1, 1, 1], [9, 0, 0, 2, 9, 9]],
    )
    compare_by_ids(TRUE, query_ids, key_ids, fill, has_sink)
    assert packing(calls[0]) == packing(calls[-1]) == ("TND", [2, 3, 7, 8], [1, 4, 6, 7])


@pytest.mark.parametrize(
    ("within", "ids"),
    [
        (TRUE, [[0, 0, 1, 0]] * 2),
        ((j <= i) | (j < 3), PACKED),
        (j // 2 <= i // 2, PACKED),
        (j < 0 - i * j, PACKED),
    ],
    ids=["not in runs", "prefix", "causal by blocks", "nothing visible"],
)
def test_any_other_mask_is_stored(calls, within, ids):
    compare_by_ids(within, ids, ids, LOWEST)
    assert [x.atten_mask.shape for x in calls] == [(2, 1, len(ids[0]), len(ids[0]))] * 2


def test_more_documents_than_the_vendor_takes(calls):
    ids = [list(range(513))] * 2
    compare_by_ids(TRUE, ids, ids, LOWEST)
    assert "TND" not in {x.input_layout for x in calls}


def test_documents_need_no_room_for_their_mask(calls, monkeypatch):
    monkeypatch.setattr(limits, "MOST_STORED", 100)
    monkeypatch.setattr(values, "_PAIRS_AT_ONCE", 100)
    compare_by_ids(j <= i)
    assert [packing(x) for x in calls] == [("TND", ENDS, ENDS)] * 2
    with pytest.warns(UserWarning, match="stored"), pytest.raises(AssertionError, match="tiled"):
        compare_by_ids(j // 2 <= i // 2)


def test_packed_flash_attention_is_one_call(calls):
    def program(q, k, v, query_ends, key_ends):
        return flash_attn_varlen_func(q, k, v, query_ends, key_ends, 9, 9, causal=True)

    def inputs(m):
        ends = (m.ints(x, torch.int32) for x in ([0, 4, 4, 13], [0, 7, 9, 14]))
        return *m.qkv(15, 16, order="lhd"), *ends

    compare(program, inputs, torch.bfloat16)
    assert [(*packing(x), x.sparse_mode) for x in calls] == [("TND", [4, 9], [7, 12], 3)] * 3


def test_dropout_is_replayed(calls, monkeypatch):
    monkeypatch.setattr(_site, "BACKEND", "npu")
    q, k, _ = Maker(DEVICE, torch.float32).qkv(32, d=32, order="lhd")
    v = torch.eye(32, device=DEVICE)[:, None].repeat(1, 3, 1).requires_grad_()
    ends = torch.tensor([0, 12, 32], dtype=torch.int32, device=DEVICE)
    weights = flash_attn_varlen_func(q, k, v, ends, ends, 20, 20, dropout_p=0.25)
    [d_v] = torch.autograd.grad(weights, v, d_out := cotangent(weights, 0))
    torch.testing.assert_close(d_v, torch.einsum("ihj,ihd->jhd", weights, d_out))
    assert (weights[12:, :, 12:] == 0).float().mean().item() == pytest.approx(0.25, abs=0.05)
    assert calls[0].size == [calls[2].numels] == [3 * (12 * 12 + 20 * 20)]


def test_a_950_takes_no_sink_in_float32(on_a_950, calls):
    compare_by_ids(j < i, has_sink=True)
    assert {x.sink for x in calls} == {None}


@pytest.mark.parametrize("has_slopes", [False, True])
def test_a_nan_stays_in_its_packed_sequence(calls, monkeypatch, has_slopes):
    monkeypatch.setattr(_site, "BACKEND", "npu")
    q, k, v = Maker(DEVICE, torch.float32).qkv(12, order="lhd", grad=False)
    ends = torch.tensor([0, 5, 10], dtype=torch.int32, device=DEVICE)
    slopes = torch.ones(3, device=DEVICE) if has_slopes else None
    v[7] = v[11] = math.nan
    with pytest.warns(UserWarning, match="TND") if has_slopes else nullcontext():
        out = flash_attn_varlen_func(q, k, v, ends, ends, 5, 5, alibi_slopes=slopes)
    assert out.isnan().flatten(1).any(1).tolist() == [False] * 5 + [True] * 5 + [False] * 2
    assert len(calls) == (not has_slopes)

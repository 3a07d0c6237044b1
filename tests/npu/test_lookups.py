"""Keys that are looked up reach the vendor: as pages, as its sparse attention, or restated."""

import math

import pytest
import torch

from compile_attn._ir.expr import cast, const, index, where
from compile_attn._ir.spec import Lookup
from compile_attn.functional import _site
from compile_attn.lowerings.npu import vendor
from compile_attn.lowerings.npu.corrections import faint_rows
from compile_attn.lowerings.npu.lookups import runs
from tests.harness import DEVICE, cotangent
from tests.lowerings import test_lookup as anywhere
from tests.npu.by_hand import attend, compare

LOWEST = torch.finfo(torch.float32).min
FORWARD, BACKWARD = "npu_fusion_attention_v2", "npu_fusion_attention_grad_v2"
INFERENCE = "npu_fused_infer_attention_score"
b, i, j = map(index, "bij")


def operators(calls):
    return [x.operator for x in calls]


def count(n):
    return const(n, torch.int64)


@pytest.mark.parametrize("by_query", [False, True])
@pytest.mark.parametrize(
    "shape",
    [
        {"lengths": (40, 1, 9), "widths": (24, 40)},
        {"lengths": (30, 20), "are_keys": True, "heads": 20, "key_heads": 1},
    ],
    ids=["three pools", "values are keys"],
)
def test_places_in_and_out_of_range(emulated, monkeypatch, by_query, shape):
    anywhere.compare(monkeypatch, "npu", torch.float32, by_query=by_query, **shape)


# Paged caches

TABLE = [[7, 2, 9], [7, 5, -1], [3, -1, -1]]


def compare_paged(size=16, lengths=(48, 17, 0), queries=1, table=TABLE, **options):
    fill, window = options.get("fill", -math.inf), options.get("window", 10**6)
    dtype, train = options.get("dtype", torch.bfloat16), options.get("train", False)

    def program(q, k, v, table, lengths, bias, sink):
        def describe(site):
            page, slot = site.gather(table, [b, j // size]), j % size
            if options.get("flat"):
                page, slot = count(0), page * size + slot
            last = site.read(lengths.view(-1, 1, 1, 1)) - queries + i
            score = site.product * 0.2 + (site.read(bias) if options.get("bias") else 0)
            return {
                "score": where((j <= last) & (j > last - window), score, fill),
                "lookup": Lookup(count(3 * size), page, slot),
            }

        k, v = (x.flatten(0, 1)[None] if options.get("flat") else x for x in (k, v))
        k, v = (options.get("lay_out", lambda x: x)(x.transpose(1, 2)) for x in (k, v))
        return attend(describe, q, k, v, sink=sink if options.get("sink") else None)

    def inputs(m):
        pools = m.many(2, options.get("pages", 11), size, 2, 32)
        extras = m.randn(1, 4, 1, 3 * size, grad=False), m.randn(1, 4, 1, 1)
        return m.randn(3, 4, queries, 32), *pools, m.ints(table), m.ints(list(lengths)), *extras

    compare(program, inputs, dtype, train)


@pytest.mark.parametrize(
    ("options", "cache"),
    [
        ({}, (11, 16, 64)),
        ({"lay_out": torch.Tensor.contiguous}, (11, 2, 16, 32)),
        ({"flat": True}, (11, 16, 64)),
        ({"fill": LOWEST}, (11, 16, 64)),
        ({"sink": True}, (11, 16, 64)),
    ],
    ids=["by token", "by head", "flat", "finite mask", "sink"],
)
def test_whole_pages_are_read_where_they_lie(calls, options, cache):
    compare_paged(**options)
    [call] = calls
    assert (call.operator, call.key.shape, call.block_size) == (INFERENCE, cache, 16)
    assert call.block_table.tolist() == [[7, 2, 9], [7, 5, 0], [0, 0, 0]]
    assert (call.actual_seq_lengths_kv, call.atten_mask) == ([48, 17, 1], None)


def test_pages_beside_a_window_and_a_bias(calls):
    compare_paged(window=20, bias=True, table=[[-1, 2, 9], *TABLE[1:]])
    [call] = calls
    assert call.block_table.tolist()[0] == [0, 2, 9]
    assert (call.atten_mask.shape, call.pse_shift.shape) == ((3, 1, 1, 48), (3, 4, 1, 48))


def test_several_queries_on_pages(calls):
    compare_paged(128, (300, 129, 2), queries=3, bias=True)
    [call] = calls
    assert (call.block_size, call.inner_precise, call.atten_mask.shape) == (128, 2, (3, 1, 3, 384))


def test_pages_that_are_too_large_are_cut(calls):
    compare_paged(640, (700, 0, 1))
    [call] = calls
    assert (call.block_size, call.block_table[0, :7].tolist()) == (128, [35, 36, 37, 38, 39, 10, 0])


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"size": 24}, [INFERENCE]),
        ({"lengths": (48, 40, 3)}, [INFERENCE]),
        ({"pages": 4, "table": [[1, 2, 3]] * 3}, [INFERENCE]),
        ({"lay_out": lambda x: x.repeat(1, 1, 1, 2)[..., :32]}, [INFERENCE]),
        ({"queries": 3}, [FORWARD]),
        ({"dtype": torch.float32}, [FORWARD]),
        ({"train": True, "fill": LOWEST}, [FORWARD, BACKWARD]),
    ],
    ids=["odd size", "missing page", "much sharing", "strided", "queries", "float32", "training"],
)
def test_other_pages_are_copied(calls, options, wanted):
    compare_paged(**options)
    assert operators(calls) == wanted
    assert getattr(calls[0], "block_table", None) is None


def test_a_device_graph_gets_a_copy_and_no_wait(calls, monkeypatch):
    monkeypatch.setattr(vendor, "is_capturing", lambda device: True)
    monkeypatch.setattr(faint_rows, "_rows_to_redo", None)
    compare_paged(fill=LOWEST)
    assert [(x.operator, x.block_table) for x in calls] == [(INFERENCE, None)]
    with (
        pytest.warns(UserWarning, match="device graph"),
        pytest.raises(AssertionError, match="tiled"),
    ):
        compare(packed_on_pages, packed_inputs)


def packed_on_pages(q, k, v, table, owner, last, slopes, dropout=False):
    def describe(site):
        own, position = (site.read(x.view(1, 1, -1, 1)) for x in (owner, last))
        score = site.product * 0.2 + site.read(slopes) * cast(j - position, site.product.dtype)
        lookup = Lookup(count(48), site.gather(table, [own, j // 16]), j % 16)
        weight = {"weight": site.dropout(0.5, owner.new_ones(()))} if dropout else {}
        return {"score": where(j <= position, score, -math.inf), "lookup": lookup, **weight}

    return attend(describe, q, k, v)


def packed_inputs(m):
    places = m.ints(TABLE), m.ints([0, 1, 1, 1, 2]), m.ints([40, 20, 21, 22, 9])
    return m.randn(1, 4, 5, 32), *m.many(2, 11, 2, 16, 32), *places, m.randn(1, 4, 1, 1, std=0.1)


def test_packed_queries_become_one_call_for_each_length(calls):
    compare(packed_on_pages, packed_inputs)
    assert operators(calls) == [FORWARD] * 2 + [BACKWARD] * 2
    assert [x.atten_mask.shape for x in calls[:2]] == [(2, 1, 1, 48), (1, 1, 3, 48)]


def test_calls_of_one_shape_drop_different_pairs_and_replay_them(calls, monkeypatch):
    monkeypatch.setattr(_site, "BACKEND", "npu")
    monkeypatch.setattr(runs, "_COPIED_AT_ONCE", 1)
    q, k, v, *rest, slopes = packed_inputs(anywhere.Maker(DEVICE, torch.float32))
    out = packed_on_pages(q, k, v, *rest, slopes.detach(), dropout=True)
    [d_v] = torch.autograd.grad(out, v, d_out := cotangent(out, 0))
    torch.testing.assert_close((d_v * v).sum(), (d_out * out).sum())  # The result is linear in v.
    assert len({x.seed for x in calls}) == 3


# Shared keys


def compare_shared(ratio=4, edit=lambda lists: lists, dtype=torch.bfloat16, **options):
    queries, near, window = (
        options.get("queries", 20),
        options.get("near", 262),
        options.get("window", 128),
    )
    finished = torch.arange(near - queries + 1, near + 1)[:, None] // ratio
    draws = torch.rand(2, queries, near // ratio, generator=torch.Generator().manual_seed(0))
    lists = (draws + (torch.arange(near // ratio) >= finished)).argsort()[..., :6]
    lists = edit(lists.where(lists < finished, -1))

    def program(q, kv, far, sink, lists):
        def describe(site):
            entry = site.gather(lists, [b, i, j % lists.shape[2]])
            recent = i + (near - queries) - (j - lists.shape[2])
            slot = where(j < lists.shape[2], where(entry < 0, -1, entry + near), recent)
            return {
                "score": where(slot < 0, -math.inf, site.product * 0.04),
                "lookup": Lookup(count(lists.shape[2] + window), b, slot, 2, True),
            }

        return attend(describe, q, kv, kv, far, far, sink=sink, **options.get("flags", {}))

    def inputs(m):
        pools = (m.randn(2, 1, n, 512) for n in (near, near // ratio + 1))
        sink = m.randn(1, 2, 1, 1, mean=3)
        return m.randn(2, 2, queries, 512), *pools, sink, lists.to(m.device)

    compare(program, inputs, dtype, options.get("train", True))
    return lists


SPARSE = ["sparse_flash_mla_metadata", "sparse_flash_mla"]
SPARSE += ["sparse_flash_mla_grad_metadata", "sparse_flash_mla_grad"]


@pytest.mark.parametrize(("queries", "near"), [(1, 141), (20, 141), (33, 33)])
def test_chosen_entries_take_the_sparse_operator(calls, sparse_package, queries, near):
    lists = compare_shared(queries=queries, near=near)
    assert operators(calls) == SPARSE
    for call in calls[1::2]:
        assert (call.cmp_ratio, call.softmax_scale) == (4, pytest.approx(0.04))
        assert torch.equal(
            call.cmp_sparse_indices[:, :, 0].sort().values, lists.sort().values.int()
        )


def test_all_finished_entries_need_no_list(calls, sparse_package):
    compare_shared(128)
    assert operators(calls) == SPARSE
    assert [(x.cmp_ratio, x.cmp_sparse_indices) for x in calls[1::2]] == [(128, None)] * 2


def test_without_that_operator_the_entries_become_a_mask(calls):
    lists = compare_shared()
    assert operators(calls) == [FORWARD, BACKWARD]
    assert calls[0].atten_mask.shape == (2, 1, 20, 147 + len(lists.unique()))
    assert (calls[0].pse, calls[0].sink.shape) == (None, (2,))


@pytest.mark.parametrize(
    "options",
    [
        {"edit": lambda lists: lists[..., [0, 1, 1, 2, 1]]},
        {"edit": lambda lists: lists.where(lists > 30, -1)},
        {"edit": lambda lists: lists + 3},
        {"window": 127},
        {"dtype": torch.float32},
        {"flags": {"wants_true_maxima": True}},
    ],
    ids=["repeated", "short lists", "unfinished", "another window", "float32", "maxima"],
)
def test_what_that_operator_does_not_promise_becomes_a_mask(calls, sparse_package, options):
    compare_shared(**options)
    assert operators(calls) == [FORWARD, BACKWARD]
    assert calls[0].pse is None


def test_a_gradient_for_the_log_sum_takes_fusion_attention(calls, sparse_package):
    compare_shared(flags={"with_log_sum": True})
    assert operators(calls) == [*SPARSE[:2], BACKWARD, BACKWARD]


def test_one_step_copies_only_the_chosen_keys(calls):
    compare_shared(queries=1, train=False)
    [call] = calls
    assert (call.operator, call.key.numel()) == (INFERENCE, 2 * 134 * 512)

"""Keys that are looked up reach the vendor: as pages, as a copy, or a run of queries at a time."""

import math

import pytest
import torch

from compile_attn._ir.expr import cast, const, index, where
from compile_attn._ir.spec import Lookup
from compile_attn.functional import _site
from compile_attn.lowerings.npu.corrections import masked_rows
from compile_attn.lowerings.npu.lookups import runs
from tests.harness import DEVICE, cotangent
from tests.lowerings import test_lookup as anywhere
from tests.npu.by_hand import TRAINING_IN_16_BITS, attend, compare
from tests.npu.emulator import BACKWARD, FORWARD, INFERENCE, LOWEST, operators
from tests.programs.case import Maker

b, i, j = map(index, "bij")


def count(n):
    return const(n, torch.int64)


@pytest.mark.parametrize("by_query", [False, True])
@pytest.mark.parametrize(
    "shape",
    [
        {"lengths": (40, 1, 9), "head_dims": (24, 40)},
        {"lengths": (30, 20), "are_keys": True, "heads": 20, "key_heads": 1},
    ],
    ids=["three pools", "values are keys"],
)
def test_places_in_and_out_of_range(emulated, monkeypatch, by_query, shape):
    anywhere.compare(monkeypatch, "npu", torch.float32, by_query=by_query, **shape)


# Paged caches

TABLE = [[7, 2, 9], [7, 5, -1], [3, -1, -1]]


def compare_paged(
    size=16,
    lengths=(48, 17, 0),
    *,
    queries=1,
    table=TABLE,
    pages=11,
    is_flat=False,
    lay_out=lambda cache: cache,
    window=10**6,
    fill=-math.inf,
    has_bias=False,
    has_sink=False,
    dtype=torch.bfloat16,
    train=False,
):
    def program(q, k, v, table, lengths, bias, sink):
        def describe(site):
            page, slot = site.gather(table, [b, j // size]), j % size
            if is_flat:
                page, slot = count(0), page * size + slot
            last = site.read(lengths.view(-1, 1, 1, 1)) - queries + i
            score = site.product * 0.2 + (site.read(bias) if has_bias else 0)
            return {
                "score": where((j <= last) & (j > last - window), score, fill),
                "lookup": Lookup(count(3 * size), page, slot),
            }

        k, v = (x.flatten(0, 1)[None] if is_flat else x for x in (k, v))
        k, v = (lay_out(x.transpose(1, 2)) for x in (k, v))
        return attend(describe, q, k, v, sink=sink if has_sink else None)

    def inputs(m):
        pools = m.many(2, pages, size, 2, 32)
        extras = m.randn(1, 4, 1, 3 * size, grad=False), m.randn(1, 4, 1, 1)
        return m.randn(3, 4, queries, 32), *pools, m.ints(table), m.ints(list(lengths)), *extras

    compare(program, inputs, dtype, train)


@pytest.mark.parametrize(
    ("options", "cache"),
    [
        ({}, (11, 16, 64)),
        ({"lay_out": torch.Tensor.contiguous}, (11, 2, 16, 32)),
        ({"is_flat": True}, (11, 16, 64)),
        ({"fill": LOWEST}, (11, 16, 64)),
        ({"has_sink": True}, (11, 16, 64)),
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
    compare_paged(window=20, has_bias=True, table=[[-1, 2, 9], *TABLE[1:]])
    [call] = calls
    assert call.block_table.tolist()[0] == [0, 2, 9]
    assert (call.atten_mask.shape, call.pse_shift.shape) == ((3, 1, 1, 48), (3, 4, 1, 48))


def test_several_queries_on_pages(calls):
    compare_paged(128, (300, 129, 2), queries=3, has_bias=True)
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
        ({"train": True, "fill": LOWEST}, TRAINING_IN_16_BITS),
    ],
    ids=["odd size", "missing page", "much sharing", "strided", "queries", "float32", "training"],
)
def test_other_pages_are_copied(calls, options, wanted):
    compare_paged(**options)
    assert operators(calls) == wanted
    assert getattr(calls[0], "block_table", None) is None


def test_a_device_graph_gets_a_copy_and_no_wait(calls, capturing, monkeypatch):
    monkeypatch.setattr(masked_rows, "_rows_to_recompute", None)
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
    q, k, v, *rest, slopes = packed_inputs(Maker(DEVICE, torch.float32))
    out = packed_on_pages(q, k, v, *rest, slopes.detach(), dropout=True)
    [d_v] = torch.autograd.grad(out, v, d_out := cotangent(out, 0))
    torch.testing.assert_close((d_v * v).sum(), (d_out * out).sum())  # The result is linear in v.
    assert len({x.seed for x in calls}) == 3

"""Keys that a Spec looks up give what a copy of them gives."""

import math
from dataclasses import replace

import pytest
import torch

from compile_attn._ir.expr import const, index, node, where
from compile_attn._ir.serial import dumps, load_spec
from compile_attn._ir.spec import Lookup, Slot, Spec
from compile_attn.functional import _site
from tests.harness import DEVICE, KERNEL_DTYPES, ROUNDING_FLOOR, assert_agree, check, observe, run
from tests.programs.case import Maker

b, i, j = map(index, "bij")
both_lowerings = pytest.mark.parametrize("backend", ["tiled", "triton"])


def given(slot, *axes):
    return node("read", torch.int64, axes, Slot(slot))


def fused(q, pages, slots, sink, *pools):
    """`pages` and `slots` are [batch, 1, 1 or queries, keys]. A negative slot is masked."""
    axes = (b, j) if pages.shape[2] == 1 else (b, i, j)
    page, slot = given(0, *axes), given(1, *axes)
    are_keys = pools[0] is pools[1]
    lookup = Lookup(const(pages.shape[3], torch.int64), page, slot, len(pools) // 2, are_keys)
    score = where(slot < 0, -math.inf, node("product", torch.float32) * 0.1)
    spec = Spec(score, const(1, torch.float32), has_sink=True, lookup=lookup)
    return _site.run(spec, [q, *pools[:2], sink], [pages, slots], [], pools[2:]).outs[0]


def copied(q, pages, slots, sink, *pools):
    def chosen(x):
        inside = (pages >= 0) & (pages < x.shape[0]) & (slots >= 0) & (slots < x.shape[2])
        found = x[(pages * inside)[:, 0], :, (slots * inside)[:, 0]]
        return found.where(inside[:, 0, :, :, None, None], 0).movedim(3, 1)

    def matmul(rows, keys):
        by_query = rows.unflatten(1, (keys.shape[1], -1)).transpose(2, 3)
        return (by_query @ keys).transpose(2, 3).flatten(1, 2)

    k, v = chosen(torch.cat(pools[::2], 2)), chosen(torch.cat(pools[1::2], 2))
    s = (matmul(q, k.mT) * 0.1).masked_fill(slots < 0, -math.inf)
    p = torch.cat([s, sink.expand(*s.shape[:3], 1)], -1).softmax(-1)[..., :-1]
    return matmul(p, v)


def compare(monkeypatch, backend, dtype, *, by_query=False, queries=3, keys=150, **shape):
    def inputs(dtype, heads=6, key_heads=2, head_dims=(32, 32), lengths=(40,), are_keys=False):
        m, pools = Maker(DEVICE, dtype), []
        for length in lengths:
            k = m.randn(3, length, key_heads, head_dims[0]).transpose(1, 2)
            pools += [k, k if are_keys else m.randn(3, key_heads, length, head_dims[1])]
        places = (2, 1, queries if by_query else 1, keys)
        generator = torch.Generator().manual_seed(0)
        pages = torch.randint(-1, 4, places, generator=generator).to(DEVICE)
        slots = torch.randint(-3, sum(lengths) + 3, places, generator=generator).to(DEVICE)
        return (
            m.randn(2, heads, queries, head_dims[0]),
            pages,
            slots,
            m.randn(1, heads, 1, 1),
            *pools,
        )

    monkeypatch.setattr(_site, "BACKEND", backend)
    with observe() as observed:
        got = run(fused, inputs(dtype, **shape))
    eager, exact = (run(copied, inputs(x, **shape)) for x in (dtype, torch.float64))
    assert_agree(got, eager, exact, ROUNDING_FLOOR[dtype])
    assert set(observed.ran) == {(backend, "forward"), (backend, "backward")}


@both_lowerings
@pytest.mark.parametrize("by_query", [False, True])
@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"lengths": (40, 1, 9), "head_dims": (24, 40)},
        {"lengths": (30, 20), "are_keys": True, "heads": 20, "key_heads": 1},
    ],
    ids=["one pool", "three pools", "values are keys"],
)
def test_places_in_and_out_of_range(monkeypatch, backend, by_query, shape):
    compare(monkeypatch, backend, torch.float32, by_query=by_query, **shape)


@both_lowerings
def test_several_blocks_of_queries(monkeypatch, backend):
    compare(monkeypatch, backend, torch.float32, queries=140, heads=2, key_heads=1)


@pytest.mark.parametrize(("dtype", "head_dim"), zip(KERNEL_DTYPES[1:], [576, 512]), ids=str)
def test_mla(monkeypatch, dtype, head_dim):
    shape = {"heads": 48, "key_heads": 1, "head_dims": (head_dim, head_dim), "lengths": (30, 20)}
    compare(monkeypatch, "triton", dtype, by_query=True, queries=2, are_keys=True, **shape)


def test_gradients_of_biases_of_each_kind():
    def program(q, kv, by_head, by_key, dense):
        return (q @ kv.mT * by_head + by_key + dense).softmax(-1) @ kv

    def inputs(m):
        biases = m.randn(3, 1, 1, mean=0.05, std=0.01), m.randn(2, 1, 1, 70), m.randn(3, 5, 70)
        return m.randn(2, 3, 5, 264), m.randn(2, 1, 70, 264), *biases

    assert check(program, inputs, backend="triton", dtype=torch.float16).sites == 1


def test_a_lookup_survives_as_text():
    lookup = Lookup(node("size", torch.int64, value=0), b, given(0, b, j) + 1, 2, True)
    spec = Spec(node("product", torch.float32), const(1, torch.float32), lookup=lookup)
    assert load_spec(dumps(spec)) == spec != replace(spec, lookup=None)

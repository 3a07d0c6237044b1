"""A tile plan never hides or clears a pair wrongly, and is tight for the usual masks."""

import importlib

import pytest
import torch

from compile_attn._ir.call import PlanCall
from compile_attn._ir.expr import apply, index, node
from compile_attn._ir.plan import BLOCK, FULL, HIDDEN, KINDS, PARTIAL, PlanShape
from compile_attn._ir.spec import PlanSpec, Slot
from compile_attn.lowerings.tiled.evaluate import Evaluator, Window
from compile_attn.lowerings.tiled.planning import add_runs, kinds_of
from tests.harness import DEVICE

b, i, j = map(index, "bij")
QUERIES, KEYS = 3 * BLOCK + 5, 5 * BLOCK + 70


def read(slot, dtype, *axes):
    return node("read", dtype, axes, Slot(slot))


def document_ids(length):
    return (torch.arange(length) // torch.tensor([[150], [400]])).to(DEVICE)


def dense_mask():
    keep = (torch.arange(KEYS) // BLOCK % 2 == 0) & (torch.arange(QUERIES)[:, None] > 200)
    return keep.expand(2, 1, -1, -1).to(DEVICE)


MASKS = {
    "causal": (j <= i, []),
    "shifted": (j <= i + node("size", torch.int64, value=0), []),
    "band": (apply("abs", i - j) < 140, []),
    "chunks": (apply("eq", i // 256, j // 256), []),
    "first keys and window": ((j < 4) | ((j - i > 300) & (j - i < 500)), []),
    "documents": (
        apply("eq", read(0, torch.int64, b, i), read(1, torch.int64, b, j)),
        [document_ids(QUERIES)[:, None, :, None], document_ids(KEYS)[:, None, None]],
    ),
    "dense": (read(0, torch.bool, b, i, j), [dense_mask()]),
}


def build(lowering, keep, captured, queries=QUERIES, keys=KEYS):
    shape = PlanShape(2 if "b" in keep.indices else 1, 1, queries, keys)
    call = PlanCall(
        PlanSpec(~keep, keep), shape, torch.empty(0, device=DEVICE).device, captured, [-77]
    )
    plan = call.new_plan().fill_(-1)
    importlib.import_module(f"compile_attn.lowerings.{lowering}").plan(call, plan)
    if lowering == "tiled" and plan.is_cpu:
        add_runs(plan, shape)
    return plan, shape


@pytest.mark.parametrize("name", MASKS)
def test_each_tile_has_the_kind_that_its_pairs_give_it(name):
    keep, captured = MASKS[name]
    plan, shape = build("tiled", keep, captured)
    whole = Window(*(slice(0, size) for size in shape))
    pairs = Evaluator(whole, captured, [-77], plan.device)(keep).expand(*shape)
    for place, kind in zip(
        torch.ones(kinds_of(plan, shape).shape).nonzero().tolist(), kinds_of(plan, shape).flatten()
    ):
        batch, _, row, column = place
        tile = pairs[batch, 0, row * BLOCK :, column * BLOCK :][:BLOCK, :BLOCK]
        assert kind == (HIDDEN if not tile.any() else FULL if tile.sum() == BLOCK**2 else PARTIAL)


@pytest.mark.parametrize("name", MASKS)
def test_the_kernels_build_the_same_plan(name):
    assert torch.equal(build("triton", *MASKS[name])[0], build("tiled", *MASKS[name])[0])


@pytest.mark.parametrize(
    ("queries", "keys"),
    [
        (QUERIES, 8064),
        (130, 32768),
        (3, 16384),
        (1100, 300),
        (1024, 1024),
        (1, 1024),
        (3, 1025),
        (1, 1),
    ],
)
def test_lines_that_fill_a_patch_or_a_scan_or_go_past_it(queries, keys):
    keep = (j // 384 % 3 < 1) | (j <= i)
    plans = [build(name, keep, [], queries, keys)[0] for name in ("triton", "tiled")]
    assert torch.equal(*plans)


def test_runs_are_listed_by_their_edges():
    plan, shape = build("tiled", *MASKS["causal"])
    by_row = plan[shape.rows * shape.columns :][: shape.rows * KINDS * (shape.columns + 2)]
    lists = by_row.view(shape.rows, KINDS, -1)[2, :, :3].tolist()
    assert (lists[FULL], lists[PARTIAL], lists[HIDDEN]) == ([2, 0, 2], [2, 2, 3], [2, 3, 6])

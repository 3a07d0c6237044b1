"""A block mask never calls a tile empty or full wrongly, and is tight for the usual masks."""

import importlib
import math
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from compile_attn._ir.block_mask import BLOCK, EMPTY, FULL, KINDS, PARTIAL, BlockMaskShape
from compile_attn._ir.call import BlockMaskCall, Call
from compile_attn._ir.expr import apply, const, index, node, where
from compile_attn._ir.spec import BlockMaskSpec, Slot, Spec
from compile_attn.lowerings.tiled import block_masks
from compile_attn.lowerings.tiled.block_masks import add_runs, kinds_of
from compile_attn.lowerings.tiled.evaluate import Evaluator, Window
from compile_attn.lowerings.tiled.strips import strips
from tests.harness import DEVICE, check
from tests.programs.case import grid, logits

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
    shape = BlockMaskShape(2 if "b" in keep.indices else 1, 1, queries, keys)
    call = BlockMaskCall(
        BlockMaskSpec(~keep, keep), shape, torch.empty(0, device=DEVICE).device, captured, [-77]
    )
    block_mask = call.new_block_mask().fill_(-1)
    importlib.import_module(f"compile_attn.lowerings.{lowering}").block_mask(call, block_mask)
    if lowering == "tiled" and block_mask.is_cpu:
        add_runs(block_mask, shape)
    return block_mask, shape


@pytest.mark.parametrize("name", MASKS)
def test_each_tile_has_the_kind_that_its_pairs_give_it(name):
    keep, captured = MASKS[name]
    block_mask, shape = build("tiled", keep, captured)
    whole = Window(*(slice(0, size) for size in shape))
    pairs = Evaluator(whole, captured, [-77], block_mask.device)(keep).expand(*shape)
    for place, kind in zip(
        torch.ones(kinds_of(block_mask, shape).shape).nonzero().tolist(),
        kinds_of(block_mask, shape).flatten(),
    ):
        batch, _, row, column = place
        tile = pairs[batch, 0, row * BLOCK :, column * BLOCK :][:BLOCK, :BLOCK]
        assert kind == (EMPTY if not tile.any() else FULL if tile.sum() == BLOCK**2 else PARTIAL)


@pytest.mark.parametrize("name", MASKS)
def test_the_kernels_build_the_same_block_mask(name):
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
    built = [build(name, keep, [], queries, keys)[0] for name in ("triton", "tiled")]
    assert torch.equal(*built)


def test_runs_are_listed_by_their_edges():
    block_mask, shape = build("tiled", *MASKS["causal"])
    by_row = block_mask[shape.rows * shape.columns :][: shape.rows * KINDS * (shape.columns + 2)]
    lists = by_row.view(shape.rows, KINDS, -1)[2, :, :3].tolist()
    assert (lists[FULL], lists[PARTIAL], lists[EMPTY]) == ([2, 0, 2], [2, 2, 3], [2, 3, 6])


STREAMING = (j < 4) | ((j <= i) & (i - j < 200))


def test_a_strip_leaves_out_the_empty_tiles_between_its_first_keys_and_its_window():
    x, score = torch.zeros(1, 1, 20 * BLOCK, 8), node("product", torch.float32)
    spec = Spec(where(STREAMING, score, -math.inf), const(1, torch.float32))
    block_mask = build("tiled", STREAMING, [], 20 * BLOCK, 20 * BLOCK)[0].cpu()
    last = list(strips(Call.unpack(spec, [x, x, x, block_mask], [])))[-1]
    assert [x.j for x in last.stretches] == [slice(0, BLOCK), slice(17 * BLOCK, 20 * BLOCK)]


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("lowering", ["tiled", "cpu_library"])
def test_results_with_such_a_gap(lowering, fill):
    def program(q, k, v):
        i, j = grid(s := logits(q, k))
        keep = ((j < 4) | ((j <= i) & (i - j < 100))) & (i != 900 if fill > -math.inf else True)
        if lowering == "tiled":
            return s.masked_fill(~keep, fill).softmax(-1) @ v
        return F.scaled_dot_product_attention(q, k, v, torch.where(keep, 0, fill).to(q.dtype))

    if lowering == "cpu_library" and DEVICE != "cpu":
        pytest.skip("it serves only a CPU")
    trains = lowering == "tiled"
    options = {"backend": "tiled" if trains else "auto", "lowering": lowering, "train": trains}
    assert check(program, lambda m: m.qkv(1100, b=1, h=1, d=8), **options).sites == 1


def test_building_a_block_mask_takes_no_more_steps_for_more_rows(monkeypatch):
    counts, classify = Counter(), block_masks._classify

    def counting(call, rows):
        counts[call.shape.queries] += 1
        return classify(call, rows)

    monkeypatch.setattr(block_masks, "_classify", counting)
    for length in (4 * BLOCK, 400 * BLOCK):
        build("tiled", STREAMING, [], length, length)
    assert list(counts.values()) == [1, 1]

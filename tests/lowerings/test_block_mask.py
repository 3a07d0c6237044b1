"""A block mask never calls a tile empty or full wrongly, and is tight for the usual masks."""

import importlib
import math
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.fx.experimental.proxy_tensor import make_fx

from compile_attn._ir import block_mask as layout
from compile_attn._ir.block_mask import BLOCK, EMPTY, FULL, KINDS, PARTIAL, BlockMaskShape, room_of
from compile_attn._ir.call import BlockMaskCall, Call
from compile_attn._ir.expr import TRUE, apply, const, index, node, where
from compile_attn._ir.spec import BlockMaskSpec, Slot, Spec
from compile_attn.lowerings.tiled import block_masks
from compile_attn.lowerings.tiled.block_masks import add_runs, kinds_of
from compile_attn.lowerings.tiled.evaluate import Evaluator, Window
from compile_attn.lowerings.tiled.strips import strips
from compile_attn.lowerings.triton import targets
from compile_attn.lowerings.triton.codegen import attention_formulas
from compile_attn.lowerings.triton.kernels.arguments import CallArguments
from compile_attn.lowerings.triton.kernels.block_masks import count_runs, run_extent
from tests.harness import DEVICE, check
from tests.lowerings.offline import CARDS, compiling_for, fused
from tests.programs.case import Maker, grid, logits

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


def lists_of(block_mask, shape):
    """For the first batch entry, by row and by column: [lines, KINDS, room + 2]."""
    rest, found = block_mask[1 + shape.rows * shape.words :], []
    for lines, tiles in ((shape.rows, shape.columns), (shape.columns, shape.rows)):
        room = room_of(lines, tiles)
        found.append(rest[: lines * KINDS * (room // lines + 2)].view(lines, KINDS, -1))
        rest = rest[KINDS * (room + 2 * lines) :]
    return found


def assert_lowerings_agree(*args):
    (got, shape), (wanted, _) = (build(name, *args) for name in ("triton", "tiled"))
    assert torch.equal(kinds_of(got, shape), kinds_of(wanted, shape))
    for own, other in zip(got.view(shape.batch, -1), wanted.view(shape.batch, -1)):
        assert own[0] == other[0]
        assert all(map(torch.equal, lists_of(own, shape), lists_of(other, shape)))
    return got, shape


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
    assert_lowerings_agree(*MASKS[name])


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
    assert_lowerings_agree(keep, [], queries, keys)


@pytest.mark.parametrize("keys", [700, 4500])
def test_large_patches(keys, monkeypatch):
    monkeypatch.setattr("compile_attn.lowerings.triton.passes._MANY_ROWS", 2)
    assert_lowerings_agree((j // 384 % 3 < 1) | (j <= i), [], 4200, keys)


def test_runs_are_listed_by_their_edges():
    lists = lists_of(*build("tiled", *MASKS["causal"]))[0][2, :, :3].tolist()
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


def test_a_million_tokens_take_less_than_50_mb():
    assert BlockMaskShape(1, 1, 2**20, 2**20).numel * 4 < 50e6


def test_all_runs_fit_up_to_128k_tokens():
    assert room_of(2**17 // BLOCK, 2**17 // BLOCK) == (2**17 // BLOCK) ** 2


def test_its_size_adds_no_guard():
    def allocate(x):
        return x.new_empty(BlockMaskShape(1, 1, *x.shape).numel)

    graph = make_fx(allocate, tracing_mode="symbolic")(torch.empty(300, 500, device="meta"))
    [size, _] = next(iter(graph.graph.nodes)).meta["val"].shape
    assert size.node.shape_env.guards == []
    longer = torch.empty(2**20, 2**19, device="meta")
    assert graph(longer).shape == allocate(longer).shape


@pytest.fixture
def crowded(monkeypatch):
    """A length at which a checkerboard has too many runs. The interpreter gets less room."""
    if DEVICE != "cpu":
        return 1100 * BLOCK
    kernels = importlib.import_module("compile_attn.lowerings.triton.kernels.block_masks")
    for name, room in (("SHARED_ROOM", 8), ("LEAST_ROOM", 3)):
        monkeypatch.setattr(layout, name, room)
        monkeypatch.setattr(kernels, name, kernels.tl.constexpr(room))
    return 10 * BLOCK


def test_coarse_lists_leave_out_only_empty_tiles(crowded):
    """The second batch entry has few runs, and keeps its full tiles."""
    ids = torch.arange(crowded - 5) // torch.tensor([[BLOCK], [crowded // 2]]) % 2
    captured = [ids[:, None, :, None].to(DEVICE), ids[:, None, None].to(DEVICE)]
    got, shape = assert_lowerings_agree(MASKS["documents"][0], captured, crowded - 5, crowded - 5)
    first, second = got.cpu().view(2, -1)
    assert (first[0], second[0]) == (1, 0)
    assert lists_of(second, shape)[0][0, FULL, :3].tolist() == [2, 0, shape.columns // 2]
    kinds = kinds_of(got, shape)[0, 0].cpu()
    for lists, lines in zip(lists_of(first, shape), (kinds, kinds.T)):
        assert (lists[..., 0] < lists.shape[-1]).all() and not lists[:, FULL].any()
        passed = torch.zeros(*lists.shape[:2], shape.rows + 1, dtype=torch.int64)
        is_edge = torch.arange(lists.shape[-1] - 1) < lists[..., :1]
        is_in = (
            passed.scatter_add_(2, lists[..., 1:].long(), is_edge.long()).cumsum(2)[..., :-1] % 2
        )
        assert (is_in.sum(1) == 1).all() and is_in[:, EMPTY].any()
        assert (lines[is_in[:, EMPTY] == 1] == EMPTY).all()


def test_results_and_gradients_under_a_checkerboard_with_too_many_runs(crowded):
    def program(q, k, v):
        i, j = grid(s := logits(q, k))
        return s.masked_fill(i // BLOCK % 2 != j // BLOCK % 2, -math.inf).softmax(-1) @ v

    def by_colour(*qkv):
        apart = (x.view(-1, 2, BLOCK, 64).transpose(0, 1).reshape(1, 2, -1, 64) for x in qkv)
        out = F.scaled_dot_product_attention(*apart)
        return out.reshape(2, -1, BLOCK, 64).transpose(0, 1).reshape(qkv[0].shape)

    m = Maker(DEVICE, torch.float32 if DEVICE == "cpu" else torch.bfloat16)
    qkv, d_out = m.qkv(crowded, b=1, h=1, d=64), m.randn(1, 1, crowded, 64, grad=False)
    outs = (f(*qkv) for f in (torch.compile(program, backend=fused), by_colour))
    for got, wanted in zip(*((x, *torch.autograd.grad(x, qkv, d_out)) for x in outs)):
        assert (got - wanted).float().norm() < 0.02 * wanted.float().norm()


@pytest.mark.builds
@pytest.mark.skipif(DEVICE != "cpu", reason="on a card, the tests above run them")
@pytest.mark.parametrize("card", ["sm_90", "gfx942"])
@pytest.mark.parametrize("name", ["causal", "dense"])
def test_the_kernels_for_a_long_mask_compile(card, name):
    with compiling_for(CARDS[card]) as started:
        build("triton", *MASKS[name], 1100 * BLOCK, 1100 * BLOCK)
    assert [x.name for x in started][1:] == ["list_runs"] * 2


SIZE = node("size", torch.int64, value=0)
BANDS = {
    "no mask": (TRUE, True),
    "causal": (j <= i, True),
    "shifted": (j <= i + SIZE, True),
    "keys after the query": (~(j - i < 130), True),
    "two sides": (apply("abs", i - j) < 270, True),
    "joined limits": (~(j > apply("minimum", i + 300, i - SIZE * 3)) & (i - j < 5), True),
    "nothing": ((j <= i - 400) & (i <= j), True),
    "band and more": ((j <= i) & (j % 7 < 3), False),
    "far limit": (j <= i + 2**62, False),
}


@triton.jit
def _write_kinds(kinds, call, DOWN: tl.constexpr, F: tl.constexpr):
    """Adds each tile's kind, plus one, for every run that holds it."""
    line = tl.program_id(0)
    own = (line * 0, line * 0, line * 128)
    for kind in tl.static_range(3):
        for run in range(count_runs(call, own, kind, True, DOWN, F)):
            first, stop = run_extent(call, own, kind, run, DOWN, F)
            for place in range(first, stop, 128):
                tl.atomic_add(kinds + line * 8 + place // 128, kind + 1)


@pytest.mark.parametrize("name", BANDS)
@pytest.mark.parametrize(("queries", "keys"), [(QUERIES, KEYS), (6 * BLOCK, 4 * BLOCK), (1, 300)])
def test_a_band_has_the_same_runs_with_no_block_mask(name, queries, keys):
    keep, is_exact = BANDS[name]
    score = where(keep, node("product", torch.float32), -math.inf)
    spec = Spec(score, const(1, torch.float32), takes_block_mask=False)
    assert BlockMaskSpec(~keep, keep).is_band == is_exact
    wanted = kinds_of(*build("tiled", keep, [], queries, keys))[0, 0]
    call = CallArguments(1, 1, queries, keys, (), ((-77,),), None)
    for down in (False, True):
        lines, found = wanted.T if down else wanted, torch.full((8, 8), -1, device=DEVICE).int()
        args = (found, call, down, attention_formulas(spec, False))
        targets.start(_write_kinds, found.device, {}, len(lines), *args)
        found = found[: len(lines), : lines.shape[1]]
        assert ((found == lines) | ((found == PARTIAL) & (name == "nothing" or not is_exact))).all()


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("queries", [5, 300])
def test_a_window_takes_no_block_mask(queries, fill):
    def program(q, k, v):
        i, j = grid(s := logits(q, k))
        keep = (j <= i + (140 if fill == -math.inf else -2)) & (
            i - j < (100 if queries > 5 else -130)
        )
        return s.masked_fill(~keep, fill).softmax(-1) @ v

    observed = check(program, lambda m: m.qkv(queries, 400, b=1, h=1, d=16), backend="triton")
    assert observed.sites == 1 and not observed.calls("tile_plan")

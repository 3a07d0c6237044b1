"""How a split length is shared out. `stacks/test_context_parallel.py` runs the ranks."""

import math

import pytest
import torch

from compile_attn._ir import invoke
from compile_attn._ir.block_mask import EMPTY
from compile_attn._ir.expr import TRUE, apply, const, index, node, where
from compile_attn._ir.spec import Slot, Spec
from compile_attn.lowerings.tiled.block_masks import kinds_of
from compile_attn.patterns.meshes.grid import axes_of
from compile_attn.patterns.meshes.shares import Run, Stripes, restated, shard
from compile_attn.patterns.meshes.strategies import (
    AllToAll,
    Gather,
    Halo,
    Operand,
    Problem,
    SplitKV,
    Striped,
    choose,
)
from compile_attn.patterns.meshes.windows import Window, window_of

i, j = index("i"), index("j")
LONG, LOWEST = 2**18, torch.finfo(torch.float32).min
CAUSAL = j <= i
WINDOW = CAUSAL & (i - j < 4096)


def read(slot, dtype, *at):
    return node("read", dtype, at, Slot(slot))


PACKED = CAUSAL & apply("eq", read(0, torch.int64, i), read(1, torch.int64, j))


def masked(visible, fill=-math.inf):
    return Spec(where(visible, node("product", torch.float32), fill), const(1, torch.float32))


def problem(visible, heads=32, key_heads=8, queries=LONG, keys=LONG, captured=()):
    sizes = (heads, queries), (key_heads, keys), (key_heads, keys)
    tensors = [torch.empty((), dtype=torch.bfloat16).expand(1, *x, 128) for x in sizes]
    spec, tensors = masked(visible), [*tensors, *captured]
    operands = [
        Operand(x, axes, next((axis for axis in "ij" if axis in axes), None), x.shape)
        for x, axes in zip(tensors, axes_of(spec, tensors))
    ]
    return Problem(spec, [], operands, (8,))


@pytest.mark.parametrize(
    ("visible", "sizes", "kind"),
    [
        (CAUSAL, {}, AllToAll),
        (CAUSAL, {"heads": 28, "key_heads": 4}, Striped),
        (CAUSAL, {"heads": 28, "key_heads": 4, "queries": 1024, "keys": 1024}, Gather),
        (TRUE, {"key_heads": 32}, AllToAll),
        (TRUE, {"key_heads": 1}, Gather),
        (WINDOW, {}, Halo),
        (WINDOW, {"queries": 8192, "keys": 8192}, AllToAll),
        (TRUE, {"queries": 1}, SplitKV),
        (j <= i + (LONG - 64), {"queries": 64}, SplitKV),
    ],
)
def test_the_choice_weighs_bytes_and_balance(visible, sizes, kind):
    assert type(choose(problem(visible, **sizes))) is kind


def test_a_dense_mask_that_all_heads_share_is_not_gathered():
    mask = torch.empty((), dtype=torch.bool).expand(1, 1, LONG, LONG)
    assert type(choose(problem(read(0, torch.bool, i, j), captured=[mask]))) is Striped


@pytest.mark.parametrize(
    ("spec", "window"),
    [
        (masked(CAUSAL & (i - j < 5)), Window(-4, 0)),
        (masked(apply("abs", i - j) <= 7), Window(-7, 7)),
        (masked(PACKED & (i - j <= node("size", torch.int64, value=0))), Window(-9, 0)),
        (masked(CAUSAL), None),
        (masked(CAUSAL & ((i - j < 5) | (j < 4))), None),
        (masked(CAUSAL & (i - j < index("h"))), None),
        (masked(CAUSAL & (i - j < 5), LOWEST), Window(-4, 0)),
        # Under a finite fill, keys outside the window may have weight.
        (masked(CAUSAL & (i - j < 5), -1e4), None),
        (masked((j < i) & (i - j < 5), LOWEST), None),
        (masked(PACKED & (i - j < 5), LOWEST), None),
    ],
)
def test_a_window_holds_all_keys_that_have_weight(spec, window):
    assert window_of(spec, [9], 100, 100) == window


@pytest.mark.parametrize("length", [1, 5, 38, 64])
def test_shards_are_the_chunks_of_chunks(length):
    def chunks(x, count):
        return [*x.chunk(count), *[x[:0]] * count][:count]

    positions = torch.arange(length)
    wanted = [y.tolist() for x in chunks(positions, 2) for y in chunks(x, 3)]
    assert [shard(length, (2, 3), n).take(positions, 0).tolist() for n in range(6)] == wanted


def test_a_share_of_an_axis_that_no_formula_counts_changes_nothing():
    spec = masked(PACKED)
    assert restated(spec, [7], {"h": Run(4, 8)}) == (spec, [7])


def test_stripes_hold_each_position_once():
    positions, parts = torch.arange(1500), [Stripes(n, 3) for n in range(3)]
    taken = [x.take(positions, 0) for x in parts]
    assert torch.equal(torch.cat(taken).sort().values, positions)
    counts = [int(((x >= 100) & (x < 777)).sum()) for x in taken]
    assert [x.count_in(Run(100, 777)) for x in parts] == counts


@pytest.mark.parametrize("visible", [CAUSAL, PACKED], ids=["causal", "packed"])
def test_stripes_even_out_the_tiles_and_add_none(visible):
    length = 2**15
    ids = (torch.arange(length) ** 2 * 5 // length**2).view(1, 1, -1, 1)
    whole = problem(visible, 1, 1, length, length, [ids, ids.mT] if visible is PACKED else [])

    def tiles(spec, sizes, q, k, v, *captured):
        [found] = invoke.block_mask(spec, "tiled", [q, k], captured, sizes)
        return int((kinds_of(found, spec.block_mask_shape(*q.shape[:3], length)) != EMPTY).sum())

    def by_rank(strategy):
        for rank in range(whole.ranks):
            taken = (strategy.take(x.tensor, x, rank) for x in whole.operands)
            yield tiles(*restated(whole.spec, [], strategy.share(rank)), *taken)

    total = tiles(whole.spec, [], *(x.tensor for x in whole.operands))
    striped, contiguous = list(by_rank(Striped(whole))), list(by_rank(Gather(whole)))
    assert sum(striped) == sum(contiguous) == total
    assert max(striped) < 1.1 * total / 8 < 1.8 * total / 8 < max(contiguous)

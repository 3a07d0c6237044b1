"""The forward kernel with heads as rows, also where several programs share a row's keys."""

import math
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import compile_attn
from compile_attn import lowerings
from compile_attn.lowerings import dispatch
from compile_attn.lowerings.triton import targets, tiles
from tests import quickly
from tests.harness import DEVICE, KERNEL_DTYPES, check, observe, run
from tests.programs.case import Maker, grid, logits

N, HEADS = (700, 6) if DEVICE == "cuda" else (400, 3)  # The interpreter is slow.


@contextmanager
def split_into(count):
    """Yields the names of the kernels that are started."""
    names, build = [], targets.build

    def spy(kernel, *args, **options):
        compiled = build(kernel, *args, **options)
        names.append(kernel.__name__)
        return compiled

    dispatch.forget()
    with (
        mock.patch.object(tiles, "count_splits", lambda *_: count),
        mock.patch.object(targets, "build", spy),
    ):
        yield names


def repeated(x, like):
    return x.repeat_interleave(like.shape[1] // x.shape[1], 1)


def attend(s, v):
    return s.softmax(-1).to(v.dtype) @ repeated(v, s)


def unmasked(q, k, v):
    return attend(logits(q, repeated(k, q)), v)


def filled(q, k, v, keep):
    return attend(logits(q, repeated(k, q)).masked_fill(~keep, -math.inf), v)


def added(q, k, v, bias):
    return attend(logits(q, repeated(k, q)) + bias, v)


def everything(q, k, v, lengths, slopes, sink):
    i, j = grid(s := 3 * torch.tanh(logits(q, repeated(k, q)) / 3))
    back = i + lengths[:, None, None, None] - q.shape[2] - j
    s = (s - slopes * back).masked_fill((back < 0) | (back > 300), -math.inf)
    s = torch.cat([s, sink.expand(*s.shape[:-1], 1)], -1)
    return s.softmax(-1)[..., :-1].to(v.dtype) @ repeated(v, q)


def with_statistics(q, k, v, factor):
    s = logits(q, repeated(k, q))
    return (s.softmax(-1) * factor) @ repeated(v, q), s.logsumexp(-1)


def no_keys_for_one(q, k, v, keep):
    return F.scaled_dot_product_attention(q, k, v, keep, enable_gqa=True)


VARIANTS = {
    "unmasked": (unmasked, lambda m: ()),
    "lengths": (filled, lambda m: (m.first([N - 50, 130], N)[:, None, None],)),
    "by_head": (filled, lambda m: (m.first([5, 140, N, 300, 2, 513][:HEADS], N)[:, None],)),
    "bias": (added, lambda m: (m.randn(2, HEADS, 1, N),)),
    "everything": (
        everything,
        lambda m: (m.ints([N, 0]), m.randn(HEADS, 1, 1, mean=0.02, std=0.01), m.randn(HEADS, 1, 1)),
    ),
    "statistics": (with_statistics, lambda m: (m.randn(N),)),
    "empty": (no_keys_for_one, lambda m: (m.first([0, 300], N)[:, None, None],)),
}


SIZES = [(1, 3), (5, 1), *[(3, 35)] * (DEVICE == "cuda")]  # Queries and splits.
CASES = [(name, *size) for name in VARIANTS for size in SIZES]


@pytest.mark.parametrize(
    ("name", "queries", "splits"), CASES if DEVICE == "cuda" else [*CASES[::2], *CASES[5::4]]
)
def test_variants(name, queries, splits):
    program, more = VARIANTS[name]
    dtype = KERNEL_DTYPES[(len(name) + queries) % len(KERNEL_DTYPES)]

    def inputs(m):
        return *m.qkv(
            queries, N, h=HEADS, hk=HEADS // 3, d=40, dv=136 if DEVICE == "cuda" else 8
        ), *more(m)

    with split_into(splits) as names:
        assert check(program, inputs, backend="triton", dtype=dtype, train=False).sites == 1
    # A bias may be a finite mask, whose fully masked rows are redone after a separate merge.
    more = ["merge_splits", *["packed_gqa_forward"] * (name == "bias")] if splits == 35 else []
    assert names == ["packed_gqa_forward", *more]


@pytest.mark.parametrize(("splits", "merge_steps"), [(1, 1), (3, 1), (3, 0)])
def test_a_row_under_a_finite_mask_averages_all_values(splits, merge_steps, monkeypatch):
    monkeypatch.setattr(tiles, "MOST_MERGE_STEPS", merge_steps)
    m = Maker(DEVICE, torch.float32)
    mask = m.additive(m.first([0, 200], N)[:, None, None], torch.finfo(torch.float32).min)
    q, k, v = m.qkv(2, N, h=2, hk=1, grad=False)
    want = added(q, k, v, mask)
    v[1, :, 256:] = math.nan  # The other row must not read its empty tiles.
    compile_attn.enable("triton")
    with split_into(splits) as names, observe():
        got = run(torch.compile(added), (q, k, v, mask))["output 0"]
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
    assert len(names) == (1 if merge_steps else 3)


@pytest.mark.parametrize("splits", [1, 2])
def test_a_step_with_no_block_mask_skips_holes_in_the_cache(splits):
    keys = 128 * 70  # More tiles than one word has bits, also for each of two programs.
    q, k, v = Maker(DEVICE, torch.float16).qkv(1, keys, b=1, h=2, hk=1, grad=False)
    tile = torch.arange(keys, device=DEVICE) // 128
    is_seen = torch.isin(tile, tile.new_tensor([0, 31, 32, 63, 68]))
    keep = is_seen & (torch.arange(keys, device=DEVICE) % 128 == 77)
    want = filled(q, k, v, keep)
    v[:, :, ~is_seen] = math.nan
    with split_into(splits) as names, quickly.observe("triton"):
        torch.testing.assert_close(torch.compile(filled)(q, k, v, keep), want, atol=2e-3, rtol=2e-3)
    assert names == ["packed_gqa_forward"]


def test_a_step_reads_the_booleans_that_sdpa_is_given():
    """A stored mask would be one more launch, and would tell the heads of a group apart."""

    def inputs(m):
        return *m.qkv(1, 50, h=4, hk=2), m.first([50, 9], 50)[:, None, None]

    [spec] = quickly.check(no_keys_for_one, inputs, train=False).specs
    assert spec.block_mask.indices == {"b", "j"} and not spec.masking.finite


@pytest.mark.parametrize("garbage", [0, -1, 2**63 - 1, 0x7FC000007FC00000])
def test_the_merge_counts_in_memory_that_nobody_zeroed(garbage):
    def allocator_for(device):
        def allocate(shape, strides, dtype):
            words = torch.full((shape[0] // 2,), garbage, dtype=torch.int64, device=device)
            return words.view(dtype)

        return allocate

    inputs = Maker(DEVICE, torch.float16).qkv(1, N, b=1, h=2, hk=1, grad=False)
    with (
        split_into(3),
        quickly.observe("triton"),
        mock.patch.object(lowerings.program, "allocator_for", allocator_for),
    ):
        got = torch.compile(unmasked)(*inputs)
    torch.testing.assert_close(got, unmasked(*inputs), atol=2e-3, rtol=2e-3)


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_steps_on_several_streams_and_in_a_cuda_graph_agree():
    inputs = Maker(DEVICE, torch.bfloat16).qkv(1, 2048, b=1, h=32, hk=8, d=128, grad=False)
    with quickly.observe("triton"):
        step = torch.compile(unmasked)
        want, results, streams = step(*inputs), [], [torch.cuda.Stream() for _ in range(4)]
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = [step(*inputs) for _ in range(50)]
        for stream in streams * 200:
            with torch.cuda.stream(stream):
                results.append(step(*inputs))
        for _ in range(20):
            graph.replay()
            results += [x.clone() for x in replayed]
    torch.cuda.synchronize()
    assert (torch.stack(results) == want).all()


@pytest.mark.parametrize("queries", [1, *[20, 300] * (DEVICE == "cuda")])
def test_deterministic_results_do_not_depend_on_the_batch(queries):
    """Alone, the sequence has a cache of its own length, and no mask."""
    batch, length = (40, 900) if DEVICE == "cuda" else (2, 300)
    m = Maker(DEVICE, KERNEL_DTYPES[-1])
    q, k, v = m.qkv(queries, 3 * length, b=batch, h=4, hk=1, d=64, grad=False)
    keep = m.first([3 * length, length] * (batch // 2), 3 * length)[:, None, None]
    alone = (q[1:2], k[1:2, :, :length], v[1:2, :, :length])
    torch.use_deterministic_algorithms(True)
    try:
        with quickly.observe("triton"):
            step = torch.compile(filled, dynamic=False)
            together = step(q, k, v, keep)[1:2]
            if queries > 64:  # In prefill the padding decides which tiles are full.
                got = step(q[1:2], k[1:2], v[1:2], keep[1:2])
            else:
                got = torch.compile(unmasked)(*alone)
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(got, together)


def test_backward_takes_the_merged_statistics():
    with split_into(3) as names:
        check(unmasked, lambda m: m.qkv(2, 300, b=1, h=2, hk=1), backend="triton")
    assert {"packed_gqa_forward", "backward_keys"} <= set(names)


def test_keys_are_split_only_until_the_card_is_full():
    card = targets.Target("nvidia", 90, 132)
    assert 120 < tiles.count_splits(8, 32768, False, card) * 8 <= 132
    assert tiles.count_splits(2048, 32768, False, card) == 1
    assert tiles.count_splits(8, 100, False, card) == 1

"""npu_sparse_attn_shared_kv against a plain formula."""

import inspect

import pytest
import torch

from compile_attn.functional import npu_sparse_attn_shared_kv
from tests.functional.plain import assert_agree, grid, maker
from tests.harness import DEVICE, observe

BATCH, HEADS, HEAD_DIM = 2, 3, 16


def operands(queries=21, keys=21, entries=5, chosen=6, dtype=torch.float32):
    """The indices repeat, end early, point ahead, and lie out of range on both sides."""
    m = maker(dtype)
    indices = torch.randint(-2, (entries or 0) + 2, (BATCH, queries, chosen), generator=m.rng)
    indices[:, -1:, :1] = 2**31 - 1
    cmp_kv = None if entries is None else m.randn(entries, BATCH, HEAD_DIM)
    q, kv = m.randn(queries, BATCH, HEADS, HEAD_DIM), m.randn(keys, BATCH, HEAD_DIM)
    return q, kv, cmp_kv, indices.int().to(DEVICE), m.randn(HEADS, dtype=torch.float32)


def plain(q, kv, cmp_kv, indices, sinks, scale, ratio, left=127, right=0):
    pool = (kv if cmp_kv is None else torch.cat([kv, cmp_kv])).double()
    counts = torch.zeros(BATCH, len(q), len(pool), dtype=torch.float64)
    for b, lists in enumerate(indices.tolist()):
        for i, listed in enumerate(lists):
            p = i + len(kv) - len(q)
            counts[b, i, max(p - left, 0) : max(min(p + right + 1, len(kv)), 0)] = 1
            entries = range(min((p + 1) // ratio, len(pool) - len(kv)))
            for c in listed[: [*listed, -1].index(-1)] if ratio == 4 else entries:
                if c in entries:
                    counts[b, i, len(kv) + c] += 1
    weights = (torch.einsum("ibhd,jbd->bihj", q.double(), pool) * scale).exp()
    weights = weights * counts[:, :, None].to(DEVICE)
    total = weights.sum(-1, keepdim=True) + (1e-100 if sinks is None else sinks.exp()[:, None])
    return torch.einsum("bihj,jbd->ibhd", weights / total, pool)


def compare(given, ratio, left=127, right=0, function=npu_sparse_attn_shared_kv):
    got = function(*given, 0.3, ratio, ori_win_left=left, ori_win_right=right)
    assert got.is_contiguous() and got.dtype == given[0].dtype
    assert_agree([got], [plain(*given, 0.3, ratio, left, right)], [*given[:3], given[4]])


@grid(ratio=[4, 8], lengths=[(21, 21), (1, 30), (21, 9)], window=[(127, 0), (3, 2), (0, 99)])
def test_lengths_and_windows(ratio, lengths, window):
    compare(operands(*lengths), ratio, *window)


@grid(ratio=[4, 128], dtype=[torch.float32, torch.bfloat16])
def test_several_tiles(ratio, dtype):
    compare(operands(150, 400, 100, dtype=dtype), ratio)


@pytest.mark.parametrize(
    "shape",
    [{"entries": None}, {"entries": 0}, {"chosen": 0}, {"queries": 0}, {"keys": 0}],
    ids=str,
)
def test_something_is_missing(shape):
    compare(operands(**shape), 4)


def test_without_sinks_a_row_with_no_key_gives_zeros():
    compare((*operands(21, 9)[:4], None), 4)


@grid(ratio=[4, 8])
def test_compiled(ratio):
    def program(*args, **kwargs):
        return npu_sparse_attn_shared_kv(*args, **kwargs)

    with observe() as observed:
        compare(operands(), ratio, 3, function=torch.compile(program, fullgraph=True))
    assert [(x.lookup.pools, x.lookup.values_are_keys) for x in observed.specs] == [(2, True)]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("query", torch.zeros(21, BATCH, HEAD_DIM)),
        ("ori_kv", torch.zeros(21, BATCH + 1, HEAD_DIM)),
        ("cmp_kv", torch.zeros(5, BATCH, HEAD_DIM).half()),
        ("cmp_sparse_indices", None),
        ("cmp_sparse_indices", torch.zeros(BATCH, 21, 6)),
        ("sinks", torch.zeros(HEADS + 1)),
        ("softmax_scale", torch.ones(())),
        ("cmp_ratio", 0),
        ("ori_mask_mode", 3),
        ("cmp_mask_mode", 0),
        ("ori_win_left", -1),
        ("ori_win_right", 0.5),
    ],
)
def test_an_error_names_its_argument(name, value):
    names = inspect.signature(npu_sparse_attn_shared_kv).parameters
    arguments = dict(zip(names, (*operands(), 0.3, 4))) | {name: value}
    with pytest.raises((ValueError, TypeError), match=f"^{name} must"):
        npu_sparse_attn_shared_kv(**arguments)

"""Learned biases get their gradients with no tensor of queries by keys."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.harness import DEVICE, KERNEL_DTYPES, check, observe, on_both_lowerings, run, some
from tests.programs.case import Maker, causal, grid, logits

QUERIES, KEYS, HEADS = 133, 150, 2


def buckets(distance):
    size = distance.abs()
    far = 4 + ((size.float() / 4).log() / math.log(100 / 4) * 4).long()
    return (distance > 0) * 8 + torch.where(size < 4, size, far.clamp(max=7))


def rows_and_columns(s, t):
    """As in image models: one bias for each row of keys, and one for each column."""
    by_row, by_column = (
        t[:QUERIES].T[..., None].expand(-1, -1, n).cumsum(-1) / n for n in (10, 15)
    )
    return (s.unflatten(-1, (10, 15)) + by_row[..., None] + by_column[..., None, :]).flatten(-2)


def first_keys(s, t):
    s[..., :16] += t[:16].T[:, None]
    return s


# Each takes the scores, their indices, and a learned table of [300, heads].
TABLES = {
    "buckets": lambda s, i, j, t: s + F.embedding(buckets(j - i), t).permute(2, 0, 1),
    "distance": lambda s, i, j, t: causal(s + t.T[:, j - i + len(i)]),
    "clipped distance": lambda s, i, j, t: s + t[(i + 3 - j).clamp(-5, 5)].movedim(-1, 0),
    "read twice": lambda s, i, j, t: s * t[i + j, 0].sigmoid() + t[i // 9 * 2 + j % 7, 1],
    "learned power": lambda s, i, j, t: s - (i - j).abs() ** t[0, :, None, None].sigmoid() / 9,
    "rows and columns": lambda s, i, j, t: rows_and_columns(s, t),
    "first keys": lambda s, i, j, t: first_keys(s, t),
}


def program_with(name):
    def program(q, k, v, table):
        s = logits(q, k)
        return TABLES[name](s, *grid(s), table).softmax(-1).to(v.dtype) @ v

    return program


def inputs(m):
    return *m.qkv(QUERIES, KEYS, h=HEADS, d=16), m.randn(300, HEADS)


@pytest.mark.parametrize(("name", "backend"), on_both_lowerings(TABLES))
def test_table(name, backend):
    observed = check(program_with(name), inputs, backend=backend)
    assert observed.sites == 1
    assert not observed.stores(QUERIES, KEYS)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES[1:], ids=str)
def test_in_16_bits(dtype):
    assert check(program_with("buckets"), inputs, backend="triton", dtype=dtype).sites == 1


def test_with_dynamic_shapes():
    assert not check(program_with("buckets"), inputs, dynamic=True).stores(QUERIES, KEYS)


def from_the_queries(q, table):
    return (q @ (table[:16, :1].expand(-1, n).cumsum(-1) / 99) for n in (10, 15))


def grid_bias_added_in_turn(q, k, v, table):
    rows, columns = from_the_queries(q, table)
    s = logits(q, k).unflatten(-1, (10, 15)) + rows[..., None] + columns[..., None, :]
    return s.flatten(-2).softmax(-1) @ v


def grid_bias_as_a_mask(q, k, v, table):
    rows, columns = from_the_queries(q, table)
    bias = (rows[..., None] + columns[..., None, :]).flatten(-2)
    return F.scaled_dot_product_attention(q, k, v, bias, scale=0.3)


@pytest.mark.parametrize("program", [grid_bias_added_in_turn, grid_bias_as_a_mask])
@pytest.mark.parametrize(
    ("backend", "dtype"), [("tiled", torch.float32), ("triton", KERNEL_DTYPES[-1])], ids=str
)
def test_products_by_row_and_column_of_keys_become_features(program, backend, dtype):
    observed = check(program, inputs, backend=backend, dtype=dtype)
    assert observed.calls("attention")[0].args[2][0].meta["val"].shape[-1] == 16 + 10 + 15
    assert not observed.stores(QUERIES, KEYS)


def test_an_embedding_whose_padding_row_gets_no_gradient():
    def program(q, k, v, table):
        s = logits(q, k)
        i, j = grid(s)
        return (s + F.embedding((j - i).abs(), table, padding_idx=2)[..., 0]).softmax(-1) @ v

    assert check(program, inputs).sites == 1


@pytest.mark.parametrize("name", some(["buckets", "rows and columns"], interpreted=True))
def test_gradients_repeat_on_request(name):
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        observed = check(program_with(name), inputs, backend="triton")
        assert not observed.specs[0].has_table_grads
        if DEVICE == "cpu":  # The interpreter runs one program after the other anyway.
            return
        with observe():
            compiled = torch.compile(program_with(name))
            first, second = (run(compiled, inputs(Maker(DEVICE, torch.float32))) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(first, second, atol=0, rtol=0)

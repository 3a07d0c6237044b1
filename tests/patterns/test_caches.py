"""Keys that a program takes from a cache by their indices are read where they lie."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

import compile_attn
from tests.harness import DEVICE
from tests.programs import BY_NAME
from tests.programs.case import INF, Maker, causal, grid, logits
from tests.quickly import check, observe

PAGES, PAGE, HEADS, HEAD_DIM = 11, 8, 2, 16
TABLE = [[7, 2, 9, 0], [7, 5, -1, -11], [3, -2, 10, 1]]
COPY = 3 * 4 * PAGE * HEADS * HEAD_DIM


def cache(m, queries=1, grad=False):
    pools = m.many(2, PAGES, PAGE, HEADS, HEAD_DIM, grad=False)
    q = m.randn(3, 2 * HEADS, queries, HEAD_DIM, grad=grad)
    return q, *pools, m.ints(TABLE, torch.int32), m.ints([32, 25, 11])


def attend(q, k, v, lengths):
    """`k` and `v` are [batch, keys, heads, head_dim]."""
    k, v = (x.transpose(1, 2).repeat_interleave(2, 1) for x in (k, v))
    s = logits(q, k)
    s = s.masked_fill(grid(s)[1] >= lengths[:, None, None, None], -INF)
    return s.softmax(-1).to(v.dtype) @ v


def reading(take):
    return lambda q, k, v, table, lengths: attend(q, take(k, table), take(v, table), lengths)


def by_page(x, table):
    return x[table].flatten(1, 2)


def slots_of(table):
    return (table[..., None] % PAGES * PAGE + torch.arange(PAGE, device=table.device)).flatten(1)


def by_gather(x, table):
    places = slots_of(table)[..., None, None].expand(-1, -1, HEADS, HEAD_DIM)
    return x.flatten(0, 1).expand(len(table), -1, -1, -1).gather(1, places)


def by_head(x, table):
    """Each head has pages of its own."""
    tables, heads = torch.stack([table, table.flip(1)], 1), torch.arange(HEADS, device=x.device)
    return x[tables, :, heads[:, None]].flatten(2, 3).transpose(1, 2)


def by_key(x, table):
    j = torch.arange(4 * PAGE, device=x.device)
    return x[table[:, j // PAGE], j % PAGE]


SPELLINGS = {
    "pages": by_page,
    "index_select": lambda x, t: x.index_select(0, t.flatten() % PAGES).view(
        3, -1, HEADS, HEAD_DIM
    ),
    "gather": by_gather,
    "take_along_dim": lambda x, t: x.flatten(0, 1)[None].take_along_dim(
        slots_of(t)[..., None, None], 1
    ),
    "embedding": lambda x, t: F.embedding(t % PAGES, x.flatten(1)).view(3, -1, HEADS, HEAD_DIM),
    "flat slots": lambda x, t: x.view(-1, HEADS * HEAD_DIM)[slots_of(t)].unflatten(-1, (HEADS, -1)),
    "page and slot of each key": by_key,
    "table of tables": lambda x, t: by_page(x, t[t[:, 1] % 3]),
    "cut within a page": lambda x, t: by_page(x, t)[:, 3:30],
    "heads first": lambda x, t: x.permute(2, 0, 1, 3)[:, t].flatten(2, 3).permute(1, 2, 0, 3),
    "copied to flatten": lambda x, t: x.transpose(0, 1).flatten(0, 1)[slots_of(t)],
    "tables for each head": by_head,
    "joined with more keys": lambda x, t: torch.cat([x[:3, :5], by_page(x, t)], 1),
}


def assert_looked_up(observed):
    assert [spec.lookup is not None for spec in observed.specs] == [True]
    nodes = (x for x in observed.graphs[0].nodes if x.op == "call_function")
    made = [x.meta.get("val") for x in nodes if not getattr(x.target, "is_view", False)]
    copies = (x for x in made if isinstance(x, torch.Tensor) and x._base is None)
    assert all(x.numel() < COPY // 2 for x in copies)


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling(name):
    assert_looked_up(check(reading(SPELLINGS[name]), cache))


@pytest.mark.parametrize("name", ["cache_batch_idx", "paged_block_table", "paged_varlen_prefill"])
def test_program(name):
    case = BY_NAME[name]
    [spec] = check(case.fn, lambda m: case.make_inputs(m.device, m.dtype)).specs
    assert spec.lookup and not spec.lookup.is_by_query


def test_sizes_that_change():
    program = reading(by_page)
    q, k, v, table, lengths = larger = cache(Maker(DEVICE, torch.float32), queries=5)
    smaller = q, k[:9].clone(), v[:9].clone(), table[:, :3] % 9, lengths
    for x, dim in ((k, 0), (v, 0), (table, 1)):  # Each gets a symbol of its own.
        torch._dynamo.maybe_mark_dynamic(x, dim)
    with observe() as observed:
        for inputs in (larger, smaller):
            torch.testing.assert_close(torch.compile(program)(*inputs), program(*inputs))
    assert [spec.lookup.keys.op for spec in observed.specs] == ["size"]


def test_keys_and_values_in_one_tensor():
    def program(q, pages, table, lengths):
        return attend(q, *by_page(pages, table).unbind(2), lengths)

    def inputs(m):
        q, k, v, *rest = cache(m)
        return q, torch.stack([k, v], 2), *rest

    assert_looked_up(check(program, inputs))


def test_a_cache_that_is_widened_for_the_arithmetic():
    def program(q, k, v, table, lengths):
        k, v = (by_page(x, table).float() for x in (k, v))
        return attend(q.float(), k, v, lengths).flatten(1).to(q.dtype)

    assert_looked_up(check(program, cache, dtype=torch.bfloat16))


def test_pytorchs_own_call():
    def program(q, k, v, table, lengths):
        k, v = (by_page(x, table).transpose(1, 2) for x in (k, v))
        keep = torch.arange(k.shape[2], device=q.device) < lengths[:, None, None, None]
        return F.scaled_dot_product_attention(q, k, v, keep, enable_gqa=True)

    assert_looked_up(check(program, cache))


def other_places(q, k, v, table, lengths):
    return attend(q, by_page(k, table), by_page(v, table.flip(0)), lengths)


def cache_changes_afterwards(q, k, v, table, lengths):
    keys, values = by_page(k, table), by_page(v, table)
    k[7] = 0
    return attend(q, keys, values, lengths)


def table_changes_in_between(q, k, v, table, lengths):
    keys = by_page(k, table)
    table[0] = 1
    return attend(q, keys, by_page(v, table), lengths)


def rounded_on_the_way(q, k, v, table, lengths):
    return attend(q, *(by_page(x * 1.1, table).bfloat16().to(q.dtype) for x in (k, v)), lengths)


@pytest.mark.parametrize(
    "program",
    [other_places, cache_changes_afterwards, table_changes_in_between, rounded_on_the_way],
)
def test_the_copy_stays_where_it_holds_something_else(program):
    assert [spec.lookup for spec in check(program, cache).specs] == [None]


def test_the_copy_stays_in_training():
    observed = check(reading(by_page), lambda m: cache(m, grad=True))
    assert [spec.lookup for spec in observed.specs] == [None]


def test_the_copy_stays_for_a_permutation_in_self_attention():
    def program(q, k, v):
        order = k[0, 0, :, 0].argsort()
        return causal(logits(q, (2 * k)[:, :, order])).softmax(-1) @ (2 * v)[:, :, order]

    assert [spec.lookup for spec in check(program, train=False).specs] == [None]


def test_an_append_stays_in_place_in_inductors_code():
    def step(q, k, v, table, lengths):
        page, slot = table.gather(1, (lengths[:, None] - 1) // PAGE)[:, 0], (lengths - 1) % PAGE
        k[page, slot], v[page, slot] = q[:, :HEADS, 0], q[:, HEADS:, 0]
        return reading(by_page)(q, k, v, table, lengths), 2 * q

    compile_attn.enable()
    ours, eagers = (cache(Maker(DEVICE, torch.float32)) for _ in range(2))
    out, [code] = run_and_get_code(torch.compile(step), *ours)
    torch.testing.assert_close((out, *ours), (step(*eagers), *eagers))
    shapes = re.findall(r"empty_strided_\w+\(\(([\d, ]*)\)", code)
    assert "dispatch.forward(" in code and shapes
    assert all(math.prod(map(int, re.findall(r"\d+", x))) < COPY // 2 for x in shapes)

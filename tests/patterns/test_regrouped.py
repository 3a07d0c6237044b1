"""Products that the trace records in another way: joined queries, relative keys and values."""

import pytest
import torch
import torch.nn.functional as F

import compile_attn
from tests.harness import DEVICE, RUNS_ALL, check, observe, run
from tests.programs.case import Maker

Q, K = 21, 27


def by_kind_of_token(q, other, k, v):
    def row(part):
        return torch.cat([q[:, :, part] @ k[:, :, :20].mT, other[:, :, part] @ k[:, :, 20:].mT], 3)

    return (torch.cat([row(slice(15)), row(slice(15, None))], 2) / 4).softmax(-1) @ v


def with_two_queries(m):
    return m.randn(2, 3, Q, 32), *m.qkv(Q, K)


def test_scores_in_blocks_for_each_kind_of_query_and_key():
    observed = check(by_kind_of_token, with_two_queries)
    assert observed.sites == 2 and not observed.stores(Q, K)


@pytest.mark.parametrize(("shift", "sites"), [(0, 1), (1, 0)])
def test_queries_are_joined_only_if_their_keys_are_the_same(shift, sites):
    def program(q, other, k, v):
        scores = torch.cat(
            [q @ k[:, :, 0 : K - 1].mT, other @ k[:, :, shift : K - 1 + shift].mT], -2
        )
        return (scores / 4).softmax(-1) @ v[:, :, 1:]

    assert check(program, with_two_queries).sites == sites


@pytest.mark.parametrize(
    "weigh",
    [
        lambda s: s.softmax(-1),
        lambda s: F.softmin(s, -1),
        lambda s: s.exp() / s.exp().sum(-1, keepdim=True),
        torch.sigmoid,
    ],
    ids=["softmax", "softmin", "by hand", "sigmoid"],
)
def test_each_chunk_of_queries_is_a_site(weigh):
    def program(q, k, v):
        return torch.cat([weigh(x @ k.mT / 6) @ v for x in q.split(11, -2)], -2)

    observed = check(program, lambda m: m.qkv(Q, K))
    assert observed.sites == 2 and not observed.stores(11, K)


def test_baddbmm_may_add_another_product():
    def program(q, k, v):
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        rotary = q[..., 24:] @ k[..., 24:].mT
        return (
            torch.baddbmm(rotary, q[..., :24], k[..., :24].mT, alpha=0.2, beta=0.3).softmax(-1) @ v
        )

    observed = check(program, lambda m: m.qkv(Q, K))
    assert observed.sites == 1 and not observed.stores(Q, K)


@pytest.mark.parametrize("factors", [{}, {"alpha": 0.5, "beta": 2}, {"beta": 0}], ids=str)
def test_baddbmm_may_be_the_second_product(factors):
    def program(q, k, v):
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        added = q[:1] if factors.get("beta", 1) else q.new_full([], torch.nan)
        return torch.baddbmm(added, (q @ k.mT / 6).softmax(-1), v, **factors)

    observed = check(program, lambda m: m.qkv(Q, K))
    assert observed.sites == 1 and not observed.stores(Q, K)


def places(q, k, offset=3):
    i, j = (torch.arange(x.shape[2], device=x.device) for x in (q, k))
    return (j - i[:, None]).clamp(-3, 4) + offset


def by_matmul(q, k, table):
    rows = table[places(q, k, offset=-5)]
    found = q.permute(2, 0, 1, 3).flatten(1, 2) @ rows.mT
    return found.unflatten(1, q.shape[:2]).permute(1, 2, 0, 3)


RELATIVE = {
    "queries": lambda q, k, t: torch.einsum("bhid,ijd->bhij", q, F.embedding(places(q, k), t)),
    "keys": lambda q, k, t: torch.einsum("ijd,bhjd->bhij", F.embedding(places(q, k), t), k),
    "matmul": by_matmul,
}


def with_a_table(m):
    return *m.qkv(Q, K), m.randn(8, 32)


@pytest.mark.parametrize("name", RELATIVE)
def test_relative_keys_store_nothing_for_each_pair(name):
    def program(q, k, v, table):
        return ((q @ k.mT + RELATIVE[name](q, k, table)) / 6).softmax(-1) @ v

    backend = "triton" if name == "matmul" else "tiled"
    observed = check(program, with_a_table, backend=backend, dynamic=RUNS_ALL)
    assert observed.sites == 1 and not observed.stores(Q, K)


@pytest.mark.parametrize("row", [7, 8], ids=["picked", "spare"])
def test_a_nan_among_the_relative_keys_counts_only_if_it_is_picked(row):
    def program(q, k, v, table):
        return ((q @ k.mT + RELATIVE["queries"](q, k, table)) / 6).softmax(-1) @ v

    def inputs(m):
        return *m.qkv(Q, K), m.randn(9, 32, grad=False).index_fill(0, m.ints([row]), torch.nan)

    assert check(program, inputs).sites == 1


def shaw(q, k, v, rows, after=lambda x: x):
    weights = after(((q @ k.mT + torch.einsum("bhid,ijd->bhij", q, rows)) / 6).softmax(-1))
    return weights @ v + torch.einsum("bhij,ijd->bhid", weights, rows)


def with_earlier_keys(q, k, v, table):
    j = torch.arange(k.shape[2], device=q.device)
    i = j[-q.shape[2] :, None]
    is_hidden = (j > i) | (j < 8)  # The first two queries see no key, and so average all.
    weights = (q @ k.mT / 6).masked_fill(is_hidden, torch.finfo(torch.float32).min).softmax(-1)
    rows = table[-(i - j).clamp(max=5).clamp(min=-1)]
    found = rows.mT @ weights.permute(2, 3, 0, 1).flatten(2)
    return found.unflatten(2, q.shape[:2]).permute(2, 3, 0, 1) + weights @ v


def with_given_positions(q, k, v, table):
    i, j = ((3 * x[0, 0, :, 0]).detach().bfloat16().long() for x in (q, k))  # With repeats.
    return shaw(q, k, v, F.embedding((i[:, None] - j).clamp(-2, 3) + 2, table))


@pytest.mark.parametrize(
    ("program", "options"),
    [
        (lambda q, k, v, t: shaw(q, k, v, F.embedding(places(q, k), t)), {"backend": "triton"}),
        (with_earlier_keys, {"dynamic": True}),
        (with_given_positions, {}),
    ],
)
def test_relative_values_store_nothing_for_each_pair(program, options):
    observed = check(program, with_a_table, **options)
    assert observed.sites == 4 and not observed.stores(Q, K)


def test_a_nan_or_infinity_among_the_relative_values_reaches_only_the_queries_that_pick_it():
    def program(q, k, v, table):
        weights = (q @ k.mT / 6).softmax(-1)
        return weights @ v + torch.einsum("bhij,ijd->bhid", weights, table[places(q, k)])

    def inputs():
        *qkv, table = with_a_table(Maker(DEVICE, torch.float32))
        table = table.detach()  # The first three queries never reach row 0, nor the first row 2.
        table[0, :3], table[2, 2] = torch.tensor([torch.nan, torch.inf, torch.inf]), -torch.inf
        return *qkv, table

    compile_attn.enable("tiled")
    with observe() as observed:
        got, wanted = run(torch.compile(program), inputs()), run(program, inputs())
    assert observed.sites == 4 and wanted["output 0"][:, :, 0].isfinite().all()
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4, equal_nan=True)


@pytest.mark.parametrize(
    "program",
    [
        lambda q, k, v, t: shaw(q, k, v, t[places(q, k).abs()]),
        lambda q, k, v, t: shaw(q, k, v, t[places(q, k)], after=lambda x: F.dropout(x, 1e-9)),
    ],
    ids=["other places", "dropout"],
)
def test_else_they_get_the_weights_from_the_call(program):
    [spec] = check(program, with_a_table).specs
    assert spec.returned_weights


def test_a_place_outside_the_table_is_still_an_error():
    def program(q, k, v, table):
        rows = F.embedding(places(q, k, offset=4), table)
        return (q @ k.mT + torch.einsum("bhid,ijd->bhij", q, rows)).softmax(-1) @ v

    compile_attn.enable("tiled")
    with pytest.raises(RuntimeError, match="index out of range"), observe():
        torch.compile(program)(*with_a_table(Maker("cpu", torch.float32)))

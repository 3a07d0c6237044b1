"""Each query's own few keys, gathered or left by a mask, become one call that looks them up."""

import pytest
import torch
import torch.nn.functional as F

from tests import harness
from tests.harness import slow
from tests.programs import BY_NAME
from tests.programs.case import INF, causal, grid, logits
from tests.quickly import check

QUERIES, KEYS, CHOSEN = 21, 29, 5


def inputs(m, queries=QUERIES, heads=3, keys=KEYS):
    """The indices repeat, and the second sequence is padded on the left."""
    top = torch.randint(keys, (2, 1, queries, CHOSEN), generator=m.rng).to(m.device)
    q, k, v = m.qkv(queries, keys, h=heads, hk=1, d=16)
    return q, k, v, top, ~m.first([0, 9], keys)[:, None, None]


def picked(top, keys=KEYS):
    return top.new_zeros(*top.shape[:-1], keys, dtype=torch.bool).scatter(-1, top, True)


def hide(s, keep, fill=-INF):
    return s.masked_fill(~keep, fill)


def lowest(s):
    """Of float32 in the float64 reference too, where it must swallow the scores all the same."""
    return torch.finfo(s.dtype if s.dtype != torch.float64 else torch.float32).min


def near(s, width=4):
    i, j = grid(s)
    return (j <= i) & (i - j < width)


def put(s, top, _):
    keep = torch.zeros_like(s[:, 0], dtype=torch.bool)
    b, i = (torch.arange(n, device=s.device) for n in keep.shape[:2])
    keep[b[:, None, None], i[:, None], top[:, 0] - 3] = True
    return hide(s, keep[:, None])


def with_spare_column_first(s, top, _):
    return hide(s, picked(torch.cat([top, top * 0 + 1], -1), KEYS + 1)[..., 1:])


def float_ones(s, top):
    return s.new_zeros(2, 1, *s.shape[2:]).scatter_(3, top, torch.ones_like(top, dtype=s.dtype))


def added(s, keep, fill):
    return s + torch.where(keep, 0.0, fill).to(s.dtype)


MASKS = {
    "filled": lambda s, top, _: hide(s, picked(top)),
    "added": lambda s, top, _: s + s.new_full((2, 1, *s.shape[2:]), -INF).scatter_(3, top, 0.0),
    "ones of floats": lambda s, top, _: s.masked_fill(float_ones(s, top) == 0, -INF),
    "assigned": put,
    "spare column first": with_spare_column_first,
    "causal, with empty rows": lambda s, top, _: causal(hide(s, picked(top))),
    "or a window": lambda s, top, _: hide(s, picked(top) | near(s)),
    "scattered into a window": lambda s, top, _: hide(
        s, near(s).expand(2, 1, -1, -1).scatter(-1, top, True)
    ),
    "for each head": lambda s, top, _: hide(s, picked(torch.cat([top, top // 2, top // 3], 1))),
    "one index": lambda s, top, _: hide(s, picked(top[..., :1])),
    "capped, by distance": lambda s, top, _: hide(
        s.tanh() - (grid(s)[0] - grid(s)[1]).abs() / 9, picked(top)
    ),
    "infinite slope at zero": lambda s, top, real: hide(s.abs().sqrt(), picked(top) & near(s, 99)),
    "over finite padding": lambda s, top, real: hide(added(s, real, lowest(s)), picked(top)),
    "finite, with masked rows": lambda s, top, real: hide(
        s, picked(top) & real & near(s, 99), lowest(s)
    ),
    "finite and added": lambda s, top, real: added(s, (picked(top) | near(s)) & real, lowest(s)),
}
DENSE_MASKS = {
    "hiding the listed keys": lambda s, top, _: hide(s, ~picked(top)),
    "mild": lambda s, top, _: added(s, picked(top), -3.0),
    "within the scores' reach": lambda s, top, _: hide(s - 2e3, picked(top), -2e3),
    "two finite masks that add up": lambda s, top, real: added(
        added(s, real, lowest(s) / 4), picked(top), lowest(s) / 4
    ),
    "or every other key": lambda s, top, _: hide(s, picked(top) | (grid(s)[1] % 2 == 0)),
    "either a window or": lambda s, top, _: hide(s, picked(top) ^ near(s)),
    "some of the rows": lambda s, top, _: hide(
        s, near(s).expand(2, 1, -1, -1).scatter(-1, top[:, :, :7], True)
    ),
}


def masked_by(mask):
    return lambda q, k, v, top, real: mask(logits(q, k), top, real).softmax(-1) @ v


def the_lookup(observed, queries=QUERIES, keys=KEYS):
    [spec] = observed.specs
    assert spec.lookup and spec.lookup.is_by_query
    assert not observed.stores(queries, keys)
    return spec.lookup


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_from_indices(name):
    the_lookup(check(masked_by(MASKS[name]), inputs))


def test_the_kernel_scans_a_mask_that_reads_by_query_and_key():
    def program(q, k, v, top):
        s = logits(q, k)
        return (s + torch.full_like(s, -INF).scatter(-1, top, 0.0)).softmax(-1) @ v

    def given(m):
        return *m.qkv(3, 20, b=1, h=1, d=8), m.randn(1, 1, 3, 20).topk(4).indices

    assert harness.check(program, given, backend="triton", train=False).specs[0].lookup


@pytest.mark.parametrize("name", DENSE_MASKS)
def test_a_mask_under_which_other_keys_may_count(name):
    assert [x.lookup for x in check(masked_by(DENSE_MASKS[name]), inputs).specs] == [None]


def test_masked_rows_in_float16():
    the_lookup(check(masked_by(MASKS["finite and added"]), inputs, dtype=torch.float16))


def test_masked_rows_across_tiles():
    program = masked_by(
        lambda s, top, real: added(s, picked(top, 300) & real & near(s, 999), lowest(s))
    )
    the_lookup(check(program, lambda m: inputs(m, 140, keys=300)), 140, 300)


def test_dense_tiles_stay_where_they_are_faster():
    program = masked_by(lambda s, top, _: hide(s, picked(top.repeat(1, 1, 1, 30), 600)))
    observed = check(program, lambda m: inputs(m, 600, keys=600), train=False)
    assert [x.lookup for x in observed.specs] == [None]


def test_one_query():
    [spec] = check(masked_by(MASKS["added"]), lambda m: inputs(m, queries=1)).specs
    assert spec.lookup.keys.equals(CHOSEN)


def test_the_log_sum_exp_comes_from_the_call():
    def program(q, k, v, top, real):
        s = hide(logits(q, k), picked(top))
        return s.softmax(-1) @ v, s.logsumexp(-1)

    the_lookup(check(program, inputs))


def test_returned_weights_have_every_key():
    def program(q, k, v, top, real):
        p = hide(logits(q, k), picked(top)).softmax(-1)
        return p @ v, p

    assert [x.lookup for x in check(program, inputs).specs] == [None]


def test_pytorchs_own_call():
    def program(q, k, v, top, real):
        return F.scaled_dot_product_attention(q, k, v, picked(top) & real, enable_gqa=True)

    the_lookup(check(program, inputs))


def attend_to(q, k, v):
    """`k` and `v` are [batch, queries, chosen, head_dim]."""
    p = (torch.einsum("bhid,bijd->bhij", q, k) / 4).softmax(-1)
    return torch.einsum("bhij,bijd->bhid", p, v)


def by_gather(x, top):
    return x.expand(-1, top.shape[2], -1, -1).gather(2, top[:, 0, ..., None].expand(-1, -1, -1, 16))


def by_flat_index(x, top):
    first = torch.arange(2, device=x.device)[:, None, None] * KEYS
    return x.flatten(0, 2)[top[:, 0] + first]


def after_a_window(x, top):
    window = x[:, 0].unfold(1, KEYS - QUERIES + 1, 1).mT
    return torch.cat([window, by_gather(2 * x, top)], 2)


def by_blocks(x, top):
    b = torch.arange(2, device=x.device)[:, None, None]
    return x[:, 0, :28].unflatten(1, (7, 4))[b, top[:, 0] % 7].flatten(2, 3)


@pytest.mark.parametrize("take", [by_gather, by_flat_index, after_a_window, by_blocks])
def test_a_gather(take):
    observed = check(lambda q, k, v, top, _: attend_to(q, take(k, top), take(v, top)), inputs)
    assert not the_lookup(observed).values_are_keys
    assert observed.calls("attention")[0].args[2][0].meta["val"].shape == (2, 3, QUERIES, 16)


@pytest.mark.parametrize(
    ("name", "keys", "dynamic"),
    [
        ("shared_kv_topk_gather", 134, False),
        ("shared_kv_topk_scatter", 134, False),
        pytest.param("shared_kv_topk_scatter", 134, True, marks=slow),
        ("shared_kv_all_compressed", 130, False),
    ],
)
def test_mla_keys_are_neither_joined_nor_copied(name, keys, dynamic):
    case = BY_NAME[name]
    observed = check(case.fn, lambda m: case.make_inputs(m.device, m.dtype), dynamic=dynamic)
    lookup = the_lookup(observed, 150, 37)
    assert (lookup.pools, lookup.values_are_keys) == (2, True)
    assert dynamic or lookup.keys.equals(keys)
    assert not {150 + 37, 270 + 2} & {size for shape in observed.shapes() for size in shape}
    assert not observed.stores(keys, 32)


def test_the_choice_of_a_lookup_narrows_no_range_that_the_user_gave():
    def program(q, k, picks):
        keep = q.new_zeros(len(q), len(k), dtype=torch.bool).scatter(-1, picks, True)
        return (q @ k.mT).masked_fill(~keep[:, None], -torch.inf).softmax(-1) @ k

    def ranged(m):
        q, picks = m.randn(9, 4, 16), torch.randint(50, (9, 8), generator=m.rng).to(m.device)
        for x in (q, picks):
            torch._dynamo.mark_dynamic(x, 0, min=2, max=2**20)
        return q, m.randn(50, 16), picks

    assert check(program, ranged, train=False).sites == 1

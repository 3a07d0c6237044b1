"""Latent and quantised KV caches are read as they are stored."""

import pytest
import torch

from compile_attn._ir.spec import STORED
from tests import quickly
from tests.harness import DEVICE, KERNEL_DTYPES, check
from tests.programs.case import INF, Maker, grid, logits

HALF = KERNEL_DTYPES[-1]
N, PAGE = (600, 24) if DEVICE == "cuda" else (160, 32)  # The interpreter is slow.
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def attend(q, k, v, lengths):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    s = logits(q, k)
    return s.masked_fill(grid(s)[1] >= lengths[:, None, None, None], -INF).softmax(-1) @ v


def stored(m, dtype, *shape):
    x = m.randn(*shape, std=40, mean=128 * (dtype == torch.uint8), grad=False, dtype=torch.float32)
    limits = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
    return x.clamp(limits.min, limits.max).to(dtype)


def scales(m, *shape, dtype=None):
    return m.randn(*shape, mean=1 / 32, std=1 / 256, grad=False, dtype=dtype)


def assert_read_in_place(observed, size):
    """No tensor as large as a cache is computed."""
    [spec] = observed.specs
    nodes = (x for x in observed.graphs[0].nodes if x.op == "call_function")
    made = [x.meta.get("val") for x in nodes if not getattr(x.target, "is_view", False)]
    assert spec.cache
    assert all(x.numel() < size for x in made if isinstance(x, torch.Tensor) and x._base is None)
    return spec


def times(x, scale, like):
    return x.to(like.dtype) * scale


def in_float32(x, scale, like):
    return (x.float() * scale.float()).to(like.dtype)


def with_zero_point(x, scale, like):
    return (x.to(like.dtype) - (scale * 4096).round()) * scale


def in_integers(x, scale, like):
    return (x.int() - (scale * 64).to(torch.int8)).to(like.dtype) * scale


# The stored type, the shape of the scales, and the program's formula.
QUANTISED = {
    "e4m3 by tensor": (E4M3, (), times),
    "e4m3 by token": (E4M3, (2, 2, N, 1), in_float32),
    "e5m2 by head": (E5M2, (2, 1, 1), times),
    "e5m2 divided": (E5M2, (2, 2, N, 1), lambda x, s, like: x.to(like.dtype) / (s * 1024)),
    "int8 by token": (torch.int8, (2, 2, N, 1), times),
    "int8 by channel": (torch.int8, (2, 1, 40), in_float32),
    "int8 by a number": (torch.int8, (), lambda x, _, like: x.to(like.dtype) * 0.03),
    "int8 promoted": (torch.int8, (2, 1, 2, N, 1), lambda x, s, _: x * s[:, 0]),
    "int8 less an integer": (torch.int8, (2, 2, N, 1), in_integers),
    "uint8 with a zero point": (torch.uint8, (2, 2, 1, 40), with_zero_point),
}


def quantised_step(name, queries=1):
    dtype, shape, formula = QUANTISED[name]

    def program(q, k, v, k_scale, v_scale, lengths):
        return attend(q, formula(k, k_scale, q), formula(v, v_scale, q), lengths)

    def inputs(m):
        cache = (stored(m, dtype, 2, 2, N, 40) for _ in "kv")
        q = m.randn(2, 4, queries, 40, grad=False)
        return q, *cache, scales(m, *shape), scales(m, *shape), m.ints([N, 70])

    return program, inputs


@pytest.mark.parametrize("name", QUANTISED)
def test_a_quantised_cache(name):
    observed = check(*quantised_step(name), backend="triton", dtype=HALF)
    assert_read_in_place(observed, 4 * N * 40)


@pytest.mark.parametrize("name", ["e4m3 by token", "uint8 with a zero point"])
def test_a_quantised_cache_on_the_tiled_lowering(name):
    assert_read_in_place(check(*quantised_step(name, queries=3)), 4 * N * 40)


def test_a_cache_whose_unfilled_slots_the_program_clears():
    def program(q, k, v, scale, lengths):
        is_filled = (torch.arange(50, device=q.device) < lengths[:, None])[:, None, :, None]
        k = torch.addcmul(-scale, k.to(q.dtype).nan_to_num(), scale).clamp(-2, 2)
        return attend(q, k, torch.where(is_filled, v.to(q.dtype) * scale, 0), lengths)

    def inputs(m):
        k, v = (stored(m, E4M3, 2, 2, 50, 16) for _ in "kv")
        for x in (k, v):
            x.view(torch.uint8)[1, :, 9:] = 255  # NaN
        return m.randn(2, 4, 1, 16, grad=False), k, v, scales(m, 2, 1, 1), m.ints([50, 9])

    assert_read_in_place(check(program, inputs, backend="triton", dtype=HALF), 4 * 50 * 16)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, E4M3, E5M2], ids=str)
@pytest.mark.parametrize("wide", KERNEL_DTYPES[1:] if DEVICE == "cuda" else [HALF], ids=str)
def test_every_byte_gives_the_programs_own_value(dtype, wide):
    """Each query sees one key, so its result is that value. The cache is at an odd address."""

    def program(q, k, v, scale):
        s = logits(q, k.to(q.dtype))
        return s.masked_fill(grid(s)[1] != 1, -INF).softmax(-1) @ (v.to(q.dtype) * scale)

    q, k = torch.ones(2, 1, 1, 16, device=DEVICE), torch.zeros(2, 1, 2, 16, device=DEVICE)
    scale = torch.tensor([0.37, -1.0], dtype=wide, device=DEVICE).view(2, 1, 1, 1)
    for offset in (0, 1):
        v = torch.zeros(2, 1, 2, 256 + offset, dtype=torch.uint8, device=DEVICE)[..., offset:]
        v[:, :, 1] = torch.arange(256, device=DEVICE)
        inputs = (q.to(wide), k.to(dtype), v.view(dtype), scale)
        with quickly.observe("triton") as observed:
            got = torch.compile(program)(*inputs)
        assert observed.specs[0].cache
        want = inputs[2][:, :, 1:].to(wide) * scale
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def test_a_step_that_appends_to_its_cache_at_sizes_that_change():
    def program(q, cache, new, lengths, scale):
        cache[:, torch.arange(len(q)), :, lengths - 1] = new
        return attend(q, *(cache.to(q.dtype) * scale), lengths)

    m = Maker(DEVICE, torch.float32)
    with quickly.observe() as observed:
        for keys, scale in ((50, 0.02), (70, 0.03)):
            q, cache = m.randn(3, 4, 1, 16, grad=False), stored(m, torch.int8, 2, 3, 2, keys, 16)
            rest = (stored(m, torch.int8, 3, 2, 2, 16), m.ints([keys, 9, 1]), scale)
            want = program(q, cache.clone(), *rest)
            torch.testing.assert_close(torch.compile(program, dynamic=True)(q, cache, *rest), want)
    assert [bool(spec.cache) for spec in observed.specs] == [True]


def test_the_choice_of_a_copy_narrows_no_range_that_the_user_gave():
    def program(q, k):
        k = k.to(q.dtype) * 0.03
        return (q @ k.mT).softmax(-1) @ k

    m = Maker(DEVICE, torch.float32)
    q, k = m.randn(3, 16, grad=False), stored(m, torch.int8, 50, 16)
    for most, is_in_place in ((8, True), (4096, False)):
        torch._dynamo.mark_dynamic(q := q.clone(), 0, min=2, max=most)
        with quickly.observe() as observed:
            torch.testing.assert_close(torch.compile(program)(q, k), program(q, k))
        assert [bool(spec.cache) for spec in observed.specs] == [is_in_place]


def test_a_cache_that_changes_after_its_conversion_is_not_read_again():
    def program(q, k, v, lengths):
        keys, values = k.to(q.dtype) * 0.03, v.to(q.dtype) * 0.03
        k.zero_()
        return attend(q, keys, values, lengths)

    def inputs(m):
        cache = (stored(m, torch.int8, 2, 2, 50, 16) for _ in "kv")
        return m.randn(2, 4, 1, 16, grad=False), *cache, m.ints([50, 9])

    [spec] = quickly.check(program, inputs).specs
    assert spec.cache.key is STORED and spec.cache.value is not STORED


def by_page(x, table):
    return x[table].flatten(1, 2).transpose(1, 2)


PAGED = {
    "gathered, then scaled": lambda x, s, t, q: by_page(x, t).to(q.dtype) * by_page(s, t),
    "scaled, then gathered": lambda x, s, t, q: by_page(x.to(q.dtype) * s, t),
}


@pytest.mark.parametrize(("name", "queries"), list(zip(PAGED, (1, 70), strict=True)))
def test_quantised_pages(name, queries):
    def program(q, k, v, k_scale, v_scale, table, lengths):
        k, v = PAGED[name](k, k_scale, table, q), PAGED[name](v, v_scale, table, q)
        return attend(q, k, v, lengths)

    def inputs(m):
        pages = (stored(m, dtype, 30, PAGE, 2, 32) for dtype in (E4M3, torch.int8))
        table = torch.randperm(60, generator=m.rng)[: 2 * N // PAGE].view(2, -1) - 30
        rest = (*(scales(m, 30, PAGE, 2, 1) for _ in "kv"), table.to(m.device), m.ints([N, 70]))
        return m.randn(2, 2, queries, 32, grad=False), *pages, *rest

    observed = check(program, inputs, backend="triton", dtype=HALF)
    assert assert_read_in_place(observed, 4 * N * 32).lookup


def test_pages_of_bytes_that_are_viewed_as_float8_once_gathered():
    def program(q, k, v, table, lengths):
        k, v = (by_page(x, table).view(E4M3).to(q.dtype) * 0.03 for x in (k, v))
        return attend(q, k, v, lengths)

    def inputs(m):
        pages = (stored(m, E4M3, 9, 16, 2, 16).view(torch.uint8) for _ in "kv")
        table = m.ints([[4, 1, 7], [2, 8, 0]])
        return m.randn(2, 4, 1, 16, grad=False), *pages, table, m.ints([48, 9])

    [spec] = quickly.check(program, inputs).specs
    assert spec.cache and spec.lookup


def in_groups(x, scale, like):
    return (x.to(like.dtype).unflatten(-1, (2, -1)) * scale[..., None]).flatten(-2)


@pytest.mark.parametrize(
    ("queries", "groups", "grad"), [(1, 2, False), (200, 1, False), (1, 1, True)]
)
def test_the_copy_stays_for_scales_by_group_for_prefill_and_for_training(queries, groups, grad):
    def program(q, k, v, scale, lengths):
        return attend(q, in_groups(k, scale, q), in_groups(v, scale, q), lengths)

    def inputs(m):
        cache = (stored(m, torch.int8, 2, 2, 90, 32) for _ in "kv")
        q = m.randn(2, 4, queries, 32, grad=grad)
        return q, *cache, scales(m, 2, 2, 90, groups), m.ints([90, 7])

    assert [spec.cache for spec in quickly.check(program, inputs).specs] == [None]


def weigh(s, values, lengths):
    s = (s * 0.1).masked_fill(grid(s)[1] >= lengths[:, None, None, None], -INF)
    return torch.einsum("bsht,btc->bshc", s.softmax(-1), values)


def dot(q, keys):
    return torch.einsum("bshc,btc->bsht", q, keys)


def summed(q, q_rope, cache, rope, lengths):
    return weigh(dot(q_rope, rope) + dot(q, cache), cache, lengths)


def joined(q, q_rope, cache, rope, lengths):
    return weigh(dot(torch.cat([q, q_rope], -1), torch.cat([cache, rope], -1)), cache, lengths)


def sliced(q, q_rope, both, lengths):
    return weigh(dot(torch.cat([q, q_rope], -1), both), both[..., : q.shape[-1]], lengths)


def paged(program):
    def on_pages(q, q_rope, *rest):
        *caches, lengths = rest
        table = (torch.arange(2 * N // PAGE, device=q.device) * 7 % (2 * N // PAGE)).view(2, -1)
        pages = (x.flatten(0, 1).unflatten(0, (-1, PAGE))[table].flatten(1, 2) for x in caches)
        return program(q, q_rope, *pages, lengths)

    return on_pages


def in_float8(q, q_rope, cache, rope, lengths):
    return summed(q, q_rope, cache.to(q.dtype) * 0.5, rope, lengths)


def latent_inputs(m, program, queries, heads, dims):
    q = (m.randn(2, queries, heads, d, grad=False, std=0.5) for d in dims)
    caches = [m.randn(2, N, d, grad=False) for d in dims]
    if "sliced" in program:
        caches = [torch.cat(caches, -1)]
    if "float8" in program:
        caches[0] = caches[0].to(E4M3)
    return *q, *caches, m.ints([N, 70])


LATENT = {
    "summed": summed,
    "joined": joined,
    "sliced": sliced,
    "summed on pages": paged(summed),
    "sliced on pages": paged(sliced),
    "in float8": in_float8,
}
SIZES = [
    (1, 3, (48, 8)),
    *[(2, 16, (512, 64)), (1, 64, (512, 64)), (40, 128, (512, 64))] * (DEVICE == "cuda"),
]


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("name", LATENT)
def test_a_latent_cache(name, size):
    def inputs(m):
        return latent_inputs(m, name, *size)

    observed = check(LATENT[name], inputs, backend="triton", dtype=HALF)
    [spec] = observed.specs
    is_step = size[0] < 10  # Else so many rows share the keys that a copy of the pages is faster.
    assert spec.cache.is_latent and bool(spec.lookup) == ("pages" in name and is_step)
    if size == SIZES[0]:  # The others' queries are larger than that.
        assert_read_in_place(observed, 2 * N * 8)


def test_a_latent_cache_on_the_tiled_lowering():
    observed = check(paged(summed), lambda m: latent_inputs(m, "", 2, 3, (48, 8)))
    assert observed.specs[0].cache.is_latent


@pytest.mark.parametrize("value_scale", [0.5, 0.25])
def test_a_cache_that_is_converted_twice_is_latent_if_both_agree(value_scale):
    def program(q, q_rope, cache, rope, lengths):
        s = dot(q, cache.to(q.dtype) * 0.5) + dot(q_rope, rope)
        return weigh(s, cache.to(q.dtype) * value_scale, lengths)

    [spec] = quickly.check(program, lambda m: latent_inputs(m, "float8", 1, 3, (48, 8))).specs
    assert bool(spec.cache and spec.cache.is_latent) == (value_scale == 0.5)


def test_a_latent_cache_that_the_program_upcasts():
    def program(q, q_rope, both, lengths):
        queries, both = torch.cat([q, q_rope], -1).float(), both.float()
        return weigh(dot(queries, both), both[..., :48], lengths).to(q.dtype)

    observed = check(program, lambda m: latent_inputs(m, "sliced", 1, 3, (48, 8)), dtype=HALF)
    assert assert_read_in_place(observed, 2 * N * 8).cache.is_latent


@pytest.mark.parametrize("values", [lambda x: x[..., 8:], lambda x: x.flip(1)[..., :48]])
def test_values_from_elsewhere_in_the_cache_are_not_latent(values):
    def program(q, q_rope, both, lengths):
        return weigh(dot(torch.cat([q, q_rope], -1), both), values(both), lengths)

    observed = quickly.check(program, lambda m: latent_inputs(m, "sliced", 1, 3, (48, 8)))
    assert [spec.cache for spec in observed.specs] == [None]


def test_a_zero_point_does_not_overflow_past_the_last_key():
    def step(q, k, v):
        k, v = (x.to(q.dtype) - 128 for x in (k, v))
        return logits(q, k / 8).softmax(-1) @ (v * 600)

    def inputs(m):
        k, v = (stored(m, torch.uint8, 1, 1, 40, 16).clamp(120, 136) for _ in range(2))
        return m.randn(1, 1, 1, 16, grad=False), k, v

    [spec] = check(step, inputs, backend="triton", dtype=torch.float16, train=False).specs
    assert spec.cache

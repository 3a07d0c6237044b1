"""Inductor's own SDPA rewrite takes the sites that we leave, wherever the result stays eager's."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import clear_caches, fresh_cache

import compile_attn
from compile_attn import lowerings
from tests.harness import DEVICE, check, compare, observe
from tests.programs.case import INF, Maker

DTYPE = torch.float32 if DEVICE == "cpu" else torch.float16  # CUDA's patterns want TF32 otherwise.
LOWEST = torch.finfo(DTYPE).min
N = 16  # Of queries, keys and features, so that a wrong axis raises no error.


@pytest.fixture
def we_fuse_nothing(monkeypatch):
    monkeypatch.setattr(lowerings, "serves", lambda *_: False)


def kernels(observed):
    nodes = (node for graph in observed.graphs for node in graph.nodes)
    return sum("_scaled_dot_product" in str(node.target) for node in nodes)


def stock_kernels(program, inputs, train, dtype=DTYPE, **options):
    compile_attn.disable()
    with observe() as observed, torch.set_grad_enabled(train):
        torch.compile(program, **options)(*inputs(Maker(DEVICE, dtype)))
    return kernels(observed)


def assert_right_and_rewritten(program, inputs, train, dtype=DTYPE, **options):
    ours = kernels(check(program, inputs, dtype=dtype, train=train, **options))
    if train and DEVICE != "cpu" and program in (added, added_with_heads_last) and not ours:
        return  # There a mask that may be `finfo.min` keeps the site as written.
    if ours != 1 or DEVICE != "cpu":  # Some patterns are off on CUDA, or narrower from torch 2.16.
        assert ours == stock_kernels(program, inputs, train, dtype, dynamic=options.get("dynamic"))


def qkv(m):
    return m.qkv(N, b=2, h=2, d=N)


def cubes(m):
    return m.many(3, 2, N, N, N)


def heads_first(*tensors):
    return (x.permute(0, 2, 1, 3) for x in tensors)


def textbook(q, k, v):
    return (q @ k.transpose(-2, -1)).div(3.0).softmax(-1) @ v


def added(q, k, v, mask):
    return (q @ k.mT / 3.0 + mask).softmax(-1) @ v


def added_with_heads_last(q, k, v, mask):
    return added(*heads_first(q, k, v), mask)


def padded(q, k, v, mask, fill=-INF, hides=0, shape=(2, 1, 1, N)):
    q, k, v = heads_first(q, k, v)
    scores = q @ k.mT / 3.0
    masked = (mask == hides).view(shape).expand_as(scores)
    return scores.masked_fill(masked, scores.new_full([], fill)).softmax(-1) @ v


def filled_and_added(q, k, v, keep, mask, fill=LOWEST):
    scores = q @ k.mT / q.new_full([], 3.0)
    return (torch.where(keep, scores, q.new_full([], fill)) + mask).softmax(-1) @ v


def returning_keys(q, k, v, mask):
    q, k, v = heads_first(q, k, v)
    return (q @ k.mT + mask.float()).type_as(q).float().softmax(-1).type_as(q) @ v, k, v


def with_mask(fill, operands=qkv):
    return lambda m: (*operands(m), m.additive(m.keep(2, 1, N, N, empty=(0, 5)), fill))


def with_padding(m, lengths=(9, 0)):
    """The mask is 0 for padding, and else 1 or 2."""
    return *cubes(m), (m.first(lengths, N) * m.ints([1, 2] * (N // 2))).to(m.dtype)


def with_nan_in_keys(m):
    q, k, v, mask = with_padding(m, (9, 12))
    return q, k.detach().index_fill(1, m.ints([10]), torch.nan), v, mask


def with_left_padding(m, fill=LOWEST):
    keep = torch.ones(N, N, dtype=torch.bool, device=DEVICE).tril()[None, None]
    return *qkv(m), keep, m.additive(~m.first([0, 5], N), fill)[:, None, None]


REWRITTEN = {
    "divided": (textbook, qkv),
    "multiplied": (lambda q, k, v: (q @ k.mT * 0.3).softmax(-1) @ v, qkv),
    "heads_last": (lambda *x: textbook(*heads_first(*x)), cubes),
    "bias": (added, lambda m: (*qkv(m), m.randn(N, N, grad=False))),
    "boolean_bias": (added, lambda m: (*qkv(m), m.keep(N, N))),
    "rows_of_minus_inf": (added, with_mask(-INF)),
    "rows_of_finfo_min": (added, with_mask(LOWEST)),
    "rows_of_finfo_min_heads_last": (added_with_heads_last, with_mask(LOWEST, cubes)),
}
REWRITTEN_IN_INFERENCE = {
    "bmm": (lambda q, k, v: q.bmm(k.mT).softmax(-1).bmm(v), lambda m: m.many(3, 2, N, N)),
    "keys_returned_too": (returning_keys, with_mask(LOWEST, cubes)),
    "padding": (padded, with_padding),
    "padding_filled_finitely": (partial(padded, fill=-1e4), with_padding),
    "padding_marked_by_one": (partial(padded, hides=1), with_padding),
    "nan_in_padding": (padded, with_nan_in_keys),
    "left_padding": (filled_and_added, with_left_padding),
}


def coarse_weights(q, k, v):
    q, k, v = heads_first(q, k, v)
    return (q @ k.mT / 3.0).softmax(-1).half() @ v.half()


HELD_BACK = {
    "softmax_over_queries": (lambda q, k, v: (q @ k.mT / 3.0).softmax(-2) @ v, qkv),
    "softmax_over_heads": (lambda q, k, v: (q @ k.mT / 3.0).softmax(1) @ v, qkv),
    "keys_in_one_permute": (
        lambda q, k, v: (q @ k.permute(0, 2, 3, 1) / 3.0).softmax(-1) @ v,
        lambda m: (m.randn(1, N, N, N), m.randn(1, N, N, N), m.randn(1, N, N, N)),
    ),
    "features_first": (lambda *x: textbook(*(y.permute(0, 3, 1, 2) for y in x)), cubes),
    "tensor_scale": (
        lambda q, k, v, t, mask: (q @ k.mT / t + mask).softmax(-1) @ v,
        lambda m: (*qkv(m), m.randn(2, 1, 1, mean=5, grad=False), m.randn(N, N, grad=False)),
    ),
    "negative_scale": (lambda q, k, v: (q @ k.mT * -8.0).softmax(-1) @ v, qkv),
    "fill_of_zero": (partial(padded, fill=0.0), with_padding),
    "padding_of_queries": (partial(padded, fill=-1e4, shape=(2, 1, N, 1)), with_padding),
    "mild_fill_and_bias": (
        partial(filled_and_added, fill=-1024.0),
        partial(with_left_padding, fill=-1024.0),
    ),
}


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("name", REWRITTEN)
def test_rewritten(name, train, we_fuse_nothing):
    assert_right_and_rewritten(*REWRITTEN[name], train)


@pytest.mark.parametrize("name", REWRITTEN_IN_INFERENCE)
def test_rewritten_in_inference(name, we_fuse_nothing):
    assert_right_and_rewritten(*REWRITTEN_IN_INFERENCE[name], train=False)


@pytest.mark.parametrize("name", HELD_BACK)
def test_held_back(name, we_fuse_nothing):
    assert kernels(check(*HELD_BACK[name], dtype=DTYPE, train=False)) == 0


def test_a_safe_softmax_keeps_its_rows_of_zeros(we_fuse_nothing):
    def program(q, k, v, mask):
        q, k, v = heads_first(q, k, v)
        q, k = (torch.ops.aten.mul.Scalar(x, 0.5) for x in (q, k.mT))
        return torch.ops.aten._safe_softmax(q @ k + mask, -1) @ v

    inputs = with_mask(-INF, cubes)  # Older releases have no pattern for this.
    assert kernels(check(program, inputs, dtype=DTYPE)) == stock_kernels(program, inputs, True)


def test_held_back_in_training(we_fuse_nothing):
    assert kernels(check(*HELD_BACK["softmax_over_queries"], dtype=DTYPE)) == 0


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU's kernels are faster at any length")
@pytest.mark.parametrize(("keys", "is_returned"), [(16, True), (16, False), (48, True)])
def test_a_short_site_that_would_need_a_copy_trains_as_written(keys, is_returned, we_fuse_nothing):
    def program(*qkv):
        return textbook(*qkv) if is_returned else textbook(*qkv).tanh()

    assert kernels(check(program, lambda m: m.qkv(keys, d=64))) == (keys > 32 or not is_returned)


def test_a_cast_to_a_narrower_type_stays(we_fuse_nothing):
    assert kernels(check(coarse_weights, cubes, train=False)) == 0


@pytest.mark.parametrize("train", [False, True])
def test_16_bits(train, we_fuse_nothing):
    inputs = with_mask(torch.finfo(torch.bfloat16).min)
    assert_right_and_rewritten(added, inputs, train, torch.bfloat16)


@pytest.mark.parametrize("name", ["heads_last", "rows_of_finfo_min_heads_last"])
def test_dynamic_sizes(name, we_fuse_nothing):
    assert_right_and_rewritten(*REWRITTEN[name], train=False, dynamic=True)


def test_inductor_builds_a_corrected_call(we_fuse_nothing):
    assert_right_and_rewritten(*REWRITTEN["rows_of_finfo_min"], train=True, codegen=True)


@pytest.mark.parametrize("fill", [-INF, LOWEST])
def test_the_correction_in_training_costs_no_wider_kernel(fill, we_fuse_nothing):
    def program(q, k, v, keep):
        mask = torch.where(keep, 0.0, fill).to(q.dtype)
        return added(q, k, v, mask.masked_fill(torch.arange(N, device=q.device) < 2, -INF))

    observed = check(program, lambda m: (*qkv(m), m.keep(N, N, empty=(3,))), dtype=DTYPE)
    assert kernels(observed) == (DEVICE == "cpu" or fill == -INF)
    assert max(shape[-1] for shape in observed.shapes() if len(shape) == 4) == N


@pytest.mark.parametrize("gain", [2.0, 1.0], ids=["usual", "not_rescaled"])
def test_dropout_keeps_its_mean(gain, we_fuse_nothing):
    def program(q, k, v):
        weights = (q @ k.mT / 3.0).softmax(-1)
        if gain == 2:
            return F.dropout(weights, 0.5) @ v
        return ((torch.rand(weights.shape, device=q.device) > 0.5) * weights * gain) @ v

    q, k, v = Maker(DEVICE, DTYPE).qkv(128)
    compile_attn.enable()
    with observe():
        out = torch.compile(program)(q, k, torch.ones_like(v).requires_grad_())
    assert out.float().mean().item() == pytest.approx(gain / 2, rel=0.05)


def in_cond(q, k, v):
    return torch.cond(q[0, 0, 0, 0] > -100, textbook, lambda *x: textbook(*x).sin(), (q, k, v))


def beside_grad(q, k, v):
    return torch.func.grad(lambda q, t: (q * t).sin().sum())(q, textbook(q, k, v))


region = torch.compiler.nested_compile_region(textbook)


def in_regions(q, k, v):
    return region(q, k, v) + region(k, v, q)


def in_chained_regions(q, k, v):
    return region(region(q, k, v), k, v)


def kernels_run(program, train=False):
    """Forward calls of PyTorch's kernels, in a run that also checks the results."""
    compare(program, qkv, nullcontext(), dtype=DTYPE, train=train)
    with torch.profiler.profile() as profile, torch.set_grad_enabled(train):
        torch.compile(program, fullgraph=True)(*qkv(Maker(DEVICE, DTYPE)))
    names = [x.name for x in profile.events()]
    assert "compile_attn::attention" not in names
    return sum(name.startswith("aten::_scaled_dot_product") for name in names)


@pytest.mark.parametrize(
    ("program", "train", "calls"),
    [
        (in_cond, False, 1),
        (in_cond, True, 1),
        (beside_grad, False, 1),
        (in_regions, False, 2),
        (in_regions, True, 2),
        (in_chained_regions, True, 2),
    ],
)
def test_where_we_fuse_nothing(program, train, calls, we_fuse_nothing):
    compile_attn.enable()
    assert kernels_run(program, train) == calls


def test_an_excluded_site_stays_as_written_with_warm_caches(we_fuse_nothing):
    compile_attn.enable()
    calls = []
    with fresh_cache():
        for context in (nullcontext, compile_attn.exclude):
            torch.compiler.reset()
            clear_caches()
            with context():
                calls.append(kernels_run(textbook))
    assert calls == [1, 0]


def test_stock_is_as_it_was_after_disable(we_fuse_nothing):
    assert kernels(check(*HELD_BACK["negative_scale"], dtype=DTYPE, train=False)) == 0
    assert stock_kernels(*HELD_BACK["negative_scale"], train=False) == 1

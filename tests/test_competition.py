"""Under "auto", a site is fused only where the cost model or its memory asks for that."""

import dataclasses
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import compile_attn
from compile_attn import lowerings
from compile_attn._integration import competition, fuse
from compile_attn._ir.call import Call
from compile_attn.lowerings import costs
from compile_attn.lowerings import triton as gpu
from compile_attn.patterns.refusal import Reason
from tests.harness import DEVICE, check, observe
from tests.lowerings.offline import CARDS, target_for
from tests.programs.case import Maker, causal, logits

pytestmark = [
    pytest.mark.competes,
    pytest.mark.skipif(DEVICE != "cpu", reason="the harness puts its inputs on the GPU"),
]


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)


def masked(q, k, v):
    return causal(logits(q, k)).softmax(-1) @ v


def operands(batch, heads, length, head_dim=64, keys=None, **options):
    return [
        torch.empty(batch, heads, n, head_dim, **options) for n in (length, *[keys or length] * 2)
    ]


def outcomes_of(program, *inputs, backend="auto"):
    """The graph is rewritten, and never run."""
    found = []

    def rewrite(graph, _):
        found.extend(fuse.fuse_attention(graph, backend, fuse.Selection.BEST))
        return lambda *_: [None] * len(graph.graph.output_node().args[0])

    torch.compiler.reset()
    torch.compile(program, backend=rewrite, dynamic=False, fullgraph=True)(*inputs)
    return found


def fused(outcomes):
    assert all(x.call or x.refusal.reason is Reason.FASTER_AS_WRITTEN for x in outcomes)
    return [x.call is not None for x in outcomes]


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(("length", "is_fused"), [(16, False), (128, False), (2048, True)])
def test_only_long_sites_are_fused_on_a_cpu(length, is_fused, requires_grad):
    inputs = operands(2, 2, length, requires_grad=requires_grad)
    assert fused(outcomes_of(masked, *inputs)) == [is_fused]


@pytest.mark.parametrize(
    ("score", "has_heads", "is_fused"),
    [
        (lambda s, keep: s / 8, True, False),
        (lambda s, keep: s / 8 + torch.where(keep, 0.0, -1e30), True, False),
        (lambda s, keep: s * 0.125 + torch.where(keep, 0.0, -1e30), True, True),
        (lambda s, keep: s / 8, False, True),
    ],
    ids=["plain", "added", "multiplied and added", "no heads"],
)
def test_a_site_stays_on_a_cpu_if_inductor_will_turn_it_into_sdpa(score, has_heads, is_fused):
    def program(q, k, v, keep):
        return score(q @ k.mT, keep).softmax(-1) @ v

    qkv = [x if has_heads else x.flatten(0, 1) for x in operands(2, 8, 1024)]
    assert fused(outcomes_of(program, *qkv, torch.empty(2, 1, 1, 1024).bool())) == [is_fused]


def test_a_named_back_end_fuses_a_short_site():
    assert fused(outcomes_of(masked, *operands(2, 2, 16), backend="tiled")) == [True]


@pytest.mark.parametrize("scale", [8, 8.0])
@pytest.mark.parametrize("train", [False, True])
def test_a_site_that_stays_keeps_its_result_and_does_not_trip_strict(scale, train):
    """Stock Inductor itself fails on an integer scale in training."""

    def program(q, k, v):
        return masked((q @ k.mT / scale).softmax(-1) @ v, k, v)

    with mock.patch.object(compile_attn, "enable", lambda x, on=compile_attn.enable: on(x, True)):
        assert not check(program, backend="auto", train=train).sites


def test_large_weights_are_fused_even_where_that_is_slower():
    def capped(q, k, v):
        return logits(q, k).tanh().softmax(-1) @ v

    with mock.patch.object(competition, "_LEAST_GAIN", math.inf):
        found = [fused(outcomes_of(capped, *operands(1, 8, n))) for n in (1024, 4096)]
    assert found == [[False], [True]]


def test_large_copies_of_keys_are_spared_even_where_that_is_slower():
    def picking(q, k, picks):
        own = k[0, 0][picks]
        return (q[0].transpose(0, 1) @ own.mT).softmax(-1) @ own

    def inputs(length):
        return *operands(1, 2, length)[:2], torch.zeros(length, 256, dtype=torch.long)

    with mock.patch.object(competition, "_LEAST_GAIN", math.inf):
        assert [fused(outcomes_of(picking, *inputs(n))) for n in (512, 4096)] == [[False], [True]]


def test_sdpa_with_a_mask_of_keys_stays_at_any_length():
    keep = torch.ones(1, 1, 1, 2**15, dtype=torch.bool)
    inputs = (*operands(1, 2, 2**15, requires_grad=True), keep)
    assert fused(outcomes_of(lambda *x: F.scaled_dot_product_attention(*x), *inputs)) == [False]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("is_learned", [False, True])
def test_sdpa_is_priced_on_the_kernel_that_takes_its_bias(is_learned, autocast):
    """On a CPU, a bias that gets a gradient makes SDPA store the weights."""

    def program(q, k, v, bias):
        with torch.autocast("cpu", enabled=autocast):
            return F.scaled_dot_product_attention(q, k, v, bias[None])

    bias = torch.empty(4, 1024, 1024, requires_grad=is_learned)
    inputs = (*operands(32, 4, 1024, requires_grad=True), bias)
    assert fused(outcomes_of(program, *inputs)) == [is_learned]


def test_a_short_first_batch_does_not_make_memory_quadratic(monkeypatch):
    monkeypatch.setattr(competition, "SMALL_BYTES", 2**18)
    compile_attn.enable()
    sites = []
    with observe() as observed:
        compiled = torch.compile(masked, dynamic=True)
        for length in (17, 40, 90, 300, 20, 500):
            inputs = Maker("cpu", torch.float32).qkv(length, b=2, h=3, grad=False)
            torch.testing.assert_close(compiled(*inputs), masked(*inputs), atol=1e-4, rtol=1e-4)
            sites.append((len(observed.graphs), observed.sites))
    assert sites == [(1, 0)] * 3 + [(2, 1)] * 3


def test_a_range_from_mark_dynamic_is_never_narrowed():
    compile_attn.enable()
    inputs = Maker("cpu", torch.float32).qkv(17, b=2, h=3, grad=False)
    for x in inputs:
        torch._dynamo.mark_dynamic(x, 2, min=4, max=2**16)
    with observe() as observed:
        torch.compile(masked)(*inputs)
    assert observed.sites == 1


def test_work_that_layers_share_counts_once():
    def residual_scores(x):
        scores = 0
        for _ in range(6):
            scores = x @ x.mT / 64 + scores
            x = scores.softmax(-1) @ x
        return x

    gains = [x.estimate.gain for x in outcomes_of(residual_scores, operands(1, 4, 256)[0])]
    assert gains[-1] < gains[0] / 2


def test_sites_of_one_softmax_stay_together_and_a_later_site_is_still_fused():
    def program(q, k, v, long):
        weights = logits(q, k).softmax(-1)
        return weights @ v + weights @ k, masked(long, long, long)

    inputs = (*operands(1, 2, 16), operands(1, 2, 2048)[0])
    assert fused(outcomes_of(program, *inputs)) == [False, False, True]


def test_explain_counts_such_sites_apart_and_gives_their_gain():
    def program(q, k, v):
        return F.scaled_dot_product_attention(masked(q, k, v), k, v)

    report = compile_attn.explain(program)(*Maker("cpu", torch.float32).qkv(16))
    written, library = report.sites
    assert written.faster_as_written and written.gain < 1 and written.features == "causal"
    assert not any(x.fused or x.missed for x in (written, library))
    assert " ".join(str(report).split()).startswith(
        "1 attention site could be fused but left to PyTorch (faster here),"
        " 1 more on PyTorch's own fused kernel, no graph breaks"
    )
    assert compile_attn.Report.from_json(report.to_json()) == report


def on_a_card(program, *inputs, sdpa_kernel=None):
    """The kernel and the gain for a site, as if its tensors were on an H200."""
    found, target = [], target_for(CARDS["sm_90"])

    def estimate(original, added):
        original, [call], copied, _ = competition.Contest.of(original, added)
        moved = [dataclasses.replace(x, device=torch.device("cuda")) for x in call.listed()]
        calls = [Call.unpack(call.spec, moved, call.sizes)]
        contest = competition.Contest(original._replace(sdpa_kernel=sdpa_kernel), calls, copied)
        works = (contest.original_work(), *contest.fused_work())
        theirs, ours = (costs.seconds(original.has_backward, x) for x in works)
        found.append((works[1].kernel, theirs / ours))

    with (
        mock.patch.object(competition, "estimate", estimate),
        mock.patch.object(lowerings, "rivals_sdpa", lambda _: True),
        mock.patch.object(gpu, "target_of", lambda _: target),
        mock.patch.object(gpu.targets, "target_of", lambda _: target),
    ):
        outcomes_of(program, *inputs)
    [result] = found
    return result


def test_on_a_card_long_masked_sites_gain():
    kernel, gain = on_a_card(masked, *operands(2, 16, 4096, dtype=torch.bfloat16))
    assert kernel == "hopper" and gain > 4


def test_on_a_card_plain_sdpa_is_taken_from_the_slower_kernels_only():
    inputs = operands(2, 16, 4096, 128, dtype=torch.bfloat16, requires_grad=True)
    gains = {
        name: on_a_card(lambda *x: F.scaled_dot_product_attention(*x), *inputs, sdpa_kernel=name)[1]
        for name in ("cudnn", "flash")
    }
    assert gains["cudnn"] < 1.3 < gains["flash"]


def test_on_a_card_a_site_that_no_kernel_takes_loses():
    kernel, gain = on_a_card(masked, *operands(2, 8, 512, dtype=torch.float64))
    assert kernel == "tiled_gpu" and gain < 0.5


def test_on_a_card_copying_a_cache_to_join_it_loses():
    def latent(q, k, places):
        return (q @ k.mT + q[..., :64] @ places.mT).softmax(-1) @ k

    q, k, _ = operands(64, 1, 128, 512, keys=8192, dtype=torch.bfloat16)
    assert on_a_card(latent, q, k, torch.empty_like(k[..., :64]))[1] < 0.8


@pytest.mark.parametrize("is_causal", [False, True])
def test_the_triton_back_end_takes_plain_sdpa(is_causal):
    def program(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True)

    assert check(program, lambda m: m.qkv(20, h=4, hk=2), backend="triton").sites == 1


def test_plain_sdpa_that_cannot_be_fused_is_no_miss():
    def program(q, k, v):
        return F.scaled_dot_product_attention(q, k, v)

    [outcome] = outcomes_of(program, *operands(1, 2, 16, 2048), backend="triton")
    assert outcome.call is None and outcome.refusal is None


def is_fused_on_a_card(program, *inputs):
    target, like = target_for(CARDS["sm_90"]), competition.Shaped.like
    with (
        mock.patch.object(
            competition.Shaped,
            "like",
            lambda x: dataclasses.replace(like(x), device=torch.device("cuda")),
        ),
        mock.patch.object(lowerings, "rivals_sdpa", lambda _: True),
        mock.patch.object(lowerings, "preferred", lambda *_: lowerings.LOWERINGS[0]),
        mock.patch.object(gpu, "target_of", lambda _: target),
        mock.patch.object(gpu.targets, "target_of", lambda _: target),
    ):
        [outcome] = outcomes_of(program, *inputs)
    assert outcome.refusal is None or outcome.refusal.reason is Reason.FASTER_AS_WRITTEN
    return outcome.call is not None


def takes_flex_on_a_card(mask_mod, length=4096, dtype=torch.bfloat16, **options):
    mask = create_block_mask(mask_mod, None, None, length, length, "cpu", **options)
    inputs = operands(4, 16, length, 128, dtype=dtype)
    return is_fused_on_a_card(lambda *x: flex_attention(*x, None, mask), *inputs)


@pytest.mark.parametrize("heads", [16, 128])
def test_on_a_card_a_step_on_a_latent_cache_is_fused(heads):
    def program(q, q_place, cache, places):
        s = torch.einsum("bshc,btc->bsht", q, cache) + torch.einsum(
            "bshr,btr->bsht", q_place, places
        )
        weights = (s * 0.04).softmax(-1, dtype=torch.float32).type_as(q)
        return torch.einsum("bsht,btc->bshc", weights, cache)

    shapes = [(64, 1, heads, 512), (64, 1, heads, 64), (64, 8192, 512), (64, 8192, 64)]
    assert is_fused_on_a_card(program, *(torch.empty(x, dtype=torch.bfloat16) for x in shapes))


def test_on_a_card_flex_attention_is_taken_where_the_gain_is_sure():
    ids = torch.arange(4096) // 700
    assert takes_flex_on_a_card(lambda b, h, i, j: j <= i)
    assert not takes_flex_on_a_card(lambda b, h, i, j: j <= i, 128)
    assert not takes_flex_on_a_card(lambda b, h, i, j: j <= i, dtype=torch.float32)
    assert not takes_flex_on_a_card(lambda b, h, i, j: j <= i, BLOCK_SIZE=64)
    assert not takes_flex_on_a_card(lambda b, h, i, j: ids[i] == ids[j])

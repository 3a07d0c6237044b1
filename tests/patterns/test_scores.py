"""Scores from distances and cosines, and the rarer functions of a score."""

import pytest
import torch
import torch.nn.functional as F

import compile_attn
from tests.harness import DEVICE, check, on_both_lowerings
from tests.programs.case import Maker, causal, logits

QUERIES, KEYS = 27, 34


def inputs(m):
    return *m.qkv(QUERIES, KEYS, b=1, h=2, d=8), m.randn(2, 1, KEYS)


def cosine(q, k, **options):
    return F.cosine_similarity(q[..., None, :], k[..., None, :, :], -1, **options)


SCORES = {
    "gelu": lambda q, k, t: F.gelu(logits(q, k)),
    "gelu by tanh": lambda q, k, t: F.gelu(logits(q, k), approximate="tanh"),
    "elu, far past where exp overflows": lambda q, k, t: F.elu(logits(q, k) * 99, 40.0) / 40,
    "selu and celu": lambda q, k, t: F.selu(F.celu(logits(q, k) + t, 0.5)),
    "expm1 near zero": lambda q, k, t: torch.expm1(logits(q, k) * 1e-6) * 1e6,
    "elu of masked scores": lambda q, k, t: F.elu(causal(logits(q, k))),
    "logaddexp": lambda q, k, t: torch.logaddexp(causal(logits(q, k)), t),
    "addcdiv": lambda q, k, t: torch.addcdiv(t, logits(q, k), t * t + 1, value=0.5),
    "lerp by a tensor": lambda q, k, t: torch.lerp(logits(q, k), t, t.sigmoid()),
    "lerp": lambda q, k, t: torch.lerp(t, logits(q, k), 0.75),
    "distance": lambda q, k, t: -torch.cdist(q, k),
    "squared distance": lambda q, k, t: causal(-(torch.cdist(q, k, p=2.0) ** 2) / 8),
    "cosine": lambda q, k, t: cosine(q, k) * 5,
    "cosine with clamped norms": lambda q, k, t: cosine(q, k, eps=2.5) * 5,
}
DYNAMIC = ("lerp", "squared distance", "cosine")


@pytest.mark.parametrize(("name", "backend"), on_both_lowerings(SCORES))
def test_fused(name, backend):
    def program(q, k, v, t):
        return SCORES[name](q, k, t).softmax(-1) @ v

    dynamic = name in DYNAMIC and backend == "tiled"
    observed = check(program, inputs, backend=backend, dynamic=dynamic)
    assert observed.sites == 1 and not observed.stores(QUERIES, KEYS)


@pytest.mark.parametrize("name", ["distance", "cosine"])
def test_under_autocast_they_are_missed(name):
    def program(q, k, v, t):
        with torch.autocast(DEVICE, torch.bfloat16):
            return SCORES[name](q, k, t).softmax(-1) @ v

    [site] = compile_attn.explain(program)(*inputs(Maker(DEVICE, torch.float32))).sites
    assert site.missed


def test_a_distance_of_zero_has_a_gradient():
    def program(q, k, v, t):
        return (-torch.cdist(k, k)).softmax(-1) @ v

    assert check(program, inputs).sites == 1


def test_logaddexp_of_two_masked_scores_is_masked():
    def program(q, k, v, t):
        s = causal(logits(q, k))
        return torch.logaddexp(s, s * 2).softmax(-1) @ v

    assert check(program, inputs, train=False).sites == 1


@pytest.mark.parametrize(
    "distance",
    [
        lambda q, k: torch.cdist(q, k, p=1.0),
        lambda q, k: torch.cdist(q, k, compute_mode="donot_use_mm_for_euclid_dist"),
        lambda q, k: (q[..., None, :] - k[..., None, :, :]).square().sum(-1),
        lambda q, k: (q[..., None, :] - k[..., None, :, :]).norm(dim=-1),
    ],
    ids=["p=1", "direct", "by hand", "norm"],
)
def test_other_distances_are_missed_and_no_routers(distance):
    explained = compile_attn.explain(lambda q, k, v, t: (-distance(q, k)).softmax(-1) @ v)
    [site] = explained(*inputs(Maker(DEVICE, torch.float32))).sites
    assert (
        site.missed and "distances" in site.reason.message and "lambda q, k:" in site.reason.source
    )

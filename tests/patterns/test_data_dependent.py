"""Sizes that depend on data get no guard, so one graph serves them all, zero and one included."""

import pytest
import torch
import torch.nn.functional as F

import compile_attn
from tests.harness import DEVICE, check, observe, run, slow
from tests.programs.case import Maker, causal, grid, logits

N = 140


def chosen_keys(q, k, v, bias, keep):
    places = keep.nonzero()[:, 0]
    return (logits(q, k[:, :, places]) + bias[places]).softmax(-1) @ v[:, :, places]


def chosen_tokens(q, k, v, bias, keep):
    places = keep.nonzero()[:, 0]
    q, k, v = (x.index_select(2, places) for x in (q, k, v))
    return (causal(logits(q, k)).softmax(-1) @ v).transpose(1, 2).flatten(2)


def first_keys(q, k, v, bias, keep):
    length = keep.sum().item()
    torch._check(length >= 0)
    torch._check(length <= N)
    return logits(q, k[:, :, :length]).softmax(-1) @ v[:, :, :length]


def last_keys(q, k, v, bias, keep):
    start = (~keep).sum().item()
    torch._check(start >= 0)
    torch._check(start <= N)
    return logits(q, k[:, :, start:]).softmax(-1) @ v[:, :, start:]


def keys_between(q, k, v, bias, keep):
    start, stop = (keep.sum() // 3).item(), keep.sum().item()
    for condition in (start >= 0, start <= stop, stop <= N):
        torch._check(condition)
    return logits(q[:, :, start:], k[:, :, start:stop]).softmax(-1) @ v[:, :, start:stop]


def chosen_entries(q, k, v, bias, keep):
    places = keep[:2].nonzero()[:, 0]
    return (logits(q[places], k[places]) + bias).softmax(-1) @ v[places]


@pytest.mark.parametrize(
    "program", [chosen_keys, chosen_tokens, first_keys, last_keys, keys_between, chosen_entries]
)
@pytest.mark.parametrize("codegen", [False, pytest.param(True, marks=slow)])
def test_one_graph_for_all_counts(program, codegen):
    def results(function, count):
        m = Maker(DEVICE, torch.float32)
        return run(function, (*m.qkv(N, h=2, d=16), m.randn(N), m.first([count], N)[0]))

    compile_attn.enable("tiled")
    with observe(codegen) as observed:
        compiled = torch.compile(program, fullgraph=True)
        for count in (135, 7, 1, 0):
            got, wanted = results(compiled, count), results(program, count)
            torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)
    assert len(observed.graphs) == observed.sites == 1


def padded_bias(q, k, v, bias, keep):
    chosen = k[:, :, keep]
    bias = F.pad(bias[:, None] * chosen[0, 0, :, 0], (N, 0))
    return (logits(q, torch.cat([k, chosen], 2)) + bias).softmax(-1) @ torch.cat([v, chosen], 2)


def scattered_mask(q, k, v, bias, keep):
    visible = keep.new_zeros(N, N).scatter(1, keep.nonzero()[:, 0].expand(N, -1), True)
    return logits(q, k).masked_fill(~visible, -1e35).softmax(-1) @ v


def chosen_sinks(q, k, v, bias, keep):
    sinks = bias[keep].expand(*q.shape[:3], -1)
    return torch.cat([logits(q, k), sinks], -1).softmax(-1)[..., :N] @ v


def chosen_features(q, k, v, bias, keep):
    x = k[:, :, keep]
    return (x.mT @ x / 40).softmax(-1) @ x.mT


def weights_across_a_seam(q, k, v, bias, keep):
    weights = torch.cat([logits(q, k[:, :, keep]), logits(q, k)], -1).softmax(-1)
    return weights[..., :6] @ v[:, :, :6]


def relative_values(q, k, v, bias, keep):
    i, j = grid(scores := logits(q, k[:, :, keep]))
    rows = bias[:112].view(7, 16)[(j - i).clamp(-3, 3) + 3]
    return torch.einsum("bhij,ijd->bhid", scores.softmax(-1), rows)


@pytest.mark.parametrize(
    "program",
    [
        padded_bias,
        scattered_mask,
        chosen_sinks,
        chosen_features,
        weights_across_a_seam,
        relative_values,
    ],
)
def test_a_part_may_be_empty_or_shorter_than_the_guess(program):
    if program is relative_values and torch.__version__ < "2.13":
        pytest.skip("its own softmax fails on no key")

    def result(function, count):
        m = Maker(DEVICE, torch.float32)
        with torch.no_grad():
            return function(*m.qkv(N, b=1, h=2, d=16), m.randn(N), m.first([count], N)[0])

    compile_attn.enable("tiled")
    with observe():
        compiled = torch.compile(program, fullgraph=True)
        for count in (9, 5, 0):
            found = (result(x, count) for x in (compiled, program))
            torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def test_a_stretch_of_one_key_is_not_taken_for_the_product():
    def program(q, k, v, filled):
        length = filled.item()
        torch._check(length >= 0)
        torch._check(length <= N)
        scores = torch.cat([logits(q, v[:, :, :length]), logits(q, k)], -1)
        return scores.softmax(-1) @ torch.cat([k[:, :, :length], v], 2)

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        check(program, lambda m: (*m.qkv(N, d=16), torch.tensor(1)), train=False)


@pytest.mark.competes
def test_the_cost_model_prices_a_site_with_no_mask():
    m = Maker(DEVICE, torch.float32)
    compile_attn.enable()
    with observe() as observed, torch.no_grad():
        compiled = torch.compile(first_keys, fullgraph=True)
        compiled(*m.qkv(2**15, N, b=2, h=4, d=1), None, m.first([7], N)[0])
    assert observed.sites == 1

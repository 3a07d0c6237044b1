"""Weights that the program uses outside their site."""

import logging

import pytest
import torch
import torch.nn.functional as F

import compile_attn
from compile_attn.patterns.refusal import Reason
from tests.harness import DEVICE, KERNEL_DTYPES, check, cotangent, observe, on_both_lowerings
from tests.programs.case import Maker, causal, grid, logits

QUERIES, KEYS = 140, 270


def inputs(m):
    keep = m.keep(2, 1, QUERIES, KEYS, empty=(3,))
    keep[..., 128:] &= torch.arange(QUERIES, device=m.device)[:, None] >= 128
    return *m.qkv(QUERIES, KEYS, h=2, d=16), m.randn(2, 1, KEYS), keep


def returned(q, k, v, bias, keep):
    p = causal(logits(q, k) + bias).softmax(-1)
    return p @ v, p


def with_a_row_that_averages_all_keys(q, k, v, bias, keep):
    p = logits(q, k).masked_fill(~keep, torch.finfo(q.dtype).min).softmax(-1)
    return p @ v, p


def with_a_row_of_nan(q, k, v, bias, keep):
    p = logits(q, k).masked_fill(~keep, -torch.inf).softmax(-1)
    return p @ v, p


def scaled_by_a_learned_factor(q, k, v, bias, keep):
    p = logits(q, k).softmax(-1) * bias
    return p @ v, p


def beside_a_sink(q, k, v, bias, keep):
    s = logits(q, k)
    p = torch.cat([s, bias[..., :1].expand(*s.shape[:-1], 1)], -1).softmax(-1)[..., :-1]
    return p @ v, p


def in_a_loss_before_the_product(q, k, v, bias, keep):
    p = logits(q, k).mT.softmax(-2)
    return p.square().sum((0, 2)), (v.mT @ p).mT


def detached_and_in_two_types(q, k, v, bias, keep):
    p = logits(q, k).softmax(-1, dtype=torch.promote_types(q.dtype, torch.float32))
    narrow = p.to(v.dtype)
    return narrow @ v, p.detach(), narrow.detach().mean(1)


def also_on_relative_values(q, k, v, bias, keep):
    p = logits(q, k).softmax(-1)
    i, j = grid(p)
    return p @ v + torch.einsum("bhij,ijd->bhid", p, k[0, 0, (j - i) % 9])


@pytest.mark.parametrize(
    ("program", "backend"),
    on_both_lowerings(
        [
            returned,
            with_a_row_that_averages_all_keys,
            with_a_row_of_nan,
            scaled_by_a_learned_factor,
            beside_a_sink,
            in_a_loss_before_the_product,
            detached_and_in_two_types,
            also_on_relative_values,
        ]
    ),
)
def test_the_call_writes_them(program, backend):
    observed = check(program, inputs, backend=backend)
    assert [spec.returned_weights for spec in observed.specs] == [torch.float32]
    assert not any("softmax" in str(x.target) for x in observed.graphs[0].nodes)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES[1:], ids=str)
@pytest.mark.parametrize("program", [returned, detached_and_in_two_types])
def test_in_16_bits(program, dtype):
    assert check(program, inputs, backend="triton", dtype=dtype).sites == 1


@pytest.mark.parametrize("backend", ["tiled", "triton"])
def test_after_dropout_they_are_the_ones_that_were_used(backend):
    def program(q, k, v):
        p = F.dropout(logits(q, k).softmax(-1), 0.3)
        return p @ v, p

    def loss(out, p):
        return (out * cotangent(out, 0)).sum() + (p * cotangent(p, 1)).sum()

    q, k, v = qkv = Maker(DEVICE, torch.float32).qkv()
    compile_attn.enable(backend)
    with observe(codegen=True) as observed:
        out, p = torch.compile(program)(*qkv)
        got = torch.autograd.grad(loss(out, p), qkv)
    same_draw = logits(q, k).softmax(-1) * (p != 0) / 0.7
    want = torch.autograd.grad(loss(same_draw @ v, same_draw), qkv)
    torch.testing.assert_close(
        (out, p, *got), (same_draw @ v, same_draw, *want), atol=1e-4, rtol=1e-4
    )
    assert observed.sites == 1
    assert 0.28 < (p == 0).float().mean() < 0.32


def test_two_products_with_the_same_weights_store_none():
    def program(q, k, v, bias, keep):
        p = causal(logits(q, k)).softmax(-1)
        return p @ v, torch.einsum("bhij,bhjd->bihd", p, k)

    observed = check(program, inputs)
    assert observed.sites == 2
    assert not observed.stores(QUERIES, KEYS)


def test_the_program_still_computes_those_of_joined_scores():
    def program(q, k, v, bias, keep):
        p = torch.cat([logits(q, x) for x in k.chunk(2, 2)], -1).softmax(-1)
        return p @ v, p

    assert check(program, inputs).sites == 2


def from_before_a_factor(q, k, v, bias, keep):
    p = logits(q, k).softmax(-1)
    return (p * bias) @ v, p


def needed_for_the_values(q, k, v, bias, keep):
    p = logits(q, k).softmax(-1)
    return p @ (v * p.mean(-2)[..., None])


@pytest.mark.parametrize("program", [from_before_a_factor, needed_for_the_values])
def test_left_alone_where_the_call_cannot_give_them(program, caplog):
    with caplog.at_level(logging.INFO, "compile_attn"):
        assert check(program, inputs).sites == 0
    assert Reason.WEIGHTS_USED.value in caplog.text

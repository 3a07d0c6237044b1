"""Products that are written as a multiplication and a sum."""

import pytest
import torch

import compile_attn
from tests.programs.case import causal
from tests.quickly import check


def both(q, k, v):
    s = causal(torch.sum(q[..., :, None, :] * k[..., None, :, :], -1) / 8)
    return (s.softmax(-1)[..., None] * v[..., None, :, :]).sum(-2)


def one_query(q, k, v):
    p = (k * q[:, :, :1]).sum(3, keepdim=True).softmax(2)
    return (v * p).sum(2).view(len(q), -1)


def only_the_first(q, k, v):
    return (q.unsqueeze(3) * k.unsqueeze(2)).sum(-1).softmax(-1) @ v


@pytest.mark.parametrize("program", [both, one_query, only_the_first])
def test_fused(program):
    assert check(program).sites == 1


def test_a_factor_that_is_overwritten_before_the_sum():
    def program(q, k, v):
        k = k / 8
        terms = q.unsqueeze(3) * k.unsqueeze(2)
        k.zero_()
        return terms.sum(-1).softmax(-1) @ v, k

    assert check(program, train=False).sites == 0


def test_a_mixture_of_experts_is_no_site():
    router = torch.nn.Linear(8, 4)

    def program(x, experts):
        return (router(x).softmax(-1)[..., None] * experts).sum(1)

    assert not compile_attn.explain(program)(torch.randn(6, 8), torch.randn(6, 4, 8)).sites

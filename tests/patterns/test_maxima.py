"""A maximum of the scores that needs no gradient, as in QK-clip, comes from a fused call."""

import pytest
import torch

from tests.harness import RUNS_ALL, check
from tests.programs.case import causal, logits

Q, K = 21, 27


def inputs(m):
    return *m.qkv(Q, K, h=4, hk=2), m.randn(4, grad=False)


def logging(maximum, before_mask=False):
    def program(q, k, v, record):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        s = causal(raw := logits(q, k))
        found = maximum(raw if before_mask else s, record)
        return s.softmax(-1) @ v, found

    return program


@torch.no_grad()
def into_a_buffer(s, record):
    return record.copy_(torch.maximum(record, s.amax((0, 2, 3)))).clone()


MAXIMA = {
    "of all": lambda s, _: s.max().detach(),
    "by head": lambda s, _: s.detach().float().amax((0, 2, 3), keepdim=True),
    "flattened": lambda s, _: s.flatten(2).max(-1).values.mean(0).detach(),
    "heads first": lambda s, _: s.detach().permute(1, 2, 0, 3).flatten(1).amax(1),
    "keys last": lambda s, _: s.detach().amax(0).amax(1, keepdim=True).amax(-1),
    "under no_grad": into_a_buffer,
}


@pytest.mark.parametrize("name", MAXIMA)
def test_the_call_gives_it(name):
    observed = check(logging(MAXIMA[name]), inputs, dynamic=RUNS_ALL)
    assert observed.sites == 1 and not observed.stores(Q, K)


def test_one_of_other_scores_takes_a_second_call():
    observed = check(logging(lambda s, _: s.detach().abs().amax((-2, -1)), True), inputs)
    assert observed.sites == 2 and not observed.stores(Q, K)
    assert observed.ran["tiled", "backward"] == 1


@pytest.mark.parametrize("maximum", [lambda s, _: s.amax((2, 3)), lambda s, _: s.detach().amax(2)])
def test_one_with_a_gradient_or_along_the_queries_stays_with_the_program(maximum):
    observed = check(logging(maximum, before_mask=True), inputs)
    assert observed.sites == 1 and observed.stores(Q, K)

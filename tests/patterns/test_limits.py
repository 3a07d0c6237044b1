"""Up to each limit a site is fused. Past it, it is left alone, and the reason names the limit."""

import pytest
import torch

import compile_attn
from tests.harness import DEVICE, observe


def with_steps(before=0, after=0, step=torch.tanh):
    def program(q):
        s = q @ q.mT
        for _ in range(before):
            s = step(s)
        p = s.softmax(-1)
        for _ in range(after):
            p = p * 1.01
        return p @ q

    return program


def summed(x, count):
    """Many steps, of which few are in a row."""
    terms = [(x * n).sin() for n in range(count)]
    while len(terms) > 1:
        terms = [*terms[2:], terms[0] + terms[1]]
    return terms[0]


def with_terms(count):
    return lambda q: summed(q @ q.mT, count).softmax(-1) @ q


@pytest.mark.parametrize(
    ("program", "head_dim", "cause"),
    [
        (with_steps(before=50), 8, None),
        (with_steps(after=20), 8, None),
        (with_steps(), 1024, None),
        (with_terms(128), 8, None),
        (with_steps(before=40, after=20), 8, "56 steps in a row between"),
        (with_steps(before=35, step=lambda s: s.tanh() + s), 8, "56 steps in a row between"),
        (with_steps(before=160), 8, "56 steps in a row between"),
        (with_steps(after=25), 8, "24 steps in a row after"),
        (with_steps(after=160), 8, "24 steps in a row after"),
        (with_steps(), 1025, "head_dim of 1025"),
        (with_terms(168), 8, "500 steps"),
    ],
)
def test_limit(program, head_dim, cause):
    compile_attn.enable(strict=True)
    q = torch.randn(1, 2, 20, head_dim, device=DEVICE) / head_dim
    with observe() as observed:
        if cause:
            with pytest.raises(compile_attn.UnfusedAttentionError, match=rf"{cause}.*\[size\]"):
                torch.compile(program)(q)
        else:
            torch.testing.assert_close(torch.compile(program)(q), program(q), atol=1e-4, rtol=1e-4)
    assert observed.sites == (cause is None)


@pytest.mark.parametrize(
    "program",
    [
        lambda q: summed((q @ q.mT).cumsum(-1), 64).softmax(-1) @ q,
        lambda q: summed((q @ q.mT).softmax(-1), 64).cumsum(-1) @ q,
    ],
    ids=["before the softmax", "after the softmax"],
)
def test_steps_side_by_side_are_not_in_a_row(program):
    compile_attn.enable(strict=True)
    with pytest.raises(compile_attn.UnfusedAttentionError, match=r"cumsum.*\[unknown-step\]"):
        torch.compile(program)(torch.randn(1, 2, 20, 8, device=DEVICE))

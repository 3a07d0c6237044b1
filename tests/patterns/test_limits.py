"""Up to each limit a site is fused. Past it, it is left alone, and the reason names the limit."""

import pytest
import torch

import compile_attn
from tests.harness import DEVICE, observe


def with_steps(before=0, after=0):
    def program(q):
        s = q @ q.mT
        for _ in range(before):
            s = s.tanh()
        p = s.softmax(-1)
        for _ in range(after):
            p = p * 1.01
        return p @ q

    return program


def with_terms(count):
    def program(q):
        s = q @ q.mT
        terms = [(s * n).sin() for n in range(count)]
        while len(terms) > 1:
            terms = [a + b for a, b in zip(terms[::2], terms[1::2])]
        return terms[0].softmax(-1) @ q

    return program


@pytest.mark.parametrize(
    ("program", "width", "cause"),
    [
        (with_steps(before=50), 8, None),
        (with_steps(after=20), 8, None),
        (with_steps(), 1024, None),
        (with_terms(128), 8, None),
        (with_steps(before=60), 8, "56 steps in a row before"),
        (with_steps(before=200), 8, "56 steps in a row before"),
        (with_steps(after=25), 8, "24 steps in a row after"),
        (with_steps(after=200), 8, "24 steps in a row after"),
        (with_steps(), 1025, "head sizes of 1025"),
        (with_terms(256), 8, "500 steps"),
    ],
)
def test_limit(program, width, cause):
    compile_attn.enable(strict=True)
    q = torch.randn(1, 2, 20, width, device=DEVICE) / width
    with observe() as observed:
        if cause:
            with pytest.raises(compile_attn.UnfusedAttentionError, match=rf"{cause}.*\[size\]"):
                torch.compile(program)(q)
        else:
            torch.testing.assert_close(torch.compile(program)(q), program(q), atol=1e-4, rtol=1e-4)
    assert observed.sites == (cause is None)

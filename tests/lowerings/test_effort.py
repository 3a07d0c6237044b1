"""Formulas that would take a compiler many minutes go to kernels that are quicker to build."""

import pytest
import torch

from compile_attn._ir.call import Call
from compile_attn._ir.expr import apply, const, node
from compile_attn._ir.spec import Spec
from compile_attn.lowerings.tiled.strips import strips
from tests.harness import check
from tests.lowerings.offline import CARDS, choosing_for, fused
from tests.programs.case import Maker, causal, logits

pytestmark = pytest.mark.builds


def with_terms(function, count):
    def program(q, k, v):
        s = logits(q, k)
        return causal(sum(function(s * (n + 2)) for n in range(count))).softmax(-1) @ v

    return program


@pytest.mark.parametrize(
    ("function", "count", "train", "kernel"),
    [
        (torch.tanh, 4, True, "hopper_forward"),
        (torch.sin, 1, False, "hopper_forward"),
        (torch.sin, 1, True, "forward"),
        (torch.exp, 16, True, "forward"),
        (torch.sin, 5, False, "forward"),
    ],
)
def test_hoppers_kernels_take_the_shorter_formulas(function, count, train, kernel):
    with choosing_for(CARDS["sm_90"]) as chosen, torch.set_grad_enabled(train):
        program = torch.compile(with_terms(function, count), backend=fused)
        program(*Maker("cpu", torch.float16).qkv(256, d=64))
    assert set(chosen) == {kernel}


@pytest.mark.parametrize(
    ("function", "count", "train"),
    [(torch.sin, 3, True), (torch.cos, 6, False), (torch.tanh, 30, True)],
)
def test_the_longest_run_tiled_and_say_why(function, count, train):
    with pytest.warns(UserWarning, match="many minutes to compile"):
        observed = check(
            with_terms(function, count), train=train, backend="triton", lowering="tiled"
        )
    assert observed.sites == 1


def test_a_long_formula_gets_smaller_strips():
    def heads_in_strip(steps):
        score = node("product", torch.float32)
        for _ in range(steps):
            score = apply("tanh", score)
        x = torch.empty(1, 64, 8192, 8, device="meta")
        heads = next(strips(Call.unpack(Spec(score, const(1, x.dtype)), [x, x, x], []))).window.h
        return heads.stop - heads.start

    assert (heads_in_strip(10), heads_in_strip(200)) == (64, 16)

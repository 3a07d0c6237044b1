import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import compile_attn
from tests.harness import DEVICE, observe, slow


def attention(x):
    return (x @ x.mT).softmax(-1) @ x


def two_misses(x):
    x = (x @ x.mT).softmax(-2) @ attention(x)
    return (x @ x.mT).cumsum(-1).softmax(-1) @ x


def tokens():
    return torch.randn(2, 9, 8, device=DEVICE)


@slow
def test_strict_lists_every_miss_even_with_warm_caches_and_suppressed_errors():
    compile_attn.enable()
    compiled = torch.compile(two_misses)
    compiled(tokens())
    compile_attn.enable(strict=True)
    first = two_misses.__code__.co_firstlineno
    for _ in range(2):
        with (
            torch._dynamo.config.patch(suppress_errors=True),
            pytest.raises(compile_attn.UnfusedAttentionError) as raised,
        ):
            compiled(tokens())
        lines = str(raised.value).splitlines()
        assert f"{__file__}:{first + 1}" in lines[1] and "[not-a-softmax]" in lines[1]
        assert f"{__file__}:{first + 2}" in lines[3] and "(cumsum)" in lines[3]


def test_strict_passes_what_is_fused_excluded_or_no_attention():
    router = nn.Linear(8, 9, device=DEVICE)

    def program(x):
        with compile_attn.exclude():
            x = two_misses(x)
        return router(x).topk(4).values.softmax(-1) @ attention(x)[:, :4]

    compile_attn.enable(strict=True)
    with observe() as observed:
        torch.compile(program, fullgraph=True)(tokens())
    assert observed.sites == 1


def test_strict_takes_only_a_truth_value():
    with pytest.raises(TypeError, match="True or False"):
        compile_attn.enable(strict="no")


class Layer(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.breaks = breaks

    def forward(self, x):
        if self.breaks:
            torch._dynamo.graph_break()
        return attention(x / 2)


class Stack(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.layers = nn.ModuleList(Layer(breaks) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


@pytest.mark.parametrize("breaks", [False, True])
def test_exclusion_holds_for_its_block_alone(breaks):
    model, x = Stack(breaks), tokens()
    compile_attn.enable("tiled")

    def fused_calls():
        observed.ran.clear()
        torch.testing.assert_close(compiled(x), model(x))
        return observed.ran.total()

    with observe() as observed:
        compiled = torch.compile(model)
        calls = [fused_calls()]
        for modules in ([model.layers[1]], [model.layers[0], model.layers[2]], [model.layers], []):
            with compile_attn.exclude(*modules):
                calls.append(fused_calls())
        calls.append(fused_calls())
    assert calls == [3, 2, 1, 0, 0, 3]


def test_exclude_takes_only_modules():
    with pytest.raises(TypeError, match="takes modules, not str"):
        compile_attn.exclude("layers.3")


@slow
def test_logs_are_silent_until_one_switch_prints_the_kernel_source():
    script = """
import torch, compile_attn
from tests.harness import check
check(lambda q, k, v: (q @ k.mT).tanh().softmax(-1) @ v, backend="triton", train=False)
"""
    silent, loud = (
        subprocess.run(
            [sys.executable, "-c", script],
            env=os.environ | {"COMPILE_ATTN_LOG": choice},
            capture_output=True,
            text=True,
            check=True,
        ).stderr
        for choice in ("", "kernels")
    )
    assert "compile_attn" not in silent
    assert "def score(" in loud and "tanh(" in loud


def test_a_lone_key_is_no_miss():
    """A decoder's first step has one."""

    def program(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    inputs = torch.randn(3, 2, 4, 1, 16)
    compile_attn.enable(strict=True)
    with observe():
        torch.testing.assert_close(torch.compile(program)(*inputs), program(*inputs))
    [site] = compile_attn.explain(program)(*inputs).sites
    assert (site.reason.code, site.missed) == ("one-key", False)

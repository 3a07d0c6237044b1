"""`enable(strict=True)` raises for attention that stays unfused, and for nothing else."""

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


def test_a_lone_key_is_no_miss():
    """A decoder's first step has one."""
    x = tokens()[:, :1]
    compile_attn.enable(strict=True)
    with observe():
        torch.testing.assert_close(torch.compile(attention)(x), attention(x))
    [site] = compile_attn.explain(attention)(x).sites
    assert (site.reason.code, site.missed) == ("one-key", False)

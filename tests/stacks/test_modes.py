"""The other ways to compile, and the tools around them."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import compile_attn
from compile_attn.functional import flash_attn_func
from tests.harness import DEVICE, check, observe, run
from tests.programs.case import Maker, causal, logits


def masked(q, k, v):
    return causal(logits(q, k)).softmax(-1) @ v


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_inductors_modes(mode):
    assert check(masked, lambda m: m.qkv(40), mode=mode, codegen=True).sites == 1


def test_a_marked_length_needs_one_graph():
    compile_attn.enable()
    with observe() as observed:
        compiled = torch.compile(masked, fullgraph=True)
        for n in (40, 129, 300):
            qkv = Maker(DEVICE, torch.float32).qkv(n)
            for x in qkv:
                torch._dynamo.mark_dynamic(x, 2)
            torch.testing.assert_close(compiled(*qkv), masked(*qkv), atol=1e-4, rtol=1e-4)
    assert (len(observed.graphs), observed.sites) == (1, 1)


def test_flops_are_counted_as_those_of_pytorchs_attention():
    qkv = Maker(DEVICE, torch.float32).qkv(30, 50, d=16, dv=24, order="blhd")
    shapes = [x.transpose(1, 2).shape for x in qkv]
    with FlopCounterMode(display=False) as counter:
        out = flash_attn_func(*qkv)
        out.sum().backward()
    counts, ops = counter.get_flop_counts()["Global"], torch.ops.compile_attn
    assert counts == {
        ops.attention: sdpa_flop_count(*shapes),
        ops.attention_backward: sdpa_backward_flop_count(out.transpose(1, 2).shape, *shapes),
    }


def test_a_compiled_model_is_counted_too():
    qkv = Maker(DEVICE, torch.float32).qkv(40, grad=False)
    compile_attn.enable()
    with observe():
        (compiled := torch.compile(masked))(*qkv)
        with FlopCounterMode(display=False) as counter:
            compiled(*qkv)
    assert counter.get_total_flops() == sdpa_flop_count(*(x.shape for x in qkv))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_card_run_there():
    qkv = Maker("cuda:1", torch.float16).qkv(200, d=64)
    compile_attn.enable("triton")
    compiled, wanted = torch.compile(masked), run(masked, qkv)
    for _ in range(3):  # Later calls are started in another way.
        torch.testing.assert_close(run(compiled, qkv), wanted, atol=1e-2, rtol=1e-2)
    assert torch.cuda.current_device() == 0

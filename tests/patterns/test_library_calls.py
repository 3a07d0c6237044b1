"""PyTorch's own attention calls and layers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import compile_attn
from tests.harness import DEVICE, ROUNDING_FLOOR, assert_agree, check, evaluate, observe
from tests.programs.case import Maker

LENGTH = 45


def test_a_call_with_no_mask_keeps_its_kernel():
    assert check(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True)).sites == 0


@pytest.mark.parametrize("is_causal", [False, True])
def test_key_heads_are_not_copied(is_causal):
    def program(q, k, v):
        k, v = (x.repeat_interleave(3, 1) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)

    [call] = check(program, lambda m: m.qkv(45, 71, h=6, hk=2)).calls("attention")
    assert [x.meta["val"].shape[1] for x in call.args[2][:3]] == [6, 2, 2]


def check_layer(layer, call, train):
    m = Maker(DEVICE, torch.float32)
    x, padding = m.randn(2, LENGTH, 32), ~m.first([LENGTH, 30], LENGTH)
    future = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=DEVICE).triu(1)
    layer = layer.to(DEVICE).train(train)

    def results(function):
        return evaluate(
            lambda: function(layer, x, padding, future), dict(layer.named_parameters()), train
        )

    compile_attn.enable()
    with observe() as observed:
        got = results(torch.compile(call, fullgraph=True))
    eager = results(call)
    assert_agree(got, eager, eager, ROUNDING_FLOOR[torch.float32])
    assert observed.sites == 1
    return observed


def as_a_function(layer, x, padding, future):
    x, inward = x.transpose(0, 1), (layer.in_proj_weight, layer.in_proj_bias)
    outward = (layer.out_proj.weight, layer.out_proj.bias)
    return F.multi_head_attention_forward(
        x, x, x, 32, 4, *inward, None, None, False, 0.0, *outward, False, padding
    )[0]


ATTENTION_CALLS = {
    "as a function": as_a_function,
    "padding": lambda f, x, pad, future: f(x, x, x, pad, need_weights=False)[0],
    "both masks": lambda f, x, pad, future: f(x, x, x, pad, False, future)[0],
    "weights ignored": lambda f, x, pad, future: f(x, x, x, attn_mask=future)[0],
    "mean weights": lambda f, x, pad, future: f(x, x, x, pad),
    "all weights": lambda f, x, pad, future: f(x, x, x, average_attn_weights=False),
    "added masks": lambda f, x, pad, future: f(x, x, x, pad * -1e4, False, x[0] @ x[1].T / 9)[0],
}


@pytest.mark.parametrize("train", [True, False], ids=["training", "inference"])
@pytest.mark.parametrize("name", ATTENTION_CALLS)
def test_multihead_attention(name, train):
    layer = nn.MultiheadAttention(32, 4, batch_first=True)
    observed = check_layer(layer, ATTENTION_CALLS[name], train)
    assert bool(observed.specs[0].returned_weights) == (name in ("mean weights", "all weights"))


@pytest.mark.parametrize("train", [True, False], ids=["training", "inference"])
@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}], ids=str)
def test_encoder_layer(options, train):
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True, **options)
    observed = check_layer(layer, lambda f, x, pad, future: f(x, future, pad), train)
    assert not any("encoder_layer" in str(x.target) for x in observed.graphs[0].nodes)


def test_the_native_call_with_defaults_and_keywords():
    def program(x, padding, *projections):
        options = {"mask": padding, "mask_type": 1}
        return torch._native_multi_head_attention(x, x, x, 16, 2, *projections, **options)

    def inputs(m):
        projections = (m.randn(*shape, std=0.3) for shape in ((48, 16), (48,), (16, 16), (16,)))
        return m.randn(2, 12, 16), ~m.keep(2, 12), *projections

    assert check(program, inputs, train=False).sites == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kernel", ["MATH", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_a_row_of_finfo_min_is_what_pytorchs_kernel_makes_of_it(kernel, dtype):
    if (DEVICE == "cpu" and kernel != "MATH") or ("CUDNN" in kernel and dtype == torch.float32):
        pytest.skip("PyTorch has no such kernel")
    m = Maker(DEVICE, dtype)
    keep = m.keep(2, 1, 64, 64, empty=(3,))
    tensors = (*m.qkv(64, d=64), torch.where(keep, 0, torch.finfo(dtype).min).to(dtype))

    def program(*tensors):
        return F.scaled_dot_product_attention(*tensors)

    compile_attn.enable()
    with sdpa_kernel(getattr(SDPBackend, kernel)), observe() as observed:
        got, want = torch.compile(program)(*tensors), program(*tensors)
    torch.testing.assert_close(got, want, atol=0.03, rtol=0.03)
    assert observed.sites == 1


def test_a_head_dim_of_zero_stays_with_pytorch():
    def program(q, k, v, keep):
        return F.scaled_dot_product_attention(q[..., :0], k[..., :0], v, keep)

    assert check(program, lambda m: (*m.qkv(9), m.keep(9, 9)), train=False).sites == 0

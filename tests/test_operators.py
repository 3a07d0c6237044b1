import re

import pytest
import torch

import compile_attn
from tests.harness import DEVICE, check, observe
from tests.programs import BY_NAME
from tests.programs.case import Maker, causal, logits


def real_arguments(name, operator):
    """What a compiled training step passes to an operator."""
    target, calls = getattr(torch.ops.compile_attn, operator).default, []

    class Capture(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            calls.extend([args] * (op is target))
            return op(*args, **kwargs or {})

    def backend(graph, _):
        compile_attn._integration.fuse.fuse_attention(graph, "auto")
        return torch.compiler.disable(lambda *inputs: step(graph, inputs))

    def step(graph, inputs):
        with Capture():
            outputs = graph(*inputs)
            outputs[0].sum().backward()
        return outputs

    case = BY_NAME[name]
    torch.compile(case.fn, backend=backend)(*case.make_inputs(DEVICE, torch.float32))
    return target, calls[0]


@pytest.mark.parametrize("name", ["dense_bias", "sink_concatenated", "gqa_expand_reshape"])
@pytest.mark.parametrize("operator", ["attention", "attention_backward", "tile_plan"])
def test_opcheck(name, operator):
    target, args = real_arguments(name, operator)

    def fresh(x):
        return x.detach().requires_grad_(operator == "attention" and x.is_floating_point())

    results = torch.library.opcheck(
        target, torch.utils._pytree.tree_map_only(torch.Tensor, fresh, args)
    )
    assert set(results.values()) == {"SUCCESS"}


def padded_causal(q, k, v, valid):
    k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
    return causal(logits(q, k).masked_fill(~valid[:, None, None], -1e9)).softmax(-1) @ v


def test_twenty_shapes_need_no_more_graphs_than_stock_and_two_specs():
    lengths = [40, 33, 128, 129, 7, 256, 300, 64, 2, 385]
    shapes = [(2 + n % 3, length) for n, length in enumerate(lengths)]
    shapes += [
        (1, 50),
        (1, 200),
        (5, 1),
        (6, 127),
        (7, 16),
        (3, 512),
        (4, 17),
        (9, 90),
        (2, 3),
        (8, 8),
    ]
    graphs = []
    for switch in (compile_attn.disable, compile_attn.enable):
        switch()
        with observe() as observed:
            compiled = torch.compile(padded_causal)
            for batch, length in shapes:
                maker = Maker(DEVICE, torch.float32)
                inputs = (*maker.qkv(length, b=batch, h=4, hk=2), maker.keep(batch, length))
                got, want = compiled(*inputs), padded_causal(*inputs)
                torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
        graphs.append(len(observed.graphs))
    assert graphs[1] <= graphs[0]
    assert max(observed.ran.values()) == 19  # A single key is left alone.
    assert len(set(observed.specs)) <= 2


def test_a_float_argument_changes_without_a_new_graph():
    def scaled(q, k, v, scale):
        return (q @ k.mT * scale).softmax(-1) @ v

    compile_attn.enable()
    inputs = Maker(DEVICE, torch.float32).qkv()
    with observe() as observed:
        compiled = torch.compile(scaled, dynamic=True)
        for scale in (0.3, 0.11, -0.2):
            torch.testing.assert_close(
                compiled(*inputs, scale), scaled(*inputs, scale), atol=1e-4, rtol=1e-4
            )
    assert (len(observed.graphs), observed.sites) == (1, 1)


def test_inductor_copies_neither_strided_inputs_nor_the_result():
    def layer(qkv):
        q, k, v = qkv.unflatten(-1, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        return (causal(logits(q, k)).softmax(-1) @ v).transpose(1, 2).flatten(2)

    check(layer, lambda m: (m.randn(2, 50, 192),), train=False, codegen=True)
    torch.compiler.reset()
    with torch.no_grad():
        qkv = torch.randn(2, 50, 192, device=DEVICE)
        _, [code] = torch._inductor.utils.run_and_get_code(torch.compile(layer), qkv)
    call = code.partition("def call(")[2]
    assert re.search(r"attention_\w+\(\[", call) and "version" not in call  # It passes no Spec.
    assert "fused" not in code  # As Inductor names its own kernels.


@pytest.mark.parametrize("last_step", [torch.Tensor.contiguous, torch.Tensor.flatten, torch.clone])
def test_the_caller_may_overwrite_the_result_before_backward(last_step):
    case = BY_NAME["causal_top_left"]

    def program(*inputs):
        return last_step(case.fn(*inputs))

    compile_attn.enable()
    gradients = []
    for function in (torch.compile(program), program):
        inputs = case.make_inputs(DEVICE, torch.float32)
        gradients.append(torch.autograd.grad(function(*inputs).mul_(3).square().sum(), inputs))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)

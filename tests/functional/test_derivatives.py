"""Each way to differentiate a function gives the right values."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import compile_attn
from compile_attn._integration import transforms
from compile_attn.functional import _site, flash_attn_func
from tests.functional.test_compiled import PROGRAMS, assert_close, results
from tests.functional.test_flash import dense as dense_operands
from tests.programs.case import causal, logits

TRAINABLE = ["dense", "packed", "prefill", "gated"]


@pytest.mark.parametrize("name", TRAINABLE)
def test_gradients_are_the_same_through_the_dispatcher(name):
    function, inputs = PROGRAMS[name]
    with FlopCounterMode(display=False) as counter:
        wanted = results(function, inputs, 7)
    assert torch.ops.compile_attn.attention in counter.get_flop_counts()["Global"]
    assert_close(results(function, inputs, 7), wanted)
    assert_close(results(partial(checkpoint, function, use_reentrant=False), inputs, 7), wanted)


@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize("name", TRAINABLE)
def test_tangents_agree_with_gradients(name, backend, monkeypatch):
    function, make_inputs = PROGRAMS[name]

    def total(*inputs):
        found = function(*inputs)
        return (found[0] if isinstance(found, tuple) else found).square().sum()

    inputs = list(make_inputs(7))
    places = [n for n, x in enumerate(inputs) if isinstance(x, torch.Tensor) and x.requires_grad]
    gradients = torch.autograd.grad(total(*inputs), [inputs[n] for n in places])
    monkeypatch.setattr(_site, "BACKEND", backend)
    with forward_ad.dual_level():
        for n, gradient in zip(places, gradients):
            inputs[n] = forward_ad.make_dual(inputs[n].detach(), gradient)
        slope = forward_ad.unpack_dual(total(*inputs)).tangent
    assert_close(slope, sum(x.square().sum() for x in gradients))


def test_a_snapshot_keeps_its_tangent():
    x, tangent = dense_operands(grad=False)[1:]
    with forward_ad.dual_level():
        copy = torch.ops.compile_attn.snapshot(forward_ad.make_dual(x, tangent))
        assert_close(tuple(forward_ad.unpack_dual(copy)), (x, tangent))


def second_derivative(f, q, k, v):
    q = q.detach().requires_grad_()
    [first] = torch.autograd.grad(f(q, q[:, :, :2] + k, v).sin().sum(), q, create_graph=True)
    return first, *torch.autograd.grad(first.square().sum(), q)


def batched_gradients(f, q, k, v):
    out = f(q := q.detach().requires_grad_(), k, v)
    return torch.autograd.grad(out, q, torch.stack([out, out.cos()]), is_grads_batched=True)


def tangent_of_a_gradient(f, q, k, v):
    out = f(q := q.detach().requires_grad_(), k, v)
    with forward_ad.dual_level():
        seed = forward_ad.make_dual(out.detach(), out.detach().cos())
        return tuple(forward_ad.unpack_dual(*torch.autograd.grad(out, q, seed)))


TRANSFORMS = {
    "second derivative": second_derivative,
    "batched gradients": batched_gradients,
    "tangent of a gradient": tangent_of_a_gradient,
    "grad": lambda f, *qkv: torch.func.grad(lambda *x: f(*x).sin().sum(), (0, 1, 2))(*qkv),
    "jvp": lambda f, *qkv: torch.func.jvp(f, qkv, tuple(x.cos() for x in qkv)),
    "vmap": lambda f, q, k, v: torch.vmap(f, (0, None, None))(torch.stack([q, -q]), k, v),
    "hessian": lambda f, q, k, v: torch.func.hessian(lambda x: f(q * x, k, v).sin().sum())(
        v.mean()
    ),
}


def written_out(q, k, v):
    q, k, v = (x.transpose(1, 2).repeat_interleave(4 // x.shape[2], 1) for x in (q, k, v))
    return (causal(3 * torch.tanh(logits(q, k) / 3)).softmax(-1) @ v).transpose(1, 2)


class WrittenOut(torch.nn.Module):
    forward = staticmethod(written_out)


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("source", ["function", "exported program"])
def test_every_transform_agrees_with_the_plain_program(source, name):
    qkv = dense_operands(7, 7, grad=False)
    fused = partial(flash_attn_func, causal=True, softcap=3.0)
    if source != "function":
        fused = compile_attn.fuse_exported(torch.export.export(WrittenOut(), qkv), "tiled").module()
        assert "compile_attn.attention" in fused.code
    assert_close(*(TRANSFORMS[name](f, *qkv) for f in (fused, written_out)))


@pytest.mark.parametrize("name", TRAINABLE)
def test_gradients_that_keep_their_graph_are_the_same(name):
    function, make_inputs = PROGRAMS[name]
    inputs = make_inputs(7)
    leaves = [x for x in inputs if getattr(x, "requires_grad", False)]

    def gradients(**options):
        found = function(*inputs)
        total = (found[0] if isinstance(found, tuple) else found).square().sum()
        return torch.autograd.grad(total, leaves, **options)

    assert_close(gradients(create_graph=True), gradients())


def test_first_derivatives_and_vmap_never_take_the_whole_matrix(monkeypatch):
    monkeypatch.delattr(transforms, "differentiable")
    qkv, fused = (
        dense_operands(7, 7, grad=False),
        partial(flash_attn_func, causal=True, softcap=3.0),
    )
    for name in ("grad", "jvp", "vmap"):
        assert_close(*(TRANSFORMS[name](f, *qkv) for f in (fused, written_out)))
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        assert_close(*(jacobian(f, 1)(*qkv) for f in (fused, written_out)))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_function_keeps_the_tangents_of_dual_tensors(backend, monkeypatch):
    def tangent(f, q, k, v):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(q, q.cos()), k, v)).tangent

    monkeypatch.setattr(_site, "BACKEND", "triton")  # Its kernels would drop a tangent silently.
    qkv, fused = (
        dense_operands(7, 7, grad=False),
        partial(flash_attn_func, causal=True, softcap=3.0),
    )
    compiled = torch.compile(tangent, backend=backend, fullgraph=True)
    assert_close(compiled(fused, *qkv), tangent(written_out, *qkv))

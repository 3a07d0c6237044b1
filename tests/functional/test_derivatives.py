"""Each way to differentiate a function gives the right values, or an error that says why not."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from compile_attn.functional import _site, flash_attn_func
from tests.functional.test_compiled import PROGRAMS, assert_close, results
from tests.functional.test_flash import dense as dense_operands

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


def test_tangents_that_would_be_lost_are_refused():
    qkv = tuple(dense_operands(grad=False))
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(flash_attn_func, qkv, qkv)

    out = flash_attn_func(*dense_operands())
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode"):
        out.backward(forward_ad.make_dual(torch.ones_like(out), torch.ones_like(out)))


def test_a_second_derivative_is_refused_once_it_is_taken():
    qkv = dense_operands()
    first = torch.autograd.grad(flash_attn_func(*qkv).sum(), qkv, create_graph=True)
    assert_close(first, torch.autograd.grad(flash_attn_func(*qkv).sum(), qkv))
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(first[0].square().sum(), qkv)

"""A call that looks like an earlier one gives what it would have given as the first."""

import gc
from unittest import mock

import torch

from compile_attn import _repeats
from compile_attn.functional import _site, flash_attn_func
from compile_attn.lowerings import triton as lowering
from tests.harness import DEVICE, run
from tests.lowerings.offline import fused
from tests.lowerings.test_offline import everything
from tests.programs.case import Maker

DTYPE = torch.float16


def scaled(tensors, factor):
    return [
        (x.detach() * factor).requires_grad_(x.requires_grad)
        if x.is_floating_point()
        else x.clone()
        for x in tensors
    ]


def test_new_contents_at_new_addresses():
    m, n = Maker(DEVICE, DTYPE), 400 if DEVICE == "cuda" else 20
    more = (m.randn(2, n, n), m.randn(1, 2, n), m.additive(m.keep(1, 1, n, n)), m.randn(2, 1, 1))
    compiled = torch.compile(everything, backend=fused)
    inputs = (*m.qkv(n, b=1, h=2, hk=1, d=64), *more)

    def step(tensors):
        torch.manual_seed(0)
        return run(compiled, tensors)

    first, second = scaled(inputs, 0.5), scaled(inputs, 0.75)
    with mock.patch.object(lowering, "forward", side_effect=lowering.forward) as forward:
        found = [step(x) for x in (inputs, first, second)]
        calls = forward.call_count
        _repeats.forget()
        want = step(second)
    torch.testing.assert_close(found[2], want, atol=2e-3, rtol=2e-3)
    assert calls < 3


def test_what_was_one_tensor_may_be_two_the_next_time(monkeypatch):
    q, k, v = Maker(DEVICE, DTYPE).qkv(20, grad=False)
    spec = _site.Spec(_site.node("product", torch.float32), _site.const(1, torch.float32))
    monkeypatch.setattr(_site, "BACKEND", "triton")
    _site.run(spec, [q, k, k], [], [])
    got = _site.run(spec, [q, k, v], [], []).outs[0]
    torch.testing.assert_close(got, (q @ k.mT).softmax(-1) @ v, atol=2e-2, rtol=2e-2)


def test_a_repeat_keeps_no_tensor_alive(monkeypatch):
    monkeypatch.setattr(_site, "BACKEND", "triton")
    inputs = Maker(DEVICE, DTYPE).qkv(70, order="blhd", grad=False)
    memory = torch.multiprocessing.reductions.StorageWeakRef(inputs[1].untyped_storage())
    for _ in range(2):
        flash_attn_func(*inputs, causal=True)
    del inputs
    gc.collect()
    assert memory.expired()

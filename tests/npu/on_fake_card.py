"""Runs the pass on fake tensors of the device "npu". It needs the driver that pretends."""

import sys

import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

from compile_attn import lowerings
from compile_attn._integration.fuse import Selection, fuse_attention
from compile_attn._ir.call import Call
from compile_attn._ir.serial import load_spec
from compile_attn._torch.nodes import example_of
from compile_attn.lowerings.npu import vendor
from tests.npu.emulator import import_torch_npu
from tests.programs.case import causal


def plain(q, k, v):
    return causal(q @ k.mT * 0.1).softmax(-1) @ v


def with_dropout(q, k, v):
    return F.dropout((q @ k.mT).softmax(-1), 0.2) @ v


def under_autocast(q, k, v):
    with torch.autocast("npu", torch.bfloat16):
        return (q @ k.mT).softmax(-1) @ v


def with_a_soft_cap(q, k, v):
    return causal((q @ k.mT).tanh() * 30).softmax(-1) @ v


def with_one_dropout_for_two_calls(q, k, v):
    return F.dropout((q @ k.mT).softmax(-1) - 0.5 * (k @ q.mT).softmax(-1), 0.2) @ v


def calls_in(program, heads=3, length=40, selection=Selection.BEST):
    found = []

    def backend(module, inputs):
        fuse_attention(module, "auto", selection)
        target = torch.ops.compile_attn.attention.default
        for node in module.graph.find_nodes(op="call_function", target=target):
            spec, _, tensors, sizes = node.args
            found.append(Call.unpack(load_spec(spec), list(map(example_of, tensors)), sizes))
        return lambda *values: values[:1]

    torch.compiler.reset()
    with FakeTensorMode():
        operands = [torch.empty(2, heads, length, 16, device="npu") for _ in range(3)]
    with torch.no_grad():  # Autograd would abort the process.
        torch.compile(program, backend=backend, fullgraph=True)(*operands)
    return found


if __name__ == "__main__":
    torch_npu = import_torch_npu()
    # Else Dynamo would ask the card for a stream.
    torch.accelerator.is_available = torch.npu.is_available = lambda: False
    torch.npu.is_current_stream_capturing = lambda: False
    torch.npu.is_bf16_supported = lambda: True
    torch.npu._lazy_init = lambda: None  # It would look for more of the driver.
    for program in (plain, with_dropout, under_autocast):
        [call] = calls_in(program)
        assert lowerings.choice("auto", call) == ("npu", None), program
        seeds = [(x.device.type, x.dim()) for x in call.captured if x.numel()]
        assert seeds == [("cpu", 0)] * (program is with_dropout)
    assert call.q.dtype == torch.bfloat16
    assert not vendor.is_950_or_later(call.q.device)
    # What the vendor cannot take stays as written, unless its weights are large.
    assert not calls_in(with_a_soft_cap) and not calls_in(plain, heads=300)
    [call] = calls_in(with_a_soft_cap, length=8192)
    assert lowerings.choice("auto", call) == ("tiled", "Ascend has no soft cap")
    assert len(calls_in(with_one_dropout_for_two_calls, selection=Selection.ALL)) == 2
    assert not calls_in(with_one_dropout_for_two_calls)
    torch_npu._C._npu_get_soc_version = lambda: 202  # An Ascend 310P3.
    assert not calls_in(plain)
    assert "compile_attn.lowerings.triton" not in sys.modules  # Here `triton` is triton-ascend.

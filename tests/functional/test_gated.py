"""attn_decoding_one_step against a plain formula."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from compile_attn.functional import _gated, attn_decoding_one_step
from tests.functional import plain
from tests.functional.plain import HEAD_DIM, HEADS, KEY_HEADS, assert_agree, boundaries, grid, maker


def operands(lengths, gate_heads=HEADS, dtype=torch.float32):
    make, tokens = maker(dtype), sum(lengths)
    qkv = make.qkv(len(lengths), tokens, b=1, h=HEADS, hk=KEY_HEADS, d=HEAD_DIM, dv=8, order="blhd")
    gate = F.logsigmoid(make.randn(1, tokens, gate_heads or HEADS, mean=1, grad=False))
    return *qkv, gate.requires_grad_() if gate_heads else None


def plain_step(q, k, v, g, lengths, scale=None, gain=1.0, sink=None):
    g = k.new_zeros(1, k.shape[1], 1) if g is None else g
    outs = []
    for query, keys, values, decays in zip(q[0], *(x[0].split(lengths) for x in (k, v, g))):
        later = decays.double().flip(0).cumsum(0).flip(0)
        bias = torch.cat([later[1:], torch.zeros_like(later[:1])]).T * gain
        bias = bias.repeat_interleave(HEADS // len(bias), 0)[:, None]
        outs.append(plain.attention(query[None], keys, values, scale, bias=bias, sink=sink)[0])
    return torch.cat(outs)[None]


@grid(
    gate_heads=[None, HEADS, KEY_HEADS],
    scale=[None, 0.4],
    do_gate_scale=[False, True],
    has_sink=[False, True],
)
def test_every_argument(gate_heads, scale, do_gate_scale, has_sink):
    lengths, sink = [5, 0, 1, 12], maker().randn(HEADS) if has_sink else None
    given = operands(lengths, gate_heads)
    got = attn_decoding_one_step(*given, scale, boundaries(lengths), do_gate_scale, sink_bias=sink)
    gain = (scale or HEAD_DIM**-0.5) if do_gate_scale else 1.0
    assert_agree([got], [plain_step(*given, lengths, scale, gain, sink)], [*given, sink])


@grid(lengths=[[7], [0, 0], [300, 2, 140]], dtype=[torch.float32, torch.bfloat16])
def test_lengths_and_types(lengths, dtype):
    given = operands(lengths, dtype=dtype)
    got = attn_decoding_one_step(*given, cu_seqlens=boundaries(lengths).long())
    assert_agree([got], [plain_step(*given, lengths)], given[: 4 if sum(lengths) else 3])


@pytest.mark.parametrize("decay", [-1e5, -1e30, -math.inf])
def test_a_strong_decay_costs_other_sequences_no_precision(decay):
    lengths = [6, 9]
    q, k, v, g = operands(lengths)
    g = g.detach()
    g[:, 2:4] = decay
    got = attn_decoding_one_step(q, k, v, g, cu_seqlens=boundaries(lengths))
    assert_agree([got], [plain_step(q, k, v, g, lengths)], [q, k, v])


def test_nan_outside_all_sequences_takes_no_part():
    lengths = [6, 9]
    q, *stored = operands(lengths)
    padded = [F.pad(x, (0, 0) * (x.dim() - 2) + (2, 3), value=math.nan) for x in stored]
    got = attn_decoding_one_step(q, *padded, cu_seqlens=boundaries(lengths, start=2))
    assert_agree([got], [plain_step(q, *stored, lengths)], [q, *stored])


class WithoutFloat64(TorchDispatchMode):
    """A device that has no such type, and whose running sums round at each step."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        assert getattr(result, "dtype", None) != torch.float64, op
        if op is torch.ops.aten.cumsum.default:
            return result.copy_(torch.from_numpy(args[0].detach().cpu().numpy().cumsum(args[1])))
        return result


@pytest.mark.parametrize("earlier", [-30.0, -math.inf])
def test_earlier_sequences_cost_no_precision_without_float64(monkeypatch, earlier):
    monkeypatch.setattr(_gated, "_DEVICES_WITH_FLOAT64", ())
    lengths = [2000, 3000, 9]
    q, k, v, g = operands(lengths)
    g.detach()[:, :1990] = earlier
    with WithoutFloat64():
        got = attn_decoding_one_step(q, k, v, g, cu_seqlens=boundaries(lengths))
    assert_agree([got], [plain_step(q, k, v, g, lengths)], [q, k, v, g])

"""One decoding step of attention with forget gates, as in flash-linear-attention."""

from __future__ import annotations

from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from compile_attn._ir.expr import compute_dtype
from compile_attn.functional._attend import Options, Paging, Reach, attend
from compile_attn.functional._checks import (
    FLOATS,
    assert_boundaries,
    check_boundaries,
    check_operands,
    check_tensor,
    checked_scale,
    checked_sink,
)
from compile_attn.functional._packed import owners

# This log decay forgets all before it, and still leaves a running sum its precision.
_FORGET_ALL = -1e6
_TERMS_IN_FLOAT32 = 3  # Of a compensated sum. Two fail after a few hundred such decays.
_DEVICES_WITH_FLOAT64 = ("cpu", "cuda")


def attn_decoding_one_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    do_gate_scale: bool = False,
    *,
    sink_bias: Tensor | None = None,
) -> Tensor:
    """One query for each packed sequence: `q` is [1, sequences, heads, head_dim].

    `k` and `v` are [1, tokens, key heads, head_dim]. `g` holds log decays, as [1, tokens, heads] or
    [1, tokens, key heads], and a key's score gets the sum of those after it.
    """
    check_operands("bshd", q, k, v)
    check_tensor("q", q, [(1, "sequences", "heads", "head_dim")], FLOATS)
    scale = checked_scale("scale", scale)
    if cu_seqlens is None:
        raise ValueError("cu_seqlens must be given, to say which keys each query sees")
    (_, sequences, heads, head_dim), (_, tokens, key_heads, _) = q.shape, k.shape
    check_boundaries("cu_seqlens", cu_seqlens, q.device, sequences)
    assert_boundaries("cu_seqlens", cu_seqlens, tokens)
    bias = None
    if g is not None:
        check_tensor("g", g, [(1, tokens, heads), (1, tokens, key_heads)], FLOATS, q.device)
        gain = (head_dim**-0.5 if scale is None else scale) if do_gate_scale else 1.0
        bias = _sums_after(_widened(g[0].T) * gain, cu_seqlens).to(compute_dtype(q.dtype))
        bias = bias.repeat_interleave(heads // g.shape[2], 0)[None, :, None]
    sink = checked_sink(q, heads, sink_bias=sink_bias)
    paging = Paging(cu_seqlens[None, :: max(sequences, 1)], None, tokens)
    reach = Reach(0, cu_seqlens[None, None, :-1, None], cu_seqlens[None, None, 1:, None])
    return attend(q, k, v, Options(scale, bias=bias, sink=sink, isolates=True), reach, paging).out


def _widened(x: Tensor) -> Tensor:
    return x.double() if x.device.type in _DEVICES_WITH_FLOAT64 else x.float()


def _sums_after(decays: Tensor, boundaries: Tensor) -> Tensor:
    """For [heads, tokens], the sum over the later tokens of each token's sequence."""
    tokens = decays.shape[1]
    owner, is_owned = owners(boundaries, tokens)
    decays = decays.where(is_owned, 0).clamp_min(_FORGET_ALL)
    last = (boundaries[owner + 1] - 1).clamp(0, tokens - 1)
    terms = _running_sum(decays.where(decays.isfinite(), 0).contiguous())
    sums = reduce(torch.add, (running[:, last] - running for running in terms))
    # A NaN goes around the running sum, in both passes, so that it stays in its own sequence.
    return (_FiniteGradient.apply(sums) if sums.requires_grad else sums) + decays * 0


def _running_sum(x: Tensor) -> list[Tensor]:
    """The running sum along the tokens, as terms that add up to it.

    It crosses all sequences, and the earlier ones would use up the precision of one float32. So
    each further term sums what the steps of the one before have lost to rounding.
    """
    terms = [x.cumsum(1)]
    for _ in range(0 if x.dtype == torch.float64 else _TERMS_IN_FLOAT32 - 1):
        x = x - F.pad(terms[-1], (1, 0)).diff()
        terms.append(x.cumsum(1))
    return terms


class _FiniteGradient(torch.autograd.Function):
    """The identity, whose gradient has zeros in place of NaN and infinity."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.nan_to_num(0.0, 0.0, 0.0)

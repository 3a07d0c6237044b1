"""Look-alikes that a careless matcher gets wrong."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tests.programs.case import INF, Maker, Tensors, case, causal, leaf, logits


@case("trap", sites=None)
def softmax_over_queries(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Square scores, normalised along the axis that the second matmul does not contract."""
    return (q @ k.mT / 3.0).softmax(-2) @ v


@case("trap", lambda m: (m.randn(90, 32), m.randn(8, 32, std=0.2), m.randn(8, 32, 32, std=0.2)), 0)
def moe_router(x: Tensor, router: Tensor, experts: Tensor) -> Tensors:
    """Routing weights mix per-token expert outputs and also feed a balancing loss."""
    p = F.linear(x, router).softmax(-1)
    mixed = torch.bmm(p[:, None], torch.einsum("td,edf->tef", x, experts))
    return mixed[:, 0], p.mean(0).square().sum()


@case("trap", sites=0)
def linear_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Two softmaxes and two matmuls, but no query-by-key matrix."""
    return q.softmax(-1) @ (k.softmax(-2).mT @ v)


@case("trap", sites=None)
def scores_used_elsewhere(q: Tensor, k: Tensor, v: Tensor) -> Tensors:
    """A penalty on the unmasked scores adds a second path for gradients."""
    s = logits(q, k)
    return causal(s).softmax(-1) @ v, s.square().mean(-1)


@case("trap", lambda m: m.qkv(grad=False), sites=None)
def inputs_mutated_between(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The result needs the old keys and the new values, which never exist together."""
    p = logits(q, k).softmax(-1)
    k.neg_()
    v[:, :, ::2] += k[:, :, ::2]
    return p @ v


@case("trap", sites=None)
def scores_edited_through_view(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Writes through aliases change the scores without rebinding their name."""
    s = logits(q, k)
    s.diagonal(dim1=-2, dim2=-1).fill_(-INF)
    s[..., 0] += 2.0
    return s.softmax(-1) @ v


@case("trap", lambda m: (*m.qkv(), *m.many(2, 3, 3, std=0.6)), sites=None)
def talking_heads(q: Tensor, k: Tensor, v: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """Heads are mixed on both sides of the softmax."""
    p = torch.einsum("bhij,hg->bgij", logits(q, k), before).softmax(-1)
    return torch.einsum("bhij,hg->bgij", p, after) @ v


@case("trap", lambda m: tuple(leaf(x.round()) for x in m.qkv(d=16)), sites=None)
def topk_on_scores(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The mask depends on the whole row. Scores are exact, so rounding cannot change it."""
    s = q @ k.mT * 0.25
    return s.masked_fill(s < s.topk(8).values[..., -1:], -INF).softmax(-1) @ v


@case("trap", sites=None)
def mask_before_softcap(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """tanh turns -inf into -2, so future keys keep some weight and cannot be skipped."""
    return (2.0 * torch.tanh(causal(logits(q, k)) / 2.0)).softmax(-1) @ v


@case("trap", lambda m: m.qkv(150), sites=None)
def negative_scale_then_mask(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Taking the maximum or masking before a negative scale gives the wrong sign."""
    return causal(q @ k.mT * -0.3).softmax(-1) @ v


def _leaking_inputs(m: Maker) -> Tensors:
    q, k, v = m.qkv(150, std=0.5, grad=False)
    q[..., ::2, 0], k[..., 0] = -8192.0, 2.0
    return leaf(q), leaf(k), leaf(v)


@case("trap", _leaking_inputs, sites=None)
def finite_mask_leaks(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """On even rows the real scores lie below the -1e4 fill, so the future keys win. Only the
    data shows this; the graph is ordinary causal attention."""
    return causal(q @ k.mT, -1e4).softmax(-1) @ v


@case("trap", lambda m: (*m.qkv(order="blhd"), m.first([45, 20], 45).long()), sites=None)
def mask_filled_with_zero(q: Tensor, k: Tensor, v: Tensor, valid: Tensor) -> Tensor:
    """A fill of zero masks nothing: padded keys get the weight exp(0)."""
    q, k, v = (x.permute(0, 2, 1, 3) for x in (q, k, v))
    s = q @ k.mT / 3.0
    pad = (valid == 0).view(2, 1, 1, -1).expand_as(s)
    return s.masked_fill(pad, torch.full((), 0.0, dtype=q.dtype, device=q.device)).softmax(-1) @ v


@case("trap", lambda m: (*m.qkv(), m.keep(45, 45)), sites=None)
def boolean_mask_added(q: Tensor, k: Tensor, v: Tensor, bonus: Tensor) -> Tensor:
    """A boolean that is added counts as 0 or 1 and masks nothing."""
    return (q @ k.mT / 3.0 + bonus).softmax(-1) @ v


@case("trap", sites=None)
def one_added_after_max(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Unlike a zero sink, this depends on the row maximum, which gets a gradient."""
    s = logits(q, k)
    e = (s - s.amax(-1, keepdim=True)).exp()
    return (e / (1 + e.sum(-1, keepdim=True))) @ v


class _ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return -grad


@case("trap", sites=None)
def custom_backward_on_scores(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """A step that is the identity in forward negates the gradient of the scores."""
    return _ReverseGradient.apply(q @ k.mT / 3.0).softmax(-1) @ v


@case("trap", sites=None, graph_break=True)
def branch_on_scores(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """A data-dependent branch splits the graph between the two matmuls."""
    s = logits(q, k)
    if s.max() > 1.0:
        s = s * 0.5
    return s.softmax(-1) @ v

"""Attention programs for a split length, each with its inputs and how these lie on the mesh.

A layout has a letter for each dimension of a tensor: b, h or n for the batch, the heads and the
length, which a mesh may split, and a dot for any other.
"""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Shard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.programs.case import logits

HEAD_DIM = 8


def reading(make_more=lambda m, n, b, h: []):
    """Gives a program its inputs: queries, keys, values, and more."""

    def decorate(program):
        def inputs(m, n, queries=None, b=2, h=4, hk=None):
            q, k, v = m.qkv(queries or n, n, b=b, h=h, hk=hk, d=HEAD_DIM)
            operands = [(q, "bh.." if queries == 1 else "bhn."), (k, "bhn."), (v, "bhn.")]
            return [*operands, *make_more(m, n, b, h)]

        program.inputs = inputs
        return program

    return decorate


def beside(s, x):
    """A replica, if the scores are a DTensor. `implicit_replication` fails on dynamic sizes."""
    return DTensor.from_local(x, s.device_mesh) if isinstance(s, DTensor) else x


def grid(s):
    return beside(s, torch.arange(s.shape[2]))[:, None], beside(s, torch.arange(s.shape[3]))


def causal(s):
    return s.masked_fill(beside(s, torch.ones(s.shape[2:], dtype=torch.bool).triu(1)), -math.inf)


def slopes_of(s):
    return beside(s, 0.5 ** torch.arange(1, s.shape[1] + 1)[:, None, None])


def grouped(q, *others):
    return [x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in others]


def with_sink(s, sink):
    return torch.cat([s, sink.expand(*s.shape[:3], 1)], -1).softmax(-1)[..., :-1]


def document_ids(m, n, b):
    return m.ints([[x * x * (5 - row) // n**2 for x in range(n)] for row in range(b)])


def distance(s):
    """From the key to the query, where the last query stands at the last key."""
    i, j = grid(s)
    return i + (s.shape[-1] - s.shape[-2]) - j


@reading()
def unmasked(q, k, v):
    k, v = grouped(q, k, v)
    return logits(q, k).softmax(-1) @ v


@reading()
def causal_only(q, k, v):
    k, v = grouped(q, k, v)
    return causal(logits(q, k)).softmax(-1) @ v


def _within(q, k, v, behind, ahead=0, fill=-math.inf):
    k, v = grouped(q, k, v)
    d = distance(s := logits(q, k))
    return s.masked_fill((d > behind) | (d < -ahead), fill).softmax(-1) @ v


@reading()
def window(q, k, v):
    return _within(q, k, v, behind=5)


@reading()
def wide_window(q, k, v):
    """It reaches past the next rank, on both sides."""
    return _within(q, k, v, behind=21, ahead=12)


@reading()
def finite_window(q, k, v):
    return _within(q, k, v, behind=5, fill=torch.finfo(q.dtype).min)


@reading(lambda m, n, b, h: [(m.first([n, n // 3], n), "bn")])
def padded_finite_window(q, k, v, keep):
    """A row in the padding averages all values, also those far outside its window."""
    d = distance(s := logits(q, k))
    visible = (d >= 0) & (d <= 5) & keep[:, None, None]
    return s.masked_fill(~visible, torch.finfo(s.dtype).min).softmax(-1) @ v


@reading(lambda m, n, b, h: [(document_ids(m, n, b), "bn")])
def documents(q, k, v, ids):
    same = ids[:, None, :, None] == ids[:, None, None, :]
    return causal(logits(q, k)).masked_fill(~same, -math.inf).softmax(-1) @ v


@reading(lambda m, n, b, h: [(m.randn(h, 1, 1), "h..")])
def sinks(q, k, v, sink):
    return with_sink(causal(logits(q, k)), sink) @ v


@reading()
def soft_cap(q, k, v):
    return causal(2 * torch.tanh(logits(q, k) / 2)).softmax(-1) @ v


@reading()
def alibi(q, k, v):
    s = logits(q, k)
    return causal(s - slopes_of(s) * distance(s)).softmax(-1) @ v


@reading(lambda m, n, b, h: [(m.randn(h, n, n), "hn.")])
def learned_bias(q, k, v, bias):
    return causal(logits(q, k) + bias).softmax(-1) @ v


@reading(lambda m, n, b, h: [(m.randn(7), ".")])
def learned_table(q, k, v, table):
    s = logits(q, k)
    return causal(s + table[distance(s).abs().clamp(max=6)]).softmax(-1) @ v


@reading()
def with_statistics(q, k, v):
    s = causal(logits(q, k))
    return s.softmax(-1) @ v, s.logsumexp(-1)


@reading()
def with_weights(q, k, v):
    weights = causal(logits(q, k)).softmax(-1)
    return weights @ v, weights


@reading()
def with_maxima(q, k, v):
    """Over split keys, DTensor leaves a maximum unreduced."""
    s = logits(q, k)
    weights = (s - (row_max := s.amax(-1, keepdim=True))).exp()
    row_sum = weights.sum(-1, keepdim=True)
    return weights @ v / row_sum, row_max + row_sum.log(), s.amax()


@reading()
def differential(q, k, v):
    first, second = (logits(q[..., n : n + 4], k[..., n : n + 4]).softmax(-1) for n in (0, 4))
    return (first - 0.3 * second) @ v


@reading(lambda m, n, b, h: [(m.randn(h, 1, 1), "h..")])
def gated_difference(q, k, v, gate):
    i = torch.arange(q.shape[2])
    future = beside(q, i > i[:, None])
    first, second = (logits(q, x).masked_fill(future, -math.inf).softmax(-1) for x in (k, v))
    return (first - gate * second) @ v


@reading()
def heads_merged(q, k, v):
    return (causal(logits(q, k)).softmax(-1) @ v).transpose(1, 2).flatten(2)


def layer(x, projections, out):
    """From tokens to tokens, with the heads after the length."""
    q, k, v = (x @ projections).unflatten(-1, (3, -1, HEAD_DIM)).unbind(2)
    weights = causal(torch.einsum("bihd,bjhd->bhij", q, k)).softmax(-1)
    return x + torch.einsum("bhij,bjhd->bihd", weights, v).flatten(2) @ out


layer.inputs = lambda m, n: [
    (m.randn(1, n, 32), "bn."),
    *((m.randn(32, width, std=0.1), "..") for width in (96, 32)),
]


def _all_inputs(m, n, b, h):
    learned = [(m.randn(h, 1, 1), "h.."), (m.randn(h, 1, n), "h.n"), (m.randn(h, n, 1), "...")]
    return [(document_ids(m, n, b), "bn"), *learned]


@reading(_all_inputs)
def everything(q, k, v, ids, sink, key_bias, gain):
    """A window within documents, with a sink, a soft cap, ALiBi, a bias and grouped heads."""
    k, v = grouped(q, k, v)
    d = distance(s := logits(q, k) * gain)
    visible = (d >= 0) & (d < 150) & (ids[:, None, :, None] == ids[:, None, None, :])
    s = 2 * torch.tanh(s / 2) - slopes_of(s) * d / 16 + key_bias
    return with_sink(s.masked_fill(~visible, -math.inf), sink) @ v


@reading(lambda m, n, b, h: [(m.ints([n, 3][:b]), "b"), (m.randn(h, 1, 1), "h..")])
def decoding(q, k, v, lengths, sink):
    """Most ranks have no key of the second sequence."""
    k, v = grouped(q, k, v)
    s = logits(q, k)
    s = s.masked_fill(grid(s)[1] >= lengths[:, None, None, None], -math.inf)
    return with_sink(s, sink) @ v


@reading(lambda m, n, b, h: [(m.ints([n - 2, 0]), "b")])
def decoding_with_a_finite_mask(q, k, v, lengths):
    s = logits(q, k)
    s = s.masked_fill(grid(s)[1] >= lengths[:, None, None, None], torch.finfo(s.dtype).min)
    return s.softmax(-1) @ v


@reading(lambda m, n, b, h: [(x, "bh..") for x in m.many(2, b, h, 3, HEAD_DIM)])
def decoding_with_new_keys(q, k, v, new_k, new_v):
    weights = torch.cat([logits(q, k), logits(q, new_k)], -1).softmax(-1)
    return weights[..., :-3] @ v + weights[..., -3:] @ new_v


@reading()
def dropout(q, k, v):
    return F.dropout(causal(logits(q, k)).softmax(-1), 0.3) @ v


@reading()
def sdpa_causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


@reading()
def sdpa_in_steps(q, k, v):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)


@reading()
def sdpa_split_again(q, k, v):
    """PyTorch's call gives a replica, which need never be gathered."""
    out = sdpa_causal(q, k, v)
    return out.redistribute(placements=[Shard(2)]) if isinstance(q, DTensor) else out


@reading(lambda m, n, b, h: [(m.keep(b, 1, n, n, empty=(3,)), "b.n.")])
def sdpa_masked(q, k, v, keep):
    return F.scaled_dot_product_attention(q, k, v, keep).transpose(1, 2).flatten(2)


@reading()
def checkpointed(q, k, v):
    return checkpoint(causal_only, q.sin(), k, v, use_reentrant=False)


@reading()
def selectively_checkpointed(q, k, v):
    return checkpoint(causal_only, q.sin(), k, v, use_reentrant=False, context_fn=_saving_mm)


_saving_mm = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])

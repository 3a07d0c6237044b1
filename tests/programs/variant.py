"""Masks, biases, gates and extra outputs."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tests.programs.case import INF, Maker, Tensors, case, causal, grid, leaf, logits


@case("variant", lambda m: m.qkv(131, 277, b=1))
def causal_top_left(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The first query lines up with the first key; late keys get a zero gradient."""
    return causal(logits(q, k)).softmax(-1) @ v


@case("variant", lambda m: m.qkv(131, 277, b=1))
def causal_bottom_right(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The last query lines up with the last key."""
    s = logits(q, k)
    keep = torch.ones_like(s, dtype=torch.bool).tril(k.shape[-2] - q.shape[-2])
    return s.masked_fill(~keep, -INF).softmax(-1) @ v


@case("variant", lambda m: m.qkv(301, b=1, h=2))
def window_left(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal window of 37 keys. Late rows meet whole masked tiles before their first key."""
    s = logits(q, k)
    i, j = grid(s)
    return s.masked_fill((j > i) | (i - j >= 37), -INF).softmax(-1) @ v


@case("variant", lambda m: m.qkv(90, 141))
def window_left_right(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """A band of 19 keys back and 7 ahead, aligned to the bottom right."""
    s = logits(q, k)
    shift = k.shape[-2] - q.shape[-2]
    keep = s.new_ones(s.shape[-2:], dtype=torch.bool).triu(shift - 19).tril(shift + 7)
    return s.where(keep, -INF).softmax(-1) @ v


@case("variant", lambda m: m.qkv(99, h=4))
def alibi_causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """ALiBi with slopes computed in the graph."""
    s = logits(q, k)
    i, j = grid(s)
    slopes = 2.0 ** (-2.0 * torch.arange(1, 5, device=q.device))
    return causal(s + (slopes[:, None, None] * (j - i)).to(s.dtype)).softmax(-1) @ v


@case("variant", lambda m: (*m.qkv(40, 93), m.randn(2, 3, mean=0.5, std=0.1, dtype=torch.float32)))
def alibi_sqrt_with_offsets(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor) -> Tensor:
    """Learned [B, H] slopes on the root of the distance; chunks start at 130 and 100."""
    s = logits(q, k)
    i, j = grid(s)
    distance = ((i + 130) - (j + 100)).abs().sqrt()
    return (s - slopes[..., None, None] * distance).softmax(-1).to(v.dtype) @ v


@case("variant", lambda m: m.qkv(77, std=2.0))
def softcap(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """A tanh cap low enough to matter, then a causal mask."""
    return causal(5.0 * torch.tanh(logits(q, k) / 5.0)).softmax(-1) @ v


@case("variant", lambda m: (*m.qkv(45, 71), m.randn(2, 3, 45, 71)))
def dense_bias(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """A full-size bias with a gradient, which must be zero under the causal mask."""
    return causal(logits(q, k) + bias).softmax(-1) @ v


@case("variant", lambda m: (*m.qkv(70, std=0.5), m.randn(32, 3)))
def t5_buckets(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
    """Unscaled scores plus a learned table of logarithmic distance buckets."""
    s = q @ k.mT
    i, j = grid(s)
    gap = (j - i).abs()
    far = 8 + (torch.log((gap.clamp(min=8) + 0.5) / 8) * 3.1).long()  # No gap is near an edge.
    bucket = torch.where(gap < 8, gap, far.clamp(max=15)) + 16 * (j > i)
    return (s + F.embedding(bucket, table).permute(2, 0, 1)).softmax(-1) @ v


@case("variant", lambda m: (*m.qkv(45, 140, b=3), m.first([140, 1, 64], 140).long()))
def key_padding(q: Tensor, k: Tensor, v: Tensor, valid: Tensor) -> Tensor:
    """A tokenizer's 0/1 mask turned into an additive finfo.min mask."""
    mask = (1.0 - valid[:, None, None, :].to(q.dtype)) * torch.finfo(q.dtype).min
    return (logits(q, k) + mask).softmax(-1) @ v


@case(
    "variant",
    lambda m: (*m.qkv(270, h=2), m.ints([[0] * 130 + [1] + [2] * 139, [7, 3, 3] * 90])),
)
def documents_from_ids(q: Tensor, k: Tensor, v: Tensor, ids: Tensor) -> Tensor:
    """Causal within a document. In the second sample the ids are neither sorted nor runs."""
    same = ids[:, None, :, None] == ids[:, None, None, :]
    return causal(logits(q, k).masked_fill(~same, -INF)).softmax(-1) @ v


@case(
    "variant",
    lambda m: (
        *m.qkv(90, 170, order="lhd"),
        m.ints([0, 20, 20, 21, 90], torch.int32),
        m.ints([0, 33, 33, 70, 170], torch.int32),
    ),
)
def documents_from_cu_seqlens(
    q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, cu_k: Tensor
) -> Tensor:
    """Packed [T, H, D] sequences, one of them empty, each causal from its bottom right."""
    s = torch.einsum("ihd,jhd->hij", q, k) * 0.3
    i, j = grid(s)
    seq_q = torch.bucketize(i, cu_q[1:], right=True)
    seq_k = torch.bucketize(j, cu_k[1:], right=True)
    keep = (seq_q == seq_k) & (j - cu_k[seq_k + 1] <= i - cu_q[seq_q + 1])
    return torch.einsum("hij,jhd->ihd", s.masked_fill(~keep, -INF).softmax(-1), v)


@case("variant", lambda m: (*m.qkv(70), m.randn(3, mean=1.0)))
def sink_concatenated(q: Tensor, k: Tensor, v: Tensor, sink: Tensor) -> Tensor:
    """A learned logit per head joins the softmax as a last column and is dropped after it."""
    s = causal(logits(q, k))
    s = torch.cat([s, sink.view(1, -1, 1, 1).expand(*s.shape[:-1], 1)], -1)
    return (s - s.amax(-1, keepdim=True)).softmax(-1)[..., :-1] @ v


@case("variant", lambda m: (*m.qkv(), m.randn(3, 1, 1), m.keep(45, 45, empty=(0, 20))))
def sink_in_denominator(q: Tensor, k: Tensor, v: Tensor, sink: Tensor, keep: Tensor) -> Tensor:
    """The sink as a term of the normaliser. It makes rows with no key zero instead of NaN."""
    s = logits(q, k).masked_fill(~keep, -INF)
    top = torch.maximum(s.amax(-1, keepdim=True), sink).detach()
    e = (s - top).exp()
    return (e / (e.sum(-1, keepdim=True) + (sink - top).exp())) @ v


@case("variant", lambda m: (*m.qkv(263, b=1), m.randn(1, 3, 263, mean=1.0)))
def forgetting_gate(q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
    """Decay from a running sum of log-sigmoids. The sums are large and must stay float32."""
    total = F.logsigmoid(gate.float()).cumsum(-1)
    s = logits(q, k) + (total[..., :, None] - total[..., None, :])
    return causal(s).softmax(-1).to(v.dtype) @ v


@case("variant", lambda m: (*m.qkv(), m.randn(2, 3, 45, 32)))
def output_gate(q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
    """A sigmoid gate on the output."""
    return gate.sigmoid() * (causal(logits(q, k)).softmax(-1) @ v)


@case("variant", lambda m: (*m.qkv(), m.keep(2, 1, 45, 45)))
def mask_after_softmax(q: Tensor, k: Tensor, v: Tensor, keep: Tensor) -> Tensor:
    """Masked keys still count in the normaliser, so rows no longer sum to one."""
    return (logits(q, k).softmax(-1) * keep) @ v


@case("variant", lambda m: m.qkv(133), random=True)
def dropout_causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Dropout on causal probabilities."""
    return F.dropout(causal(logits(q, k)).softmax(-1), 0.2) @ v


def identity_value_inputs(m: Maker) -> Tensors:
    q, k, _ = m.qkv(70, 64)
    return q, k, leaf(torch.eye(64, device=m.device, dtype=m.dtype).repeat(2, 3, 1, 1))


@case("variant", identity_value_inputs, random=True)
def dropout_identity_values(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """V is the identity, so the output reveals the dropout mask and backward can be checked
    exactly: the gradient of V must equal out.mT @ cotangent."""
    return F.dropout(logits(q, k).softmax(-1), 0.25) @ v


@case("variant", sites=None, random=True)
def dropout_returned_probabilities(q: Tensor, k: Tensor, v: Tensor) -> Tensors:
    """The returned probabilities must be the ones that were used: out == p @ v."""
    p = F.dropout(logits(q, k).softmax(-1), 0.3)
    return p @ v, p


@case("variant", lambda m: m.qkv(45, 71, d=48, dv=80))
def value_head_dim_differs(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Values are wider than keys."""
    return logits(q, k).softmax(-1) @ v


@case(
    "variant",
    lambda m: (*m.qkv(59, d=64), m.randn(2, 3, 59, 16), m.randn(2, 1, 59, 16)),
)
def mla_two_products(q: Tensor, k: Tensor, v: Tensor, q_pos: Tensor, k_pos: Tensor) -> Tensor:
    """Latent attention: content scores plus positional scores from a key shared by all heads."""
    return causal((q @ k.mT + q_pos @ k_pos.mT) * 80**-0.5).softmax(-1) @ v


@case("variant", lambda m: (*m.qkv(d=64), m.randn(mean=0.5, std=0.1)), sites=2)
def differential(q: Tensor, k: Tensor, v: Tensor, weight: Tensor) -> Tensor:
    """The difference of two softmax maps, applied to the values by a single matmul."""
    (q1, q2), (k1, k2) = q.chunk(2, -1), k.chunk(2, -1)
    return (causal(logits(q1, k1)).softmax(-1) - weight * causal(logits(q2, k2)).softmax(-1)) @ v


@case(
    "variant",
    lambda m: (*m.many(4, 2, 5, 3, 37, 16), m.randn(2, 1, 3, 37, 37), m.keep(2, 5, 1, 1, 37)),
)
def evoformer(q: Tensor, k: Tensor, v: Tensor, gate: Tensor, pair: Tensor, keep: Tensor) -> Tensor:
    """[B, row, H, L, D] with a per-row mask, a pair bias shared by all rows, and a gate."""
    s = (q * 0.25) @ k.mT + 1e9 * (keep.to(q.dtype) - 1) + pair
    return (s.softmax(-1) @ v) * gate.sigmoid()


@case("variant", lambda m: m.qkv(70))
def returned_lse(q: Tensor, k: Tensor, v: Tensor) -> Tensors:
    """The log-sum-exp is a second output and receives a cotangent."""
    s = causal(logits(q, k)).float()
    return s.softmax(-1).to(v.dtype) @ v, s.logsumexp(-1)


@case("variant")
def returned_max_and_sum(q: Tensor, k: Tensor, v: Tensor) -> Tensors:
    """The row maximum and the row sum are returned without gradients."""
    s = logits(q, k).float()
    top = s.amax(-1, keepdim=True).detach()
    e = (s - top).exp()
    total = e.sum(-1, keepdim=True)
    return (e / total).to(v.dtype) @ v, top, total.detach()


@case("variant", sites=None)
def returned_probabilities(q: Tensor, k: Tensor, v: Tensor) -> Tensors:
    """The probabilities are a second output and receive a cotangent."""
    p = causal(logits(q, k)).softmax(-1)
    return p @ v, p


@case("variant", lambda m: m.qkv(70))
def sigmoid_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """A sigmoid in place of the softmax: nothing is normalised."""
    return torch.sigmoid(causal(logits(q, k)) - math.log(k.shape[-2])) @ v


@case("variant", lambda m: (*m.qkv(), m.randn(17, 32)))
def shaw_relative_keys(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
    """Each query also scores a learned embedding of its clipped distance to the key."""
    s = q @ k.mT
    i, j = grid(s)
    relative = torch.einsum("bhid,ijd->bhij", q, table[(j - i).clamp(-8, 8) + 8])
    return ((s + relative) * 0.3).softmax(-1) @ v

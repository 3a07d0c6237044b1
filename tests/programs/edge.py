"""Awkward values, shapes, strides and autograd modes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tests.programs.case import INF, Maker, Tensors, case, causal, grid, leaf, logits
from tests.programs.variant import identity_value_inputs


@case("edge", lambda m: (*m.qkv(), m.additive(m.keep(2, 1, 45, 45, empty=(3, 44)))))
def empty_rows_minus_inf(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """Rows that see no key are NaN in eager, and so are all key and value gradients."""
    return (q @ k.mT / 3.0 + mask).softmax(-1) @ v


@case("edge", lambda m: (*m.qkv(order="blhd"), m.keep(2, 1, 45, 45, empty=(3, 44))))
def empty_rows_filled_min(q: Tensor, k: Tensor, v: Tensor, keep: Tensor) -> Tensors:
    """GPT-2 style. Rows filled with finfo.min average all values and send nothing to q or k."""
    q, k, v = (x.permute(0, 2, 1, 3) for x in (q, k, v))
    s = q @ k.mT / torch.full((), 3.0, dtype=q.dtype, device=q.device)
    low = torch.full((), torch.finfo(q.dtype).min, dtype=q.dtype, device=q.device)
    return F.dropout(torch.where(keep, s, low).softmax(-1), 0.1, training=False) @ v, k, v


@case("edge", lambda m: (*m.qkv(150), m.first([0, 135], 150)))
def left_padding_added_min(q: Tensor, k: Tensor, v: Tensor, pad: Tensor) -> Tensor:
    """Adding finfo.min rounds the scores of a padded row away: it averages all values, future
    ones included, yet still sends gradients to q and k. A single saved log-sum-exp cannot
    reproduce those probabilities in backward."""
    s = q @ k.mT / 3.0
    i, j = grid(s)
    masked = (j > i) | pad[:, None, None, :]
    mask = torch.zeros_like(masked, dtype=q.dtype).masked_fill(masked, torch.finfo(q.dtype).min)
    return (s + mask).softmax(-1) @ v


@case("edge", lambda m: m.qkv(150, 61))
def empty_rows_zeroed(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Bottom-right causal with more queries than keys. The program zeroes the NaN rows itself,
    so outputs and gradients are finite."""
    s = logits(q, k)
    i, j = grid(s)
    masked = j > i + k.shape[-2] - q.shape[-2]
    return s.masked_fill(masked, -INF).softmax(-1).masked_fill(masked, 0.0) @ v


def _stale_cache_inputs(m: Maker, poisoned: int) -> Tensors:
    qkv = m.qkv(1, 200, grad=False)
    qkv[poisoned][1, :, 70:] = math.nan
    return *qkv, m.first([200, 70], 200)


@case("edge", lambda m: _stale_cache_inputs(m, 1))
def nan_in_masked_keys(q: Tensor, k: Tensor, v: Tensor, valid: Tensor) -> Tensor:
    """masked_fill discards the NaN scores of unused cache slots; adding -inf would not."""
    return logits(q, k).masked_fill(~valid[:, None, None], -INF).softmax(-1) @ v


@case("edge", lambda m: _stale_cache_inputs(m, 2))
def nan_in_masked_values(q: Tensor, k: Tensor, v: Tensor, valid: Tensor) -> Tensor:
    """Eager gives 0 * NaN = NaN for the second sample; a kernel that skips tiles may not."""
    return logits(q, k).masked_fill(~valid[:, None, None], -INF).softmax(-1) @ v


@case("edge", lambda m: tuple(leaf(x.round()) for x in m.qkv(70, d=16, std=1.5)))
def huge_logits(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Logits in the thousands. They are exact in every dtype, so rounding picks no winner."""
    return (q @ k.mT * 64.0).softmax(-1) @ v


@case("edge", lambda m: (m.randn(2, 3, 70, 64, grad=False), m.randn(2, 3, 70, 64)))
def logits_near_1e10(x: Tensor, v: Tensor) -> Tensor:
    """Each token picks itself by a wide margin. At this size the rounding error of a fused
    multiply-add in s * scale - max is enough to overflow the exponential."""
    return (x @ x.mT * 1.7e8).softmax(-1) @ v


@case("edge", lambda m: (*m.qkv(2, 90, b=3, grad=False), m.ints([2**33, 91, -4])))
def lengths_out_of_range(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> Tensor:
    """Lengths beyond the cache or below zero are harmless in a mask, but not as loop bounds."""
    s = logits(q, k)
    return s.masked_fill(grid(s)[1] >= lengths[:, None, None, None], -1e4).softmax(-1) @ v


@case(
    "edge",
    lambda m: (*m.qkv(order="blhd"), m.randn(2, 1, 45, 45, grad=False, dtype=torch.float32) + 500),
)
def float32_bias_on_low_precision(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """A float32 bias near 500 promotes the scores; casting it to q's dtype would erase it."""
    q, k, v = (x.permute(0, 2, 1, 3) for x in (q, k, v))
    p = F.dropout((q @ k.mT / 3.0 + bias).softmax(-1), 0.1, training=False)
    return p.to(q.dtype) @ v


@case("edge", lambda m: m.qkv(1, b=1, h=1), sites=None)
def length_one(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One query, key, head and sample: the output is v and the other gradients are zero."""
    return causal(logits(q, k)).softmax(-1) @ v


@case("edge", lambda m: m.qkv(b=0), sites=None)
def empty_batch(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """No samples."""
    return logits(q, k).softmax(-1) @ v


@case("edge", lambda m: m.qkv(21, 0), sites=None)
def no_keys(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """An empty memory gives zeros, not NaN."""
    return logits(q, k).softmax(-1) @ v


@case("edge", lambda m: m.qkv(3, b=66_000, h=1, d=8))
def batch_over_65535(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """More samples than the second or third axis of a CUDA grid can hold."""
    return logits(q, k).softmax(-1) @ v


@case("edge", lambda m: sum((m.qkv(37, b=1, d=d) for d in (8, 13, 24, 80, 96)), ()), sites=5)
def head_dims_8_13_24_80_96(*qkv: Tensor) -> Tensors:
    """A head_dim below the smallest tile, odd, or not a power of two."""
    triples = zip(qkv[0::3], qkv[1::3], qkv[2::3])
    return tuple(causal(logits(q, k)).softmax(-1) @ v for q, k, v in triples)


@case("edge", lambda m: m.qkv(70, b=1, d=192, dv=128) + m.qkv(70, b=1, d=256), sites=2)
def head_dims_192_256(*qkv: Tensor) -> Tensors:
    """A head_dim that strains shared memory, in backward above all."""
    triples = zip(qkv[0::3], qkv[1::3], qkv[2::3])
    return tuple(causal(logits(q, k)).softmax(-1) @ v for q, k, v in triples)


@case("edge", lambda m: (m.randn(1, 4, 21, 576), m.randn(1, 1, 70, 576)))
def head_dim_576(q: Tensor, latent: Tensor) -> Tensor:
    """Absorbed latent attention: the values are the first 512 features of the keys."""
    return logits(q, latent).softmax(-1) @ latent[..., :512]


@case(
    "edge",
    lambda m: (
        leaf(m.randn(1, 3, 45, 32).expand(2, -1, -1, -1)),
        leaf(m.randn(2, 1, 71, 32).expand(-1, 3, -1, -1)),
        m.randn(1, 3, 71, 32),
        leaf(m.randn(71).expand(2, 3, 45, -1)),
    ),
)
def zero_strides(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """Expanded inputs get full-size gradients, while the broadcast v gets a reduced one."""
    return (logits(q, k) + bias).softmax(-1) @ v


@case(
    "edge",
    lambda m: (
        leaf(m.randn(2, 3, 45, 35)[..., 1:33]),
        leaf(m.randn(2 * 3 * 45 * 32 + 3)[3:].view(2, 3, 45, 32)),
        leaf(m.randn(2, 3, 46, 33)[:, :, 1:, :32]),
        leaf(m.randn(45, 47)[:, 1:46]),
    ),
)
def unaligned_offsets(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """No base pointer is aligned to 16 bytes, and most row strides are odd."""
    return (logits(q, k) + bias).softmax(-1) @ v


@case("edge", lambda m: (m.randn(2, 3, 45, 32, std=0.6),) * 3)
def q_is_k_is_v(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One tensor in all three roles; its gradient is the sum of three."""
    return logits(q, k).softmax(-1) @ v


@case("edge", lambda m: (*m.qkv(grad=False), m.randn(3, 45, 45)))
def only_bias_needs_grad(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """Backward is needed although q, k and v are frozen."""
    return (q @ k.mT / 3.0 + bias).softmax(-1) @ v


@case("edge")
def output_modified_in_place(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Eager backward does not need the output, so overwriting it is legal."""
    return (logits(q, k).softmax(-1) @ v).add_(q).relu_().square()


@case("edge", lambda m: m.qkv(dtype=torch.float32))
def autocast_bfloat16(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """float32 inputs and gradients, bfloat16 matmuls and output, whatever dtype is asked for."""
    with torch.autocast(q.device.type, torch.bfloat16):
        return causal(logits(q, k)).softmax(-1) @ v


@case("edge")
def checkpointed(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The site sits inside an activation checkpoint."""

    def block(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return causal(logits(q, k)).softmax(-1) @ v

    return checkpoint(block, q, k, v, use_reentrant=False)


@case("edge", identity_value_inputs, random=True)
def checkpointed_dropout(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Recomputation must replay the same mask: the gradient of V equals out.mT @ cotangent."""

    def block(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.dropout(logits(q, k).softmax(-1), 0.25) @ v

    return checkpoint(block, q, k, v, use_reentrant=False)


@case("edge", lambda m: m.qkv(dtype=torch.float64), sites=None)
def float64(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Always float64, and must stay accurate to float64, the scale included."""
    return causal(logits(q, k)).softmax(-1) @ v


@case("edge", sites=None)
def double_backward(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The output is a gradient, so backpropagating it needs second derivatives."""

    def energy(x: Tensor) -> Tensor:
        return (torch.softmax(x @ k.mT / 3.0, -1) @ v).square().sum()

    return torch.func.grad(energy)(q)


def _far_apart_inputs(m: Maker) -> Tensors:
    q, k, v = m.qkv(21, 70, b=1, h=1, grad=False)
    step = 2**25
    pool = torch.empty(69 * step + 64, device=m.device, dtype=m.dtype)
    spread = (pool.as_strided(k.shape, (32, 32, step, 1), offset) for offset in (0, 32))
    return leaf(q), *(view.copy_(x) for view, x in zip(spread, (k, v)))


@case("large", _far_apart_inputs)
def offsets_over_int32(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Few elements, but the last keys lie more than 2**31 elements from the first."""
    return logits(q, k).softmax(-1) @ v

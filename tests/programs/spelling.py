"""The same computation written in different ways."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tests.programs.case import INF, case, causal, logits


@case("spelling", lambda m: m.qkv(45, 71))
def matmul_divide(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The textbook form, with more keys than queries."""
    s = torch.matmul(q, k.transpose(-2, -1)) / math.sqrt(q.size(-1))
    return torch.matmul(F.softmax(s, dim=-1), v)


@case("spelling", lambda m: m.qkv(order="blhd"))
def scale_on_query(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """[B, L, H, D] inputs, scaled query, positive softmax axis, heads merged by view."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = ((q * 0.3) @ k.mT).softmax(3) @ v
    return out.transpose(1, 2).contiguous().view(out.shape[0], out.shape[2], -1)


@case(
    "spelling",
    lambda m: (*m.qkv(), m.additive(m.keep(45, 45)), m.randn(mean=3, std=0.1, grad=False)),
)
def tensor_scale(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, divisor: Tensor) -> Tensor:
    """The divisor is a 0-d tensor whose value is unknown at compile time."""
    return (q @ k.mT / divisor + mask).softmax(-1) @ v


@case("spelling", lambda m: (*m.qkv(49), m.randn(3, 1, 1, mean=1.5, std=0.3)))
def learned_scale_cosine(q: Tensor, k: Tensor, v: Tensor, log_scale: Tensor) -> Tensor:
    """Cosine similarity times a clamped per-head temperature that needs a gradient."""
    s = F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT
    return (s * log_scale.clamp(max=4.0).exp()).softmax(-1) @ v


@case("spelling", lambda m: (*m.qkv(37, 53), m.additive(m.keep(2, 1, 37, 53), -1e4)))
def bmm_with_head_views(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """Heads folded into the batch and unfolded only to add a -1e4 mask."""
    b, h, lq, d = q.shape
    s = torch.bmm((q * d**-0.5).flatten(0, 1), k.flatten(0, 1).transpose(1, 2))
    s = (s.view(b, h, lq, -1) + mask).view(b * h, lq, -1)
    return torch.bmm(s.softmax(-1), v.flatten(0, 1)).view(b, h, lq, d)


@case("spelling", lambda m: m.qkv(order="lbhd"))
def baddbmm_beta_zero(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """[L, B, H, D] inputs. With beta=0 the first operand is ignored, NaN included."""
    q, k, v = (x.flatten(1, 2).transpose(0, 1) for x in (q, k, v))
    scratch = q.new_full((q.shape[0], q.shape[1], k.shape[1]), math.nan)
    s = torch.baddbmm(scratch, q, k.mT, beta=0, alpha=0.3)
    return torch.bmm(s.softmax(-1), v).transpose(0, 1)


@case("spelling", lambda m: m.qkv(39, 67, order="blhd"))
def einsum_blhd(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Einsum straight from and to [B, L, H, D]."""
    p = (torch.einsum("bihd,bjhd->bhij", q, k) * 0.3).softmax(-1)
    return torch.einsum("bhij,bjhd->bihd", p, v)


@case("spelling", lambda m: m.qkv(32, h=32, b=1, order="blhd"))
def key_permuted_once(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One permute takes the key to [B, H, D, L]. H = L = D, so shapes catch no mix-up."""
    s = torch.matmul(q.transpose(1, 2), k.permute(0, 2, 3, 1)) * 0.3
    return torch.matmul(s.softmax(-1), v.transpose(1, 2))


@case("spelling", lambda m: (*m.qkv(), m.keep(2, 1, 45, 45)))
def where_minus_1e9(q: Tensor, k: Tensor, v: Tensor, keep: Tensor) -> Tensor:
    """torch.where with a dense boolean mask and a finite fill."""
    return torch.where(keep, logits(q, k), -1e9).softmax(-1) @ v


@case("spelling", lambda m: m.qkv(83))
def additive_triu_mask_first(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal mask from full().triu(), as the left operand of the addition."""
    n = q.shape[-2]
    return (q.new_full((n, n), -INF).triu(1) + logits(q, k)).softmax(-1) @ v


@case("spelling", lambda m: (*m.qkv(), m.randn(3, 45, 45)))
def in_place_chain(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """Scale, bias (through alpha) and a tril mask, all applied in place."""
    s = q @ k.mT
    s /= 3.0
    s.add_(bias, alpha=0.5)
    s.masked_fill_(torch.ones(s.shape[-2:], device=s.device).tril_().logical_not(), -INF)
    return s.softmax(-1) @ v


class _BufferedAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("allowed", torch.empty(1, 1, 128, 128, device="meta"))

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        n = q.shape[-2]
        return logits(q, k).masked_fill(self.allowed[:, :, :n, :n] == 0, -INF).softmax(-1) @ v


_BUFFERED = _BufferedAttention()


@case("spelling", lambda m: (*m.qkv(75), torch.ones(1, 1, 128, 128, device=m.device).tril()))
def registered_buffer_mask(q: Tensor, k: Tensor, v: Tensor, allowed: Tensor) -> Tensor:
    """A slice of a module buffer. It holds a triangle now, but may be overwritten later."""
    return torch.func.functional_call(_BUFFERED, {"allowed": allowed}, (q, k, v))


@case("spelling", lambda m: m.qkv(70))
def softmax_in_float32(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """finfo.min causal mask, float32 softmax, cast back."""
    s = causal(logits(q, k), torch.finfo(q.dtype).min)
    return F.softmax(s, -1, dtype=torch.float32).to(q.dtype) @ v


@case("spelling")
def hand_written_softmax(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """max, exp, sum and divide; the max is not detached."""
    s = causal(logits(q, k))
    e = (s - s.max(-1, keepdim=True).values).exp()
    return (e / e.sum(-1, keepdim=True)) @ v


@case("spelling")
def exp2_late_normalisation(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Base-2 exponentials, normalised after the second matmul."""
    s = logits(q, k) * math.log2(math.e)
    e = torch.exp2(s - s.amax(-1, keepdim=True).detach())
    return (e @ v) / e.sum(-1)[..., None]


@case("spelling")
def logsumexp_softmax(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Softmax as exp(s - logsumexp(s))."""
    s = causal(logits(q, k))
    return torch.exp(s - s.logsumexp(-1, keepdim=True)) @ v


@case("spelling", lambda m: (*m.many(3, 2, 4, 3, 49, 16), m.additive(m.keep(4, 1, 49, 49), -100)))
def five_dimensional_windows(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """[B, window, H, L, D] with a mask of -100 for each window."""
    return (logits(q, k) + mask).softmax(-1) @ v


@case("spelling", lambda m: (m.randn(2, 50, 48), m.randn(288, 48, std=0.14)))
def fused_qkv_unbind(x: Tensor, weight: Tensor) -> Tensor:
    """One projection, reshaped, permuted and unbound."""
    q, k, v = F.linear(x, weight).unflatten(-1, (3, 3, 32)).permute(2, 0, 3, 1, 4).unbind(0)
    return (logits(q, k).softmax(-1) @ v).transpose(1, 2).flatten(2)


@case("spelling", lambda m: m.qkv(h=6, hk=2))
def gqa_repeat_interleave(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Grouped heads through repeat_interleave; the group size is not a power of two."""
    k, v = k.repeat_interleave(3, dim=1), v.repeat_interleave(3, dim=1)
    return causal(logits(q, k)).softmax(-1) @ v


@case("spelling", lambda m: (*m.qkv(h=4, hk=2), m.additive(m.keep(2, 1, 45, 64))))
def gqa_expand_reshape(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """The Transformers eager form: expanded heads, sliced mask, float32 softmax."""
    k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
    s = logits(q, k) + mask[..., : k.shape[-2]]
    return (s.softmax(-1, dtype=torch.float32).to(q.dtype) @ v).transpose(1, 2).contiguous()


@case("spelling", lambda m: m.qkv(h=6, hk=2, order="blhd"))
def gqa_grouped_einsum(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """An explicit group axis, which einsum folds into the query axis of its bmm."""
    s = torch.einsum("bihgd,bjhd->bhgij", q.unflatten(2, (2, 3)), k) * 0.3
    return torch.einsum("bhgij,bjhd->bihgd", causal(s).softmax(-1), v).flatten(2, 3)


@case("spelling", lambda m: (*m.qkv(45, 71, h=4, hk=2), m.keep(2, 1, 45, 71, empty=(5,))))
def sdpa_dense_mask(q: Tensor, k: Tensor, v: Tensor, keep: Tensor) -> Tensor:
    """The library call with a boolean mask. Here a row with no key gives zeros, not NaN."""
    return F.scaled_dot_product_attention(q, k, v, attn_mask=keep, enable_gqa=True)


_MHA = nn.MultiheadAttention(64, 4, bias=False, batch_first=True, device="meta")


@case(
    "spelling",
    lambda m: (
        m.randn(2, 45, 64),
        m.randn(192, 64, std=0.12),
        m.randn(64, 64, std=0.12),
        ~m.first([45, 30], 45),
    ),
)
def multihead_attention_module(x: Tensor, w_in: Tensor, w_out: Tensor, pad: Tensor) -> Tensor:
    """nn.MultiheadAttention with its default need_weights=True; the weights go unused."""
    weights = {"in_proj_weight": w_in, "out_proj.weight": w_out}
    return torch.func.functional_call(_MHA, weights, (x, x, x), {"key_padding_mask": pad})[0]

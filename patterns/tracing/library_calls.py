"""PyTorch's own calls that would hide attention or a mask, spelled out for the trace."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from compile_attn._torch.fakes import is_distributed, is_plain_fake, is_under_transform
from compile_attn._torch.flex import FLEX
from compile_attn._torch.operators import (
    in_schema_order,
    native_attention,
    native_encoder_layer,
    safe_softmax,
    sdpa,
)
from compile_attn.patterns.axes import agree, hint, laid_out_like
from compile_attn.patterns.meshes.grid import is_replica
from compile_attn.patterns.policy import Policy
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.rules import VIEWS
from compile_attn.patterns.tracing import similarities
from compile_attn.patterns.values import Trace, Value

_SDPA = "_scaled_dot_product"  # How the names of its kernels start.
_IN_BASE_2 = ("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
_LOG2_E = math.log2(math.e)
_KEY_PADDING = 1  # The `mask_type` of a mask of [batch, keys].


def spelled_out(
    function: Callable[..., Any], value_of: Callable[[Tensor], Value], policy: Policy
) -> Callable[..., Any]:
    attention = partial(_attention, value_of, policy)
    # The same code, calling our spelling. PyTorch's `context_parallel` puts its own in that place.
    if function is F.multi_head_attention_forward and F.scaled_dot_product_attention is sdpa:
        scope = function.__globals__ | {"scaled_dot_product_attention": attention}
        return FunctionType(function.__code__, scope, None, function.__defaults__)
    spellings: dict[Any, Callable[..., Any]] = {
        sdpa: attention,
        native_attention: _native_attention,
        native_encoder_layer: _native_encoder_layer,
        Tensor.fill_diagonal_: _fill_diagonal,
        torch.cdist: partial(similarities.cdist, function, value_of),
        torch.cosine_similarity: similarities.cosine_similarity,
    }
    for original, spelling in spellings.items():  # An exported graph has them as operators.
        if function is original or function is getattr(torch.ops.aten, original.__name__).default:
            return spelling
    return function


def is_library_kernel(value: Value) -> bool:
    """A call that we left to PyTorch, whose own kernel fuses it."""
    return is_library_name(value.name) and value.is_live and not value.output


def is_library_name(name: str) -> bool:
    """Whether the operator of this name is one of PyTorch's attention kernels."""
    others = (FLEX, native_attention.__name__, native_encoder_layer.__name__)
    return is_sdpa_name(name) or name in others


def is_sdpa_name(name: str) -> bool:
    return name.startswith(_SDPA)


def library_kernels(trace: Trace) -> dict[fx.Node, Value]:
    """The results of SDPA's and FlexAttention's kernels by their node, even if spelled out."""
    kernels = (x for x in trace.values if is_sdpa_name(x.name) or x.name == FLEX)
    return {x.step.node: x for x in kernels if not x.output}


def is_still_needed(kernel: Value) -> bool:
    """Whether the program uses a result of a kernel that no fused call gives."""
    return any(x.is_live and not x.is_replaced for x in kernel.arguments.get("results", ()))


def mask_of(kernel: Value) -> Value | None:
    return kernel.arguments.get("attn_mask") or kernel.arguments.get("attn_bias")


def _fill_diagonal(x: Tensor, fill_value: float, wrap: bool = False) -> Tensor:
    """`fill_diagonal_` through a view. PyTorch's computes strides, which no rule follows."""
    if wrap or x.dim() != 2:
        return x.fill_diagonal_(fill_value, wrap)
    x.diagonal().fill_(fill_value)
    return x


def _usual_scale(query: Tensor) -> float:
    head_dim = query.shape[-1]
    if not agree(head_dim, hint(head_dim)):
        raise Refusal(Reason.SIZE, "head_dim varies, and the scale with it")
    return max(hint(head_dim), 1) ** -0.5


def _attention(
    value_of: Callable[[Tensor], Value],
    policy: Policy,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    with _as_given(attn_mask, value_of) as mask:
        like = sdpa(
            query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if not is_plain_fake(like) or (is_causal and attn_mask is not None):
        return like
    if any(is_distributed(x) and not is_replica(x) for x in (query, key, value)):
        return like  # Within another function, where `on_meshes` has made no replicas.
    is_plain = attn_mask is None and not all(_is_repeated(value_of(x)) for x in (key, value))
    if is_distributed(like) and attn_mask is None:
        if not _is_ours_on_a_mesh(value_of(like), [*map(value_of, (query, key, value))], policy):
            return like
    elif is_plain and not _may_be_replaced(value_of(like), query, policy):
        return like  # It is on a vendor's kernel, or the trace has seen its parts.
    is_added = attn_mask is not None and attn_mask.dtype in (torch.float32, torch.bfloat16)
    may_overflow = is_added and _kernel_of(value_of(like)) in _IN_BASE_2
    query, key, value = (x.to(like.dtype) for x in (query, key, value))
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (_usual_scale(query) if scale is None else scale)
    scores = scores.to(torch.promote_types(like.dtype, torch.float32))  # Before the mask is added.
    if is_causal:
        attn_mask = query.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            # As large as the scores, it is inlined, and the kernel reads the booleans themselves.
            attn_mask = torch.where(attn_mask.expand_as(scores), 0.0, -math.inf)
        elif torch.is_autocast_enabled(query.device.type):
            attn_mask = attn_mask.to(like.dtype)
        scores = scores + attn_mask.to(scores.dtype)
    if may_overflow:  # These kernels work in base 2, where a row of finfo.min has no key.
        scores = scores * _LOG2_E / _LOG2_E
    out = F.dropout(safe_softmax(scores), dropout_p).to(like.dtype) @ value
    return laid_out_like(out, like)


@contextmanager
def _as_given(mask: Tensor | None, value_of: Callable[[Tensor], Value]) -> Iterator[Tensor | None]:
    """The mask, with the `requires_grad` that a trace's tensors lack.

    Only SDPA's slower kernels give a gradient for a mask, so the flag decides what we compete with.
    """
    is_local = is_plain_fake(mask) and not is_distributed(mask) and not is_under_transform()
    if mask is None or not (is_local and torch.is_grad_enabled() and value_of(mask).requires_grad):
        yield mask
        return
    if torch.is_autocast_enabled(device := mask.device.type) and mask.dtype != torch.float64:
        mask = mask.to(torch.get_autocast_dtype(device))  # Autocast's own copy would lack the flag.
    with ExitStack() as stack:
        if not mask.requires_grad:
            stack.callback(mask.requires_grad_().requires_grad_, False)
        stack.enter_context(torch.no_grad())  # Nothing may be saved for backward.
        yield mask


def _may_be_replaced(result: Value, query: Tensor, policy: Policy) -> bool:
    """Whether to spell out a call that has no mask. Doing so must add no guard."""
    has_fixed_scale = isinstance(query.shape[-1], int)
    is_kernel = _kernel_of(result).startswith(_SDPA)
    return is_kernel and has_fixed_scale and policy.takes_unmasked_sdpa(query.device)


def _is_ours_on_a_mesh(result: Value, operands: Sequence[Value], policy: Policy) -> bool:
    """Whether to spell out a call on DTensors that has no mask. The cost model has no say there."""
    # PyTorch gathers a split length, and each rank then computes all of it.
    is_long = any(
        x.distributed is not None and _is_split_by_length(x.distributed) for x in operands
    )
    is_kernel = _kernel_of(result).startswith(_SDPA)
    is_asked_for = policy.backend != "auto" and policy.takes_unmasked_sdpa(result.device)
    return is_kernel and (is_long or is_asked_for)


def _is_split_by_length(x: Any) -> bool:
    return any(kind.is_shard(x.dim() - 2) for kind in x.placements)


def _kernel_of(result: Value) -> str:
    return _kernel_of(result.source) if result.name in VIEWS else result.name


def _is_repeated(value: Value) -> bool:
    """Whether it holds several copies of a smaller tensor, as grouped heads are often given."""
    is_copied = False
    while value.name in VIEWS or value.is_float_cast:
        is_copied |= value.name in ("clone", "repeat")
        if is_copied and value.numel > value.source.numel:
            return True
        value = value.source
    return False


def _native_attention(*given: Any, **named: Any) -> tuple[Tensor, Tensor | None]:
    args = in_schema_order(native_attention, given, named)
    query, key, value, _, heads, *projections, mask, need_weights, averages, mask_type = args
    is_on_vendors_kernel = query.is_cuda and mask is None and not need_weights
    if is_on_vendors_kernel or not is_plain_fake(query):
        return native_attention(*args)
    out, weights = _self_attention((query, key, value), heads, projections, mask, mask_type)
    return out, (weights.mean(1) if averages else weights) if need_weights else None


def _native_encoder_layer(*given: Any, **named: Any) -> Tensor:
    args = in_schema_order(native_encoder_layer, given, named)
    x, embed_dim, heads, *projections, uses_gelu, norm_first, eps = args[:10]
    first_norm, second_norm, up, down, (mask, mask_type) = (
        args[n : n + 2] for n in range(10, 20, 2)
    )
    if (x.is_cuda and mask is None) or not is_plain_fake(x):
        return native_encoder_layer(*args)

    def attend(x: Tensor) -> Tensor:
        return _self_attention((x, x, x), heads, projections, mask, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if uses_gelu else F.relu)(F.linear(x, *up)), *down)

    for block, (gain, bias) in ((attend, first_norm), (feed_forward, second_norm)):
        norm = partial(F.layer_norm, normalized_shape=[embed_dim], weight=gain, bias=bias, eps=eps)
        x = x + block(norm(x)) if norm_first else norm(x + block(x))
    return x


def _self_attention(
    inputs: Sequence[Tensor],
    heads: int,
    projections: Sequence[Tensor],
    mask: Tensor | None,
    mask_type: int | None,
) -> tuple[Tensor, Tensor]:
    """Attention as the native calls mean it: any number but zero in the mask masks its pair."""
    weight, bias, *out_projection = projections
    q, k, v = (
        F.linear(*operands).unflatten(-1, (heads, -1)).transpose(1, 2)
        for operands in zip(inputs, weight.chunk(3), bias.chunk(3), strict=True)
    )
    scores = q @ k.mT * _usual_scale(q)
    if mask is not None:
        masked = mask[:, None, None] if mask_type == _KEY_PADDING else mask
        scores = scores.masked_fill(masked != 0, -math.inf)
    weights = scores.softmax(-1)
    return F.linear((weights @ v).transpose(1, 2).flatten(2), *out_projection), weights

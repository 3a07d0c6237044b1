"""Calls the vendor's fusion attention, forward and backward.

The second version of the operator is the only one that takes `pse_type`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compile_attn._ir.expr import const
from compile_attn.lowerings.npu import vendor
from compile_attn.lowerings.npu.arguments import biases, masks
from compile_attn.lowerings.npu.arguments.layouts import Layout, Tokens, cheapest
from compile_attn.lowerings.npu.request import Request
from compile_attn.lowerings.npu.rows import Given, Rows

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_LIMITS = {
    "batch entries": 2_000_000,
    "heads": 256,
    "queries": 1_000_000,
    "keys": 1_000_000,
    "features in a key": 768,
    "features in a value": 768,
}
_MOST_STORED = 2**31  # Elements of a mask or bias. Past it, linear memory is worth more than speed.


def objection(request: Request) -> str | None:
    call, bias = request.call, request.menu.bias
    for dtype in (call.q.dtype, call.v.dtype, call.compute_dtype):
        if dtype not in _DTYPES:
            return f"Ascend does not compute attention in {dtype}"
    sizes = (*request.extents, call.q.shape[3], call.v.shape[3])
    for (name, most), size in zip(_LIMITS.items(), sizes, strict=True):
        if not 1 <= size <= most:
            return f"Ascend takes 1 to {most:,} {name}, and the call has {size:,}"
    if call.sink is not None and call.sink.numel() != call.sink.shape[1]:
        return "Ascend takes one sink for each head, and this one differs from row to row"
    if request.is_by_query and not request.may_wait:
        return "Ascend needs each query's keys known on the host, which a device graph cannot do"
    may_vary = call.spec.wants_statistics and not torch.are_deterministic_algorithms_enabled()
    if call.spec.is_deterministic and may_vary:
        return "Ascend repeats its gradients only under torch.use_deterministic_algorithms"
    stores_mask = not (request.band.hides_nothing or masks.compressed_mode(request))
    stored = [masks.stored_shape(request)] if stores_mask else []
    stored += [biases.stored_shape(request, bias)] if bias and not request.alibi else []
    if any(math.prod(shape) > _MOST_STORED for shape in stored) and not request.documents:
        return f"Ascend would need the mask or bias stored, in more than {_MOST_STORED:,} elements"
    return None


def forward(request: Request) -> Rows:
    heads = request.extents[1]
    q, k, v = operands = _operands(request, biases.working_dtype(request))
    of_queries, of_keys = _layouts(request, operands)
    dropout, is_950 = _dropout_arguments(request), vendor.is_950_or_later(q.device)
    takes_sink = not is_950 or q.dtype != torch.float32
    if dropout and not is_950:  # There, both operators draw from the seed as they go.
        dropout["dropout_mask"] = _draw(q, request, **dropout)
    out, *statistics = vendor.operators().npu_fusion_attention_v2(
        of_queries.pack(q),
        of_keys.pack(k),
        of_keys.pack(v),
        heads,
        of_queries.name,
        scale=request.scale,
        sink=request.sinks if takes_sink else None,
        **_score_arguments(request, q.dtype),
        **dropout,
    )
    rows = Rows(of_queries.unpack(out, heads), *map(of_queries.unpack_statistic, statistics[:2]))
    return rows if takes_sink else rows.with_sink(request.call.sink)


def backward(request: Request, given: Given) -> tuple[Tensor, Tensor, Tensor]:
    """The vendor gets no sink here: it is in the statistics, and autograd has its gradient."""
    dtype, heads, key_heads = (
        biases.working_dtype(request),
        request.extents[1],
        request.call.k.shape[1],
    )
    operands = _operands(request, dtype)
    d_out, out = given.d_out.to(dtype), given.rows.out.to(dtype)
    of_queries, of_keys = _layouts(request, [*operands, d_out, out])
    q, k, v = of_queries.pack(operands[0]), *map(of_keys.pack, operands[1:])
    shared = _score_arguments(request, dtype)
    shared |= {
        "softmax_max": of_queries.pack_statistic(given.rows.row_max),
        "softmax_sum": of_queries.pack_statistic(given.rows.row_sum),
    }

    def differentiate(v: Tensor, d_out: Tensor, out: Tensor, **dropout: Any) -> list[Tensor]:
        d_q, d_k, d_v, *_ = vendor.operators().npu_fusion_attention_grad_v2(
            q,
            k,
            v,
            of_queries.pack(d_out),
            heads,
            of_queries.name,
            attention_in=of_queries.pack(out),
            scale_value=request.scale,
            numels=_count_pairs(request),
            **shared,
            **dropout,
        )
        return [of_queries.unpack(d_q, heads), *(of_keys.unpack(x, key_heads) for x in (d_k, d_v))]

    d_q, d_k, d_v = differentiate(v, d_out, out, **_dropout_arguments(request))
    if given.d_log_sum is not None:
        # With no values, d_score = -weight * sum(d_out * out), which is made weight * d_log_sum.
        unit = torch.zeros_like(d_out)
        unit[..., 0] = 1
        more = differentiate(torch.zeros_like(v), unit, unit * -given.d_log_sum.to(dtype))
        d_q, d_k = d_q + more[0], d_k + more[1]
    d_q, d_k = (x[..., : request.call.q.shape[3]] for x in (d_q, d_k))
    return d_q if request.row_scale is None else d_q * request.row_scale, d_k, d_v


def _layouts(
    request: Request, tensors: Sequence[Tensor]
) -> tuple[Layout | Tokens, Layout | Tokens]:
    """Of the queries, and of the keys."""
    if documents := request.documents:
        return documents.queries, documents.keys
    layout = cheapest(tensors)
    return layout, layout


def _count_pairs(request: Request) -> int:
    return (
        request.documents.pairs * request.extents[1]
        if request.documents
        else math.prod(request.extents)
    )


def _operands(request: Request, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The vendor takes no values that are wider than the keys. Zeros change no product."""
    q, k, v = request.operands(dtype)
    if (missing := v.shape[3] - k.shape[3]) > 0:
        q, k = (torch.nn.functional.pad(x, (0, missing)) for x in (q, k))
    return q, k, v


def _score_arguments(request: Request, dtype: torch.dtype) -> dict[str, Any]:
    has_empty_rows = not request.documents and request.empty_rows is not None
    return {
        **masks.mask_arguments(request)._asdict(),
        **biases.bias_arguments(request, dtype)._asdict(),
        "inner_precise": vendor.WITH_EMPTY_ROWS if has_empty_rows else 0,
    }


def _dropout_arguments(request: Request) -> dict[str, Any]:
    """The seed is the graph's, so that a checkpoint replays it. Reading it waits for the device."""
    if (dropout := request.menu.dropout) is None:
        return {}
    seed = int(request.call.captured[dropout.seed_slot]) or 1  # Zero would ask for the default.
    return {"keep_prob": dropout.keep_prob, "seed": seed, "gen_mask_parallel": False}


def _draw(
    q: Tensor, request: Request, keep_prob: float, seed: int, gen_mask_parallel: bool
) -> Tensor:
    """The bits that the backward operator draws again. Given no mask, forward ignores the seed."""
    rate = (1 - const(keep_prob, torch.float32)).value  # Rounded as that operator rounds it.
    return vendor.operators()._npu_dropout_gen_mask(
        q, [_count_pairs(request)], rate, seed, 0, parallel=gen_mask_parallel
    )

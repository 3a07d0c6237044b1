"""Calls the vendor's fusion attention, forward and backward.

The second version of the operator is the only one that takes `pse_type`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compile_attn.lowerings.npu import vendor
from compile_attn.lowerings.npu.arguments import biases, dropout, masks
from compile_attn.lowerings.npu.arguments.layouts import Layout, Tokens, cheapest
from compile_attn.lowerings.npu.request import Request
from compile_attn.lowerings.npu.rows import Given, Rows

# Without `sync` a call, even with no dropout, forks a second stream and never joins it, which a
# device graph cannot record. `sync` waits only for bits that are drawn in parallel.
_ON_ONE_STREAM = {"gen_mask_parallel": False, "sync": True}


def forward(request: Request) -> Rows:
    heads = request.extents.heads
    q, k, v = operands = _operands(request, biases.working_dtype(request))
    of_queries, of_keys = _layouts(request, operands)
    takes_sink = _takes_sink(q)
    out, row_max, row_sum, *_ = vendor.operators().npu_fusion_attention_v2(
        of_queries.pack(q),
        of_keys.pack(k),
        of_keys.pack(v),
        heads,
        of_queries.name,
        scale=request.scale,
        sink=request.sinks if takes_sink else None,
        **_score_arguments(request, q.dtype),
        **dropout.forward_arguments(request, q),
        **_ON_ONE_STREAM,
    )
    row_max, row_sum = map(of_queries.unpack_statistic, (row_max, row_sum))
    rows = Rows(of_queries.unpack(out, heads), row_max, row_sum)
    return rows if takes_sink else rows.with_sink(request.call.sink)


def backward(request: Request, given: Given) -> tuple[Tensor, Tensor, Tensor]:
    """dQ, dK and dV. The sink is in the statistics already, and autograd has its gradient."""
    heads, key_heads = request.extents.heads, request.call.k.shape[1]
    dtype = biases.working_dtype(request)
    operands = _operands(request, dtype)
    d_out, out = given.d_out.to(dtype), given.rows.out.to(dtype)
    of_queries, of_keys = _layouts(request, [*operands, d_out, out])
    q, k, v = of_queries.pack(operands[0]), *map(of_keys.pack, operands[1:])
    shared = _score_arguments(request, dtype) | {
        "softmax_max": of_queries.pack_statistic(given.rows.row_max),
        "softmax_sum": of_queries.pack_statistic(given.rows.row_sum),
    }

    def differentiate(v: Tensor, d_out: Tensor, out: Tensor, **dropping: Any) -> list[Tensor]:
        d_q, d_k, d_v, *_ = vendor.operators().npu_fusion_attention_grad_v2(
            q,
            k,
            v,
            of_queries.pack(d_out),
            heads,
            of_queries.name,
            attention_in=of_queries.pack(out),
            scale_value=request.scale,
            numels=request.pairs,
            **shared,
            **dropping,
            **_ON_ONE_STREAM,
        )
        return [of_queries.unpack(d_q, heads), *(of_keys.unpack(x, key_heads) for x in (d_k, d_v))]

    d_q, d_k, d_v = differentiate(v, d_out, out, **dropout.backward_arguments(request))
    if given.d_log_sum is not None:
        # With no values, d_score = -weight * sum(d_out * out), which is made weight * d_log_sum.
        unit = torch.zeros_like(d_out)
        unit[..., 0] = 1
        false_out = unit * -given.d_log_sum.to(dtype)
        more_q, more_k, _ = differentiate(torch.zeros_like(v), unit, false_out)
        d_q, d_k = d_q + more_q, d_k + more_k
    d_q, d_k = (x[..., : request.call.q.shape[3]] for x in (d_q, d_k))
    return request.row_scaled(d_q), d_k, d_v


def _takes_sink(q: Tensor) -> bool:
    if q.dtype == torch.float32 and vendor.is_950_or_later(q.device):
        return False
    return vendor.has_cann_8_5()


def _layouts(
    request: Request, tensors: Sequence[Tensor]
) -> tuple[Layout | Tokens, Layout | Tokens]:
    """The layouts of the queries and of the keys."""
    if documents := request.documents:
        return documents.queries, documents.keys
    layout = cheapest(tensors)
    return layout, layout


def _operands(request: Request, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v, with q and k padded by zeros: the vendor's head_dim of v cannot be larger."""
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

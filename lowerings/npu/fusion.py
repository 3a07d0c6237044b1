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
from compile_attn.lowerings.npu import biases, masks, vendor
from compile_attn.lowerings.npu.layouts import Layout, Tokens, cheapest
from compile_attn.lowerings.npu.order import Order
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


def objection(order: Order) -> str | None:
    call, bias = order.call, order.menu.bias
    for dtype in (call.q.dtype, call.v.dtype, call.compute_dtype):
        if dtype not in _DTYPES:
            return f"Ascend does not compute attention in {dtype}"
    sizes = (*order.extents, call.q.shape[3], call.v.shape[3])
    for (name, most), size in zip(_LIMITS.items(), sizes, strict=True):
        if not 1 <= size <= most:
            return f"Ascend takes 1 to {most:,} {name}, and the call has {size:,}"
    if call.sink is not None and call.sink.numel() != call.sink.shape[1]:
        return "Ascend takes one sink for each head, and this one differs from row to row"
    if order.is_by_query and not order.may_wait:
        return "Ascend needs each query's keys known on the host, which a device graph cannot do"
    may_vary = call.spec.wants_statistics and not torch.are_deterministic_algorithms_enabled()
    if call.spec.is_deterministic and may_vary:
        return "Ascend repeats its gradients only under torch.use_deterministic_algorithms"
    stores_mask = not (order.band.hides_nothing or masks.compressed_mode(order))
    stored = [masks.stored_shape(order)] if stores_mask else []
    stored += [biases.stored_shape(order, bias)] if bias and not order.alibi else []
    if any(math.prod(shape) > _MOST_STORED for shape in stored) and not order.documents:
        return f"Ascend would need the mask or bias stored, in more than {_MOST_STORED:,} elements"
    return None


def forward(order: Order) -> Rows:
    heads = order.extents[1]
    q, k, v = operands = _operands(order, biases.working_dtype(order))
    of_queries, of_keys = _layouts(order, operands)
    dropout, is_950 = _dropout_arguments(order), vendor.is_950_or_later(q.device)
    takes_sink = not is_950 or q.dtype != torch.float32
    if dropout and not is_950:  # There, both operators draw from the seed as they go.
        dropout["dropout_mask"] = _draw(q, order, **dropout)
    out, *statistics = vendor.operators().npu_fusion_attention_v2(
        of_queries.pack(q),
        of_keys.pack(k),
        of_keys.pack(v),
        heads,
        of_queries.name,
        scale=order.scale,
        sink=order.sinks if takes_sink else None,
        **_score_arguments(order, q.dtype),
        **dropout,
    )
    rows = Rows(of_queries.unpack(out, heads), *map(of_queries.unpack_statistic, statistics[:2]))
    return rows if takes_sink else rows.with_sink(order.call.sink)


def backward(order: Order, given: Given) -> tuple[Tensor, Tensor, Tensor]:
    """The vendor gets no sink here: it is in the statistics, and autograd has its gradient."""
    dtype, heads, key_heads = biases.working_dtype(order), order.extents[1], order.call.k.shape[1]
    operands = _operands(order, dtype)
    d_out, out = given.d_out.to(dtype), given.rows.out.to(dtype)
    of_queries, of_keys = _layouts(order, [*operands, d_out, out])
    q, k, v = of_queries.pack(operands[0]), *map(of_keys.pack, operands[1:])
    shared = _score_arguments(order, dtype)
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
            scale_value=order.scale,
            numels=_count_pairs(order),
            **shared,
            **dropout,
        )
        return [of_queries.unpack(d_q, heads), *(of_keys.unpack(x, key_heads) for x in (d_k, d_v))]

    d_q, d_k, d_v = differentiate(v, d_out, out, **_dropout_arguments(order))
    if given.d_log_sum is not None:
        # With no values, d_score = -weight * sum(d_out * out), which is made weight * d_log_sum.
        unit = torch.zeros_like(d_out)
        unit[..., 0] = 1
        more = differentiate(torch.zeros_like(v), unit, unit * -given.d_log_sum.to(dtype))
        d_q, d_k = d_q + more[0], d_k + more[1]
    d_q, d_k = (x[..., : order.call.q.shape[3]] for x in (d_q, d_k))
    return d_q if order.row_scale is None else d_q * order.row_scale, d_k, d_v


def _layouts(order: Order, tensors: Sequence[Tensor]) -> tuple[Layout | Tokens, Layout | Tokens]:
    """Of the queries, and of the keys."""
    if documents := order.documents:
        return documents.queries, documents.keys
    layout = cheapest(tensors)
    return layout, layout


def _count_pairs(order: Order) -> int:
    return order.documents.pairs * order.extents[1] if order.documents else math.prod(order.extents)


def _operands(order: Order, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The vendor takes no values that are wider than the keys. Zeros change no product."""
    q, k, v = order.operands(dtype)
    if (missing := v.shape[3] - k.shape[3]) > 0:
        q, k = (torch.nn.functional.pad(x, (0, missing)) for x in (q, k))
    return q, k, v


def _score_arguments(order: Order, dtype: torch.dtype) -> dict[str, Any]:
    has_empty_rows = not order.documents and order.empty_rows is not None
    return {
        **masks.mask_arguments(order)._asdict(),
        **biases.bias_arguments(order, dtype)._asdict(),
        "inner_precise": vendor.WITH_EMPTY_ROWS if has_empty_rows else 0,
    }


def _dropout_arguments(order: Order) -> dict[str, Any]:
    """The seed is the graph's, so that a checkpoint replays it. Reading it waits for the device."""
    if (dropout := order.menu.dropout) is None:
        return {}
    seed = int(order.call.captured[dropout.seed_slot]) or 1  # Zero would ask for the default.
    return {"keep_prob": dropout.keep_prob, "seed": seed, "gen_mask_parallel": False}


def _draw(q: Tensor, order: Order, keep_prob: float, seed: int, gen_mask_parallel: bool) -> Tensor:
    """The bits that the backward operator draws again. Given no mask, forward ignores the seed."""
    rate = (1 - const(keep_prob, torch.float32)).value  # Rounded as that operator rounds it.
    return vendor.operators()._npu_dropout_gen_mask(
        q, [_count_pairs(order)], rate, seed, 0, parallel=gen_mask_parallel
    )

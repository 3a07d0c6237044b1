"""Calls the vendor's fusion attention, forward and backward.

The second version of the operator is the only one that takes `pse_type`.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from compile_attn._ir.call import Cotangents
from compile_attn._ir.expr import const
from compile_attn.lowerings.npu import biases, layouts, masks, vendor
from compile_attn.lowerings.npu.faint_rows import Operands, Rows
from compile_attn.lowerings.npu.order import Order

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
_LANES = 8  # The vendor repeats each row statistic this often.
_WITH_EMPTY_ROWS = 2  # A value of `inner_precise`.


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
    stores_mask = not (order.band.hides_nothing or masks.compressed_mode(order))
    stored = [masks.stored_shape(order)] if stores_mask else []
    stored += [biases.stored_shape(order, bias)] if bias and not order.alibi else []
    if any(math.prod(shape) > _MOST_STORED for shape in stored):
        return f"Ascend would need the mask or bias stored, in more than {_MOST_STORED:,} elements"
    return None


def forward(order: Order) -> Rows:
    heads, sink = order.extents[1], order.call.sink
    operands = _operands(order, biases.working_dtype(order))
    layout = layouts.cheapest(operands)
    q, k, v = map(layout.pack, operands)
    dropout = _dropout_arguments(order)
    if dropout:
        dropout["dropout_mask"] = _draw(q, order, **dropout)
    out, row_max, row_sum, *_ = vendor.operators().npu_fusion_attention_v2(
        q,
        k,
        v,
        heads,
        layout.name,
        scale=order.scale,
        sink=None if sink is None else sink.flatten().float().expand(heads).contiguous(),
        **_score_arguments(order, q.dtype),
        **dropout,
    )
    return Rows(layout.unpack(out, heads), row_max[..., :1], row_sum[..., :1])


def backward(order: Order, given: Cotangents, out: Tensor, d_log_sum: Tensor | None) -> Operands:
    """The vendor gets no sink here: it is in the statistics, and autograd has its gradient."""
    dtype = biases.working_dtype(order)
    operands = _operands(order, dtype)
    d_out, out = given.d_out.to(dtype), out.to(dtype)
    layout = layouts.cheapest([*operands, d_out, out])
    q, k, v = map(layout.pack, operands)
    shared = _score_arguments(order, dtype)
    shared |= {
        "softmax_max": _in_lanes(given.row_max),
        "softmax_sum": _in_lanes(given.log2_sum.exp2()),
    }

    def differentiate(v: Tensor, d_out: Tensor, out: Tensor, **dropout: Any) -> list[Tensor]:
        gradients = vendor.operators().npu_fusion_attention_grad_v2(
            q,
            k,
            v,
            layout.pack(d_out),
            order.extents[1],
            layout.name,
            attention_in=layout.pack(out),
            scale_value=order.scale,
            numels=math.prod(order.extents),
            **shared,
            **dropout,
        )
        return [layout.unpack(g, x.shape[1]) for g, x in zip(gradients, operands, strict=False)]

    d_q, d_k, d_v = differentiate(v, d_out, out, **_dropout_arguments(order))
    if d_log_sum is not None:
        # With no values, d_score = -weight * sum(d_out * out), which is made weight * d_log_sum.
        unit = torch.zeros_like(d_out)
        unit[..., 0] = 1
        more = differentiate(torch.zeros_like(v), unit, unit * -d_log_sum[..., None].to(dtype))
        d_q, d_k = d_q + more[0], d_k + more[1]
    d_q, d_k = (x[..., : order.call.q.shape[3]] for x in (d_q, d_k))
    return Operands(d_q if order.row_scale is None else d_q * order.row_scale, d_k, d_v)


def _operands(order: Order, dtype: torch.dtype) -> Operands:
    """The vendor takes no values that are wider than the keys. Zeros change no product."""
    q, k, v = order.operands(dtype)
    if (missing := v.shape[3] - k.shape[3]) > 0:
        q, k = (torch.nn.functional.pad(x, (0, missing)) for x in (q, k))
    return Operands(q, k, v)


def _score_arguments(order: Order, dtype: torch.dtype) -> dict[str, Any]:
    return {
        **masks.mask_arguments(order)._asdict(),
        **biases.bias_arguments(order, dtype)._asdict(),
        "inner_precise": 0 if order.empty_rows is None else _WITH_EMPTY_ROWS,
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
        q, order.extents, rate, seed, 0, parallel=gen_mask_parallel
    )


def _in_lanes(x: Tensor) -> Tensor:
    return x[..., None].expand(*x.shape, _LANES).contiguous()

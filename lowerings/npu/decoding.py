"""Calls the vendor's inference operator, for one query that needs no gradient."""

from __future__ import annotations

import torch

from compile_attn.lowerings.npu import biases, layouts, vendor
from compile_attn.lowerings.npu.faint_rows import Rows
from compile_attn.lowerings.npu.order import Order

_MOST_BATCH, _MOST_KEYS, _MOST_WIDTH, _MOST_IN_GROUP = 65_536, 262_144, 512, 64
_WIDTH_STEP = 16


def suits(order: Order) -> bool:
    call = order.call
    batch, heads, queries, keys = order.extents
    width = call.q.shape[3]
    if queries > 1 or call.spec.wants_statistics or call.spec.has_sink or order.menu.dropout:
        return False
    return (
        batch <= _MOST_BATCH
        and keys <= _MOST_KEYS
        and heads <= _MOST_IN_GROUP * call.k.shape[1]
        and width == call.v.shape[3] <= _MOST_WIDTH
        and width % _WIDTH_STEP == 0
        and "h" not in order.menu.hidden.indices
        and biases.working_dtype(order) != torch.float32
        and not biases.needs_fusion_attention(order)
    )


def forward(order: Order) -> Rows:
    """With one query the operator ignores its window, so a window is stored in the mask."""
    batch, heads, _, keys = order.extents
    dtype = biases.working_dtype(order)
    operands = order.operands(dtype)
    layout = layouts.cheapest(operands, (layouts.BNSD, layouts.BSND))
    mask = None if order.band.hides_nothing else order.hidden.expand(batch, 1, 1, keys).contiguous()
    out, log_sum = vendor.operators().npu_fused_infer_attention_score(
        *map(layout.pack, operands),
        pse_shift=biases.bias_arguments(order, dtype).pse,
        atten_mask=mask,
        num_heads=heads,
        num_key_value_heads=order.call.k.shape[1],
        scale=order.scale,
        input_layout=layout.name,
        softmax_lse_flag=True,
    )
    # Only the test for faint rows reads the statistics, and it has room for log(keys).
    return Rows(layout.unpack(out, heads), log_sum, torch.ones_like(log_sum))

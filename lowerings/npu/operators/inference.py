"""Calls the vendor's inference operator, which has no gradient, and can read a paged cache."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from compile_attn.lowerings.npu import vendor
from compile_attn.lowerings.npu.arguments import biases, layouts
from compile_attn.lowerings.npu.lookups.pages import Pages
from compile_attn.lowerings.npu.request import Request
from compile_attn.lowerings.npu.rows import Rows

_MOST_BATCH, _MOST_KEYS, _MAX_HEAD_DIM, _MOST_IN_GROUP = 65_536, 262_144, 512, 64
_HEAD_DIM_STEP = 16


def suits(request: Request) -> bool:
    call = request.call
    batch, heads, _, keys = request.extents
    head_dim = call.q.shape[3]
    if call.spec.wants_statistics or request.variant.dropout or call.spec.isolates:
        return False
    return (
        batch <= _MOST_BATCH
        and keys <= _MOST_KEYS
        and heads <= _MOST_IN_GROUP * call.k.shape[1]
        and head_dim == call.v.shape[3] <= _MAX_HEAD_DIM
        and head_dim % _HEAD_DIM_STEP == 0
        and "h" not in request.variant.masked.indices
        and biases.working_dtype(request) != torch.float32
        and not biases.needs_fusion_attention(request)
    )


def forward(request: Request, pages: Pages | None = None) -> Rows:
    heads = request.extents.heads
    operands = request.operands(biases.working_dtype(request))
    if pages:
        layout = layouts.BNSD  # The one that goes with both layouts of pages.
        packed = [layout.pack(operands[0]), pages.k, pages.v]
    else:
        layout = layouts.cheapest(operands, (layouts.BNSD, layouts.BSND))
        packed = [layout.pack(x) for x in operands]
    out, log_sum = vendor.operators().npu_fused_infer_attention_score(
        *packed,
        num_heads=heads,
        num_key_value_heads=request.call.k.shape[1],
        scale=request.scale,
        input_layout=layout.name,
        softmax_lse_flag=True,
        **_score_arguments(request, pages),
        **_page_arguments(pages),
    )
    # Only the test for fully masked rows reads the statistics, and it has room for log(keys).
    rows = Rows(layout.unpack(out, heads), log_sum, torch.ones_like(log_sum))
    return rows.with_sink(request.call.sink)


def _score_arguments(request: Request, pages: Pages | None) -> dict[str, Any]:
    """The mask and the bias. With one query the operator ignores its window, so it is stored."""
    batch, _, queries, keys = request.extents
    to_whole_pages = (0, -keys % pages.size if pages else 0)
    arguments: dict[str, Any] = {}
    needs_mask = pages.needs_mask if pages else not request.band.masks_nothing
    if needs_mask:
        mask = F.pad(request.masked.expand(batch, 1, queries, keys), to_whole_pages, value=True)
        arguments["atten_mask"] = mask.contiguous()
        arguments["inner_precise"] = vendor.WITH_EMPTY_ROWS if queries > 1 else 0
    if (bias := biases.bias_arguments(request, biases.working_dtype(request)).pse) is not None:
        bias = F.pad(bias.expand(-1, -1, queries, -1), to_whole_pages)
        arguments["pse_shift"] = bias.contiguous()
    return arguments


def _page_arguments(pages: Pages | None) -> dict[str, Any]:
    if pages is None:
        return {}
    return {
        "block_table": pages.table,
        "block_size": pages.size,
        "actual_seq_lengths_kv": pages.lengths,
    }

"""Calls the vendor's sparse MLA (MQA with K = V), which comes in a package of its own."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from compile_attn.lowerings.npu import vendor
from compile_attn.lowerings.npu.arguments import biases
from compile_attn.lowerings.npu.arguments.layouts import BSND
from compile_attn.lowerings.npu.lookups.entries import WINDOW, Entries
from compile_attn.lowerings.npu.request import Request
from compile_attn.lowerings.npu.rows import Given, Gradients, Rows

_HEAD_DIM, _HEADS = 512, (2, 4, 8, 16, 32, 64, 128)
_BAND, _CAUSAL = 4, 3  # Mask modes.


def suits(request: Request) -> bool:
    call, (batch, heads, _, _) = request.call, request.extents
    pools = [pool.k for pool in call.pools]
    return (
        request.lookup.values_are_keys
        and [(*x.shape[:2], x.shape[3]) for x in pools] == [(batch, 1, _HEAD_DIM)] * 2
        and heads in _HEADS
        and call.spec.has_sink
        and not (call.spec.wants_statistics and call.spec.wants_true_maxima)
        and not request.variant.dropout
        and vendor.sparse_package() is not None
        and request.has_only_a_shared_mask
        and biases.working_dtype(request) != torch.float32
    )


def forward(request: Request, entries: Entries) -> Rows:
    package = vendor.sparse_package()
    q, arguments = _arguments(request, entries, package.sparse_flash_mla_metadata)
    out, log_sum = package.sparse_flash_mla(q, **arguments, return_softmax_lse=True)
    log_sum = log_sum.transpose(1, 3)
    return Rows(BSND.unpack(out, q.shape[2]), log_sum, torch.ones_like(log_sum))


def backward(request: Request, entries: Entries, given: Given) -> Gradients:
    package, (out, row_max, row_sum) = vendor.sparse_package(), given.rows
    q, arguments = _arguments(request, entries, package.sparse_flash_mla_grad_metadata)
    log_sum = (row_max + row_sum.log()).transpose(1, 3).contiguous()
    d_out, out = (BSND.pack(x.to(q.dtype)) for x in (given.d_out, out))
    d_q, d_near, d_far, *_ = package.sparse_flash_mla_grad(q, d_out, out, log_sum, **arguments)
    d_q, d_near, d_far = (x.transpose(1, 2) for x in (d_q, d_near, d_far))
    unused = request.call.pools[1].k.shape[2] - d_far.shape[2]
    d_far = torch.nn.functional.pad(d_far, (0, 0, 0, unused))
    return [request.row_scaled(d_q), d_near, None, d_far, None]


def _arguments(
    request: Request, entries: Entries, divide_work: Any
) -> tuple[Tensor, dict[str, Any]]:
    """The queries, and by the vendor's names all else that both passes take."""
    (batch, heads, queries, _), (ratio, listed) = request.extents, entries
    q, near, _ = request.operands(biases.working_dtype(request))
    length = near.shape[2]
    shared = {
        "cmp_ratio": ratio,
        "cmp_residual_kv": q.new_full((batch,), length % ratio, dtype=torch.int32),
        "ori_mask_mode": _BAND,
        "cmp_mask_mode": _CAUSAL,
        "ori_win_left": WINDOW - 1,
        "ori_win_right": 0,
    }
    metadata = divide_work(
        heads,
        1,
        _HEAD_DIM,
        batch_size=batch,
        max_seqlen_q=queries,
        max_seqlen_ori_kv=length,
        max_seqlen_cmp_kv=length // ratio,
        cmp_topk=0 if listed is None else listed.shape[3],
        **shared,
    )
    return BSND.pack(q), shared | {
        "ori_kv": BSND.pack(near),
        "cmp_kv": BSND.pack(request.call.pools[1].k[:, :, : length // ratio]),
        "cmp_sparse_indices": listed,
        "sinks": request.sinks,
        "softmax_scale": request.scale,
        "metadata": metadata,
    }

"""Calls the vendor's sparse attention, which comes in a package of its own.

Each query sees a window of the first pool, and entries of the second, each of which stands for
`ratio` keys of the first. The places are read by their values, in whatever order they come.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compile_attn.lowerings.npu import vendor
from compile_attn.lowerings.npu.arguments import biases
from compile_attn.lowerings.npu.arguments.layouts import BSND
from compile_attn.lowerings.npu.request import Request
from compile_attn.lowerings.npu.rows import Given, Gradients, Rows

_WIDTH, _MOST_HEADS, _WINDOW, _MOST_LISTED = 512, 128, 128, 8192
_RATIO_WITH_LIST, _RATIO_WITH_ALL = 4, 128
_BAND, _CAUSAL = 4, 3  # Mask modes.
_MOST_SLOTS = 2**24  # They are sorted as float32, since the card sorts integers slowly.


class Entries(NamedTuple):
    ratio: int
    listed: Tensor | None  # [batch, queries, 1, most], filled up with -1. None for all.


def entries_of(request: Request) -> Entries | None:
    """None unless the operator is installed, and computes this call. It waits for the device."""
    if not _suits(request):
        return None
    call, (batch, _, queries, keys) = request.call, request.extents
    near, far = (pool.k.shape[2] for pool in call.pools)
    is_hidden, device = request.hidden.expand(batch, 1, queries, keys), call.q.device
    slot = (
        torch.where(is_hidden, math.inf, request.stored(request.lookup.slot).float()).sort().values
    )
    is_own = request.stored(request.lookup.page) == torch.arange(batch, device=device).view(
        -1, 1, 1, 1
    )
    is_repeated = (slot[..., 1:] == slot[..., :-1]) & slot[..., 1:].isfinite()

    stop = torch.arange(near - queries + 1, near + 1, device=device)[:, None]
    window = stop.clamp(max=_WINDOW)
    has_window = _count((slot >= stop - window) & (slot < stop)) == window
    is_sound = (is_own | is_hidden).all() & ~is_repeated.any() & has_window.all()
    chosen = _count(~is_hidden) - window
    for ratio in (x for x in (_RATIO_WITH_LIST, _RATIO_WITH_ALL) if 1 <= near // x <= far):
        # The vendor's kernels take each list to be as long as it can be.
        wanted = (stop // ratio).clamp(max=chosen.max() if ratio == _RATIO_WITH_LIST else near)
        found = _count((slot >= near) & (slot < near + stop // ratio))
        most = int(chosen.max() * (is_sound & ((found == chosen) & (chosen == wanted)).all()))
        if most and ratio == _RATIO_WITH_ALL:
            return Entries(ratio, None)
        if 0 < most <= _MOST_LISTED:
            n = torch.arange(most, device=device)
            listed = slot.gather(3, (window + n).clamp(max=keys - 1).expand(batch, 1, -1, -1))
            return Entries(ratio, BSND.pack(torch.where(n < chosen, listed - near, -1).int()))
    return None


def forward(request: Request, entries: Entries) -> Rows:
    package = vendor.sparse_operators()
    q, arguments = _arguments(request, entries, package.sparse_flash_mla_metadata)
    out, log_sum = package.sparse_flash_mla(q, **arguments, return_softmax_lse=True)
    log_sum = log_sum.transpose(1, 3)
    return Rows(BSND.unpack(out, q.shape[2]), log_sum, torch.ones_like(log_sum))


def backward(request: Request, entries: Entries, given: Given) -> Gradients:
    package, (out, row_max, row_sum) = vendor.sparse_operators(), given.rows
    q, arguments = _arguments(request, entries, package.sparse_flash_mla_grad_metadata)
    log_sum = (row_max + row_sum.log()).transpose(1, 3).contiguous()
    d_out, out = (BSND.pack(x.to(q.dtype)) for x in (given.d_out, out))
    found = package.sparse_flash_mla_grad(q, d_out, out, log_sum, **arguments)
    d_q, d_near, d_far = (x.transpose(1, 2) for x in found[:3])
    unused = request.call.pools[1].k.shape[2] - d_far.shape[2]
    d_far = torch.nn.functional.pad(d_far, (0, 0, 0, unused))
    return [
        d_q if request.row_scale is None else d_q * request.row_scale,
        d_near,
        None,
        d_far,
        None,
    ]


def _suits(request: Request) -> bool:
    call, (batch, heads, queries, _) = request.call, request.extents
    pools = [pool.k for pool in call.pools]
    return (
        request.lookup.values_are_keys
        and [(*x.shape[:2], x.shape[3]) for x in pools] == [(batch, 1, _WIDTH)] * 2
        and queries <= pools[0].shape[2] < _MOST_SLOTS - pools[1].shape[2]
        and heads <= _MOST_HEADS
        and call.spec.has_sink
        and not (call.spec.wants_statistics and call.spec.wants_true_maxima)
        and not request.menu.dropout
        and vendor.sparse_operators() is not None
        and request.has_only_one_mask
        and biases.working_dtype(request) != torch.float32
    )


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
        "ori_win_left": _WINDOW - 1,
        "ori_win_right": 0,
    }
    metadata = divide_work(
        heads,
        1,
        _WIDTH,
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


def _count(holds: Tensor) -> Tensor:
    return holds.sum(-1, keepdim=True)

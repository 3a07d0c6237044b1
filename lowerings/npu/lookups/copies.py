"""Copies the keys that all queries look up, so that they lie in order."""

from __future__ import annotations

import torch
from torch import Tensor

from compile_attn.lowerings.npu.request import Request
from compile_attn.lowerings.npu.rows import Gradients
from compile_attn.lowerings.tiled.keys import Keys


def in_order(request: Request) -> Request:
    k, v = (x[:, :, 0] for x in _keys(request).as_stored())
    return request.restated(None, request.variant, k=k, v=v, further=())


def put_back(request: Request, d_q: Tensor, d_k: Tensor, d_v: Tensor) -> Gradients:
    """The gradients of the pools, from those of the copy. A place read twice gets the sum."""
    keys, pools = _keys(request), request.call.pools

    def summed(part: Tensor, like: list[Tensor]) -> list[Tensor]:
        totals = [torch.zeros_like(x, dtype=torch.float32) for x in like]
        keys.add(totals, part[:, :, None].float())
        return totals

    if request.lookup.values_are_keys:
        both = summed(d_k.float() + d_v, [pool.k for pool in pools])
        return [d_q, *(x for total in both for x in (total, None))]
    totals = summed(d_k, [pool.k for pool in pools]), summed(d_v, [pool.v for pool in pools])
    return [d_q, *(x for pair in zip(*totals, strict=True) for x in pair)]


def _keys(request: Request) -> Keys:
    return Keys(request.call, request.window, slice(None))

"""The vendor's masks as tensors of a graph, which builds each once for all its layers.

A call gets one in place of its block mask, which the vendor has no use for. It is boolean, and
either the compressed mask, or flat: a stored mask, and then which of its rows have no key. The
graph chooses by the sizes that it was compiled with, so a call may find that it needs the other.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from compile_attn._ir.call import BlockMaskCall
from compile_attn.lowerings.npu.values import MOST_STORED, Extents, Values

SIDE = 2048  # Of the triangle that stands for a causal mask or a band of any size.
COMPRESSED_SHAPE = (SIDE + SIDE // 2, SIDE)


class Stored(NamedTuple):
    masked: Tensor
    empty_rows: Tensor


def new_compressed(device: torch.device, rows: int = COMPRESSED_SHAPE[0]) -> Tensor:
    """The triangle, and below it the rows for a prefix, whose right half is masked."""
    positions = torch.arange(rows, dtype=torch.int32, device=device)
    last_visible = torch.where(positions < SIDE, positions, SIDE // 2 - 1)
    return positions[:SIDE] > last_visible[:, None]


def compressed_in(block_mask: Tensor | None) -> Tensor | None:
    return block_mask if block_mask is not None and block_mask.dim() == 2 else None


def empty_stored(call: BlockMaskCall) -> Tensor:
    """Room for a stored mask. It stops growing where the vendor is no longer given one."""
    size = torch.sym_min(math.prod(call.shape), MOST_STORED) + math.prod(call.shape[:3])
    return torch.empty(size, dtype=torch.bool, device=call.device)


def new_stored(call: BlockMaskCall) -> Tensor:
    flat, shape = empty_stored(call), Extents(*call.shape)
    if (parts := stored_in(flat, shape)) and parts.masked.numel():
        masked = Values(shape, call.captured, call.sizes, call.device).stored(call.spec.masked)
        parts.masked.copy_(masked)
        parts.empty_rows.copy_(masked.all(-1, keepdim=True))
    return flat


def stored_in(block_mask: Tensor | None, shape: Extents) -> Stored | None:
    pairs, rows = math.prod(shape), math.prod(shape[:3])
    if block_mask is None or (block_mask.dtype, block_mask.shape) != (torch.bool, (pairs + rows,)):
        return None
    return Stored(block_mask[:pairs].view(shape), block_mask[pairs:].view(*shape[:3], 1))

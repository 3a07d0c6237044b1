"""Puts a mask in the cheapest of the vendor's forms. In all of them, True means masked."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from compile_attn.lowerings.npu.arguments.documents import Documents
from compile_attn.lowerings.npu.request import Request

_UNLIMITED = 2**31 - 1
_SIDE = 2048  # Of the triangle that stands for a causal mask or a band of any size.
_MOST_PREFIXES = 32


class Mode(IntEnum):
    """The values of `sparse_mode`."""

    STORED = 0
    CAUSAL_TOP_LEFT = 2
    CAUSAL_BOTTOM_RIGHT = 3
    BAND = 4
    PREFIX = 6


class MaskArguments(NamedTuple):
    """The operator's arguments for a mask, by the vendor's names."""

    atten_mask: Tensor | None = None
    sparse_mode: int = Mode.STORED
    pre_tokens: int = _UNLIMITED
    next_tokens: int = _UNLIMITED
    prefix: list[int] | None = None
    actual_seq_qlen: list[int] | None = None
    actual_seq_kvlen: list[int] | None = None


def compressed_mode(request: Request) -> Mode | None:
    """The mode that needs no stored mask. None if there is none, or nothing is masked."""
    band = request.band
    shift = band.keys - band.queries
    if band.masks_nothing or not band.is_whole_mask:
        return None
    if band.prefix:
        return Mode.PREFIX if request.extents.batch <= _MOST_PREFIXES else None
    if band.is_open_below and band.high in (0, shift):
        return Mode.CAUSAL_BOTTOM_RIGHT if band.high else Mode.CAUSAL_TOP_LEFT
    return Mode.BAND if band.low <= shift <= band.high else None


def mask_arguments(request: Request) -> MaskArguments:
    band, device = request.band, request.call.q.device
    shift = band.keys - band.queries
    if documents := request.documents:
        return _within(documents, device)._replace(
            actual_seq_qlen=documents.queries.ends, actual_seq_kvlen=documents.keys.ends
        )
    match compressed_mode(request):
        case Mode.PREFIX as mode:
            prefixes = [band.prefix] * request.extents.batch
            return MaskArguments(_triangle_and_prefix(device), mode, prefix=prefixes)
        case Mode.BAND as mode:
            return MaskArguments(_triangle(device), mode, shift - band.low, band.high - shift)
        case Mode() as mode:
            return MaskArguments(_triangle(device), mode)
    if band.masks_nothing:
        return MaskArguments()
    mask = request.masked.expand(stored_shape(request)).contiguous()
    if band.prefix:
        return MaskArguments(mask)
    # Beside a stored mask, the band only says which tiles to skip.
    pre_tokens = _UNLIMITED if band.is_open_below else max(-band.low, 0)
    next_tokens = _UNLIMITED if band.is_open_above else max(band.high, 0)
    return MaskArguments(mask, Mode.STORED, pre_tokens, next_tokens)


def stored_shape(request: Request) -> tuple[int, int, int, int]:
    batch, heads, _, _ = request.shape_of(request.variant.masked)
    return request.extents if heads > 1 else request.extents._replace(batch=batch, heads=1)


def _within(documents: Documents, device: torch.device) -> MaskArguments:
    match documents.before, documents.after:
        case None, None:
            return MaskArguments()
        case None, 0:
            return MaskArguments(_triangle(device), Mode.CAUSAL_BOTTOM_RIGHT)
    sides = documents.before, documents.after
    before, after = (documents.keys.length if x is None else x for x in sides)
    return MaskArguments(_triangle(device), Mode.BAND, before, after)


def _triangle(device: torch.device) -> Tensor:
    """The vendor's compressed causal mask.

    It is made anew for each call: a device graph's memory pool allows no tensor to outlive one.
    """
    positions = torch.arange(_SIDE, dtype=torch.int32, device=device)
    return positions > positions[:, None]


def _triangle_and_prefix(device: torch.device) -> Tensor:
    right_half = torch.arange(_SIDE, device=device) >= _SIDE // 2
    return torch.cat([_triangle(device), right_half.expand(_SIDE // 2, _SIDE)])

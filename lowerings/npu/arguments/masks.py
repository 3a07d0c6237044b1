"""Puts a mask in the cheapest of the vendor's forms. In all of them, True means masked."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

from compile_attn.lowerings.npu import graph_masks, readings
from compile_attn.lowerings.npu.arguments.documents import Documents
from compile_attn.lowerings.npu.graph_masks import COMPRESSED_SHAPE, SIDE
from compile_attn.lowerings.npu.request import Request

_UNLIMITED = 2**31 - 1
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
    band = request.band
    shift = band.keys - band.queries
    if documents := request.documents:
        return _within(documents, request)._replace(
            actual_seq_qlen=documents.queries.ends, actual_seq_kvlen=documents.keys.ends
        )
    match compressed_mode(request):
        case Mode.PREFIX as mode:
            prefixes = [band.prefix] * request.extents.batch
            return MaskArguments(_compressed(request, COMPRESSED_SHAPE[0]), mode, prefix=prefixes)
        case Mode.BAND as mode:
            return MaskArguments(_compressed(request), mode, shift - band.low, band.high - shift)
        case Mode() as mode:
            return MaskArguments(_compressed(request), mode)
    if band.masks_nothing:
        return MaskArguments()
    mask = request.masked.expand(request.mask_shape).contiguous()
    if band.prefix:
        return MaskArguments(mask)
    # Beside a stored mask, the band only says which tiles to skip.
    pre_tokens = _UNLIMITED if band.is_open_below else max(-band.low, 0)
    next_tokens = _UNLIMITED if band.is_open_above else max(band.high, 0)
    return MaskArguments(mask, Mode.STORED, pre_tokens, next_tokens)


def _within(documents: Documents, request: Request) -> MaskArguments:
    sides = documents.before, documents.after
    if sides == (None, None):
        return MaskArguments()
    # These calls are outside all device graphs, so the mask may last as long as the documents.
    triangle = readings.shared(request.call.block_mask, "triangle", lambda: _compressed(request))
    if sides == (None, 0):
        return MaskArguments(triangle, Mode.CAUSAL_BOTTOM_RIGHT)
    before, after = (documents.keys.length if x is None else x for x in sides)
    return MaskArguments(triangle, Mode.BAND, before, after)


def _compressed(request: Request, rows: int = SIDE) -> Tensor:
    """The graph's compressed mask, or a new one.

    None is kept for later calls: a device graph's memory pool allows no tensor to stay behind.
    """
    built = graph_masks.compressed_in(request.call.block_mask)
    if built is None:
        return graph_masks.new_compressed(request.call.q.device, rows)
    return built[:rows]

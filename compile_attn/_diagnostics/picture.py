"""Samples a call's mask and its block mask, at a size that suits a report."""

from __future__ import annotations

import torch
from torch import Tensor

from compile_attn._diagnostics.findings import FULL, PARTIAL, SKIPPED, Picture
from compile_attn._ir import block_mask
from compile_attn._ir.call import Call
from compile_attn.lowerings.tiled.block_masks import block_mask_of, kinds_of
from compile_attn.lowerings.tiled.evaluate import Evaluator, Window

_SIDE = 48  # The most rows or columns that a picture has.
_SIGNS = {block_mask.EMPTY: SKIPPED, block_mask.PARTIAL: PARTIAL, block_mask.FULL: FULL}


def picture_of(call: Call) -> Picture:
    kinds = _kinds(call)
    rows, columns = (_sample(length) for length in kinds.shape[2:])
    tiles = ("".join(_SIGNS[x] for x in row) for row in kinds[-1, 0, rows][:, columns].tolist())
    pairs = (_row(call, i) for i in _sample(call.q.shape[2]))
    counts = (int((kinds == kind).sum()) for kind in _SIGNS)
    return Picture(tuple(tiles), tuple(pairs), *counts)


def _kinds(call: Call) -> Tensor:
    """The kind of each tile, as [batch, heads, rows, columns]."""
    (batch, heads, queries, _), keys = call.q.shape, call.keys
    shape = call.spec.block_mask_shape(batch, heads, queries, keys)
    if (found := block_mask_of(call)) is not None:
        return kinds_of(found, shape).cpu()
    kinds = torch.full((1, 1, shape.rows, shape.columns), block_mask.PARTIAL, device="cpu")
    kinds[..., : queries // block_mask.BLOCK, : keys // block_mask.BLOCK] = block_mask.FULL
    return kinds


def _row(call: Call, i: int) -> str:
    """A sample of the keys that query `i` sees."""
    batch, keys, visible = call.q.shape[0], call.keys, call.spec.masking.visible
    window = Window(slice(batch - 1, batch), slice(0, 1), slice(i, i + 1), slice(0, keys))
    row = Evaluator.on(call, window)(visible).flatten()
    return "".join(FULL if x else SKIPPED for x in row.expand(keys)[_sample(keys)].tolist())


def _sample(length: int) -> list[int]:
    """Up to `_SIDE` evenly spaced positions."""
    count = min(length, _SIDE)
    return [(2 * n + 1) * length // (2 * count) for n in range(count)]

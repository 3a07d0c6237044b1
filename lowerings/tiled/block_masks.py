"""Builds a tile plan with PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from compile_attn._ir.block_mask import BLOCK, EMPTY, FULL, KINDS, PARTIAL, BlockMaskShape
from compile_attn._ir.call import BlockMaskCall
from compile_attn.lowerings.tiled.evaluate import Evaluator, Window

_TILES_AT_ONCE = 2**20


def block_mask(call: BlockMaskCall, block_mask: Tensor) -> None:
    shape = call.shape
    kinds = kinds_of(block_mask.zero_(), shape)
    step = _TILES_AT_ONCE // kinds[:, :, 0].numel() + 1
    step = 1 if call.spec.reads_whole_tiles else step
    for first in range(0, shape.rows, step):
        rows = slice(first * BLOCK, min((first + step) * BLOCK, shape.queries))
        kinds[:, :, first : first + step] = _classify(call, rows)
    if (
        not block_mask.is_cpu
    ):  # Only the Triton kernels read the runs, and on a CPU they plan themselves.
        add_runs(block_mask, shape)


def add_runs(block_mask: Tensor, shape: BlockMaskShape) -> None:
    """Lists the runs of a plan whose kinds are written."""
    kinds = kinds_of(block_mask, shape)
    runs = torch.cat([_runs(kinds).flatten(2), _runs(kinds.mT).flatten(2)], -1)
    block_mask.view(shape.batch, shape.heads, -1)[..., shape.rows * shape.columns :] = runs


def kinds_of(block_mask: Tensor, shape: BlockMaskShape) -> Tensor:
    """The kinds of all tiles, as [batch or 1, heads or 1, rows, columns]."""
    kinds = block_mask.view(shape.batch, shape.heads, -1)[..., : shape.rows * shape.columns]
    return kinds.unflatten(-1, (shape.rows, shape.columns))


def _classify(call: BlockMaskCall, rows: slice) -> Tensor:
    """The kinds of the tiles that hold these queries."""
    shape, device = call.shape, call.device
    window = Window(slice(0, shape.batch), slice(0, shape.heads), rows, slice(0, shape.keys))
    masked, unmasked = map(
        Evaluator(window, call.captured, call.sizes, device), call.spec.tile_tests
    )
    has_all_rows = torch.arange(rows.start, rows.stop, BLOCK, device=device) + BLOCK <= rows.stop
    has_all_columns = torch.arange(shape.columns, device=device) < shape.keys // BLOCK
    is_full = unmasked & has_all_rows[:, None] & has_all_columns
    return torch.where(masked, EMPTY, torch.where(is_full, FULL, PARTIAL))


def _runs(kinds: Tensor) -> Tensor:
    """[..., lines, tiles] to the plan's lists of runs, [..., lines, KINDS, tiles + 2]."""
    each_kind = torch.arange(KINDS, device=kinds.device)[:, None]
    member = torch.nn.functional.pad(kinds[..., None, :] == each_kind, (1, 1))
    is_edge = member[..., 1:] != member[..., :-1]
    edges_first, places = is_edge.int().sort(stable=True, descending=True)
    return torch.cat([is_edge.sum(-1, keepdim=True), places * edges_first], -1)

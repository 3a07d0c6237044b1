"""Builds a block mask with PyTorch, and reads the kinds of its tiles."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from compile_attn._ir.block_mask import (
    BLOCK,
    EMPTY,
    FULL,
    KINDS,
    PARTIAL,
    TILES_IN_WORD,
    BlockMaskShape,
    room_of,
)
from compile_attn._ir.call import BlockMaskCall, Call
from compile_attn.lowerings.tiled.evaluate import Evaluator, Window

_TILES_AT_ONCE = 2**20


def block_mask(call: BlockMaskCall, block_mask: Tensor) -> None:
    shape = call.shape
    words = words_of(block_mask.zero_(), shape)
    step = _TILES_AT_ONCE // (shape.batch * shape.heads * shape.columns) + 1
    step = 1 if call.spec.reads_whole_tiles else step
    for first in range(0, shape.rows, step):
        rows = slice(first * BLOCK, min((first + step) * BLOCK, shape.queries))
        words[:, :, first : first + step] = _packed(_classify(call, rows))
    # Only the Triton kernels read the runs, and on a CPU they list their own.
    if not block_mask.is_cpu:
        add_runs(block_mask, shape)


def block_mask_of(call: Call) -> Tensor | None:
    """The call's block mask, built now if its Spec takes none."""
    spec = call.spec
    if spec.block_mask is None or spec.takes_block_mask:
        is_a_vendors = call.block_mask is not None and call.block_mask.dtype == torch.bool
        return None if is_a_vendors else call.block_mask
    batch, heads, queries, _ = call.q.shape
    shape = spec.block_mask_shape(batch, heads, queries, call.keys)
    building = BlockMaskCall(spec.block_mask, shape, call.q.device, call.captured, call.sizes)
    block_mask(building, built := building.new_block_mask())
    return built


def add_runs(block_mask: Tensor, shape: BlockMaskShape) -> None:
    """Lists the runs of a block mask whose kinds are written."""
    sections, kinds = block_mask.view(shape.batch, shape.heads, -1), kinds_of(block_mask, shape)
    sides = (kinds, kinds.mT)
    lists = [_runs(x) for x in sides]
    if shape.may_be_coarse:
        is_over = ((x[..., 0] >= x.shape[-1]).flatten(2) for x in lists)
        sections[..., 0] = is_coarse = torch.cat(tuple(is_over), -1).any(-1)
        lists = [
            _runs(_coarse(x, runs[..., EMPTY, :])).where(is_coarse[..., None, None, None], runs)
            for x, runs in zip(sides, lists, strict=True)
        ]
    start = 1 + shape.rows * shape.words
    for x, runs in zip(sides, lists, strict=True):
        sections[..., start : start + runs[0, 0].numel()] = runs.flatten(2)
        start += KINDS * (room_of(*x.shape[2:]) + 2 * x.shape[2])


def kinds_of(block_mask: Tensor, shape: BlockMaskShape) -> Tensor:
    """The kinds of all tiles, as [batch or 1, heads or 1, rows, columns]."""
    return unpacked(words_of(block_mask, shape), shape.columns)


def words_of(block_mask: Tensor, shape: BlockMaskShape) -> Tensor:
    """The same as they are stored, [batch or 1, heads or 1, rows, words]."""
    words = block_mask.view(shape.batch, shape.heads, -1)[..., 1 : 1 + shape.rows * shape.words]
    return words.unflatten(-1, (shape.rows, shape.words))


def unpacked(words: Tensor, columns: int) -> Tensor:
    return (words[..., None] >> _shifts(words)).bitwise_and_(3).flatten(-2)[..., :columns]


def _packed(kinds: Tensor) -> Tensor:
    kinds = F.pad(kinds, (0, -kinds.shape[-1] % TILES_IN_WORD)).unflatten(-1, (-1, TILES_IN_WORD))
    return (kinds << _shifts(kinds)).sum(-1).int()


def _shifts(like: Tensor) -> Tensor:
    return torch.arange(0, 2 * TILES_IN_WORD, 2, dtype=like.dtype, device=like.device)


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
    """[..., lines, tiles] to lists of runs, [..., lines, KINDS, room + 2]. Counts are not cut."""
    lines, tiles = kinds.shape[-2:]
    each_kind = torch.arange(KINDS, device=kinds.device)[:, None]
    member = F.pad(kinds[..., None, :] == each_kind, (1, 1))
    is_edge = member[..., 1:] != member[..., :-1]
    edges_first, places = is_edge.int().sort(stable=True, descending=True)
    edges = (places * edges_first)[..., : room_of(lines, tiles) // lines + 1]
    return torch.cat([is_edge.sum(-1, keepdim=True), edges], -1)


def _coarse(kinds: Tensor, empty_runs: Tensor) -> Tensor:
    """The kinds for coarse lists. Partial runs have up to two more edges than empty ones."""
    kept, tiles = (empty_runs.shape[-1] - 3) // 2 * 2, kinds.shape[-1]
    cut = empty_runs[..., kept + 1, None].where(empty_runs[..., :1] > kept, tiles)
    is_before = torch.arange(tiles, device=kinds.device) < cut
    return torch.where(is_before & (kinds == EMPTY), EMPTY, PARTIAL)

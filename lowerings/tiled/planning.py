"""Builds a tile plan with PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from compile_attn._ir.call import PlanCall
from compile_attn._ir.plan import BLOCK, FULL, HIDDEN, KINDS, PARTIAL, PlanShape
from compile_attn.lowerings.tiled.evaluate import Evaluator, Window


def plan(call: PlanCall, plan: Tensor) -> None:
    shape = call.shape
    kinds = plan.new_empty(shape.batch, shape.heads, shape.rows, shape.columns)
    inside = torch.arange(shape.columns, device=call.device) < shape.keys // BLOCK
    for row in range(shape.rows):
        rows = slice(row * BLOCK, min((row + 1) * BLOCK, shape.queries))
        window = Window(slice(0, shape.batch), slice(0, shape.heads), rows, slice(0, shape.keys))
        evaluate = Evaluator(window, call.captured, call.sizes, call.device)
        hidden, clear = map(evaluate, call.spec.tile_tests)
        full = clear & inside & (rows.stop - rows.start == BLOCK)
        kinds[:, :, row : row + 1] = torch.where(hidden, HIDDEN, torch.where(full, FULL, PARTIAL))
    sections = (kinds, _runs(kinds), _runs(kinds.mT))
    plan.copy_(torch.cat([section.flatten(2) for section in sections], -1).flatten())


def kinds_of(plan: Tensor, shape: PlanShape) -> Tensor:
    """The kinds of all tiles, as [batch or 1, heads or 1, rows, columns]."""
    kinds = plan.view(shape.batch, shape.heads, -1)[..., : shape.rows * shape.columns]
    return kinds.unflatten(-1, (shape.rows, shape.columns))


def _runs(kinds: Tensor) -> Tensor:
    """[..., lines, tiles] to the plan's lists of runs, [..., lines, KINDS, tiles + 2]."""
    each_kind = torch.arange(KINDS, device=kinds.device)[:, None]
    member = torch.nn.functional.pad(kinds[..., None, :] == each_kind, (1, 1))
    is_edge = member[..., 1:] != member[..., :-1]
    edges_first, places = is_edge.int().sort(stable=True, descending=True)
    return torch.cat([is_edge.sum(-1, keepdim=True), places * edges_first], -1)

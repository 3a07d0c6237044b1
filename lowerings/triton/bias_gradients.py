"""Launches the kernel for the gradient of a dense bias or a table, and adds up its parts."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from compile_attn._ir.block_mask import BLOCK
from compile_attn._ir.expr import Expr
from compile_attn.lowerings.symbolic import cdiv, least, most, next_power_of_2
from compile_attn.lowerings.triton.kernels.arguments import RowArguments
from compile_attn.lowerings.triton.kernels.backward import backward_dense
from compile_attn.lowerings.triton.launcher import Launcher, strided
from compile_attn.lowerings.triton.launches import Count
from compile_attn.lowerings.triton.tiles import Tiles

_TABLE_COPIES_NUMEL = 2**20  # All copies of a table's gradient together, so that they stay in L2.
_DENSE_PROGRAMS = 8  # For each SM, that sum the gradient of a bias over the batch,
_LEAST_IN_PART = 8  # and the batch entries that each is worth starting for.


def dense_gradient(
    launcher: Launcher, rows: RowArguments, masked_rows: Tensor | None, leaf: Expr, gradient: Tensor
) -> None:
    which = launcher.formulas.dense.index(leaf.value.number)
    batch, heads, queries = rows.delta.shape
    keys, program = launcher.arguments.keys, launcher.program
    own_heads = heads if "h" in leaf.indices else 1
    parts, in_part = batch, 1
    if "b" not in leaf.indices:  # Short sequences have too few tiles to fill the GPU.
        tiles = own_heads * cdiv(queries, BLOCK) * cdiv(keys, BLOCK)
        wanted = _DENSE_PROGRAMS * launcher.target.multiprocessors // tiles
        in_part = least(batch, most(_LEAST_IN_PART, cdiv(batch, most(1, wanted))))
        parts = cdiv(batch, in_part)
    target, copies = gradient, 0
    if leaf.op == "gather":
        target = program.zeros(copies := count_copies(gradient), *gradient.shape)
    elif "b" not in leaf.indices and parts > 1:
        target = program.empty(parts, *gradient.shape[1:])
    shared_by = (1 if "b" in leaf.indices else Count(in_part), 1 if "h" in leaf.indices else heads)
    rest = (Count(batch), shared_by, masked_rows, launcher.arguments, which, copies)
    launcher.run(
        backward_dense,
        partial(squares, (parts, own_heads, queries, keys)),
        (rows, strided(target), *rest),
    )
    if target is not gradient:
        program.call(sum_into, gradient, target)


def count_copies(table: Tensor) -> int:
    """In how many copies a table's gradient is added up."""
    return int(least(64, next_power_of_2(_TABLE_COPIES_NUMEL // table.numel() // 2 + 1)))


def sum_into(gradient: Tensor, parts: Tensor) -> None:
    gradient.copy_(parts.sum_to_size(gradient.shape))


def squares(shape: Sequence[int], size: Tiles) -> int:
    """The programs of a kernel that has one for each tile of the scores."""
    batch, heads, queries, keys = shape
    return batch * heads * cdiv(queries, size.rows) * cdiv(keys, size.columns)

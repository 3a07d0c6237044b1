"""The format of a tile plan, which says what work each square of the score matrix needs.

A plan is a flat int32 tensor. For each batch entry and head that the mask tells apart, it holds:

    kinds      [rows, columns]               the kind of each tile
    by row     [rows, KINDS, columns + 2]    the runs of tiles of each kind
    by column  [columns, KINDS, rows + 2]    the same, downwards

A list of runs is its number of edges, then start, stop, start, stop, ... in tiles, then zeros.
"""

from __future__ import annotations

from typing import NamedTuple

BLOCK = 128  # The side of a tile. Kernels may work in smaller pieces.

FULL = 0  # No mask has any effect, and the tile lies wholly inside the matrix.
PARTIAL = 1
EMPTY = 2
KINDS = 3


class BlockMaskShape(NamedTuple):
    batch: int  # 1 if the mask is the same for all.
    heads: int  # Likewise.
    queries: int
    keys: int

    @property
    def rows(self) -> int:
        return (self.queries + BLOCK - 1) // BLOCK

    @property
    def columns(self) -> int:
        return (self.keys + BLOCK - 1) // BLOCK

    @property
    def numel(self) -> int:
        rows, columns = self.rows, self.columns
        runs = KINDS * (rows * (columns + 2) + columns * (rows + 2))
        return self.batch * self.heads * (rows * columns + runs)

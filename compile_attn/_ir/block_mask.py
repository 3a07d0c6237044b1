"""The format of a block mask, which says what work each tile of the score matrix needs.

It is a flat int32 tensor. For each batch entry and head that the mask tells apart, it holds:

    is coarse  []                          1 or 0
    kinds      [rows, words]               the kind of each tile, in two bits, from the lowest up
    by row     [rows, KINDS, room + 2]     the runs of tiles of each kind
    by column  [columns, KINDS, room + 2]  the same, downwards

A list of runs is its number of edges, then start, stop, start, stop, ... in tiles, then zeros.
Up to 131,072 tokens, `room` is the length of the line, so any runs fit. Past that it is less, and
the lists of a head with too many runs in some line are coarse: no tile is full, and a line is
partial from the first empty run that does not fit. A partial tile is right under any mask. All
lines give up their full tiles, since both passes must round a score in the same way.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

BLOCK = 128  # The side of a tile. Kernels may work in smaller pieces.

FULL = 0  # No mask has any effect, and the tile lies wholly inside the matrix.
PARTIAL = 1
EMPTY = 2
KINDS = 3

TILES_IN_WORD = 16
PARTIAL_WORD = 0x55555555  # Of partial tiles only.

SHARED_ROOM = 2**20  # For all rows together, and for all columns,
LEAST_ROOM = 128  # but no line gets less.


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
    def words(self) -> int:
        return (self.columns + TILES_IN_WORD - 1) // TILES_IN_WORD

    @property
    def may_be_coarse(self) -> bool:
        return self.rows * self.columns > SHARED_ROOM

    @property
    def numel(self) -> int:
        rows, columns = self.rows, self.columns
        lists = KINDS * (room_of(rows, columns) + room_of(columns, rows) + 2 * (rows + columns))
        return self.batch * self.heads * (1 + rows * self.words + lists)


def room_of(lines: Any, length: Any) -> int:
    """The `room` of all these lines together. It adds no guard on a symbolic size."""
    tiles = lines * length
    if isinstance(tiles, torch.SymInt):
        return torch.sym_min(tiles, torch.sym_max(lines * LEAST_ROOM, SHARED_ROOM))
    return min(tiles, max(lines * LEAST_ROOM, SHARED_ROOM))

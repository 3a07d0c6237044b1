"""Tile sizes, from a table, so that a user's first call does not search.

`benchmarks/tune.py` measures the entries for Hopper. The others are conventional sizes.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

from compile_attn.lowerings.triton.targets import Target

MAX_WIDTH = 256


@dataclass(frozen=True)
class Tiles:
    rows: int  # Queries. Both sides divide the block of the tile plan.
    columns: int  # Keys.
    warps: int
    stages: int


# By kernel and by the wider of the two head sizes, for 16-bit operands.
_HOPPER = {
    "forward": {64: Tiles(128, 64, 4, 3), 128: Tiles(128, 128, 8, 3), 256: Tiles(128, 64, 8, 2)},
    "backward_queries": {64: Tiles(128, 64, 4, 3), 128: Tiles(128, 64, 8, 3), 256: Tiles(64, 64, 4, 2)},
    "backward_keys": {64: Tiles(64, 64, 4, 3), 128: Tiles(64, 128, 8, 3), 256: Tiles(64, 64, 8, 2)},
    "backward_dense": {64: Tiles(128, 64, 4, 2), 128: Tiles(128, 64, 4, 2), 256: Tiles(64, 64, 4, 1)},
}
_OTHERS = {
    "forward": {64: Tiles(128, 64, 4, 3), 128: Tiles(128, 64, 8, 2), 256: Tiles(64, 32, 4, 2)},
    "backward_queries": {64: Tiles(64, 64, 4, 2), 128: Tiles(64, 32, 4, 2), 256: Tiles(32, 32, 4, 1)},
    "backward_keys": {64: Tiles(32, 64, 4, 2), 128: Tiles(32, 64, 4, 2), 256: Tiles(32, 32, 4, 1)},
    "backward_dense": {64: Tiles(64, 64, 4, 2), 128: Tiles(64, 32, 4, 1), 256: Tiles(32, 32, 4, 1)},
}
_FLOAT32 = {64: Tiles(64, 64, 4, 2), 128: Tiles(32, 32, 4, 2), 256: Tiles(32, 32, 4, 1)}
_INTERPRETER = Tiles(64, 128, 4, 1)
_SMALLEST = 16  # That `tl.dot` takes.


@cache
def candidates(
    kernel: str, target: Target, width: int, is_float32: bool, few_queries: bool
) -> tuple[Tiles, ...]:
    """The best tiles, then ever smaller ones: captured tensors need shared memory too."""
    table = _FLOAT32 if is_float32 else (_HOPPER if target.is_hopper else _OTHERS)[kernel]
    tiles = _INTERPRETER if target.is_interpreter else table[min(n for n in table if n >= width)]
    if few_queries:
        tiles = replace(tiles, rows=_SMALLEST, columns=min(tiles.columns, 64), warps=4)
    found = [tiles]
    while (tiles := _smaller(tiles)) != found[-1]:
        found.append(tiles)
    return tuple(found)


def has_few(queries: int) -> bool:
    return queries <= _SMALLEST


def _smaller(tiles: Tiles) -> Tiles:
    if tiles.stages > 2:
        return replace(tiles, stages=2)
    if tiles.columns >= tiles.rows and tiles.columns > _SMALLEST:
        return replace(tiles, columns=tiles.columns // 2)
    if tiles.rows > _SMALLEST:
        return replace(tiles, rows=tiles.rows // 2, warps=4)
    return replace(tiles, stages=1)

"""Tile sizes of the portable kernels, from a table, so that a first call does not autotune.

`benchmarks/tune.py` measures the entries for Hopper. These were not tuned: dense tensors at a
head_dim over 64, `backward_keys` at 256, float32 over 64, and other GPUs.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from compile_attn._ir.block_mask import BLOCK
from compile_attn.lowerings.symbolic import cdiv, least, most, next_power_of_2
from compile_attn.lowerings.triton.targets import Target

MAX_HEAD_DIM = 256
MAX_HEAD_DIM_OF_TWO_SUMS = 128  # Past it, the gradients of k and v do not both fit in registers.


@dataclass(frozen=True)
class Tiles:
    """A kernel's tile shape (BLOCK_M by BLOCK_N), `num_warps` and `num_stages`."""

    rows: int  # Queries. Both sides divide the block mask's tile.
    columns: int  # Keys.
    warps: int
    stages: int


@dataclass(frozen=True)
class Work:
    """What the choice of tiles depends on."""

    head_dim: int  # The larger of K's and V's.
    queries: int
    is_float32: bool
    reads_dense: bool


# By kernel and head_dim, for 16-bit operands. Two small programs on one SM beat one large one,
# since one's softmax runs during the other's matmuls.
_HOPPER = {
    "forward": {64: Tiles(64, 128, 4, 2), 128: Tiles(64, 64, 4, 3), 256: Tiles(128, 64, 8, 2)},
    "backward_queries": {
        64: Tiles(64, 64, 4, 3),
        128: Tiles(128, 64, 8, 3),
        256: Tiles(128, 32, 8, 3),
    },
    "backward_keys": {64: Tiles(64, 64, 4, 3), 128: Tiles(32, 64, 4, 3), 256: Tiles(32, 128, 8, 3)},
    "backward_dense": {
        64: Tiles(64, 64, 4, 3),
        128: Tiles(128, 64, 8, 3),
        256: Tiles(64, 64, 4, 1),
    },
    "tangent": {64: Tiles(64, 64, 4, 3), 128: Tiles(128, 64, 8, 2), 256: Tiles(64, 32, 4, 2)},
}
_HOPPER_READING_DENSE = {
    ("forward", 64): Tiles(64, 64, 4, 3),
    ("forward", 128): Tiles(128, 64, 8, 3),
    ("tangent", 64): Tiles(64, 32, 4, 2),
    ("tangent", 128): Tiles(64, 32, 4, 2),
}
_OTHERS = {
    "forward": {64: Tiles(128, 64, 4, 3), 128: Tiles(128, 64, 8, 2), 256: Tiles(64, 32, 4, 2)},
    "backward_queries": {
        64: Tiles(64, 64, 4, 2),
        128: Tiles(64, 32, 4, 2),
        256: Tiles(32, 32, 4, 1),
    },
    "backward_keys": {64: Tiles(32, 64, 4, 2), 128: Tiles(32, 64, 4, 2), 256: Tiles(32, 32, 4, 1)},
    "backward_dense": {64: Tiles(64, 64, 4, 2), 128: Tiles(64, 32, 4, 1), 256: Tiles(32, 32, 4, 1)},
    "tangent": {64: Tiles(64, 64, 4, 2), 128: Tiles(64, 32, 4, 2), 256: Tiles(32, 16, 4, 1)},
}
# For packed GQA. A pack of few rows is bound by memory, and wants two tiles under way.
_NARROW_PACK = {
    64: Tiles(16, 128, 4, 3),
    128: Tiles(16, 64, 4, 3),
    256: Tiles(16, 32, 4, 3),
    576: Tiles(16, 64, 4, 3),
}
_PACK = {
    64: Tiles(64, 64, 4, 3),
    128: Tiles(64, 64, 4, 3),
    256: Tiles(64, 32, 4, 3),
    576: Tiles(64, 64, 8, 2),
}
# With 64 rows or columns, Triton 3.6 can build a kernel that reads past its shared memory.
_PACK_BACKWARD = {
    64: Tiles(32, 32, 4, 2),
    128: Tiles(32, 32, 4, 2),
    256: Tiles(32, 32, 8, 2),
    576: Tiles(32, 16, 8, 2),
}

# For split-KV.
_LEAST_KEYS_IN_SPLIT = 128
_UNEVEN_PROGRAMS, _KEYS_IN_UNEVEN_SPLIT = 12, 1024  # The first is for each SM.
_MOST_SPLITS = 128
INVARIANT_SPLITS = 8
MOST_MERGE_STEPS = 2  # In the kernel itself. Each waits for L2.
MERGING_PROGRAMS = 4  # For each SM. With more, their turns at the counters cost more than a launch.
_MERGED_SPLITS, _MERGED_FLOATS = 8, 8192  # In one step.
_PAIRS_IN_SCAN = 2048

_FLOAT32 = {64: Tiles(64, 64, 4, 2), 128: Tiles(32, 32, 4, 2), 256: Tiles(32, 32, 4, 1)}
_SHORT, _LONGER_SHORT = Tiles(64, 64, 4, 3), Tiles(128, 128, 8, 3)
_WRITING = Tiles(64, 128, 4, 1)
_INTERPRETER = Tiles(64, 128, 4, 1)
_SMALLEST = 16  # That `tl.dot` takes.


def candidates(kernel: str, target: Target, work: Work) -> list[Tiles]:
    """The best tiles, then ever smaller ones: captured tensors need shared memory too."""
    tiles = _preferred(kernel, target, work)
    if work.queries <= _SMALLEST:
        tiles = replace(tiles, rows=_SMALLEST, columns=min(tiles.columns, 64), warps=4)
    return _and_smaller(tiles)


def short_tiles(queries: int, keys: int) -> Tiles:
    """The tile that holds all keys. A rule and no list: how dK is summed depends on its rows."""
    if keys <= _SHORT.columns:
        return _SHORT
    return _LONGER_SHORT if queries > _SHORT.rows else replace(_SHORT, columns=BLOCK)


def packed_gqa_candidates(
    kernel: str, target: Target, work: Work, scales: Collection[str] | None
) -> list[Tiles]:
    """`candidates` for packed GQA. `work.queries` is the most rows that a pack can use.

    `scales` are the indices along which those of a quantised cache vary.
    """
    head_dim = min(n for n in _NARROW_PACK if n >= work.head_dim)
    tiles = (_PACK if kernel == "packed_gqa_forward" else _PACK_BACKWARD)[head_dim]
    if kernel == "packed_gqa_forward" and work.queries < tiles.rows:
        tiles = replace(_NARROW_PACK[head_dim], rows=work.queries)
        if scales is not None and "j" in scales:
            # With a key for each thread, their scales send the tile through shared memory again.
            tiles = replace(tiles, columns=min(tiles.columns, 64))
        elif head_dim == 128 and (scales is not None or work.queries > _SMALLEST):
            tiles = replace(tiles, columns=128)  # More arithmetic for each byte wants fewer steps.
    if work.is_float32:
        tiles = Tiles(32, 32, 4, 2) if head_dim <= 128 else Tiles(16, 16, 4, 1)
    if target.is_interpreter:
        tiles = _INTERPRETER
    return _and_smaller(replace(tiles, rows=max(_SMALLEST, min(tiles.rows, work.queries))))


def piece_of(head_dim: int, looks_up: bool, is_quantised: bool) -> int:
    """How much of head_dim one load takes. In a narrower one, a thread looks up fewer keys."""
    if head_dim > MAX_HEAD_DIM or is_quantised:
        return 128
    return 64 if looks_up else MAX_HEAD_DIM


def count_splits(packs: int, keys: int, is_ragged: bool, target: Target) -> int:
    """The split-KV count: how many programs share the keys of a pack."""
    shortest = cdiv(keys, _LEAST_KEYS_IN_SPLIT)
    # A second step of the merge takes as long as that many more keys.
    wanted = least(shortest, most(_MERGED_SPLITS, shortest // 2))
    wanted = least(wanted, target.multiprocessors // packs)
    if is_ragged:  # More programs than run at once: those of short sequences make room early.
        uneven = _UNEVEN_PROGRAMS * target.multiprocessors // packs
        wanted = most(wanted, least(uneven, keys // _KEYS_IN_UNEVEN_SPLIT))
    return most(1, least(wanted, _MOST_SPLITS))


def count_scanned(size: Tiles, queries: int) -> int:
    """How many tiles have their mask scanned at once."""
    return max(1, min(32, _PAIRS_IN_SCAN // (size.columns * queries)))


def merge_step(rows: int, head_dim: int) -> tuple[int, int]:
    """How many rows and splits a pack's last program merges at once."""
    padded = next_power_of_2(head_dim)
    rows = max(1, min(rows, _MERGED_FLOATS // 4 // padded))
    return rows, min(_MERGED_SPLITS, _MERGED_FLOATS // (rows * padded))


def _and_smaller(tiles: Tiles) -> list[Tiles]:
    found = [tiles]
    while (tiles := _smaller(tiles)) != found[-1]:
        found.append(tiles)
    return found


def _preferred(kernel: str, target: Target, work: Work) -> Tiles:
    head_dim = min(n for n in _FLOAT32 if n >= work.head_dim)
    if target.is_interpreter:
        return _INTERPRETER
    if work.is_float32:
        tiles = _FLOAT32[head_dim]
        return replace(tiles, rows=32) if kernel == "backward_keys" else tiles
    if kernel == "write_weights":
        return _WRITING
    if not target.is_hopper:
        return _OTHERS[kernel][head_dim]
    tiles = _HOPPER[kernel][head_dim]
    return _HOPPER_READING_DENSE.get((kernel, head_dim), tiles) if work.reads_dense else tiles


def _smaller(tiles: Tiles) -> Tiles:
    if tiles.stages > 2:
        return replace(tiles, stages=2)
    if tiles.columns >= tiles.rows and tiles.columns > _SMALLEST:
        return replace(tiles, columns=tiles.columns // 2)
    if tiles.rows > _SMALLEST:
        return replace(tiles, rows=tiles.rows // 2, warps=4)
    return replace(tiles, stages=1)

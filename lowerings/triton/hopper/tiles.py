"""The sizes of the Hopper kernels, from a table, so that a user's first call does not search.

Registers and shared memory leave few choices. `benchmarks/hopper.py --tune` times the others.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from compile_attn._ir.plan import BLOCK

HALF = BLOCK // 2  # The rows of one consumer.
NOTES = 4
_SHARED_MEMORY = 227 * 1024 - 1024  # Less barriers, tickets, and what Triton adds.
MAX_WIDTH = {"hopper_forward": 256, "hopper_backward": 128}


@dataclass(frozen=True)
class Pipeline:
    step: int  # Keys in a forward step, queries in a backward step.
    stages: int  # Steps in shared memory at a time,
    blocks: int  # and blocks,
    dense_stages: int  # and dense tiles.
    registers: int  # For a thread of a consumer. The other warps get what remains.


class StagedBytes(NamedTuple):
    """What the formulas keep in shared memory, for each query, key and pair of a tile."""

    query: int
    key: int
    pair: int


# By kernel and padded width.
_TABLE = {
    "hopper_forward": {
        64: Pipeline(128, 3, 3, 2, 232),
        128: Pipeline(128, 2, 2, 2, 240),
        256: Pipeline(64, 2, 1, 2, 240),
    },
    "hopper_backward": {64: Pipeline(128, 2, 1, 1, 240), 128: Pipeline(64, 2, 1, 2, 240)},
}


def padded(width: int) -> int:
    return max(64, 1 << (width - 1).bit_length())


def choose(kernel: str, width: int, staged: StagedBytes) -> Pipeline | None:
    """The table's pipeline, or a shallower one that leaves room for what the formulas read."""
    pipeline = _TABLE[kernel][width]
    changes = [
        {},
        {"blocks": min(2, pipeline.blocks)},
        {"stages": 2},
        {"dense_stages": 1},
        {"blocks": 1},
    ]
    for change in changes:
        pipeline = replace(pipeline, **change)
        if _shared_memory(kernel, pipeline, width, staged) <= _SHARED_MEMORY:
            return pipeline
    return None


def _shared_memory(kernel: str, pipeline: Pipeline, width: int, staged: StagedBytes) -> int:
    step, row = pipeline.step, 2 * width
    both = 2 * pipeline.stages * step * row + pipeline.dense_stages * BLOCK * step * staged.pair
    if kernel == "hopper_forward":
        return (
            both
            + pipeline.blocks * BLOCK * (row + 4)
            + NOTES * (BLOCK * staged.query + step * staged.key)
        )
    notes = NOTES * (step * staged.query + BLOCK * staged.key) + pipeline.stages * step * 8
    return both + 2 * pipeline.blocks * BLOCK * row + notes + 4 * BLOCK * step + 8 * HALF * HALF

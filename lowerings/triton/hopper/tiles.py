"""Tile shapes and pipeline depths of the Hopper kernels, from a table, with no autotuning.

Registers and shared memory leave few choices. `benchmarks/hopper.py --tune` times the others.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from compile_attn._ir.block_mask import BLOCK

HALF = BLOCK // 2  # The rows of one consumer.
STATE_STAGES = 4  # Of the step states; see `staging.py`.
_SHARED_MEMORY = 227 * 1024 - 1024  # Less barriers, work tiles, and what Triton adds.
MAX_HEAD_DIM = {"hopper_forward": 256, "hopper_backward": 128}


@dataclass(frozen=True)
class PipelineConfig:
    """The step and the pipeline depths of one kernel."""

    step: int  # Keys in a forward step, queries in a backward step.
    stages: int  # Pipeline stages of the streamed operands,
    blocks: int  # of the resident ones,
    dense_stages: int  # and of dense masks and biases.
    registers: int  # For a thread of a consumer. The other warps get what remains.


class StagedBytes(NamedTuple):
    """What the formulas keep in shared memory, for each query, key and pair of a tile."""

    query: int
    key: int
    pair: int


# By kernel and padded head_dim.
_TABLE = {
    "hopper_forward": {
        64: PipelineConfig(128, 3, 3, 2, 232),
        128: PipelineConfig(128, 2, 2, 2, 240),
        256: PipelineConfig(64, 2, 1, 2, 240),
    },
    "hopper_backward": {
        64: PipelineConfig(128, 2, 1, 1, 240),
        128: PipelineConfig(64, 2, 1, 2, 240),
    },
}


def padded(head_dim: int) -> int:
    return max(64, 1 << (head_dim - 1).bit_length())


def choose(kernel: str, head_dim: int, staged: StagedBytes) -> PipelineConfig | None:
    """The table's pipeline, or a shallower one that leaves room for what the formulas read."""
    pipeline = _TABLE[kernel][head_dim]
    changes = [
        {},
        {"blocks": min(2, pipeline.blocks)},
        {"stages": 2},
        {"dense_stages": 1},
        {"blocks": 1},
    ]
    for change in changes:
        pipeline = replace(pipeline, **change)
        if _shared_memory(kernel, pipeline, head_dim, staged) <= _SHARED_MEMORY:
            return pipeline
    return None


def _shared_memory(
    kernel: str, pipeline: PipelineConfig, head_dim: int, staged: StagedBytes
) -> int:
    """The bytes of shared memory that a kernel takes with this pipeline."""
    step, row = pipeline.step, 2 * head_dim
    both = 2 * pipeline.stages * step * row + pipeline.dense_stages * BLOCK * step * staged.pair
    if kernel == "hopper_forward":
        return (
            both
            + pipeline.blocks * BLOCK * (row + 4)
            + STATE_STAGES * (BLOCK * staged.query + step * staged.key)
        )
    step_states = (
        STATE_STAGES * (step * staged.query + BLOCK * staged.key) + pipeline.stages * step * 8
    )
    return (
        both + 2 * pipeline.blocks * BLOCK * row + step_states + 4 * BLOCK * step + 8 * HALF * HALF
    )

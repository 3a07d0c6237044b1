"""Tile shapes and pipeline depths of the Hopper kernels, by rule, with no autotuning.

Registers and shared memory leave few choices. `benchmarks/hopper.py --tune` times the others.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NamedTuple

from compile_attn._ir.block_mask import BLOCK
from compile_attn.lowerings.symbolic import next_power_of_2

HALF = BLOCK // 2  # The rows of one consumer.
STATE_STAGES = 4  # Of the step states; see `staging.py`.
MAX_HEAD_DIM = 256
LEAST_FEATURES = 16  # That a WGMMA sums over.
REGISTERS = 168  # For each thread of three warpgroups, before they share them out.
_SHARED_MEMORY = 227 * 1024 - 1024  # Less barriers, work tiles, and what Triton adds.
_ACCUMULATORS = 192  # Of a thread's 240 registers.


class Sums(Enum):
    """What a launch sums up."""

    OUT = "the result"
    ALL = "dQ, dK and dV"
    D_Q = "dQ"
    D_KV = "dK and dV"
    D_K = "dK"
    D_V = "dV"

    @property
    def goes_down(self) -> bool:
        """Whether its work tiles are blocks of keys, and not of queries."""
        return self not in (Sums.OUT, Sums.D_Q)


class Pieces(NamedTuple):
    """The head_dim of K and of V, as sums of powers of two, since Gluon has no other sizes.

    In shared memory each piece is a TMA box of `width`. The matmuls may take less of the last.
    """

    width: int
    keys: tuple[int, ...]
    values: tuple[int, ...]

    @classmethod
    def of(cls, key_dim: int, value_dim: int) -> Pieces:
        """The widest boxes that waste least. Narrow ones would starve the tensor cores."""
        widths = (256, 128, 64) if max(key_dim, value_dim) > 32 else (32,)
        cuts = (cls.cut(x, key_dim, value_dim) for x in widths)
        return min(cuts, key=lambda x: (x.key_room + x.value_room, x.key_dim + x.value_dim))

    @classmethod
    def cut(cls, width: int, key_dim: int, value_dim: int) -> Pieces:
        def pieces(head_dim: int) -> tuple[int, ...]:
            rests = (min(width, head_dim - start) for start in range(0, head_dim, width))
            return tuple(max(LEAST_FEATURES, next_power_of_2(x)) for x in rests)

        return cls(width, pieces(key_dim), pieces(value_dim))

    @property
    def key_dim(self) -> int:
        return sum(self.keys)

    @property
    def value_dim(self) -> int:
        return sum(self.values)

    @property
    def key_room(self) -> int:
        return self.width * len(self.keys)

    @property
    def value_room(self) -> int:
        return self.width * len(self.values)


@dataclass(frozen=True)
class PipelineConfig:
    """The step and the pipeline depths of one launch."""

    step: int  # Rows of the streamed operands.
    stages: int  # Pipeline stages of the streamed K or Q,
    value_stages: int  # of the streamed V or dO,
    blocks: int  # of the resident operands,
    dense_stages: int = 2  # and of dense masks and biases.
    registers: int = 240  # For a thread of a consumer. The other warps get what remains.
    adds_delta: bool = False  # By the tensor cores, which takes room; see `statistics.py`.


class StagedBytes(NamedTuple):
    """What the formulas keep in shared memory, for each query, key and pair of a tile."""

    query: int
    key: int
    pair: int


def fits_one_pass(pieces: Pieces) -> bool:
    """Whether a step's dQ can be cut in two parts of at most 64 x 64, by queries or by features."""
    return pieces.value_room <= pieces.key_room <= BLOCK


def in_rounds(pieces: Pieces) -> tuple[Sums, ...]:
    """The launches for dK and dV: one, if the registers hold both."""
    is_roomy = (pieces.key_dim + pieces.value_dim) // 2 + HALF // 2 <= _ACCUMULATORS
    return (Sums.D_KV,) if is_roomy else (Sums.D_K, Sums.D_V)


def choose(
    sums: Sums, pieces: Pieces, staged: StagedBytes, may_add_delta: bool
) -> PipelineConfig | None:
    """The deepest pipeline that leaves room for what the formulas read."""
    candidates = [*_and_shallower(sums, deepest := _deepest(sums, pieces))]
    if may_add_delta and sums in (Sums.ALL, Sums.D_KV):
        candidates.insert(0, replace(deepest, adds_delta=True))
    return next((x for x in candidates if _bytes(sums, x, pieces, staged) <= _SHARED_MEMORY), None)


def _deepest(sums: Sums, pieces: Pieces) -> PipelineConfig:
    if sums is Sums.OUT:
        step = BLOCK if pieces.value_dim <= 128 else HALF
        return PipelineConfig(step, 3, 3, 3, registers=232 if pieces.value_dim <= 64 else 240)
    if sums is Sums.ALL:
        step = BLOCK if pieces.key_room == HALF else HALF
        return PipelineConfig(step, 2, 2, 1, dense_stages=BLOCK // step)
    summed = pieces.key_dim * (sums is not Sums.D_V)
    summed += pieces.value_dim * (sums not in (Sums.D_Q, Sums.D_K))
    step = next(x for x in (BLOCK, HALF, HALF // 2) if summed // 2 + x <= _ACCUMULATORS)
    return PipelineConfig(step, 3, 3, 2)


def _and_shallower(sums: Sums, deepest: PipelineConfig) -> Iterator[PipelineConfig]:
    steps = [deepest.step, *[HALF] * (deepest.step > HALF and sums is not Sums.ALL)]
    changes: list[dict[str, Any]] = [
        {"blocks": min(2, deepest.blocks)},
        {"value_stages": 2},
        {"stages": 2},
        {"dense_stages": 1},
        {"blocks": 1},
    ]
    for step in steps:
        yield (pipeline := replace(deepest, step=step))
        for change in changes:
            yield (pipeline := replace(pipeline, **change))
    if sums in (Sums.D_Q, Sums.D_K):  # These release their V or dO early.
        yield replace(pipeline, value_stages=1)


def _bytes(sums: Sums, pipeline: PipelineConfig, pieces: Pieces, staged: StagedBytes) -> int:
    """The shared memory that a launch takes with this pipeline."""
    step, key_row, value_row = pipeline.step, 2 * pieces.key_room, 2 * pieces.value_room
    streamed = step * (pipeline.stages * key_row + pipeline.value_stages * value_row)
    has_one = sums in (Sums.OUT, Sums.D_V)  # Its result replaces its only resident operand.
    resident = BLOCK * (max(key_row, value_row) if has_one else key_row + value_row)
    queries, keys = (step, BLOCK) if sums.goes_down else (BLOCK, step)
    by_query = 8 + 2 * LEAST_FEATURES * pipeline.adds_delta
    statistics = by_query * queries * (pipeline.stages if sums.goes_down else pipeline.blocks)
    formulas = STATE_STAGES * (queries * staged.query + keys * staged.key)
    formulas += pipeline.dense_stages * BLOCK * step * staged.pair
    exchange = 4 * BLOCK * step + 8 * HALF * HALF if sums is Sums.ALL else 0
    return streamed + pipeline.blocks * resident + statistics + formulas + exchange

"""The row statistics of the backward kernel, from memory to the tiles of its consumers.

Going down, each column of a tile has its own, and so a thread needs up to 32 of each. Reading that
many from shared memory is slow while WGMMAs run. So the tensor cores add them, if there is room:
a statistic is the sum of three bfloat16 numbers, which a product takes as more features.

    C.adds_delta     dP - delta = [V, 1] [dO, -delta]^T
    C.adds_offset    S + offset / gain = [K, 1] [Q, offset / gain]^T, only beside delta
"""

import math
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma as mma

from compile_attn.lowerings.triton.hopper import tiles
from compile_attn.lowerings.triton.hopper.kernels import pipelines
from compile_attn.lowerings.triton.hopper.kernels.language import (
    HALF,
    across,
    as_operand,
    down,
    lanes,
    zeros,
)
from compile_attn.lowerings.triton.kernels.block_masks import BLOCK
from compile_attn.lowerings.triton.kernels.forward import LOG2_E, MASKED_ROW
from compile_attn.lowerings.triton.kernels.memory import row_offsets

# Up to here a row's maximum and sum can be merged into one float32, to 12 bits.
HUGE = gl.constexpr(1024.0)
_LARGEST_DELTA = gl.constexpr(2.0**127)  # Finite in bfloat16.
_FEATURES = gl.constexpr(tiles.LEAST_FEATURES)
DELTA, OFFSET = gl.constexpr(0), gl.constexpr(1)  # Which half of those features each has.


class Statistics(NamedTuple):
    """The row statistics of some queries. They share the stages and barriers of Q."""

    is_huge: Any  # Whether any maximum is, or is a mask's. Then `offset` leaves it out.
    offset: Any  # From a score in base 2 to the logarithm of its probability.
    delta: Any
    features: Any  # Those two for the tensor cores, with `C.adds_delta`.


@gluon.jit
def allocate(C: gl.constexpr) -> gl.tuple:
    STAGES: gl.constexpr = C.stages if C.down else C.blocks
    QUERIES: gl.constexpr = C.step if C.down else BLOCK
    features = ()
    if C.adds_delta:
        LAYOUT: gl.constexpr = gl.NVMMASharedLayout(2 * _FEATURES, 16, 2)
        features = gl.allocate_shared_memory(gl.bfloat16, [STAGES, QUERIES, _FEATURES], LAYOUT)
        BY_ROW: gl.constexpr = gl.BlockedLayout([1, 8], [16, 2], [4, 1], [1, 0])
        for n in gl.static_range(STAGES):
            features.index(n).store(gl.zeros([QUERIES, _FEATURES], gl.bfloat16, BY_ROW))
        fence_async_shared()
    return Statistics(
        pipelines.vectors_of(gl.int32, STAGES, 1),
        pipelines.vectors_of(gl.float32, STAGES, QUERIES),
        pipelines.vectors_of(gl.float32, STAGES, QUERIES),
        features,
    )


@gluon.jit
def load(rows: gl.tuple, corner: gl.tuple, call: gl.tuple, COUNT: gl.constexpr) -> gl.tuple:
    i = corner[2] + gl.arange(0, COUNT, lanes(1))
    offsets, found = row_offsets(call, corner[0], corner[1], i, call.queries), ()
    for n in gl.static_range(len(rows)):
        found += (gl.load(rows[n] + offsets, i < call.queries, 0.0),)
    return found


@gluon.jit
def write(
    statistics: gl.tuple, slot: gl.tensor, loaded: gl.tuple, F: gl.constexpr, C: gl.constexpr
) -> None:
    row_max, log2_sum, delta = loaded
    if F.kept_gain != 0:  # P then comes with dropout's factor, and no pair is multiplied by it.
        log2_sum, delta = log2_sum - _log2(F.kept_gain), delta * (1 / F.kept_gain)
    is_huge = (row_max > HUGE) | (row_max <= MASKED_ROW)
    if C.adds_offset:  # S gets delta times zero, but no NaN in V may reach dV.
        is_huge |= ~(gl.abs(delta) < _LARGEST_DELTA)
    is_huge = gl.max(is_huge.to(gl.int32), 0)
    pipelines.write_number(statistics.is_huge, slot, is_huge)
    offset = -gl.where(is_huge != 0, log2_sum, gl.fma(row_max, LOG2_E, log2_sum))
    statistics.offset.index(slot).store(offset)
    if C.adds_offset:
        _write_features(statistics.features.index(slot), OFFSET, offset * (1 / (F.gain * LOG2_E)))
    if C.adds_delta:
        _write_features(statistics.features.index(slot), DELTA, -delta)
        fence_async_shared()
    else:
        statistics.delta.index(slot).store(delta)


@gluon.constexpr_function
def _log2(x: float) -> float:
    return math.log2(x)


@gluon.jit
def _write_features(features: gl.tensor, WHICH: gl.constexpr, x: gl.tensor) -> None:
    high = x.to(gl.bfloat16)
    rest = x - high.to(gl.float32)
    middle = rest.to(gl.bfloat16)
    low = (rest - middle.to(gl.float32)).to(gl.bfloat16)
    parts = gl.join(gl.join(high, middle), gl.join(low, gl.zeros_like(low)))
    features.slice(WHICH * _FEATURES // 2, 4, dim=1).store(parts.reshape([x.shape[0], 4]))


@gluon.jit
def add(
    statistics: gl.tuple, slot: gl.tensor, WHICH: gl.constexpr, product: gl.tensor
) -> gl.tensor:
    """Start to add one of the two to a product that has started. It is one group to wait for."""
    is_taken = gl.arange(0, _FEATURES, across(_FEATURES)) // (_FEATURES // 2) == WHICH
    ones = gl.broadcast(is_taken.to(gl.float32)[None, :], zeros(_FEATURES))[0]
    features = statistics.features.index(slot).permute((1, 0))
    return mma(as_operand(ones, gl.bfloat16, features.shape[1]), features, product, is_async=True)


@gluon.jit
def read(vectors: gl.tensor, slot: gl.tensor, W: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    """One statistic, for consumer W's half of a tile."""
    if C.down:
        found = vectors.index(slot).load(across(C.step))[None, :]
    else:
        found = vectors.index(slot).slice(W * HALF, HALF).load(down(C.step))[:, None]
    return found

"""What every launch of the forward and backward kernels needs: its config, queue and TMA boxes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from compile_attn._ir.block_mask import BLOCK
from compile_attn._ir.calculus import dense_reads, is_dense
from compile_attn._ir.call import Call
from compile_attn.lowerings.symbolic import cdiv, least, most, next_power_of_2
from compile_attn.lowerings.triton.hopper import tiles
from compile_attn.lowerings.triton.hopper.formulas import staged_formulas
from compile_attn.lowerings.triton.hopper.kernels.work import Queue
from compile_attn.lowerings.triton.hopper.tiles import HALF, Pieces, PipelineConfig, Sums
from compile_attn.lowerings.triton.kernels.arguments import CallArguments
from compile_attn.lowerings.triton.launcher import (
    Launcher,
    head_dims,
    mapped_strides,
)
from compile_attn.lowerings.triton.launches import Count, Descriptor, unaligned

DENSE_TENSORS = 2
_LARGEST_GAIN = 2.0**60  # By which an offset can be divided, and keep its bits.
_CACHED_BYTES = 16 << 20  # Of L2, for the operands that steps stream.


@dataclass(frozen=True, eq=False)
class Config:
    """A `PipelineConfig`, the `Pieces`, and what else a kernel is compiled for."""

    step: tl.constexpr
    stages: tl.constexpr
    value_stages: tl.constexpr
    blocks: tl.constexpr
    dense_stages: tl.constexpr
    registers: tl.constexpr
    adds_delta: tl.constexpr
    spare_registers: tl.constexpr
    width: tl.constexpr
    key_pieces: tl.constexpr
    value_pieces: tl.constexpr
    room: tl.constexpr  # The more of those two.
    last_of_keys: tl.constexpr  # The width of the last piece.
    last_of_values: tl.constexpr
    head_dim_v: tl.constexpr
    fixes_shift: tl.constexpr
    adds_offset: tl.constexpr
    is_backward: tl.constexpr
    is_one_pass: tl.constexpr
    down: tl.constexpr
    sums_d_scores: tl.constexpr  # Into dQ or dK.
    sums_weights: tl.constexpr  # Into dV.


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """Skip Triton's checks, which `unsupported_reason` has made."""


def launch(
    kernel: Any,
    launcher: Launcher,
    call: Call,
    arguments: CallArguments,
    described: Sequence[tuple[Tensor | None, tuple[int, int]]],
    rest: Sequence[Any],
    config: Config,
    counter: Tensor | None,
) -> None:
    """Launch a kernel, with at most one program for each SM. `described` have their TMA boxes."""
    (batch, heads, queries, head_dim), group = call.q.shape, arguments.group
    if config.down.value:
        heads, length, streamed = heads // group, call.keys, 8 * queries * head_dim * group
    else:
        length, streamed = queries, 4 * call.keys * head_dim // group
    descriptors = [None if x is None else _describe(x, *box) for x, box in described]
    queue = _queue(launcher, counter, batch * heads, length, streamed)
    # These kernels gain nothing from a length that is aligned, so one build serves all.
    lengths = {name: Count(getattr(arguments, name)) for name in ("heads", "queries", "keys")}
    captured, sizes = tuple(map(unaligned, arguments.captured)), tuple(map(Count, call.sizes))
    arguments = arguments._replace(**lengths, captured=captured, sizes=(sizes,))
    args = (*descriptors, *rest, queue, arguments, staged_formulas(call.spec), config)
    programs = least(batch * heads * cdiv(length, BLOCK), launcher.target.multiprocessors)
    launcher.program.launch(kernel, programs, args, maxnreg=tiles.REGISTERS)


def pieces_of(sums: Sums, call: Call) -> Pieces:
    is_padded = sums is Sums.ALL and max(head_dims(call)) <= HALF
    return Pieces.cut(HALF, *head_dims(call)) if is_padded else Pieces.of(*head_dims(call))


def pipeline_of(sums: Sums, call: Call) -> PipelineConfig | None:
    formulas = staged_formulas(call.spec)
    staged = tiles.StagedBytes(
        sum(x.primitive_bitwidth // 8 for x in formulas.query_types),
        sum(x.primitive_bitwidth // 8 for x in formulas.key_types),
        sum(call.captured[n].element_size() for n in formulas.staged_slots),
    )
    return tiles.choose(sums, pieces_of(sums, call), staged, not formulas.is_weighted)


def _may_add_offset(call: Call) -> bool:
    """Whether the tensor cores may add the log-sum-exp to S. No formula is between the two."""
    formulas = staged_formulas(call.spec)
    return formulas.is_plain and 1 / _LARGEST_GAIN < formulas.gain < _LARGEST_GAIN


def _may_fix_shift(call: Call) -> bool:
    """Whether forward may keep the row maxima of its first tiles, and skip the rescaling.

    Those tiles must hold scores near the maximum. A bias may rise steeply along the keys. Its peak
    is then on the diagonal, which comes first only if the mask cuts through it.
    """
    unmasked_score, masked = call.spec.masking.unmasked_score, call.spec.masking.masked
    starts_high = "j" not in unmasked_score.indices or (
        is_dense(masked) and not dense_reads(masked)
    )
    return starts_high and call.v.dtype == torch.bfloat16 and not call.spec.wants_true_maxima


def config_for(sums: Sums, call: Call) -> Config:
    head_dim_v, fixes_shift = (
        (head_dims(call)[1], _may_fix_shift(call)) if sums is Sums.OUT else (0, False)
    )
    pipeline = pipeline_of(sums, call)
    adds_offset = pipeline is not None and pipeline.adds_delta and _may_add_offset(call)
    return _config(sums, pipeline, pieces_of(sums, call), head_dim_v, fixes_shift, adds_offset)


@cache
def _config(sums: Sums, pipeline: PipelineConfig, pieces: Pieces, *of_call: int) -> Config:
    fields = (
        *vars(pipeline).values(),
        3 * tiles.REGISTERS - 2 * pipeline.registers,
        pieces.width,
        len(pieces.keys),
        len(pieces.values),
        max(len(pieces.keys), len(pieces.values)),
        pieces.keys[-1],
        pieces.values[-1],
        *of_call,
        sums is not Sums.OUT,
        sums is Sums.ALL,
        sums.goes_down,
        sums is not Sums.D_V,
        sums not in (Sums.D_Q, Sums.D_K),
    )
    return Config(*map(tl.constexpr, fields))


def new_counters(
    launcher: Launcher, call: Call, count: int, length: int
) -> Sequence[Tensor | None]:
    """One for each launch on at most this length, so streams and graph replays never share one."""
    program, (batch, heads, _, _) = launcher.program, call.q.shape
    if call.spec.block_mask is None:
        return [None] * count
    if batch * heads * cdiv(length, BLOCK) <= launcher.target.multiprocessors:
        return [program.null(torch.int32)] * count
    return program.several(count, 1, dtype=torch.int32, allocate=program.zeros)


def _queue(
    launcher: Launcher, counter: Tensor | None, heads: int, length: int, streamed_bytes: int
) -> Queue:
    if counter is None:
        # The blocks of a head share its operands in L2. But one that overhangs takes longer, and
        # round robin must not give all those to the same programs.
        return Queue(None, Count(heads), Count(1 + 4 * least(length % BLOCK, 1)))
    # Heads that go together must fill the GPU, or the last long blocks would run alone.
    filling = next_power_of_2(launcher.target.multiprocessors * BLOCK // length + 1)
    together = most(_CACHED_BYTES // most(1, streamed_bytes), filling)
    return Queue(counter, Count(heads), Count(least(heads, together)))


def dense_boxes(call: Call, *box: int) -> list[Any]:
    tensors = [call.captured[n] for n in staged_formulas(call.spec).staged_slots]
    found = [x.view(torch.uint8) if x.dtype == torch.bool else x for x in tensors]
    return [(x, box) for x in (*found, *[None] * (DENSE_TENSORS - len(found)))]


def _describe(x: Tensor, rows: int, columns: int) -> Descriptor:
    """A TMA descriptor of `x`, with a box of this shape."""
    size = x.element_size()
    layout = gl.NVMMASharedLayout(min(128, size * columns), 8 * size, 4)
    make = partial(_Descriptor, block_shape=[1, 1, rows, columns], layout=layout)
    return Descriptor(x, mapped_strides(x), make)

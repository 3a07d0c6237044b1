"""Says which calls the Hopper forward and backward kernels take, and launches them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from compile_attn._ir.block_mask import BLOCK
from compile_attn._ir.calculus import is_dense
from compile_attn._ir.call import Call, InputGradients, Outputs
from compile_attn._ir.expr import walk
from compile_attn.lowerings.symbolic import cdiv, least, most, next_power_of_2
from compile_attn.lowerings.triton.hopper import tiles
from compile_attn.lowerings.triton.hopper.formulas import dense_reads, staged_formulas
from compile_attn.lowerings.triton.hopper.kernels.backward import hopper_backward
from compile_attn.lowerings.triton.hopper.kernels.forward import hopper_forward
from compile_attn.lowerings.triton.hopper.kernels.work import Queue
from compile_attn.lowerings.triton.hopper.tiles import HALF, PipelineConfig
from compile_attn.lowerings.triton.kernels.arguments import RowArguments, Strided
from compile_attn.lowerings.triton.kernels.memory import scale_rows
from compile_attn.lowerings.triton.launcher import (
    Launcher,
    head_dims,
    is_aligned,
    mapped_strides,
    results_of,
    strided,
)
from compile_attn.lowerings.triton.launches import Count, Descriptor

_DENSE_TENSORS = 2
_REGISTERS = 504  # For one thread of each of the three warpgroups, together.
_CACHED_BYTES = 16 << 20  # Of L2, for the operands that steps stream.
_SCALED_AT_ONCE = 4096


@dataclass(frozen=True, eq=False)
class Config:
    """A `Pipeline`, and what else a kernel is compiled for."""

    step: tl.constexpr
    stages: tl.constexpr
    blocks: tl.constexpr
    dense_stages: tl.constexpr
    registers: tl.constexpr
    spare_registers: tl.constexpr
    head_dim: tl.constexpr  # Of all operands, padded to a power of two.
    head_dim_v: tl.constexpr
    fixes_shift: tl.constexpr


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """Skip Triton's checks, which `unsupported_reason` has made."""


def unsupported_reason(kernel: str, call: Call, operands: Sequence[Tensor]) -> str | None:
    """Why this kernel cannot run the call. None if it can."""
    q, k, v = call.q, call.k, call.v
    if q.dtype != v.dtype or q.dtype not in (torch.float16, torch.bfloat16):
        return "the operands do not have 16 bits"
    key_dim, value_dim = head_dims(call)
    if q.shape[2] <= HALF or 0 in (key_dim, value_dim):
        return "one of the two consumers would have no queries"
    head_dim = tiles.padded(key_dim)
    if head_dim != tiles.padded(value_dim) or head_dim > tiles.MAX_HEAD_DIM[kernel]:
        return "no pipeline has this head_dim"
    dense = [call.captured[x.value.number] for x in dense_reads(call.spec.score)]
    if len(dense) > _DENSE_TENSORS or dense_reads(call.spec.weight):
        return "there are too many dense tensors, or one after the softmax"
    if (key_dim | value_dim) % 8 or not all(map(is_aligned, (*operands, *dense))):
        return "TMA cannot address a tensor"
    if any(x.shape[2:] != (q.shape[2], k.shape[2]) or x.element_size() > 4 for x in dense):
        return "a dense tensor is broadcast, or has 64 bits"
    gathers = (x for x in walk(call.spec.masking.unmasked_score) if x.op == "gather")
    if kernel == "hopper_forward" and any(map(is_dense, gathers)):
        return "the portable kernel looks up a table faster"
    if _pipeline(kernel, call) is None:
        return "what the formulas read does not fit in shared memory"
    return None


def forward(launcher: Launcher, call: Call, sink: Strided | None, outputs: Outputs) -> None:
    q, k, v = call.q, call.k, call.v
    queue = _queue(
        launcher, call, q, 4 * head_dims(call)[0] * k.shape[2] // launcher.arguments.group
    )

    def blocks(step: int, head_dim: int) -> list[tuple[int, int]]:
        half, streamed = (HALF, head_dim), (step, head_dim)
        return [half, streamed, streamed, *[(BLOCK, step)] * _DENSE_TENSORS, half, half]

    described = (q, k, v, *_dense(launcher, call), *(*outputs.outs, None)[:2])
    rest = (sink, *results_of(outputs)[1:], queue, launcher.arguments)
    _run(hopper_forward, launcher, call, q, described, blocks, rest)


def backward(
    launcher: Launcher,
    call: Call,
    rows: RowArguments,
    masked_rows: Tensor | None,
    gradients: InputGradients,
) -> dict[int, Tensor]:
    """Write dQ, dK and dV. Return the gradients of the reads by row and by column."""
    q, k, v, formulas = call.q, call.k, call.v, staged_formulas(call.spec)
    (batch, heads, queries, _), head_dim = q.shape, head_dims(call)[0]
    queue = _queue(launcher, call, k, 8 * queries * head_dim * launcher.arguments.group)
    program = launcher.program
    q_sums = program.zeros(batch, heads, queries, head_dim)
    sums = {n: program.zeros(batch, heads, queries, 1) for n in formulas.by_row}
    sums |= {n: program.zeros(batch, heads, 1, k.shape[2]) for n in formulas.by_column}
    d_k = program.empty_like(k) if gradients.k is None else gradients.k
    d_v = program.empty_like(v) if gradients.v is None else gradients.v

    def blocks(step: int, head_dim: int) -> list[tuple[int, int]]:
        half, whole, streamed = (HALF, head_dim), (BLOCK, head_dim), (step, head_dim)
        dense = [(step, BLOCK)] * _DENSE_TENSORS
        return [streamed, whole, whole, streamed, *dense, (HALF, HALF), half, half]

    described = (q, k, v, launcher.operands[3], *_dense(launcher, call), q_sums, d_k, d_v)
    rest = (tuple(sums.values()), rows, masked_rows, queue, launcher.arguments)
    _run(hopper_backward, launcher, call, k, described, blocks, rest)
    if gradients.q is not None:
        padded = tiles.padded(head_dim)
        together = _SCALED_AT_ONCE // padded
        args = (
            q_sums,
            strided(gradients.q),
            formulas.d_gain,
            heads,
            queries,
            head_dim,
            together,
            padded,
        )
        program.launch(scale_rows, batch * heads * cdiv(queries, together), args)
    return sums


def _run(
    kernel: Any,
    launcher: Launcher,
    call: Call,
    resident: Tensor,
    described: Sequence[Tensor | None],
    blocks: Callable[[int, int], Sequence[tuple[int, int]]],
    rest: Sequence[Any],
) -> None:
    """Launch a kernel, with at most one program for each SM.

    `resident` is the operand that a work tile keeps in shared memory. `blocks` gives the TMA box of
    each tensor in `described`, from the step and the head_dim.
    """
    pipeline, head_dim = _pipeline(kernel.__name__, call), tiles.padded(head_dims(call)[0])
    assert pipeline is not None
    pairs = zip(described, blocks(pipeline.step, head_dim), strict=True)
    descriptors = [None if x is None else _describe(x, *block) for x, block in pairs]
    fixes_shift = kernel is hopper_forward and _may_fix_shift(call)
    constants = (staged_formulas(call.spec), _config(pipeline, head_dims(call)[1], fixes_shift))
    batch, heads, length, _ = resident.shape
    programs = least(batch * heads * cdiv(length, BLOCK), launcher.target.multiprocessors)
    args = (*descriptors, *rest, *constants)
    launcher.program.launch(kernel, programs, args, maxnreg=_REGISTERS // 3)


def _pipeline(kernel: str, call: Call) -> PipelineConfig | None:
    formulas = staged_formulas(call.spec)
    staged = tiles.StagedBytes(
        sum(x.primitive_bitwidth // 8 for x in formulas.query_types),
        sum(x.primitive_bitwidth // 8 for x in formulas.key_types),
        sum(call.captured[n].element_size() for n in formulas.staged_slots),
    )
    return tiles.choose(kernel, tiles.padded(head_dims(call)[0]), staged)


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


@cache
def _config(pipeline: PipelineConfig, head_dim_v: int, fixes_shift: bool) -> Config:
    spare, head_dim = _REGISTERS - 2 * pipeline.registers, tiles.padded(head_dim_v)
    fields = (*vars(pipeline).values(), spare, head_dim, head_dim_v, fixes_shift)
    return Config(*map(tl.constexpr, fields))


def _queue(launcher: Launcher, call: Call, resident: Tensor, streamed_bytes: int) -> Queue:
    """The scheduler's queue. Its counter is new, so streams and graph replays never share one."""
    (batch, heads, length, _), program, taken = resident.shape, launcher.program, None
    if call.spec.block_mask is not None:
        is_one_wave = batch * heads * cdiv(length, BLOCK) <= launcher.target.multiprocessors
        taken = (program.empty if is_one_wave else program.zeros)(1, dtype=torch.int32)
    # Heads that go together must fill the GPU, or the last long blocks would run alone.
    filling = launcher.target.multiprocessors * BLOCK // length + 1
    together = most(_CACHED_BYTES // most(1, streamed_bytes), next_power_of_2(filling))
    return Queue(taken, Count(batch * heads), Count(least(batch * heads, together)))


def _dense(launcher: Launcher, call: Call) -> list[Tensor | None]:
    tensors = [call.captured[n] for n in staged_formulas(call.spec).staged_slots]
    found = [x.view(torch.uint8) if x.dtype == torch.bool else x for x in tensors]
    return [*found, *[None] * (_DENSE_TENSORS - len(found))]


def _describe(x: Tensor, rows: int, columns: int) -> Descriptor:
    """A TMA descriptor of `x`, with a box of this shape."""
    size = x.element_size()
    layout = gl.NVMMASharedLayout(min(128, size * columns), 8 * size, 4)
    make = partial(_Descriptor, block_shape=[1, 1, rows, columns], layout=layout)
    return Descriptor(x, mapped_strides(x), make)

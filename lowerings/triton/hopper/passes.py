"""The host's side of the Hopper kernels: which calls they take, and how they are started."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.runtime.errors import OutOfResources

from compile_attn._ir.calculus import is_dense
from compile_attn._ir.call import Call, Outputs
from compile_attn._ir.plan import BLOCK
from compile_attn.lowerings import BuildError
from compile_attn.lowerings.triton import targets
from compile_attn.lowerings.triton.hopper import tiles
from compile_attn.lowerings.triton.hopper.formulas import dense_reads, staged_formulas
from compile_attn.lowerings.triton.hopper.kernels.backward import hopper_backward
from compile_attn.lowerings.triton.hopper.kernels.forward import hopper_forward
from compile_attn.lowerings.triton.hopper.kernels.work import Queue
from compile_attn.lowerings.triton.hopper.tiles import Pipeline
from compile_attn.lowerings.triton.kernels.arguments import RowArguments, Strided
from compile_attn.lowerings.triton.kernels.memory import scale_rows
from compile_attn.lowerings.triton.launcher import Launcher, is_aligned, strided

_HALF = BLOCK // 2
_DENSE_TENSORS = 2
_REGISTERS = 504  # For one thread of each of the three warpgroups, together.
_CACHED_BYTES = 16 << 20  # Of L2, for the operands that steps stream.


@dataclass(frozen=True, eq=False)
class Config:
    width: tl.constexpr
    step: tl.constexpr
    stages: tl.constexpr
    blocks: tl.constexpr
    dense_stages: tl.constexpr
    registers: tl.constexpr
    trial: tl.constexpr
    spare_registers: tl.constexpr
    fixes_shift: tl.constexpr


class _Prepared(NamedTuple):
    start: Callable[..., None]
    pipeline: Pipeline
    config: Config


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """`is_aligned` has made these checks."""


def objection(kernel: str, call: Call, others: Sequence[Tensor]) -> str | None:
    """Why a kernel cannot take a call, whose further operands and results are `others`."""
    q, k, v = call.q, call.k, call.v
    if q.dtype != v.dtype or q.dtype not in (torch.float16, torch.bfloat16):
        return "operands are not 16 bits wide"
    if q.shape[2] <= _HALF or 0 in (q.numel(), v.numel()):
        return "one of the two consumers would have no queries"
    width = tiles.padded(q.shape[3])
    if width != tiles.padded(v.shape[3]) or width > tiles.MAX_WIDTH[kernel]:
        return "no pipeline has these head sizes"
    dense = [call.captured[x.value.number] for x in dense_reads(call.spec.score)]
    if len(dense) > _DENSE_TENSORS or dense_reads(call.spec.weight):
        return "too many dense tensors, or one after the softmax"
    if not all(map(is_aligned, (q, k, v, *others, *dense))):
        return "the copy engine cannot address a tensor"
    if any(x.shape[2:] != (q.shape[2], k.shape[2]) or x.element_size() > 4 for x in dense):
        return "a dense tensor is broadcast, or has 64 bits"
    return None if _pipeline(kernel, call) else "what the formulas read does not fit in shared memory"


def _pipeline(kernel: str, call: Call) -> Pipeline | None:
    formulas = staged_formulas(call.spec)
    vectors = (formulas.query_types, formulas.key_types)
    staged = tiles.StagedBytes(
        *(sum(x.primitive_bitwidth // 8 for x in types) for types in vectors),
        sum(call.captured[n].element_size() for n in formulas.staged_slots),
    )
    return tiles.choose(kernel, tiles.padded(call.q.shape[3]), staged)


def forward(launcher: Launcher, call: Call, sink: Strided | None, outputs: Outputs) -> None:
    q, k, v = call.q, call.k, call.v
    formulas, width = staged_formulas(call.spec), tiles.padded(q.shape[3])
    queue = _queue(call, q, 4 * width * k.shape[2] // launcher.arguments.group)

    def arguments(pipeline: Pipeline) -> tuple[Any, ...]:
        outs = [_describe(x, _HALF, width) for x in outputs.outs]
        return (
            _describe(q, _HALF, width),
            _describe(k, pipeline.step, width),
            _describe(v, pipeline.step, width),
            *_dense(call, formulas.staged_slots, BLOCK, pipeline.step),
            *(*outs, None)[:2],
            sink,
            outputs.row_max,
            outputs.row_sum,
            queue,
            launcher.arguments,
            formulas,
        )

    _run(launcher, call, hopper_forward, q, width, arguments)


def backward(
    launcher: Launcher,
    call: Call,
    d_out: Tensor,
    rows: RowArguments,
    faint: Tensor | None,
    gradients: Sequence[Tensor],
) -> dict[int, Tensor]:
    """Writes the gradients of q, k and v. Returns those that are learned by row or by column."""
    q, k, v = call.q, call.k, call.v
    formulas, width = staged_formulas(call.spec), tiles.padded(q.shape[3])
    batch, heads, queries, _ = q.shape
    queue = _queue(call, k, 8 * width * queries * launcher.arguments.group)
    d_q, d_k, d_v = gradients
    q_sums = rows.delta.new_zeros(q.shape)
    sums = {n: q_sums.new_zeros(batch, heads, queries, 1) for n in formulas.by_row}
    sums |= {n: q_sums.new_zeros(batch, heads, 1, k.shape[2]) for n in formulas.by_column}

    def arguments(pipeline: Pipeline) -> tuple[Any, ...]:
        return (
            _describe(q, pipeline.step, width),
            _describe(k, BLOCK, width),
            _describe(v, BLOCK, width),
            _describe(d_out, pipeline.step, width),
            *_dense(call, formulas.staged_slots, pipeline.step, BLOCK),
            _describe(q_sums, _HALF, _HALF),
            _describe(d_k, _HALF, width),
            _describe(d_v, _HALF, width),
            tuple(sums.values()),
            rows,
            faint,
            queue,
            launcher.arguments,
            formulas,
        )

    _run(launcher, call, hopper_backward, k, width, arguments)
    rest = (q_sums, strided(d_q), formulas.d_gain, heads, queries, q.shape[3], 4096 // width, width)
    launcher.run_plain(scale_rows, batch * heads * -(-queries * width // 4096), rest)
    return sums


def _run(
    launcher: Launcher,
    call: Call,
    kernel: Any,
    resident: Tensor,
    width: int,
    arguments: Callable[[Pipeline], Sequence[Any]],
) -> None:
    if known := launcher.known.get(kernel.fn):
        known.start(*arguments(known.pipeline), known.config)
        return
    batch, heads, length, _ = resident.shape
    programs = min(batch * heads * -(-length // BLOCK), launcher.target.multiprocessors)
    pipeline = _pipeline(kernel.__name__, call)
    config = _config(pipeline, width, _may_fix_shift(call) and not pipeline.trial & 64)
    args = (*arguments(pipeline), config)
    start = targets.launch(kernel, programs, resident.device, args, 4, maxnreg=_REGISTERS // 3)
    launcher.known[kernel.fn] = _Prepared(start, pipeline, config)


def _may_fix_shift(call: Call) -> bool:
    """Whether the first tiles of a row tend to hold scores near its maximum, and that will do.

    A bias may rise steeply along the keys. Its peak is then on the diagonal, which comes first
    only if the mask cuts through it.
    """
    spec = call.spec
    hidden = spec.masking.hidden
    starts_high = "j" not in spec.masking.bare.indices or (is_dense(hidden) and not dense_reads(hidden))
    return starts_high and call.v.dtype == torch.bfloat16 and not spec.wants_true_maxima


@cache
def _config(pipeline: Pipeline, width: int, fixes_shift: bool) -> Config:
    fields = (width, *vars(pipeline).values(), _REGISTERS - 2 * pipeline.registers, fixes_shift)
    return Config(*map(tl.constexpr, fields))


def _queue(call: Call, resident: Tensor, streamed_bytes: int) -> Queue:
    taken = None if call.plan is None else call.plan.new_zeros(1)
    heads = resident.shape[0] * resident.shape[1]
    return Queue(taken, heads, min(heads, max(2, _CACHED_BYTES // streamed_bytes)))


def _dense(call: Call, slots: Sequence[int], rows: int, columns: int) -> list[Any]:
    tensors = [call.captured[n] for n in slots]
    found = [_describe(x.view(torch.uint8) if x.dtype == torch.bool else x, rows, columns) for x in tensors]
    return [*found, *[None] * (_DENSE_TENSORS - len(found))]


def _describe(x: Tensor, rows: int, columns: int) -> TensorDescriptor:
    return _Descriptor(x, x.shape, x.stride(), [1, 1, rows, columns], _layout(x.element_size(), columns))


@cache
def _layout(element_size: int, columns: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(128, element_size * columns), 8 * element_size, 4)

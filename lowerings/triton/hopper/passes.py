"""Says which calls the Hopper forward and backward kernels take, and launches them."""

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
from compile_attn._ir.calculus import is_dense
from compile_attn._ir.call import Call, InputGradients, Outputs
from compile_attn._ir.expr import walk
from compile_attn.lowerings.symbolic import cdiv, least, most, next_power_of_2
from compile_attn.lowerings.triton.codegen import band_of
from compile_attn.lowerings.triton.hopper import tiles
from compile_attn.lowerings.triton.hopper.formulas import dense_reads, staged_formulas
from compile_attn.lowerings.triton.hopper.kernels.backward import hopper_backward
from compile_attn.lowerings.triton.hopper.kernels.forward import hopper_forward
from compile_attn.lowerings.triton.hopper.kernels.work import Queue
from compile_attn.lowerings.triton.hopper.tiles import HALF, Pieces, PipelineConfig, Sums
from compile_attn.lowerings.triton.kernels.arguments import CallArguments, RowArguments, Strided
from compile_attn.lowerings.triton.kernels.memory import scale_rows
from compile_attn.lowerings.triton.launcher import (
    Launcher,
    head_dims,
    is_aligned,
    mapped_strides,
    results_of,
    strided,
    sum_parts,
)
from compile_attn.lowerings.triton.launches import Count, Descriptor

_DENSE_TENSORS = 2
_REGISTERS = 504  # For one thread of each of the three warpgroups, together.
_CACHED_BYTES = 16 << 20  # Of L2, for the operands that steps stream.
_SCALED_AT_ONCE = 4096
_WAVES = 3  # Of work tiles, that even out each other's lengths.
_SORTED_WAVES = 2
_LEAST_QUICK = 3  # Steps that pay for starting forward's quick loop.
_MOST_SHORT_KEYS = 1024


@dataclass(frozen=True, eq=False)
class Config:
    """A `PipelineConfig`, the `Pieces`, and what else a kernel is compiled for."""

    step: tl.constexpr
    stages: tl.constexpr
    value_stages: tl.constexpr
    blocks: tl.constexpr
    dense_stages: tl.constexpr
    registers: tl.constexpr
    spare_registers: tl.constexpr
    width: tl.constexpr
    key_pieces: tl.constexpr
    value_pieces: tl.constexpr
    room: tl.constexpr  # The more of those two.
    head_dim_v: tl.constexpr
    fixes_shift: tl.constexpr
    is_backward: tl.constexpr
    is_one_pass: tl.constexpr
    down: tl.constexpr
    sums_d_scores: tl.constexpr  # Into dQ or dK.
    sums_weights: tl.constexpr  # Into dV.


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
    if max(key_dim, value_dim) > tiles.MAX_HEAD_DIM:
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
    if kernel == "hopper_backward" and call.must_repeat and _summed_reads(call):
        return "it sums the gradient of a bias in no fixed order"
    launches = _backward_launches(call) if kernel == "hopper_backward" else (Sums.OUT,)
    if not all(_pipeline(sums, call) for sums in launches):
        return "what the formulas read does not fit in shared memory"
    return None


def forward(launcher: Launcher, call: Call, sink: Strided | None, outputs: Outputs) -> None:
    config, (out, copy) = _config_for(Sums.OUT, call), (*outputs.outs, None)[:2]
    half, streamed = (HALF, config.width.value), (config.step.value, config.width.value)
    described: list[Any] = [(call.q, half), (call.k, streamed), (call.v, streamed)]
    described += [*_dense(call, BLOCK, config.step.value), (out, half), (copy, half)]
    is_large = config.key_pieces.value > 1 or not call.spec.weight.equals(1)
    # On short rows, a second loop of such code would only crowd the instruction cache.
    least_quick = _MOST_SHORT_KEYS if is_large and call.keys <= _MOST_SHORT_KEYS else _LEAST_QUICK
    rest = (sink, *results_of(outputs)[1:], Count(least_quick))
    _run(hopper_forward, launcher, call, launcher.arguments, described, rest, config)


def backward(
    launcher: Launcher,
    call: Call,
    rows: RowArguments,
    masked_rows: Tensor | None,
    gradients: InputGradients,
) -> dict[int, Tensor]:
    """Write dQ, dK and dV. Return the gradients of the reads by row and by column."""
    program, formulas = launcher.program, staged_formulas(call.spec)
    (batch, heads, queries, _), (_, key_heads, keys, _) = call.q.shape, call.k.shape
    reads = {n: program.zeros(batch, heads, queries, 1) for n in formulas.by_row}
    reads |= {n: program.zeros(batch, heads, 1, keys) for n in formulas.by_column}
    shares, launches = _count_shares(launcher, call), _backward_launches(call)
    d_q = program.zeros(*call.q.shape) if Sums.ALL in launches else gradients.q
    d_k, d_v = (
        program.empty(batch, key_heads * shares, keys, x.shape[3], dtype=x.dtype)
        if gradient is None or shares > 1
        else gradient
        for gradient, x in ((gradients.k, call.k), (gradients.v, call.v))
    )
    targets = {
        Sums.ALL: (d_q, d_k, d_v),
        Sums.D_Q: (d_q, None, None),
        Sums.D_KV: (None, d_k, d_v),
        Sums.D_K: (None, d_k, None),
        Sums.D_V: (None, None, d_v),
    }
    for sums in launches:
        if d_q is not None or sums is not Sums.D_Q:
            rest = (tuple(reads.values()), rows, masked_rows)
            _sum(sums, launcher, call, targets[sums], rest, shares if sums.goes_down else 1)
    for gradient, parts in ((gradients.k, d_k), (gradients.v, d_v)):
        if gradient is not None and shares > 1:
            program.call(sum_parts, gradient, parts)
    if Sums.ALL in launches and gradients.q is not None:
        head_dim, padded = head_dims(call)[0], _pieces(Sums.ALL, call).width
        together = _SCALED_AT_ONCE // padded
        sizes = (Count(heads), Count(queries), head_dim, together, padded)
        args = (d_q, strided(gradients.q), formulas.d_gain, *sizes)
        program.launch(scale_rows, batch * heads * cdiv(queries, together), args)
    return reads


def _backward_launches(call: Call) -> tuple[Sums, ...]:
    """One pass for long rows, if the registers allow it and gradients need not repeat.

    For short ones, its float32 buffer for dQ costs more than the two matmuls that it saves.
    """
    pieces, (low, high, _) = _pieces(Sums.ALL, call), band_of(call.spec)
    fits = pieces.width <= BLOCK and _pieces(Sums.D_KV, call)[1:] == pieces[1:] == (1, 1)
    span = high.value - low.value if low and high and low.op == high.op == "const" else call.keys
    is_long = span > (_MOST_SHORT_KEYS if staged_formulas(call.spec).is_plain else 2 * BLOCK)
    if fits and is_long and not call.must_repeat and _pipeline(Sums.ALL, call):
        return (Sums.ALL,)
    return *tiles.in_rounds(_pieces(Sums.D_KV, call)), Sums.D_Q


def _count_shares(launcher: Launcher, call: Call) -> int:
    """Into how many to cut each GQA group, so that few key heads still fill the GPU."""
    (batch, key_heads, keys, _), group = call.k.shape, int(launcher.arguments.group)
    blocks, wanted = batch * key_heads * cdiv(keys, BLOCK), _WAVES * launcher.target.multiprocessors
    return next((n for n in range(1, group) if group % n == 0 and blocks * n >= wanted), group)


def _sum(
    sums: Sums,
    launcher: Launcher,
    call: Call,
    targets: Sequence[Tensor | None],
    rest: Sequence[Any],
    shares: int,
) -> None:
    """One launch of the backward kernel. `targets` are dQ, dK and dV."""
    config = _config_for(sums, call)
    step, width = config.step.value, config.width.value
    queries, keys = (step, BLOCK) if sums.goes_down else (BLOCK, step)
    boxes = [(HALF, HALF), *[(HALF, width)] * 2] if sums is Sums.ALL else [(BLOCK, width)] * 3
    rows = (queries, keys, keys, queries)
    described = [
        *((x, (count, width)) for x, count in zip(launcher.operands, rows, strict=True)),
        *_dense(call, queries, keys),
        *zip(targets, boxes, strict=True),
    ]
    arguments = launcher.arguments._replace(group=launcher.arguments.group // shares)
    _run(hopper_backward, launcher, call, arguments, described, (*rest, Count(shares)), config)


def _run(
    kernel: Any,
    launcher: Launcher,
    call: Call,
    arguments: CallArguments,
    described: Sequence[tuple[Tensor | None, tuple[int, int]]],
    rest: Sequence[Any],
    config: Config,
) -> None:
    """Launch a kernel, with at most one program for each SM. `described` have their TMA boxes."""
    (batch, heads, queries, head_dim), group = call.q.shape, arguments.group
    if config.down.value:
        heads, length, streamed = heads // group, call.keys, 8 * queries * head_dim * group
    else:
        length, streamed = queries, 4 * call.keys * head_dim // group
    descriptors = [None if x is None else _describe(x, *box) for x, box in described]
    queue = _queue(launcher, call, batch * heads, length, streamed)
    # These kernels gain nothing from a length that is aligned, so one build serves all.
    lengths = {name: Count(getattr(arguments, name)) for name in ("heads", "queries", "keys")}
    arguments = arguments._replace(**lengths, sizes=(tuple(map(Count, call.sizes)),))
    args = (*descriptors, *rest, queue, arguments, staged_formulas(call.spec), config)
    programs = least(batch * heads * cdiv(length, BLOCK), launcher.target.multiprocessors)
    launcher.program.launch(kernel, programs, args, maxnreg=_REGISTERS // 3)


def _summed_reads(call: Call) -> bool:
    formulas = staged_formulas(call.spec)
    return bool(formulas.by_row or formulas.by_column)


def _pieces(sums: Sums, call: Call) -> Pieces:
    return Pieces.of(*head_dims(call), least=HALF if sums is Sums.ALL else HALF // 2)


def _pipeline(sums: Sums, call: Call) -> PipelineConfig | None:
    formulas = staged_formulas(call.spec)
    staged = tiles.StagedBytes(
        sum(x.primitive_bitwidth // 8 for x in formulas.query_types),
        sum(x.primitive_bitwidth // 8 for x in formulas.key_types),
        sum(call.captured[n].element_size() for n in formulas.staged_slots),
    )
    return tiles.choose(sums, _pieces(sums, call), staged)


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


def _config_for(sums: Sums, call: Call) -> Config:
    head_dim_v, fixes_shift = (
        (head_dims(call)[1], _may_fix_shift(call)) if sums is Sums.OUT else (0, False)
    )
    return _config(sums, _pipeline(sums, call), _pieces(sums, call), head_dim_v, fixes_shift)


@cache
def _config(sums: Sums, pipeline: PipelineConfig, pieces: Pieces, *of_forward: int) -> Config:
    fields = (
        *vars(pipeline).values(),
        _REGISTERS - 2 * pipeline.registers,
        *pieces,
        max(pieces.keys, pieces.values),
        *of_forward,
        sums is not Sums.OUT,
        sums is Sums.ALL,
        sums.goes_down,
        sums is not Sums.D_V,
        sums not in (Sums.D_Q, Sums.D_K),
    )
    return Config(*map(tl.constexpr, fields))


def _queue(launcher: Launcher, call: Call, heads: int, length: int, streamed_bytes: int) -> Queue:
    """The scheduler's queue. Its counter is new, so streams and graph replays never share one."""
    if call.spec.block_mask is None:
        # The blocks of a head share its operands in L2. But one that overhangs takes longer, and
        # round robin must not give all those to the same programs.
        return Queue(None, Count(heads), Count(1 + 4 * least(length % BLOCK, 1)))
    program, multiprocessors = launcher.program, launcher.target.multiprocessors
    is_one_wave = heads * cdiv(length, BLOCK) <= multiprocessors
    taken = program.null(torch.int32) if is_one_wave else program.zeros(1, dtype=torch.int32)
    # Heads that go together must fill the GPU, or the last long blocks would run alone.
    filling = next_power_of_2(multiprocessors * BLOCK // length + 1)
    together = most(
        least(_CACHED_BYTES // most(1, streamed_bytes), _SORTED_WAVES * filling), filling
    )
    return Queue(taken, Count(heads), Count(least(heads, together)))


def _dense(call: Call, *box: int) -> list[Any]:
    tensors = [call.captured[n] for n in staged_formulas(call.spec).staged_slots]
    found = [x.view(torch.uint8) if x.dtype == torch.bool else x for x in tensors]
    return [(x, box) for x in (*found, *[None] * (_DENSE_TENSORS - len(found)))]


def _describe(x: Tensor, rows: int, columns: int) -> Descriptor:
    """A TMA descriptor of `x`, with a box of this shape."""
    size = x.element_size()
    layout = gl.NVMMASharedLayout(min(128, size * columns), 8 * size, 4)
    make = partial(_Descriptor, block_shape=[1, 1, rows, columns], layout=layout)
    return Descriptor(x, mapped_strides(x), make)

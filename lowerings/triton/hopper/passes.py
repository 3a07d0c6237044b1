"""Says which calls the Hopper forward and backward kernels take, and launches them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compile_attn._ir.block_mask import BLOCK
from compile_attn._ir.calculus import dense_reads, is_dense
from compile_attn._ir.call import Call, InputGradients, Outputs
from compile_attn._ir.expr import walk
from compile_attn.lowerings.symbolic import cdiv, most, next_power_of_2
from compile_attn.lowerings.triton.codegen import band_of
from compile_attn.lowerings.triton.hopper import tiles
from compile_attn.lowerings.triton.hopper.formulas import staged_formulas
from compile_attn.lowerings.triton.hopper.kernels.backward import hopper_backward
from compile_attn.lowerings.triton.hopper.kernels.forward import hopper_forward
from compile_attn.lowerings.triton.hopper.launches import (
    DENSE_TENSORS,
    config_for,
    dense_boxes,
    launch,
    new_counters,
    pieces_of,
    pipeline_of,
)
from compile_attn.lowerings.triton.hopper.tiles import HALF, Sums
from compile_attn.lowerings.triton.kernels.arguments import RowArguments, Strided
from compile_attn.lowerings.triton.kernels.memory import SHUFFLED, scale_rows
from compile_attn.lowerings.triton.launcher import (
    Launcher,
    head_dims,
    is_aligned,
    room_for_parts,
    strided,
    sum_parts,
)
from compile_attn.lowerings.triton.launches import Count

_SCALED_AT_ONCE = 4096
_WAVES = 2  # Of work tiles, that even out each other's lengths.
_LEAST_QUICK = 3  # Steps that pay for starting forward's quick loop.
_SHORT_ROW = 1024  # Keys, or the queries of a whole GQA group.


def unsupported_reason(kernel: str, call: Call, operands: Sequence[Tensor]) -> str | None:
    """Why this kernel cannot run the call. None if it can."""
    q, k, v = call.q, call.k, call.v
    if q.dtype != v.dtype or q.dtype not in (torch.float16, torch.bfloat16):
        return "the operands do not have 16 bits"
    key_dim, value_dim = head_dims(call)
    if q.shape[2] <= HALF:
        return "one of the two consumers would have no queries"
    if max(key_dim, value_dim) > tiles.MAX_HEAD_DIM:
        return "no pipeline has this head_dim"
    dense = [call.captured[x.value.number] for x in dense_reads(call.spec.score)]
    if len(dense) > DENSE_TENSORS or dense_reads(call.spec.weight):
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
    if not all(pipeline_of(sums, call) for sums in launches):
        return "what the formulas read does not fit in shared memory"
    return None


def forward(launcher: Launcher, call: Call, sink: Strided | None, outputs: Outputs) -> None:
    config, results = config_for(Sums.OUT, call), (*(*outputs.outs, None)[:2], outputs.residual)
    half, streamed = (HALF, config.width.value), (config.step.value, config.width.value)
    described: list[Any] = [(call.q, half), (call.k, streamed), (call.v, streamed)]
    described += [*dense_boxes(call, BLOCK, config.step.value), *((x, half) for x in results)]
    is_large = config.key_pieces.value > 1 or not call.spec.weight.equals(1)
    # On short rows, a second loop of such code would only crowd the instruction cache.
    least_quick = _SHORT_ROW if is_large and call.keys <= _SHORT_ROW else _LEAST_QUICK
    rest = (sink, outputs.row_max, outputs.row_sum, Count(least_quick))
    [counter] = new_counters(launcher, call, 1, call.q.shape[2])
    launch(hopper_forward, launcher, call, launcher.arguments, described, rest, config, counter)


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
    head_dim = head_dims(call)[0]
    width = cdiv(head_dim, SHUFFLED.value) * SHUFFLED.value
    d_q = program.zeros(batch, heads, queries, width) if Sums.ALL in launches else gradients.q
    d_k, d_v = room_for_parts(program, call, gradients, key_heads * shares, shares > 1)
    targets = {
        Sums.ALL: (d_q, d_k, d_v),
        Sums.D_Q: (d_q, None, None),
        Sums.D_KV: (None, d_k, d_v),
        Sums.D_K: (None, d_k, None),
        Sums.D_V: (None, None, d_v),
    }
    counters = new_counters(launcher, call, len(launches), most(queries, keys))
    for sums, counter in zip(launches, counters, strict=True):
        if d_q is not None or sums is not Sums.D_Q:
            rest = (tuple(reads.values()), rows, masked_rows)
            _sum(
                sums, launcher, call, targets[sums], rest, shares if sums.goes_down else 1, counter
            )
    sum_parts(program, gradients, d_k, d_v)
    if Sums.ALL in launches and gradients.q is not None:
        padded = next_power_of_2(width)
        together = _SCALED_AT_ONCE // padded
        sizes = (Count(heads), Count(queries), head_dim, width, together, padded)
        args = (d_q, strided(gradients.q), formulas.d_gain, *sizes)
        program.launch(scale_rows, batch * heads * cdiv(queries, together), args)
    return reads


def _backward_launches(call: Call) -> tuple[Sums, ...]:
    """One pass for long rows, if the registers allow it and gradients need not repeat.

    For short ones, its float32 buffer for dQ costs more than the two matmuls that it saves.
    """
    fits = tiles.fits_one_pass(pieces_of(Sums.ALL, call))
    if fits and _has_long_rows(call) and not call.must_repeat and pipeline_of(Sums.ALL, call):
        return (Sums.ALL,)
    return *tiles.in_rounds(pieces_of(Sums.D_KV, call)), Sums.D_Q


def _has_long_rows(call: Call) -> bool:
    low, high, _ = band_of(call.spec)
    span, is_even = call.keys, call.spec.block_mask is None
    if low and high and low.op == high.op == "const":
        span, is_even = high.value - low.value, True
    if not staged_formulas(call.spec).is_plain:
        return span > 2 * BLOCK
    # A mask that is no window is taken to hide half of the keys, as a causal one does.
    return span > (_SHORT_ROW // 2 if is_even else _SHORT_ROW)


def _count_shares(launcher: Launcher, call: Call) -> int:
    """Into how many to cut each GQA group, so that few key heads still fill the GPU."""
    (batch, key_heads, keys, _), group = call.k.shape, int(launcher.arguments.group)
    if group * call.q.shape[2] <= _SHORT_ROW:  # Adding the shares up would take longer.
        return 1
    blocks, wanted = batch * key_heads * cdiv(keys, BLOCK), _WAVES * launcher.target.multiprocessors
    return next((n for n in range(1, group) if group % n == 0 and blocks * n >= wanted), group)


def _sum(
    sums: Sums,
    launcher: Launcher,
    call: Call,
    targets: Sequence[Tensor | None],
    rest: Sequence[Any],
    shares: int,
    counter: Tensor | None,
) -> None:
    """One launch of the backward kernel. `targets` are dQ, dK and dV."""
    config = config_for(sums, call)
    step, width = config.step.value, config.width.value
    queries, keys = (step, BLOCK) if sums.goes_down else (BLOCK, step)
    boxes = [(BLOCK, width)] * 3
    if sums is Sums.ALL:
        boxes = [(HALF, HALF), (HALF, width), (HALF, width)]
    rows = (queries, keys, keys, queries)
    described = [
        *((x, (count, width)) for x, count in zip(launcher.operands, rows, strict=True)),
        *dense_boxes(call, queries, keys),
        *zip(targets, boxes, strict=True),
    ]
    arguments = launcher.arguments._replace(group=launcher.arguments.group // shares)
    rest = (*rest, Count(shares))
    launch(hopper_backward, launcher, call, arguments, described, rest, config, counter)


def _summed_reads(call: Call) -> bool:
    formulas = staged_formulas(call.spec)
    return bool(formulas.by_row or formulas.by_column)

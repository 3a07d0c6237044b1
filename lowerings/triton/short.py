"""Launches the kernels for sequences whose keys all fit in one tile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from compile_attn._ir.block_mask import BLOCK
from compile_attn._ir.call import Call, Cotangents, InputGradients, Outputs, Unreduced
from compile_attn.lowerings import most_short_keys
from compile_attn.lowerings.symbolic import cdiv, least, most
from compile_attn.lowerings.triton.bias_gradients import count_copies
from compile_attn.lowerings.triton.kernels.arguments import RowArguments, Strided
from compile_attn.lowerings.triton.kernels.short import short_backward, short_forward
from compile_attn.lowerings.triton.launcher import (
    Launcher,
    head_dims,
    results_of,
    room_for_parts,
    room_for_rows,
    strided,
    sum_parts,
)
from compile_attn.lowerings.triton.launches import Count
from compile_attn.lowerings.triton.targets import Target
from compile_attn.lowerings.triton.tiles import Tiles, short_tiles

_PROGRAMS = 8  # For each SM. With fewer tiles than that, a program takes only one.
_MOST_IN_PART = 16


def takes(call: Call, target: Target) -> bool:
    """Whether a tile holds all keys. Other GPUs may lack the shared memory for the larger one."""
    has_16_bits = call.q.element_size() == 2 and call.q.dtype == call.v.dtype
    room = BLOCK if target.is_hopper or target.is_interpreter else BLOCK // 2
    most_keys = min(room, most_short_keys(max(head_dims(call))))
    return has_16_bits and call.spec.lookup is None and call.keys <= most_keys


def takes_backward(call: Call, target: Target) -> bool:
    is_whole = call.result is not None and call.result.has_all_keys
    return is_whole and not call.spec.returned_weights and takes(call, target)


def forward(launcher: Launcher, call: Call, sink: Strided | None, outputs: Outputs) -> None:
    _run(short_forward, launcher, call, (sink, *results_of(outputs)))


def backward(
    launcher: Launcher, call: Call, given: Cotangents | Unreduced, gradients: InputGradients
) -> tuple[RowArguments | None, dict[int, Tensor]]:
    """Write dQ, dK and dV. Return the rows if a later kernel reads them, and the sums of reads."""
    assert call.result is not None
    program, formulas, keys = launcher.program, launcher.formulas, call.keys
    batch, heads, queries, _ = call.q.shape
    blocks = cdiv(queries, short_tiles(queries, keys).rows)
    has_parts = heads * blocks > call.k.shape[1]
    d_q = program.empty_like(call.q) if gradients.q is None else gradients.q
    d_k, d_v = room_for_parts(program, call, gradients, heads * blocks, has_parts)
    sums = {n: program.empty(batch, heads, queries, 1) for n in formulas.by_row}
    sums |= {n: program.empty(batch, heads, blocks, keys) for n in formulas.by_column}
    d_reads, d_shared, copies = tuple(sums.values()), None, 0
    slot = next(iter(formulas.dense), None)
    if slot in gradients.reads and "b" not in (leaf := call.spec.grad_reads[slot]).indices:
        if leaf.op == "gather":
            copies = count_copies(table := gradients.reads[slot])
            sums[slot] = program.zeros(copies, *table.shape)
        else:
            parts = _count_parts(launcher, batch, _in_part(launcher, call))
            sums[slot] = program.empty(parts, heads, queries, keys)
        d_shared = strided(sums[slot])
    rows = None
    if call.spec.isolates or gradients.reads.keys() - sums.keys():
        rows = room_for_rows(program, call)
    d_log_sum = call.result.d_log_sum
    args = (
        tuple(map(program.contiguous, given[1:3])),
        None if d_log_sum is None else program.contiguous(d_log_sum),
        tuple(map(strided, (d_q, d_k, d_v))),
        *(d_reads, d_shared, rows),
    )
    _run(short_backward, launcher, call, args, isinstance(given, Cotangents), copies)
    sum_parts(program, gradients, d_k, d_v)
    return rows, sums


def _in_part(launcher: Launcher, call: Call) -> int:
    """The batch entries that one program takes."""
    batch, heads, queries, _ = call.q.shape
    tiles = batch * heads * cdiv(queries, short_tiles(queries, call.keys).rows)
    return most(1, least(tiles // (_PROGRAMS * launcher.target.multiprocessors), _MOST_IN_PART))


def _count_parts(launcher: Launcher, batch: int, in_part: int) -> int:
    period = launcher.formulas.batch_period
    return cdiv(batch, period * in_part) * period


def _run(kernel: Any, launcher: Launcher, call: Call, args: Sequence[Any], *flags: int) -> None:
    (batch, heads, queries, _), in_part = call.q.shape, _in_part(launcher, call)
    size = short_tiles(queries, call.keys)
    if kernel is short_forward and size.rows == BLOCK and queries <= BLOCK:
        size = replace(size, stages=2)  # Two programs then share an SM.

    def programs(size: Tiles) -> int:
        return _count_parts(launcher, batch, in_part) * heads * cdiv(queries, size.rows)

    rest = (*args, Count(batch), Count(in_part), launcher.arguments, *flags)
    launcher.run(
        kernel, programs, rest, sizes=[replace(size, stages=n) for n in range(size.stages, 0, -1)]
    )

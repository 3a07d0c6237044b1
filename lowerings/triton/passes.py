"""Chooses the kernels of each pass, and launches them. This is why a site got its kernel."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from compile_attn._ir.block_mask import BlockMaskShape
from compile_attn._ir.call import (
    BlockMaskCall,
    Call,
    Cotangents,
    InputGradients,
    Outputs,
    Unreduced,
)
from compile_attn.lowerings.symbolic import cdiv
from compile_attn.lowerings.triton import hopper, packed_gqa, short
from compile_attn.lowerings.triton.bias_gradients import dense_gradient, squares, sum_into
from compile_attn.lowerings.triton.codegen import block_mask_formulas
from compile_attn.lowerings.triton.families import Family, family_of
from compile_attn.lowerings.triton.kernels import backward as backward_kernels
from compile_attn.lowerings.triton.kernels import block_masks, recompute
from compile_attn.lowerings.triton.kernels import forward as forward_kernels
from compile_attn.lowerings.triton.kernels.arguments import CallArguments, RowArguments, Strided
from compile_attn.lowerings.triton.kernels.weights import write_weights
from compile_attn.lowerings.triton.launcher import (
    Launcher,
    broadcast,
    head_dims,
    results_of,
    strided,
)
from compile_attn.lowerings.triton.launches import Count, Launches, unaligned
from compile_attn.lowerings.triton.rows import find_masked_rows, rows_for
from compile_attn.lowerings.triton.tiles import MAX_HEAD_DIM_OF_TWO_SUMS

_PATCH = 8  # Tiles on a side. A larger one saves a launch, and takes longer than that.
_LARGE_PATCH, _MANY_ROWS = 32, 128  # Each patch reduces its sides again, which then takes longest.


def block_mask(program: Launches, call: BlockMaskCall, block_mask: Tensor) -> None:
    shape, captured = call.shape, tuple(map(strided, call.captured))
    lengths: Sequence[Any] = shape[2:]
    if not call.spec.reads_whole_tiles:  # Then nothing gains from a length that is aligned.
        lengths, captured = [*map(Count, lengths)], tuple(map(unaligned, captured))
    sizes = (tuple(call.sizes),)
    arguments = CallArguments(shape.heads, 1, lengths[0], lengths[1], captured, sizes, block_mask)
    args, heads = (arguments, block_mask_formulas(call.spec)), shape.batch * shape.heads
    if call.spec.reads_whole_tiles:
        program.launch(block_masks.classify_tiles, heads * shape.rows * shape.columns, args)
    else:
        rows, columns, warps = _patching(shape)
        patches = cdiv(shape.rows, rows) * cdiv(shape.columns, columns)
        program.launch(block_masks.classify_patches, heads * patches, (*args, rows, columns), warps)
        if columns == _PATCH and patches == 1:  # It has listed the runs too.
            return
    scan, columns, warps = _scanning(shape)
    programs = heads * (shape.rows + cdiv(shape.columns, columns))
    program.launch(block_masks.list_runs, programs, (*args, scan, columns, False), warps)
    if shape.may_be_coarse:
        program.launch(block_masks.list_runs, programs, (*args, scan, columns, True), warps)


def _patching(shape: BlockMaskShape) -> tuple[int, int, int]:
    """Rows, columns and warps of a patch."""
    if shape.rows > _MANY_ROWS:
        return _LARGE_PATCH, _LARGE_PATCH, 4
    return (_PATCH, _PATCH, 4) if shape.rows > 1 else (1, _PATCH, 2)


def _scanning(shape: BlockMaskShape) -> tuple[int, int, int]:
    """Tiles at once, columns and warps of a program. Each further scan waits for memory again."""
    if shape.rows == 1:
        return 128, 64, 4
    return (64, 1, 1) if shape.rows < 64 and shape.columns < 64 else (256, 1, 4)


def forward(program: Launches, call: Call, outputs: Outputs) -> None:
    launch_forward(Launcher(program, call), call, outputs)


def launch_forward(launcher: Launcher, call: Call, outputs: Outputs) -> None:
    """Choose and launch forward's kernels.

    For a package, a size that varies has a typical value, so no branch may affect the result.
    """
    sink = None if call.sink is None else broadcast(call.sink)
    if packed_gqa.is_needed(call):
        hopper.run(_MLA_FORWARD, launcher, call, sink, outputs)
    elif (family := family_of(call)) is Family.PACKED_GQA:
        packed_gqa.forward(launcher, call, sink, outputs)
    else:
        if family is Family.SHORT:
            short.forward(launcher, call, sink, outputs)
        else:
            hopper.run(_FORWARD, launcher, call, sink, outputs)
        if call.spec.isolates:
            rest = (sink, *results_of(outputs), launcher.arguments)
            _recompute(launcher, recompute.recompute_forward, call.q, rest)
    if outputs.weights is not None:
        launcher.run(
            write_weights,
            partial(squares, outputs.weights.shape),
            (strided(outputs.weights), outputs.row_max, outputs.row_sum, launcher.arguments),
        )


def _portable_forward(
    launcher: Launcher, call: Call, sink: Strided | None, outputs: Outputs
) -> None:
    batch, heads, queries, _ = call.q.shape
    launcher.run(
        forward_kernels.forward,
        lambda size: batch * heads * cdiv(queries, size.rows),
        (sink, *results_of(outputs), launcher.arguments),
    )


def _recompute(launcher: Launcher, kernel: Any, operand: Tensor, rest: Sequence[Any]) -> None:
    """Runs a kernel of `recompute`, whose results have the rows of `operand`."""
    batch, heads, length, _ = operand.shape
    programs = batch * heads * cdiv(length, recompute.SPAN.value)
    namesake = kernel.__name__.removeprefix("recompute_")
    launcher.run(kernel, lambda _: programs, rest, tiled_like=namesake, isolates=True)


_FORWARD = hopper.Pass("forward", _portable_forward)
_MLA_FORWARD = hopper.Pass("mla_forward", packed_gqa.forward, "mla")


def backward(
    program: Launches, call: Call, cotangents: Cotangents | Unreduced, gradients: InputGradients
) -> None:
    launcher = Launcher(program, call, cotangents.d_out)
    if short.takes_backward(call, launcher.target):
        rows, sums = short.backward(launcher, call, cotangents, gradients)
        masked_rows = rows and find_masked_rows(launcher, rows)
    elif packed_gqa.is_needed(call):
        hopper.run(_MLA_BACKWARD, launcher, call, rows_for(launcher, call, cotangents), gradients)
        return
    else:
        rows = rows_for(launcher, call, cotangents)
        masked_rows = find_masked_rows(launcher, rows)
        run = _portable_backward if call.spec.returned_weights else partial(hopper.run, _BACKWARD)
        sums = run(launcher, call, rows, masked_rows, gradients)
    if rows and call.spec.isolates:
        _recompute_gradients(launcher, call, rows, masked_rows, gradients)
    for slot, gradient in gradients.reads.items():
        if slot in sums:
            program.call(sum_into, gradient, sums[slot])
        elif rows:
            dense_gradient(launcher, rows, masked_rows, call.spec.grad_reads[slot], gradient)


def _recompute_gradients(
    launcher: Launcher,
    call: Call,
    rows: RowArguments,
    masked_rows: Tensor | None,
    gradients: InputGradients,
) -> None:
    """Recompute dQ, dK and dV where a NaN spread. Other gradients come from no matmul."""
    d_q, d_k, d_v = (None if x is None else strided(x) for x in gradients[:3])
    if d_q:
        _recompute(
            launcher, recompute.recompute_backward_queries, call.q, (rows, d_q, launcher.arguments)
        )
    for results in filter(any, _in_rounds(call, d_k, d_v)):
        rest = (rows, *results, masked_rows, launcher.arguments)
        _recompute(launcher, recompute.recompute_backward_keys, call.k, rest)


def _in_rounds(
    call: Call, d_k: Strided | None, d_v: Strided | None
) -> list[tuple[Strided | None, Strided | None]]:
    """dK and dV together if the registers allow it, and else one at a time."""
    is_wide = max(head_dims(call)) > MAX_HEAD_DIM_OF_TWO_SUMS
    return [(d_k, None), (None, d_v)] if is_wide else [(d_k, d_v)]


def _portable_backward(
    launcher: Launcher,
    call: Call,
    rows: RowArguments,
    masked_rows: Tensor | None,
    gradients: InputGradients,
) -> dict[int, Tensor]:
    """Write dQ, dK and dV. Return the gradients of the reads by row and by column."""
    formulas, arguments = launcher.formulas, launcher.arguments
    batch, heads, queries, _ = call.q.shape
    key_heads, keys = call.k.shape[1:3]

    def room(gradient: Tensor | None, like: Tensor) -> Strided:
        return strided(launcher.program.empty_like(like) if gradient is None else gradient)

    def room_for_sums(slots: Sequence[int], *shape: int) -> dict[int, Tensor]:
        return {slot: launcher.program.empty(batch, heads, *shape) for slot in slots}

    wanted = gradients.reads.keys()
    sums: dict[int, Tensor] = {}
    if gradients.q is not None or wanted & set(formulas.by_row):
        sums |= (by_row := room_for_sums(formulas.by_row, queries, 1))
        launcher.run(
            backward_kernels.backward_queries,
            lambda size: batch * heads * cdiv(queries, size.rows),
            (rows, room(gradients.q, call.q), tuple(by_row.values()), arguments),
        )
    if gradients.k is not None or gradients.v is not None or wanted & set(formulas.by_column):
        sums |= (by_column := room_for_sums(formulas.by_column, 1, keys))
        d_k, d_v = room(gradients.k, call.k), room(gradients.v, call.v)
        for results in _in_rounds(call, d_k, d_v):
            d_reads = tuple(by_column.values()) if results[0] else ()
            launcher.run(
                backward_kernels.backward_keys,
                lambda size: batch * key_heads * cdiv(keys, size.columns),
                (rows, *results, d_reads, masked_rows, arguments),
            )
    return sums


_BACKWARD = hopper.Pass("backward", _portable_backward)
_MLA_BACKWARD = hopper.Pass("mla_backward", packed_gqa.backward, "mla")

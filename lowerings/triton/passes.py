"""The host's side of each pass: which kernels run, and on what."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from compile_attn._ir.calculus import is_dense
from compile_attn._ir.call import Call, Cotangents, InputGradients, Outputs, PlanCall
from compile_attn._ir.expr import Expr, walk
from compile_attn._ir.plan import BLOCK, KINDS
from compile_attn._ir.spec import PlanSpec
from compile_attn.lowerings.triton import hopper, targets
from compile_attn.lowerings.triton.codegen import plan_formulas
from compile_attn.lowerings.triton.kernels import backward as backward_kernels
from compile_attn.lowerings.triton.kernels import forward as forward_kernels
from compile_attn.lowerings.triton.kernels import planning
from compile_attn.lowerings.triton.kernels.arguments import CallArguments, RowArguments, Strided
from compile_attn.lowerings.triton.kernels.weights import write_weights
from compile_attn.lowerings.triton.launcher import Launcher, appearance, launches_for, strided
from compile_attn.lowerings.triton.tiles import MAX_WIDTH_OF_TWO_SUMS, Tiles

_TABLE_COPIES_NUMEL = 2**20  # All copies of a table's gradient together, so that they stay in L2.


def plan(call: PlanCall, plan: Tensor) -> None:
    shape, formulas, sizes = call.shape, plan_formulas(call.spec), tuple(call.sizes)
    captured = tuple(map(strided, call.captured))
    args = (
        CallArguments(shape.heads, 1, shape.queries, shape.keys, captured, (sizes,), plan),
        formulas,
    )
    known = launches_for(formulas, call.device, shape, sizes, appearance(call.captured))
    if known:
        known["classify"](*args, known["rows"])
        known["list"](*args)
        return
    heads = shape.batch * shape.heads
    rows, warps = (64, 4) if _reads_whole_tiles(call.spec) else (BLOCK, 1)
    tile_count, lists = (
        heads * shape.rows * shape.columns,
        heads * (shape.rows + shape.columns) * KINDS,
    )
    known.update(
        rows=rows,
        classify=targets.launch(
            planning.classify_tiles, tile_count, call.device, (*args, rows), warps
        ),
        list=targets.launch(planning.list_runs, lists, call.device, args, warps=1),
    )


def forward(call: Call, outputs: Outputs) -> None:
    launcher = Launcher(call)
    batch, heads, queries, _ = call.q.shape
    sink = None if call.sink is None else strided(call.sink.expand(batch, heads, queries, 1))
    hopper.run(_FORWARD, launcher, call, sink, outputs)
    if outputs.weights is not None:
        launcher.run(
            write_weights,
            partial(_squares, outputs.weights.shape),
            (strided(outputs.weights), outputs.row_max, outputs.row_sum, launcher.arguments),
        )


def _portable_forward(
    launcher: Launcher, call: Call, sink: Strided | None, outputs: Outputs
) -> None:
    batch, heads, queries, _ = call.q.shape
    outs = tuple(map(strided, outputs.outs))
    launcher.run(
        forward_kernels.forward,
        lambda size: batch * heads * _blocks(queries, size.rows),
        (sink, outs, outputs.row_max, outputs.row_sum, launcher.arguments),
    )


def _forward_evidence(_: None, sink: Strided | None, outputs: Outputs) -> list[Tensor]:
    return [outputs.outs[0], outputs.row_max + outputs.row_sum.log()]


_FORWARD = hopper.Pass("forward", _portable_forward, _forward_evidence)


def backward(call: Call, cotangents: Cotangents, gradients: InputGradients) -> None:
    launcher = Launcher(call, cotangents)
    rows, faint = RowArguments(*(x.contiguous() for x in cotangents[1:])), None
    if launcher.formulas.revisits:
        batch, heads, queries, _ = call.q.shape
        faint = call.q.new_empty(batch, heads, 2, dtype=torch.int32)
        launcher.run_plain(
            backward_kernels.find_faint_rows, batch * heads, (rows.row_max, faint, queries)
        )
    if call.must_repeat or launcher.formulas.returns_weights:
        sums = _portable_backward(launcher, call, rows, faint, gradients)
    else:
        sums = hopper.run(_BACKWARD, launcher, call, rows, faint, gradients)
    for slot, gradient in gradients.reads.items():
        if slot in sums:
            gradient.copy_(sums[slot].sum_to_size(gradient.shape))
        else:
            _dense_gradient(launcher, rows, faint, call.spec.learned_reads[slot], gradient)


def _portable_backward(
    launcher: Launcher,
    call: Call,
    rows: RowArguments,
    faint: Tensor | None,
    gradients: InputGradients,
) -> dict[int, Tensor]:
    """Writes the gradients of q, k and v. Returns those that are learned by row or by column."""
    formulas, arguments = launcher.formulas, launcher.arguments
    batch, heads, queries, _ = call.q.shape
    key_heads, keys = call.k.shape[1:3]

    def room(gradient: Tensor | None, like: Tensor) -> Strided:
        return strided(torch.empty_like(like) if gradient is None else gradient)

    def room_for_sums(slots: Sequence[int], *shape: int) -> dict[int, Tensor]:
        return {slot: rows.delta.new_empty(batch, heads, *shape) for slot in slots}

    wanted = gradients.reads.keys()
    sums: dict[int, Tensor] = {}
    if gradients.q is not None or wanted & set(formulas.by_row):
        sums |= (by_row := room_for_sums(formulas.by_row, queries, 1))
        launcher.run(
            backward_kernels.backward_queries,
            lambda size: batch * heads * _blocks(queries, size.rows),
            (rows, room(gradients.q, call.q), tuple(by_row.values()), arguments),
        )
    if gradients.k is not None or gradients.v is not None or wanted & set(formulas.by_column):
        sums |= (by_column := room_for_sums(formulas.by_column, 1, keys))
        d_k, d_v = room(gradients.k, call.k), room(gradients.v, call.v)
        d_reads = tuple(by_column.values())
        is_wide = max(call.k.shape[3], call.v.shape[3]) > MAX_WIDTH_OF_TWO_SUMS
        rounds = [(d_k, None, d_reads), (None, d_v, ())] if is_wide else [(d_k, d_v, d_reads)]
        for n, results in enumerate(rounds):
            launcher.run(
                backward_kernels.backward_keys,
                lambda size: batch * key_heads * _blocks(keys, size.columns),
                (rows, *results, faint, arguments),
                variant=n,
            )
    return sums


def _backward_evidence(
    sums: dict[int, Tensor], rows: RowArguments, faint: Tensor | None, gradients: InputGradients
) -> list[Tensor]:
    """In one piece, since some gradients cancel to nothing but rounding."""
    parts = [*gradients[:3], *(sums.get(slot) for slot in gradients.reads)]
    return [torch.cat([rows.delta.new_zeros(0), *(x.flatten() for x in parts if x is not None)])]


_BACKWARD = hopper.Pass("backward", _portable_backward, _backward_evidence)


def _dense_gradient(
    launcher: Launcher, rows: RowArguments, faint: Tensor | None, leaf: Expr, gradient: Tensor
) -> None:
    which = launcher.formulas.dense.index(leaf.value.number)
    batch, heads, queries = rows.delta.shape
    shared_by = (1 if "b" in leaf.indices else batch, 1 if "h" in leaf.indices else heads)
    shape = (batch // shared_by[0], heads // shared_by[1], queries, launcher.arguments.keys)
    target, copies = gradient, 0
    if leaf.op == "gather":
        copies = min(64, 1 << (_TABLE_COPIES_NUMEL // gradient.numel() // 2).bit_length())
        target = rows.delta.new_zeros(copies, *gradient.shape)
    launcher.run(
        backward_kernels.backward_dense,
        partial(_squares, shape),
        (rows, strided(target), shared_by, faint, launcher.arguments, which, copies),
        variant=which,
    )
    if copies:
        gradient.copy_(target.sum(0))


def _reads_whole_tiles(spec: PlanSpec) -> bool:
    return any(x.op.startswith("tile_") and is_dense(x) for x in walk(*spec.tile_tests))


def _squares(shape: Sequence[int], size: Tiles) -> int:
    batch, heads, queries, keys = shape
    return batch * heads * _blocks(queries, size.rows) * _blocks(keys, size.columns)


def _blocks(length: int, size: int) -> int:
    return -(-length // size)

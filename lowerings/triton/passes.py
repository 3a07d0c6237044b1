"""The host's side of each pass: which kernels run, on what, and with which tiles."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.runtime.errors import OutOfResources
from triton.tools.tensor_descriptor import TensorDescriptor

from compile_attn._ir.calculus import is_dense
from compile_attn._ir.call import Call, Cotangents, InputGradients, Outputs, PlanCall
from compile_attn._ir.expr import walk
from compile_attn._ir.plan import KINDS
from compile_attn._ir.spec import PlanSpec
from compile_attn.lowerings.triton import targets, tiles
from compile_attn.lowerings.triton.codegen import Formulas, attention_formulas, plan_formulas
from compile_attn.lowerings.triton.kernels import backward as backward_kernels
from compile_attn.lowerings.triton.kernels import forward as forward_kernels
from compile_attn.lowerings.triton.kernels import planning
from compile_attn.lowerings.triton.kernels.arguments import CallArguments, Config, RowArguments, Strided


def plan(call: PlanCall, plan: Tensor) -> None:
    shape, formulas = call.shape, plan_formulas(call.spec)
    captured = tuple(map(_strided, call.captured))
    arguments = CallArguments(shape.heads, 1, shape.queries, shape.keys, captured, tuple(call.sizes), plan)
    heads, warps = shape.batch * shape.heads, 8 if _reads_whole_tiles(call.spec) else 1
    tile_count, lists = shape.rows * shape.columns, (shape.rows + shape.columns) * KINDS
    targets.launch(planning.classify_tiles, heads * tile_count, call.device, (arguments, formulas), warps)
    targets.launch(planning.list_runs, heads * lists, call.device, (arguments, formulas), 1)


def forward(call: Call, outputs: Outputs) -> None:
    launcher = _Launcher(call)
    batch, heads, queries, _ = call.q.shape
    sink = None if call.sink is None else _strided(call.sink.expand(batch, heads, queries, 1))
    launcher.run(
        forward_kernels.forward,
        lambda size: batch * heads * _blocks(queries, size.rows),
        (sink, _strided(outputs.out), outputs.row_max, outputs.row_sum, launcher.arguments),
    )


def backward(call: Call, cotangents: Cotangents, gradients: InputGradients) -> None:
    launcher = _Launcher(call, cotangents.d_out)
    formulas, arguments = launcher.formulas, launcher.arguments
    batch, heads, queries, _ = call.q.shape
    key_heads, keys = call.k.shape[1:3]
    rows = RowArguments(*(x.contiguous() for x in cotangents[1:]))
    faint = call.q.new_zeros(batch, heads, 2, dtype=torch.int32) if formulas.revisits else None

    def room(gradient: Tensor | None, like: Tensor) -> Strided:
        return _strided(torch.empty_like(like) if gradient is None else gradient)

    def room_for_sums(slots: Sequence[int], *shape: int) -> dict[int, Tensor]:
        return {slot: rows.delta.new_empty(batch, heads, *shape) for slot in slots}

    wanted = gradients.reads.keys()
    sums: dict[int, Tensor] = {}
    if gradients.q is not None or faint is not None or wanted & set(formulas.by_row):
        sums |= (by_row := room_for_sums(formulas.by_row, queries, 1))
        launcher.run(
            backward_kernels.backward_queries,
            lambda size: batch * heads * _blocks(queries, size.rows),
            (rows, room(gradients.q, call.q), tuple(by_row.values()), faint, arguments),
        )
    if gradients.k is not None or gradients.v is not None or wanted & set(formulas.by_column):
        sums |= (by_column := room_for_sums(formulas.by_column, 1, keys))
        d_k, d_v = room(gradients.k, call.k), room(gradients.v, call.v)
        launcher.run(
            backward_kernels.backward_keys,
            lambda size: batch * key_heads * _blocks(keys, size.columns),
            (rows, d_k, d_v, tuple(by_column.values()), faint, arguments),
        )
    for slot, gradient in gradients.reads.items():
        if slot in sums:
            gradient.copy_(sums[slot].sum_to_size(gradient.shape))
        else:
            _dense_gradient(launcher, rows, faint, formulas.dense.index(slot), gradient)


def _dense_gradient(
    launcher: _Launcher, rows: RowArguments, faint: Tensor | None, which: int, gradient: Tensor
) -> None:
    batch, heads, queries, keys = gradient.shape
    shared_by = (rows.delta.shape[0] // batch, rows.delta.shape[1] // heads)
    launcher.run(
        backward_kernels.backward_dense,
        lambda size: batch * heads * _blocks(queries, size.rows) * _blocks(keys, size.columns),
        (rows, _strided(gradient), shared_by, faint, launcher.arguments, which),
    )


# How many of the preferred tile sizes were found to need more shared memory than the device has.
_too_large: dict[tuple[Any, ...], int] = {}


class _Launcher:
    """Runs kernels whose arguments are q, k, v, perhaps d_out, some more, formulas and a config."""

    def __init__(self, call: Call, *d_out: Tensor) -> None:
        q, k, v = call.q, call.k, call.v
        self._device, self._target = q.device, targets.target_of(q.device)
        self._operands = (q, k, v, *d_out)
        self._widths = (q.shape[3], v.shape[3])
        self._is_float32 = torch.float32 in (q.dtype, v.dtype)
        self._precision = _precision(self._target) if self._is_float32 else "tf32"
        can_describe = self._target.is_hopper and not self._is_float32
        self._descriptors = can_describe and all(map(_is_aligned, self._operands))
        rough_tanh = self._target.vendor == "nvidia" and not self._is_float32
        self.formulas: Formulas = attention_formulas(call.spec, rough_tanh)
        heads, captured = q.shape[1], tuple(map(_strided, call.captured))
        self.arguments = CallArguments(
            heads, heads // k.shape[1], q.shape[2], k.shape[2], captured, tuple(call.sizes), call.plan
        )

    def run(self, kernel: Any, programs: Callable[[tiles.Tiles], int], rest: Sequence[Any]) -> None:
        few_queries = tiles.has_few(self.arguments.queries)
        kind = (kernel.__name__, self._target, max(self._widths), self._is_float32, few_queries)
        sizes, key = tiles.candidates(*kind), (kind, self.formulas, self._descriptors)
        for rank in range(_too_large.get(key, 0), len(sizes)):
            size = sizes[rank]
            config = _config(size, self._widths, self._precision, self._descriptors)
            args = (*self._describe(size), *rest, self.formulas, config)
            try:
                return targets.launch(kernel, programs(size), self._device, args, size.warps, size.stages)
            except OutOfResources:
                if rank == len(sizes) - 1:
                    raise
                _too_large[key] = rank + 1

    def _describe(self, size: tiles.Tiles) -> list[Any]:
        if not self._descriptors:
            return list(map(_strided, self._operands))
        blocks = zip(self._operands, (size.rows, size.columns, size.columns, size.rows), strict=False)
        return [TensorDescriptor(x, x.shape, x.stride(), [1, 1, n, _padded(x.shape[3])]) for x, n in blocks]


@cache
def _config(size: tiles.Tiles, widths: tuple[int, int], precision: str, descriptors: bool) -> Config:
    fields = (size.rows, size.columns, *widths, *map(_padded, widths), precision, descriptors)
    return Config(*map(tl.constexpr, fields))


def _padded(width: int) -> int:
    return max(16, 1 << (width - 1).bit_length())


def _precision(target: targets.Target) -> str:
    """Three TF32 products keep float32's accuracy on tensor cores, as in PyTorch's own kernel."""
    if target.vendor != "nvidia":
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


def _is_aligned(x: Tensor) -> bool:
    """As the tensor memory accelerator wants a 16-bit tensor."""
    b, h, n, d = x.stride()
    return d == 1 and (b | h | n) % 8 == 0 and min(b, h, n) > 0 and x.data_ptr() % 16 == 0


@cache
def _reads_whole_tiles(spec: PlanSpec) -> bool:
    return any(x.op.startswith("tile_") and is_dense(x) for x in walk(*spec.tile_tests))


def _strided(x: Tensor) -> Strided:
    return Strided(x, x.stride())


def _blocks(length: int, size: int) -> int:
    return -(-length // size)

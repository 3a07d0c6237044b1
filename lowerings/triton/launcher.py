"""What the kernels of one pass share, and how a portable template is started."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.runtime.errors import OutOfResources
from triton.tools.tensor_descriptor import TensorDescriptor

from compile_attn._ir.call import Call, InputGradients, Outputs
from compile_attn.lowerings import BuildError
from compile_attn.lowerings.symbolic import next_power_of_2
from compile_attn.lowerings.triton import targets, tiles
from compile_attn.lowerings.triton.assembler import WARPS_WITHOUT_WGMMA, AssemblerError
from compile_attn.lowerings.triton.codegen import Formulas, attention_formulas
from compile_attn.lowerings.triton.kernels.arguments import (
    CallArguments,
    Config,
    RowArguments,
    Strided,
)
from compile_attn.lowerings.triton.launches import Descriptor, Launches
from compile_attn.lowerings.triton.tiles import Tiles


def strided(x: Tensor) -> Strided:
    return Strided(x, x.stride())


def broadcast(x: Tensor) -> Strided:
    """`x` with four strides, which are zero where it has a size of one."""
    pairs = zip(x.shape, x.stride(), strict=True)
    return Strided(x, (0,) * (4 - x.ndim) + tuple(0 if size == 1 else step for size, step in pairs))


def head_dims(call: Call) -> tuple[int, int]:
    """The head_dim of the keys and of the values, as constants: kernels are built for them."""
    return int(call.q.shape[3]), int(call.v.shape[3])


def results_of(outputs: Outputs) -> tuple[Any, ...]:
    """The outputs, as the forward kernels take them."""
    residual = None if outputs.residual is None else strided(outputs.residual)
    return tuple(map(strided, outputs.outs)), residual, outputs.row_max, outputs.row_sum


def room_for_rows(program: Launches, call: Call) -> RowArguments:
    return RowArguments(*program.several(len(RowArguments._fields), *call.q.shape[:3]))


def room_for_parts(
    program: Launches, call: Call, gradients: InputGradients, heads: int, has_parts: bool
) -> list[Tensor]:
    """Where a kernel writes dK and dV. The parts of a key head lie as neighbouring heads."""
    return [
        program.empty(call.q.shape[0], heads, call.keys, x.shape[3], dtype=x.dtype)
        if gradient is None or has_parts
        else gradient
        for gradient, x in ((gradients.k, call.k), (gradients.v, call.v))
    ]


def sum_parts(program: Launches, gradients: InputGradients, d_k: Tensor, d_v: Tensor) -> None:
    for gradient, parts in ((gradients.k, d_k), (gradients.v, d_v)):
        if gradient is not None and gradient is not parts:
            program.call(_sum_heads, gradient, parts)


def _sum_heads(gradient: Tensor, parts: Tensor) -> None:
    torch.sum(parts.unflatten(1, (gradient.shape[1], -1)), 2, out=gradient)


def with_first_that_fits(sizes: Sequence[Tiles], attempt: Callable[[Tiles], None]) -> None:
    def soundly(size: Tiles) -> None:
        try:
            attempt(size)
        except AssemblerError:
            attempt(replace(size, warps=WARPS_WITHOUT_WGMMA))

    for size in sizes[:-1]:
        try:
            return soundly(size)
        except BuildError as error:
            if not isinstance(error.__cause__, OutOfResources):
                raise
    return soundly(sizes[-1])


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """Skip Triton's checks, which `is_aligned` has made."""


class Launcher:
    def __init__(self, program: Launches, call: Call, d_out: Tensor | None = None) -> None:
        q, k, v = call.q, call.k, call.v
        self.program, self.head_dims = program, head_dims(call)
        self.operands: Sequence[Tensor] = (q, k, v) if d_out is None else (q, k, v, d_out)
        self._roles = "qkvo"[: len(self.operands)]  # Whose tile each operand has.
        self.target = targets.target_of(q.device)
        self.is_float32 = torch.float32 in (q.dtype, call.dtype)
        if self.is_float32:  # It is slow to read.
            program.require(_float32_precision)
        self.precision = _precision(self.target, self.is_float32, self.head_dims)
        may_use_ptx = self.target.vendor == "nvidia" and not self.is_float32
        self.formulas: Formulas = attention_formulas(call.spec, may_use_ptx)
        _, heads, queries, _ = q.shape
        read = list(call.captured[: call.spec.captures])
        if d_out is not None and call.spec.returned_weights:
            read.append(call.captured[-1])
        captured, sizes = tuple(map(strided, read)), tuple(call.sizes)
        self.arguments = CallArguments(
            heads, heads // k.shape[1], queries, call.keys, captured, (sizes,), call.block_mask
        )

    def add_tangents(self, t_q: Tensor, t_k: Tensor, t_v: Tensor) -> None:
        self.operands, self._roles = (*self.operands, t_q, t_k, t_v), self._roles + "qkv"

    def run(
        self,
        kernel: Any,
        programs: Callable[[Tiles], int],
        rest: Sequence[Any],
        *,
        tiled_like: str | None = None,
        isolates: bool = False,
        sizes: Sequence[Tiles] = (),
    ) -> None:
        """Launch a kernel that takes the `operands`, the `rest`, `F` and `C`.

        `tiled_like` names the kernel whose tile sizes it has, if it has none of its own, and
        `sizes` replace those of the table.
        """
        dims = self.head_dims
        can_describe = self.target.has_tma and not self.is_float32
        descriptors = can_describe and all(map(is_aligned, self.operands))
        work = tiles.Work(
            max(dims), self.arguments.queries, self.is_float32, self.formulas.reads_dense
        )

        def attempt(size: Tiles) -> None:
            config = _config(size, dims, self.precision, descriptors, isolates)
            args = (*self._describe(size, config), *rest, self.formulas, config)
            self.program.launch(kernel, programs(size), args, size.warps, stages=size.stages)

        sizes = sizes or tiles.candidates(tiled_like or kernel.__name__, self.target, work)
        with_first_that_fits(sizes, attempt)

    def _describe(self, size: Tiles, config: Config) -> list[Any]:
        if not config.descriptors.value:
            return list(map(strided, self.operands))
        dim, dim_v = config.padded_dim.value, config.padded_dim_v.value
        boxes = {
            "q": [1, 1, size.rows, dim],
            "k": [1, 1, size.columns, dim],
            "v": [1, 1, size.columns, dim_v],
            "o": [1, 1, size.rows, dim_v],
        }
        return [
            Descriptor(x, mapped_strides(x), partial(_Descriptor, block_shape=boxes[role]))
            for x, role in zip(self.operands, self._roles, strict=True)
        ]


@cache
def _config(size: Tiles, dims: tuple[int, int], precision: str, *flags: bool) -> Config:
    padded = (max(16, next_power_of_2(head_dim)) for head_dim in dims)
    fields = (size.rows, size.columns, size.stages, *dims, *padded, precision, *flags)
    return Config(*map(tl.constexpr, fields))


def _precision(target: targets.Target, is_float32: bool, dims: tuple[int, int]) -> str:
    """`tl.dot`'s precision. Three TF32 products keep float32's accuracy, as in PyTorch's kernel.

    So do six in bfloat16. They are faster on Hopper, whose WGMMA transposes no TF32 operand.
    With two sizes they would often lose it to the `assembler`.
    """
    if target.vendor != "nvidia":
        return "ieee"  # Most AMD cards refuse TF32, even where the operands have 16 bits.
    if not is_float32 or _float32_precision() == "tf32":
        return "tf32"
    return "bf16x6" if target.is_hopper and dims[0] == dims[1] else "tf32x3"


def _float32_precision() -> str:
    return str(torch.backends.cuda.matmul.fp32_precision)


def mapped_strides(x: Tensor) -> tuple[int, ...]:
    """The strides for TMA, which rejects the arbitrary stride of a dimension of size one."""
    *outer, inner = x.stride()
    return *(step if size > 1 else 16 for size, step in zip(x.shape, outer, strict=False)), inner


def is_aligned(x: Tensor) -> bool:
    """Whether TMA can address `x`: contiguous rows, at multiples of 16 bytes."""
    b, h, n, d = mapped_strides(x)
    is_whole = ((b | h | n) * x.element_size() | x.data_ptr()) % 16 == 0
    return d == 1 and is_whole and all(step > 0 for step in (b, h, n))

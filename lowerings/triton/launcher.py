"""Starts kernels with little work on the host, where short calls are won or lost.

Triton inspects every argument of every launch. Here the tensors of a call are inspected once, and
a call that looks like an earlier one goes straight to the kernels that were compiled for that.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.runtime.errors import OutOfResources
from triton.tools.tensor_descriptor import TensorDescriptor

from compile_attn._ir.call import Call
from compile_attn.lowerings import BuildError
from compile_attn.lowerings.triton import targets, tiles
from compile_attn.lowerings.triton.codegen import Formulas, attention_formulas
from compile_attn.lowerings.triton.kernels.arguments import CallArguments, Config, Strided
from compile_attn.lowerings.triton.tiles import Tiles


def strided(x: Tensor) -> Strided:
    return Strided(x, x.stride())


def appearance(tensors: Iterable[Tensor | None]) -> Hashable:
    """All that a kernel may be specialised on. It holds no address, and keeps no tensor alive."""
    return tuple(
        [(x.shape, x.stride(), x.dtype, x.data_ptr() % 16) for x in tensors if x is not None]
    )


@lru_cache(maxsize=512)
def launches_for(*likeness: Hashable) -> dict[Hashable, Any]:
    """Where calls that look alike keep their compiled kernels."""
    return {}


@dataclass(frozen=True)
class _Prepared:
    start: Callable[..., None]
    size: Tiles
    config: Config


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """`is_aligned` has made these checks."""


class Launcher:
    """Runs kernels whose arguments are q, k, v, perhaps d_out, some more, formulas and a config.

    Those in the middle are new tensors, or come from the call and its cotangents.
    """

    def __init__(self, call: Call, cotangents: Sequence[Tensor] = ()) -> None:
        q, k, v = call.q, call.k, call.v
        self._device, self.operands = q.device, (q, k, v, *cotangents[:1])
        self.target = targets.target_of(self._device)
        self._is_float32 = torch.float32 in (q.dtype, v.dtype)
        self._precision = _precision(self.target) if self._is_float32 else "tf32"
        rough_tanh = self.target.vendor == "nvidia" and not self._is_float32
        self.formulas: Formulas = attention_formulas(call.spec, rough_tanh)
        (_, heads, queries, _), (_, key_heads, keys, _) = q.shape, k.shape
        captured, sizes = tuple(map(strided, call.captured)), tuple(call.sizes)
        self.arguments = CallArguments(
            heads, heads // key_heads, queries, keys, captured, (sizes,), call.plan
        )
        tensors = appearance((q, k, v, call.sink, call.plan, *call.captured, *cotangents))
        self.known = launches_for(call.spec, self._device, self._precision, sizes, tensors)

    def run(
        self, kernel: Any, programs: Callable[[Tiles], int], rest: Sequence[Any], variant: int = 0
    ) -> None:
        if known := self.known.get((kernel.fn, variant)):
            known.start(
                *self._describe(known.size, known.config), *rest, self.formulas, known.config
            )
        else:
            self.known[kernel.fn, variant] = self._run_first(kernel, programs, rest)

    def run_plain(self, kernel: Any, programs: int, args: Sequence[Any]) -> None:
        """For a kernel with no tiles to choose."""
        if start := self.known.get(kernel.fn):
            start(*args)
        else:
            self.known[kernel.fn] = targets.launch(kernel, programs, self._device, args, warps=4)

    def _run_first(
        self, kernel: Any, programs: Callable[[Tiles], int], rest: Sequence[Any]
    ) -> _Prepared:
        widths = (self.operands[0].shape[3], self.operands[2].shape[3])
        can_describe = self.target.is_hopper and not self._is_float32
        descriptors = can_describe and all(is_aligned(x, x.stride()) for x in self.operands)
        work = tiles.Work(
            max(widths), self.arguments.queries, self._is_float32, self.formulas.reads_dense
        )
        sizes = tiles.candidates(kernel.__name__, self.target, work)
        while True:
            size = sizes.pop(0)
            config = _config(size, widths, self._precision, descriptors)
            args = (*self._describe(size, config), *rest, self.formulas, config)
            try:
                start = targets.launch(
                    kernel, programs(size), self._device, args, size.warps, size.stages
                )
                return _Prepared(start, size, config)
            except BuildError as error:
                if not (sizes and isinstance(error.__cause__, OutOfResources)):
                    raise

    def _describe(self, size: Tiles, config: Config) -> list[Any]:
        if not config.descriptors.value:
            return list(map(strided, self.operands))
        width, value_width = config.padded_width.value, config.padded_value_width.value
        blocks = (
            (size.rows, width),
            (size.columns, width),
            (size.columns, value_width),
            (size.rows, value_width),
        )
        pairs = zip(self.operands, blocks, strict=False)
        return [_Descriptor(x, x.shape, x.stride(), [1, 1, *block]) for x, block in pairs]


@cache
def _config(size: Tiles, widths: tuple[int, int], precision: str, descriptors: bool) -> Config:
    padded = (max(16, 1 << (width - 1).bit_length()) for width in widths)
    fields = (size.rows, size.columns, size.stages, *widths, *padded, precision, descriptors)
    return Config(*map(tl.constexpr, fields))


def _precision(target: targets.Target) -> str:
    """Three TF32 products keep float32's accuracy on tensor cores, as in PyTorch's own kernel."""
    if target.vendor != "nvidia":
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


def is_aligned(x: Tensor, strides: Sequence[int]) -> bool:
    """As the tensor memory accelerator wants it."""
    b, h, n, d = strides
    is_whole = ((b | h | n) * x.element_size() | x.data_ptr()) % 16 == 0
    return d == 1 and is_whole and min(b, h, n) > 0

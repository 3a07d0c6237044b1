"""Adds kernels to a `Program`. Each is built when it is added, and the program starts it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
import triton
from torch import Tensor

from compile_attn.lowerings.program import Program, listed
from compile_attn.lowerings.symbolic import Buffer, Scratch, Size, value_of
from compile_attn.lowerings.triton import driver, targets
from compile_attn.lowerings.triton.kernels.arguments import Strided

_log = logging.getLogger("compile_attn.kernels")

_ALIGNMENT = 16  # Of addresses and integers. Triton builds another kernel for what lacks it.
_SMALL_AND_ALIGNED = 2**31 - _ALIGNMENT
_ORDINARY = 3  # An integer that Triton assumes nothing about.


@dataclass(frozen=True, eq=False)
class Descriptor:
    """A TMA descriptor of a tensor with four dimensions."""

    base: Any
    strides: Sequence[int]
    make: Callable[[Tensor, Sequence[int], Sequence[int]], Any]  # Triton's own.


@dataclass(frozen=True, eq=False)
class Count:
    """An argument below 2**31 that is not worth a kernel of its own when it is 1, or 16."""

    size: Any

    def __str__(self) -> str:
        return str(self.size)


@dataclass(frozen=True, eq=False)
class Stride(Count):
    """A `Count` that may be larger."""


def unaligned(x: Strided) -> Strided:
    """`x` for a kernel that gains nothing from aligned rows, so that one build serves all."""
    return Strided(x.pointer, (*map(Stride, x.strides[:-1]), *x.strides[-1:]))


class _Null(Scratch):
    def data_ptr(self) -> Any:
        return 0


class Launches(Program):
    def __init__(self, tensors: Sequence[Tensor], sizes: Sequence[int]) -> None:
        super().__init__(tensors, sizes)
        self._driver = driver.module_for(self.device)
        if self._driver:
            current = self.trace.constant(triton.runtime.driver.active.get_current_stream)
            self.steps.append(f"stream = {current}({self.device.index})")

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        x = self.empty(*shape, dtype=dtype)
        if self._driver:  # In half the host's time that PyTorch takes.
            size = x.numel() * dtype.itemsize
            self.call(self._driver.zero, self.device.index, "stream", x.data_ptr(), size)
        else:
            self.call(Tensor.zero_, x)
        return x

    def null(self, dtype: torch.dtype) -> Tensor:
        """A pointer that the kernel will not follow."""
        if not self._driver:
            return self.empty(1, dtype=dtype)
        return cast(Tensor, _Null(self.trace, "0", self.device, torch.empty(1, dtype=dtype), ()))

    def launch(
        self, kernel: Any, programs: int, args: Sequence[Any], warps: int = 4, **options: Any
    ) -> None:
        """Build a kernel, and add its launch on a grid of one axis. Raises `BuildError`."""
        options = targets.options_of(warps, **options)
        compiled = targets.build(kernel, self.device, self._example(tuple(args)), options)
        _log.debug("built the kernel %s, with %s warps", kernel.__name__, warps)
        parameters = driver.parameters_of(compiled, args) if self._driver else None
        if parameters is None:
            start = partial(targets.start, kernel, self.device, options)
            return self.call(start, programs, *map(self._source, args))
        self.trace.constant(compiled)  # It must stay loaded.
        form = self.trace.constant(driver.form_of(compiled, parameters, self.device.index))
        cells = (cell for parameter in parameters for cell in parameter.cells)
        return self.call(self._driver.launch, form, programs, "stream", *cells)

    def _example(self, x: Any) -> Any:
        """The argument for Triton to build on. All that Triton tells apart becomes a decision."""
        if isinstance(x, tuple):
            return getattr(type(x), "_make", tuple)(map(self._example, x))
        if isinstance(x, Descriptor):
            shape, strides = ([*map(value_of, each)] for each in (x.base.shape, x.strides))
            return x.make(x.base.example, shape, strides)
        if isinstance(x, Stride) and x.size >= 2**31:
            return self._example(x.size)
        if isinstance(x, Count):
            return _ORDINARY if self._driver else value_of(x.size)
        if isinstance(x, Buffer):
            if self._driver and not isinstance(x, Scratch):
                address = x.data_ptr()
                self.trace.decide(f"{address} % {_ALIGNMENT}", address.value % _ALIGNMENT != 0)
            return x.example
        if isinstance(x, Size) and self._driver:
            _decide_as_triton_does(x)
        return x.value if isinstance(x, Size) else x

    def _source(self, x: Any) -> str:
        constant = self.trace.constant
        if isinstance(x, tuple):
            parts = listed([self._source(part) for part in x])
            return parts if type(x) is tuple else f"{constant(type(x))}{parts}"
        if isinstance(x, Descriptor):
            return f"{constant(x.make)}({x.base}, {listed(x.base.shape)}, {listed(x.strides)})"
        return str(x) if isinstance(x, Buffer | Size | Count) else constant(x)


def _decide_as_triton_does(x: Size) -> None:
    """Record how Triton specialises an integer. The usual case takes one test."""
    decide, value = x.trace.decide, x.value
    is_unusual = decide(f"{x} & {~_SMALL_AND_ALIGNED}", bool(value & ~_SMALL_AND_ALIGNED))
    if is_unusual and not decide(f"{x} == 1", value == 1):
        decide(f"{x} & {_ALIGNMENT - 1}", bool(value & (_ALIGNMENT - 1)))
        decide(f"{-(2**31)} <= {x} < {2**31}", -(2**31) <= value < 2**31)

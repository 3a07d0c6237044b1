"""What AOTInductor offers an operator: a decomposition, and a call of C++ in the package's code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch._inductor import decomposition, ir, lowering
from torch._inductor.codegen.common import TensorArg
from torch._inductor.codegen.triton_utils import is_unaligned_buffer
from torch._inductor.virtualized import V
from torch.utils._python_dispatch import _disable_current_modes

from compile_attn._torch.inductor import FillingCall, allocate
from compile_attn._torch.operators import Operator, arguments_of, tree_leaves, tree_map


class Layout(NamedTuple):
    """A tensor's sizes and strides, as sympy expressions."""

    dtype: torch.dtype
    device: torch.device
    shape: Sequence[Any]
    strides: Sequence[Any]
    is_aligned: bool  # To 16 bytes.


class CppCall(NamedTuple):
    """The package runs `name({inputs..., results...}, {numbers...}, stream)`."""

    name: str
    definitions: Sequence[str]  # Each is written once.
    numbers: Sequence[Any]


def decompose(op: Operator, function: Callable[..., Any]) -> None:
    """Register a decomposition for AOTInductor alone. NotImplemented from it keeps the call."""

    def decomposed(*args: Any, **kwargs: Any) -> Any:
        is_ours = V.aot_compilation is True
        return function(**arguments_of(op, args, kwargs)) if is_ours else NotImplemented

    decomposition.decompositions[op] = decomposed
    decomposition.fast_random_decomps.cache_clear()  # It holds a copy.


def lower_to_cpp(op: Operator, write: Callable[..., CppCall | None]) -> None:
    """For AOTInductor alone. The operator's lowering stays for the rest, and where `write` fails.

    `write` takes the results and then the arguments, as `described` does. Only `tensors` has any.
    """
    otherwise = lowering.lowerings[op]

    def lowered(*args: Any, **kwargs: Any) -> Any:
        if not (V.graph.aot_mode and V.graph.cpp_wrapper):
            return otherwise(*args, **kwargs)
        examples, named = V.graph.current_node.meta["val"], arguments_of(op, args, kwargs)
        inputs = [ir.ExternKernel.realize_input(x) for x in named["tensors"]]
        for x in inputs:
            ir.as_storage_and_layout(x, freeze=True)
        call = described(write, tree_leaves(examples), **named | {"tensors": inputs})
        if call is None:
            return otherwise(*args, **kwargs)
        results = [allocate(x) for x in tree_leaves(examples)]
        _CppCall(call, inputs, results)
        return results[0] if isinstance(examples, Tensor) else results

    lowering.lowerings[op] = lowered


def lower_as_layout(op: Operator) -> None:
    """Lower an identity, whose result then has the very strides that it was traced with."""

    def lowered(x: Any) -> Any:
        strides = V.graph.current_node.meta["val"].stride()
        laid_out = ir.ExternKernel.require_exact_strides(x, strides, allow_padding=False)
        return laid_out if isinstance(laid_out, ir.TensorBox) else ir.TensorBox(laid_out)

    lowering.register_lowering(op, type_promotion_kind=None)(lowered)


def described(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls it outside the trace, with a `Layout` for each tensor and sympy for each size."""
    args, kwargs = tree_map(_describe, (args, kwargs))
    with _disable_current_modes():
        return function(*args, **kwargs)


def _describe(x: Any) -> Any:
    if isinstance(x, Tensor):
        shape, strides = (ir.convert_shape_to_inductor(each) for each in (x.shape, x.stride()))
        return Layout(x.dtype, x.device, shape, strides, _is_aligned(x.storage_offset(), x.dtype))
    if isinstance(x, ir.IRNode):
        dtype, layout = x.get_dtype(), x.get_layout()
        is_unaligned = is_unaligned_buffer(TensorArg("", x.get_name(), dtype))
        is_aligned = not is_unaligned and _is_aligned(layout.offset, dtype)
        return Layout(dtype, layout.device, x.get_size(), x.get_stride(), is_aligned)
    return x.node.expr if isinstance(x, torch.SymInt) else x


def _is_aligned(offset: Any, dtype: torch.dtype) -> bool:
    return bool((sympy.sympify(_describe(offset)) * dtype.itemsize / 16).is_integer)


class _CppCall(FillingCall):
    def __init__(self, call: CppCall, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        super().__init__(inputs, results, call.numbers)
        self._call = call

    def codegen(self, wrapper: Any) -> None:
        if not V.graph.cpp_wrapper:  # A trial run in Python, which only tunes Inductor's kernels.
            for result in self.mutation_outputs:
                wrapper.writeline(f"{result.get_mutation_names()[0]}.zero_()")
            return
        for definition in self._call.definitions:
            if definition not in wrapper.header.getvalue():
                wrapper.header.writeline(definition)
        tensors = self.codegen_tensors()
        numbers = ", ".join(map(wrapper.codegen_sizevar, self.constant_args))
        wrapper.writeline(f"{self._call.name}({{{tensors}}}, {{{numbers}}}, stream);")

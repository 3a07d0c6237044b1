"""A pass as a C++ function that holds its kernels' cubins, for an AOTInductor package.

A package cannot plan again. So the portable kernels are chosen once, for typical values of the
sizes that vary, and are built to take every other value too. They use no TMA.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from typing import Any, cast

import sympy
import torch
from torch import Tensor

from compile_attn._ir.call import BlockMaskCall, Call
from compile_attn._ir.spec import BlockMaskSpec, Spec
from compile_attn.lowerings import BuildError, dispatch
from compile_attn.lowerings.symbolic import Buffer, Scratch, Size, Trace
from compile_attn.lowerings.triton import driver, passes, targets, unsupported_reason
from compile_attn.lowerings.triton.kernels.arguments import Strided
from compile_attn.lowerings.triton.launcher import Launcher
from compile_attn.lowerings.triton.launches import Count, Launches
from compile_attn.lowerings.triton.printer import MAX_SIZE

# Its name, the definitions that it needs, and the sizes and strides that it takes.
Function = tuple[str, list[str], list[Any]]

# All are odd, so a stride is a multiple of 16 for these only if it is for all values.
_TYPICAL_BATCH, _TYPICAL_LENGTH, _LONGEST = 3, 4097, MAX_SIZE - 1
_WITHOUT_TMA = 80  # The capability that the kernels and their tiles are chosen for.
_WIDE = 2**32  # Triton takes such an integer in 64 bits.


def forward(
    spec: Spec, inputs: Sequence[Any], results: Sequence[Any], sizes: Sequence[Any]
) -> Function:
    """Raises `BuildError` if no kernel takes the call. Tensors are layouts, and sizes are sympy."""
    program = _Program([*inputs, *results], sizes, _TYPICAL_LENGTH)
    call, outputs = dispatch.unpack_forward(spec, len(inputs), program.tensors, program.sizes)
    _require_support(call)
    launcher = Launcher(cast(Launches, program), call)
    launcher.target = replace(launcher.target, capability=_WITHOUT_TMA)
    passes.launch_forward(launcher, call, outputs)
    for out in outputs.outs:  # The kernels would divide by a sum of no terms.
        size = out.numel() * out.element_size()
        program.steps.append(f"if ({call.keys} == 0) {out}.zero({size}, stream);")
    return program.finish("attention")


def block_mask(
    spec: BlockMaskSpec, inputs: Sequence[Any], results: Sequence[Any], sizes: Sequence[Any]
) -> Function:
    """The launches for the longest mask also build every shorter one."""
    program = _Program([*inputs, *results], sizes, _LONGEST)
    call, result = dispatch.unpack_block_mask(spec, program.tensors, program.sizes)
    _require_support(call)
    passes.block_mask(cast(Launches, program), call, result)
    return program.finish("block_mask")


def _require_support(call: Call | BlockMaskCall) -> None:
    if reason := unsupported_reason(call):
        raise BuildError(reason)


class _Expressions(Trace):
    """Names each size by its C++ expression. A pass may compare sizes only to choose a kernel."""

    def compute(self, source: str, value: int) -> Any:
        is_choice = re.search(r"\b(if|bit_length)\b", source)  # Such as the number of splits.
        return value if is_choice else Size(self, f"({source.replace('//', '/')})", value)

    def decide(self, condition: str, holds: bool) -> bool:
        if holds and " == " in condition:
            raise BuildError("the kernels are built for one value of a size that varies")
        return holds


class _Program:
    """Offers a pass what `Launches` does."""

    def __init__(self, layouts: Sequence[Any], sizes: Sequence[Any], length: int) -> None:
        self.trace, self.device = _Expressions(), layouts[-1].device
        if targets.target_of(self.device).vendor != "nvidia":
            raise BuildError("a package holds kernels only for NVIDIA's cards")
        if any(x.device != self.device for x in layouts):
            raise BuildError("its tensors are on several devices")
        self.steps: list[str] = []
        self._numbers: list[Any] = []
        self._kernels: list[str] = []
        self._length = length
        self.tensors = [self._stand_in(f"t{n}", x) for n, x in enumerate(layouts)]
        self.sizes = [self._number(x, length) for x in sizes]

    def require(self, setting: object) -> None:
        """A package keeps the settings that it was built under."""

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        name = f"b{len(self.steps)}"
        scratch = Scratch(self.trace, name, self.device, torch.empty(1, dtype=dtype), shape)
        self.steps.append(
            f"Scratch {name}({scratch.numel() * dtype.itemsize}, {self.tensors[-1]});"
        )
        return cast(Tensor, scratch)

    def contiguous(self, x: Tensor) -> Tensor:
        raise BuildError("the kernels would need a copy of the keys")

    def launch(
        self, kernel: Any, programs: int, args: Sequence[Any], warps: int = 4, **options: Any
    ) -> None:
        examples = self._example(tuple(args))
        compiled = targets.build(
            kernel, self.device, examples, targets.options_of(warps, **options)
        )
        if (parameters := driver.parameters_of(compiled, args)) is None:
            raise BuildError("a kernel needs more than a plain launch")
        metadata, cubin = compiled.metadata, compiled.asm["cubin"]
        name, text = f"kernel_{_digest(cubin)}", "".join(f"\\x{byte:02x}" for byte in cubin)
        form = f'"{metadata.name}", {32 * metadata.num_warps}, {metadata.shared}'
        source = f'alignas(16) const char {name}_cubin[] = "{text}";'
        self._kernels.append(_defined(name, source, f"Kernel {name}({name}_cubin, {form});"))
        cells = ", ".join(str(cell) for parameter in parameters for cell in parameter.cells)
        self.steps.append(f"{name}.launch({programs}, stream, {{{cells}}});")

    def finish(self, prefix: str) -> Function:
        body = ["[[maybe_unused]] const int64_t* n = numbers.begin();"]
        body += [f"Buffer {x}{{tensors.begin()[{n}]}};" for n, x in enumerate(self.tensors)]
        body += self.steps
        name = f"{prefix}_{_digest(''.join(body).encode())}"
        header = f"void {name}(Tensors tensors, Numbers numbers, void* stream) {{"
        function = _defined(name, header, *(f"  {line}" for line in body), "}")
        library = files(__package__).joinpath("cpp.h").read_text()
        return f"compile_attn::{name}", [library, *self._kernels, function], self._numbers

    def _stand_in(self, name: str, x: Any) -> Tensor:
        example = torch.empty(2, dtype=x.dtype, device="cpu")[0 if x.is_aligned else 1]
        example = example.expand([1] * len(x.shape))
        buffer = Buffer(self.trace, name, self.device, example)
        typical = [_TYPICAL_BATCH, *[self._length] * len(x.shape)]
        shape = tuple(map(self._number, x.shape, typical))
        are_aligned = ((sympy.sympify(step) / 16).is_integer for step in x.strides)
        strides = tuple(map(self._number, x.strides, (16 if y else 17 for y in are_aligned)))
        vars(buffer).update(shape=shape, strides=strides)
        return cast(Tensor, buffer)

    def _number(self, x: Any, typical: int) -> Any:
        if sympy.sympify(x).is_number:
            return int(x)
        if x not in self._numbers:
            self._numbers.append(x)
        return Size(self.trace, f"n[{self._numbers.index(x)}]", typical)

    def _example(self, x: Any) -> Any:
        """An argument from which Triton assumes only what holds in every call."""
        if isinstance(x, Strided):
            steps = (y.size if isinstance(y, Count) else y for y in x.strides)
            strides = (_WIDE + y.value % 16 if isinstance(y, Size) else y for y in steps)
            return Strided(x.pointer.example, tuple(strides))
        if isinstance(x, tuple):
            return getattr(type(x), "_make", tuple)(map(self._example, x))
        if isinstance(x, Count):
            return self._example(x.size)
        if isinstance(x, Size):
            if (check := f"check_length({x}, {MAX_SIZE});") not in self.steps:
                self.steps.append(check)
            return _TYPICAL_LENGTH
        return x.example if isinstance(x, Buffer) else x


def _defined(name: str, *lines: str) -> str:
    """A package's constant graph has a header of its own, which joins the main one."""
    guard, opening = f"COMPILE_ATTN_{name}", "namespace compile_attn { namespace {"
    return "\n".join([f"#ifndef {guard}", f"#define {guard}", opening, *lines, "}}", "#endif"])


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]

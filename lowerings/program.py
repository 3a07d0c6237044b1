"""A pass as straight-line Python: decisions, then allocations and launches, in symbolic sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from compile_attn._torch.host import allocator_for, current_gpu
from compile_attn.lowerings.symbolic import Buffer, Decision, Part, Scratch, Trace, cdiv

# It takes the operator's tensors and then its results, and its sizes. False: nothing was run.
Runner = Callable[[Sequence[Tensor], Sequence[int]], bool]
_ALIGNED = 16  # Elements of any type.


class Program:
    """Records a pass. Its `tensors` and `sizes` are symbolic stand-ins for those of the call."""

    def __init__(self, tensors: Sequence[Tensor], sizes: Sequence[int]) -> None:
        self.trace, self.device = Trace(), tensors[-1].device
        self.steps: list[str] = []
        names = [f"t{n}" for n in range(len(tensors))]
        self.trace.lines.append(f"{', '.join(names)}, = tensors")
        self.trace.decide(f"{names[-1]}.get_device() == {tensors[-1].get_device()}", True)
        self.tensors = [self._stand_in(*pair) for pair in zip(names, tensors, strict=True)]
        self.trace.decide(f"len(sizes) == {len(sizes)}", True)  # Sites share a block mask's pass.
        self.sizes = cast(list[int], list(self.trace.unpack("sizes", sizes)))
        if self.device.type == "cuda":
            current, again = map(self.trace.constant, (current_gpu(), _on_device))
            index = self.device.index
            self.steps.append(
                f"if {current}() != {index}: return {again}({index}, run, tensors, sizes)"
            )

    def require(self, setting: Callable[[], object]) -> None:
        """Makes a global setting part of the kind of call."""
        self.trace.decide(f"{self.trace.constant(setting)}() == {setting()!r}", True)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        name, constant = f"b{len(self.steps)}", self.trace.constant
        scratch = Scratch(self.trace, name, self.device, torch.empty(1, dtype=dtype), shape)
        form = ", ".join(listed(x) for x in (scratch.shape, scratch.strides))
        allocate = constant(allocator_for(self.device))
        self.steps.append(f"{name} = {allocate}({form}, {constant(dtype)})")
        return cast(Tensor, scratch)

    def several(
        self,
        count: int,
        *shape: int,
        dtype: torch.dtype = torch.float32,
        allocate: Callable[..., Any] | None = None,
    ) -> list[Tensor]:
        """Buffers of one shape from one allocation, since each costs the host microseconds."""
        size = math.prod(shape)
        room = cdiv(size, _ALIGNED) * _ALIGNED
        whole = (allocate or self.empty)(count, room, dtype=dtype)

        def part(n: int) -> Any:
            view = f"{whole}[{n}, :{size}].view{listed(shape)}"
            address = f"{whole.data_ptr()} + {n * dtype.itemsize} * {room}"
            return Part(self.trace, view, self.device, torch.empty(1, dtype=dtype), shape, address)

        return [*map(part, range(count))]

    def empty_like(self, x: Tensor) -> Tensor:
        return self.empty(*x.shape, dtype=x.dtype)

    def contiguous(self, x: Tensor) -> Tensor:
        if x.is_contiguous():
            return x
        self.call(Tensor.copy_, copy := self.empty_like(x), x)
        return copy

    def call(self, function: Callable[..., object], *args: object) -> None:
        """Add a call of `function`, which is kept, and so must hold no tensor.

        `args` are stand-ins, or their source.
        """
        self.steps.append(f"{self.trace.constant(function)}{listed(args)}")

    def finish(self, tensors: Sequence[Tensor], sizes: Sequence[int]) -> Variant:
        """Compile the program, and run it for the call that it was traced on."""
        variant = Variant(self.trace.lines, self.steps, self.trace.scope)
        if not merged([variant])(tensors, sizes):
            raise AssertionError("a program refused the call that it was planned on")
        return variant

    def _stand_in(self, name: str, x: Tensor) -> Tensor:
        dtype = self.trace.constant(x.dtype)
        self.trace.decide(f"{name}.dtype is {dtype} and {name}.ndim == {x.ndim}", True)
        return cast(Tensor, Buffer(self.trace, name, self.device, x))


class Variant(NamedTuple):
    """A finished program, for one kind of call. It holds no tensor."""

    lines: Sequence[str | Decision]
    steps: Sequence[str]
    scope: dict[str, Any]


def merged(variants: Sequence[Variant]) -> Runner:
    """One function for all, which branches where their decisions part."""
    body = "".join(f"\n    {line}" for line in _branches(variants, 0))
    scope = {name: x for variant in variants for name, x in variant.scope.items()}
    exec(compile(f"def run(tensors, sizes):{body}", "<compile_attn pass>", "exec"), scope)
    return scope["run"]


def listed(parts: Sequence[object]) -> str:
    """The source of a tuple."""
    return f"({''.join(f'{x}, ' for x in parts)})"


def _branches(variants: Sequence[Variant], start: int) -> Iterator[str]:
    """The variants' source as a tree. Tracing repeats, so they share all lines up to a decision."""
    first = variants[0]
    for n, line in enumerate(first.lines[start:], start):
        if not isinstance(line, Decision):
            variants = [x for x in variants if x.lines[n : n + 1] == [line]]
            yield line
            continue
        ways: dict[Decision, list[Variant]] = {}
        for variant in variants:
            if isinstance(own := next(iter(variant.lines[n:]), None), Decision):
                ways.setdefault(own, []).append(variant)
        variants = ways.pop(line)
        yield f"if {_test(line, False)}:"
        for decision, others in ways.items():
            yield f"    if {_test(decision, True)}:"
            yield from (f"        {x}" for x in _branches(others, n + 1))
        yield "    return False"
    yield from first.steps
    yield "return True"


def _test(decision: Decision, is_met: bool) -> str:
    return decision.condition if decision.holds == is_met else f"not ({decision.condition})"


def _on_device(index: int, run: Runner, *args: Any) -> bool:
    with torch.cuda.device(index):
        return run(*args)

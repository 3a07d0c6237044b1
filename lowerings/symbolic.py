"""Sizes and tensors that stand for those of every call of one kind.

A pass's host code is traced once on these, as if on the real ones. Arithmetic is recorded as lines
of Python, and each branch on a size as a `Decision`. Later calls that decide alike reuse the trace.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Decision(NamedTuple):
    condition: str
    holds: bool


class Trace:
    """The lines that lead from a call's tensors and sizes to its launches, in order of use."""

    def __init__(self) -> None:
        self.lines: list[str | Decision] = []
        self.scope: dict[str, Any] = {}  # What the lines name.
        self._known: dict[str, Any] = {}

    def constant(self, x: object) -> str:
        """The source for a constant. An object has one name in all traces, so they can merge."""
        if x is None or type(x) in (bool, int):
            return repr(x)
        self.scope[name := f"c{id(x)}"] = x
        return name

    def decide(self, condition: str, holds: bool) -> bool:
        if condition not in self._known:
            self._known[condition] = holds
            self.lines.append(Decision(condition, holds))
        return holds

    def compute(self, source: str, value: int) -> Size:
        return self.unpack(source, [value], suffix="")[0]

    def unpack(self, source: str, values: Sequence[int], suffix: str = ",") -> tuple[Size, ...]:
        if source not in self._known:
            sizes = [Size(self, f"n{len(self.lines)}_{n}", x) for n, x in enumerate(values)]
            self._known[source] = tuple(sizes)
            self.lines += [f"{', '.join(map(str, sizes))}{suffix} = {source}"] * bool(sizes)
        return self._known[source]


def _arithmetic(form: str, function: Callable[[int, int], int]) -> Any:
    def method(self: Size, other: Size | int) -> Size:
        return self.trace.compute(form.format(self, other), function(self.value, value_of(other)))

    return method


def _comparison(sign: str, function: Callable[[int, int], bool]) -> Any:
    def method(self: Size, other: Size | int) -> bool:
        return self.trace.decide(f"{self} {sign} {other}", function(self.value, value_of(other)))

    return method


@dataclass(frozen=True, eq=False)
class Size:
    """An integer that may differ in the next call. `int` makes it part of the kind of call.

    It has no hash, so that no cache can keep one by mistake.
    """

    trace: Trace
    name: str
    value: int  # In the call that is being traced.

    __add__ = __radd__ = _arithmetic("{} + {}", operator.add)
    __mul__ = __rmul__ = _arithmetic("{} * {}", operator.mul)
    __or__ = __ror__ = _arithmetic("{} | {}", operator.or_)
    __and__ = _arithmetic("{} & {}", operator.and_)
    __sub__ = _arithmetic("{} - {}", operator.sub)
    __mod__ = _arithmetic("{} % {}", operator.mod)
    __floordiv__ = _arithmetic("{} // {}", operator.floordiv)
    __rfloordiv__ = _arithmetic("{1} // {0}", lambda a, b: b // a)
    __eq__ = _comparison("==", operator.eq)
    __lt__ = _comparison("<", operator.lt)
    __le__ = _comparison("<=", operator.le)
    __gt__ = _comparison(">", operator.gt)
    __ge__ = _comparison(">=", operator.ge)
    __hash__ = None  # type: ignore[assignment]

    def __bool__(self) -> bool:
        return self.trace.decide(self.name, self.value != 0)

    def __int__(self) -> int:
        self.trace.decide(f"{self} == {self.value}", True)
        return self.value

    def __str__(self) -> str:
        return self.name


def value_of(x: Size | int) -> int:
    return x.value if isinstance(x, Size) else x


def cdiv(a: int, b: int) -> int:
    return (a + (b - 1)) // b


def least(a: int, b: int) -> int:
    """`min`, with no decision."""
    return _computed("{0} if {0} < {1} else {1}", min, a, b)


def most(a: int, b: int) -> int:
    """`max`, with no decision."""
    return _computed("{0} if {0} > {1} else {1}", max, a, b)


def next_power_of_2(n: int) -> int:
    return _computed("1 << ({} - 1).bit_length()", lambda x: 1 << (x - 1).bit_length(), n)


def _computed(form: str, function: Callable[..., int], *args: Any) -> Any:
    value = function(*map(value_of, args))
    size = next((x for x in args if isinstance(x, Size)), None)
    return value if size is None else size.trace.compute(form.format(*args), value)


@dataclass(frozen=True, eq=False)
class Buffer:
    """Stands for a tensor of the call. It has the methods of one that host code uses."""

    trace: Trace
    name: str
    device: torch.device
    example: Tensor  # Of its type and alignment.

    @property
    def dtype(self) -> torch.dtype:
        return self.example.dtype

    @property
    def ndim(self) -> int:
        return self.example.ndim

    @cached_property
    def shape(self) -> tuple[Size | int, ...]:
        return self.trace.unpack(f"{self}.shape", self.example.shape)

    @cached_property
    def strides(self) -> tuple[Size | int, ...]:
        return self.trace.unpack(f"{self}.stride()", self.example.stride())

    def stride(self, dim: int | None = None) -> Any:
        return self.strides if dim is None else self.strides[dim]

    def data_ptr(self) -> Size:
        return self.trace.compute(f"{self}.data_ptr()", self.example.data_ptr())

    def is_contiguous(self) -> bool:
        return self.trace.decide(f"{self}.is_contiguous()", self.example.is_contiguous())

    def element_size(self) -> int:
        return self.dtype.itemsize

    def numel(self) -> Any:
        return math.prod(self.shape)

    def view(self, dtype: torch.dtype) -> Buffer:
        """As another type of the same size."""
        name = f"{self}.view({self.trace.constant(dtype)})"
        viewed = replace(self, name=name, example=self.example.view(dtype))
        vars(viewed).update(shape=self.shape, strides=self.strides, data_ptr=self.data_ptr)
        return viewed

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Scratch(Buffer):
    """A contiguous buffer that the pass allocates, once all decisions are made."""

    sizes: tuple[Size | int, ...]

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    @cached_property
    def shape(self) -> tuple[Size | int, ...]:
        return self.sizes

    @cached_property
    def strides(self) -> tuple[Size | int, ...]:
        return tuple(math.prod(self.sizes[n + 1 :]) for n in range(len(self.sizes)))

    def data_ptr(self) -> Any:
        return f"{self}.data_ptr()"  # Only source: it has no address until the steps run.


@dataclass(frozen=True, eq=False)
class Part(Scratch):
    """A stretch of another scratch buffer. A launch takes its address, and needs no view."""

    address: str

    def data_ptr(self) -> Any:
        return self.address

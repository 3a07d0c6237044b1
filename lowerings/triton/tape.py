"""Does the steps of a pass, and notes them, so that they can be repeated on other tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from compile_attn.lowerings import Repeat
from compile_attn.lowerings.triton import driver, targets

_Live = list[Any]  # The operator's tensors, then what each `do` returned.
_Filler = Callable[[_Live], Any]


class Tape:
    """A step may use only the tensors that the tape was given, or that `do` returned."""

    def __init__(self, device: torch.device, tensors: Sequence[Tensor]) -> None:
        self.device, self._live = device, list(tensors)
        self._steps: list[Callable[[_Live], None]] = []
        self.is_repeatable = True

    def do(self, function: Callable[..., Any], *tensors: Tensor) -> Any:
        """`function` is kept, so it must hold no tensor."""
        step = partial(_do, function, [self._place_of(x) for x in tensors])
        step(self._live)
        self._steps.append(step)
        return self._live[-1]

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.do(partial(torch.empty, shape, dtype=dtype, device=self.device))

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.do(driver.clear, self.empty(*shape, dtype=dtype))

    def launch(
        self, kernel: Any, programs: int, args: Sequence[Any], warps: int = 4, **options: Any
    ) -> None:
        launched = targets.launch(kernel, programs, self.device, args, warps, **options)
        self._steps.append(_Launch(launched, programs, self.device, self._filler(tuple(args))))

    def finish(self) -> Repeat | None:
        return partial(_repeat, self._steps) if self.is_repeatable else None

    def _place_of(self, tensor: Tensor) -> int:
        return [id(x) for x in self._live].index(id(tensor))

    def _filler(self, x: Any) -> _Filler:
        """Makes the same argument from other tensors."""
        if isinstance(x, Tensor):
            return itemgetter(self._place_of(x))
        if not _holds_tensor(x):
            return lambda live: x
        kind = type(x)
        if isinstance(x, tuple):
            make, parts = getattr(kind, "_make", tuple), [self._filler(part) for part in x]
            return lambda live: make([part(live) for part in parts])
        place, form = self._place_of(x.base), {k: v for k, v in vars(x).items() if k != "base"}
        return lambda live: kind(live[place], **form)


class _Launch:
    def __init__(
        self, launched: targets.Launched, programs: int, device: torch.device, fill: _Filler
    ) -> None:
        self._start, self._fill = launched.start, fill
        self._prepare = driver.preparation(launched.compiled, programs, device)
        self._direct: driver.Launch | None = None

    def __call__(self, live: _Live) -> None:
        if self._direct is None and self._prepare:  # Many shapes come only once.
            self._direct = self._prepare(self._fill(live), live)
        if self._direct is None or not self._direct.start(live):
            self._start(*self._fill(live))


def _holds_tensor(x: Any) -> bool:
    if isinstance(x, tuple):
        return any(map(_holds_tensor, x))
    return isinstance(x, Tensor) or hasattr(x, "block_shape")  # A tensor descriptor.


def _do(function: Callable[..., Any], places: Sequence[int], live: _Live) -> None:
    live.append(function(*[live[n] for n in places]))


def _repeat(steps: Sequence[Callable[[_Live], None]], live: _Live) -> None:
    for step in steps:
        step(live)

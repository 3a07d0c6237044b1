"""One pass of one site, as the operators and Inductor's code call it.

It takes the operator's tensors followed by its results, which it fills, and its sizes. A lowering
that returns a `Variant` is asked again only for a new kind of call, and never for a new length.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from compile_attn import lowerings
from compile_attn._ir.block_mask import BlockMaskShape
from compile_attn._ir.call import BlockMaskCall, Call, Cotangents, Outputs, Result, Unreduced
from compile_attn._ir.serial import load_block_mask_spec, load_spec
from compile_attn._ir.spec import BlockMaskSpec, Spec
from compile_attn._ir.tangents import TangentCall
from compile_attn._torch.host import is_profiling
from compile_attn.lowerings.program import Runner, Variant, merged

_MOST_VARIANTS = 32  # Each can nest the merged function two levels deeper, and Python allows 100.
_OPERATORS = {
    "forward": "attention",
    "backward": "attention_backward",
    "tangent": "attention_tangent",
    "block_mask": "tile_plan",
}
_generation = 0


class Pass:
    def __init__(self, step: str, backend: str, unpack: Callable[..., tuple[Any, ...]]) -> None:
        """`unpack` gives the arguments of the lowering's function `step`."""
        self._name = f"compile_attn::{_OPERATORS[step]}"
        self._step, self._backend, self._unpack = step, backend, unpack
        self._variants: list[Variant] = []
        self._run: Runner = _refuse
        self._generation = _generation

    def __call__(self, tensors: Sequence[Tensor], sizes: Sequence[int]) -> None:
        """Run the pass from Inductor's code, under a name for the profiler, as an operator has."""
        if not is_profiling():
            return self.run(tensors, sizes)
        with torch.profiler.record_function(self._name):
            return self.run(tensors, sizes)

    def run(self, tensors: Sequence[Tensor], sizes: Sequence[int]) -> None:
        if self._generation != _generation:
            self._variants, self._run, self._generation = [], _refuse, _generation
        if self._run(tensors, sizes):
            return
        args = self._unpack(tensors, sizes)
        if variant := lowerings.run(
            self._backend, args[0], lambda x: getattr(x, self._step)(*args)
        ):
            self._variants = [variant, *self._variants[: _MOST_VARIANTS - 1]]
            self._run = merged(self._variants)


@lru_cache(maxsize=1024)
def forward(spec: str, backend: str, inputs: int) -> Pass:
    """The forward pass of a Spec. `inputs` counts the operator's tensors."""
    return Pass("forward", backend, partial(unpack_forward, load_spec(spec), inputs))


@lru_cache(maxsize=1024)
def backward(spec: str, backend: str, inputs: int, given: int, wanted: tuple[int, ...]) -> Pass:
    """The backward pass. `given` counts its cotangents, which follow its other tensors."""
    unpack = partial(unpack_backward, load_spec(spec), inputs, given, wanted)
    return Pass("backward", backend, unpack)


@lru_cache(maxsize=1024)
def tangent(spec: str, backend: str, inputs: int, places: tuple[int, ...]) -> Pass:
    """The pass of forward-mode differentiation, with tangents for the tensors at these places."""
    return Pass("tangent", backend, partial(unpack_tangent, load_spec(spec), inputs, places))


@lru_cache(maxsize=1024)
def block_mask(spec: str, backend: str, inputs: int) -> Pass:
    """The pass that builds a block mask, whose shape follows the sizes."""
    return Pass("block_mask", backend, partial(unpack_block_mask, load_block_mask_spec(spec)))


def forget() -> None:
    """Every pass asks its lowering again, as it must after a table of tiles has changed."""
    global _generation
    _generation += 1


def unpack_forward(
    spec: Spec, inputs: int, tensors: Sequence[Tensor], sizes: Sequence[int]
) -> tuple[Call, Outputs]:
    return Call.unpack(spec, tensors[:inputs], sizes), Outputs.unlisted(spec, tensors[inputs:])


def unpack_backward(
    spec: Spec,
    inputs: int,
    given: int,
    wanted: Sequence[int],
    tensors: Sequence[Tensor],
    sizes: Sequence[int],
) -> tuple[Any, ...]:
    call, rest = Call.unpack(spec, tensors[:inputs], sizes), tensors[inputs:]
    if result := rest[4:given]:
        call = replace(call, result=Result.unlisted(*result))
    form = Unreduced if rest[3].ndim == rest[0].ndim else Cotangents
    return call, form(*rest[:4]), call.gradients_in(rest[given:], wanted)


def unpack_tangent(
    spec: Spec, inputs: int, places: Sequence[int], tensors: Sequence[Tensor], sizes: Sequence[int]
) -> tuple[Call, TangentCall]:
    return Call.unpack(spec, tensors[:inputs], sizes), TangentCall.unlisted(
        places, tensors[inputs:]
    )


def unpack_block_mask(
    spec: BlockMaskSpec, tensors: Sequence[Tensor], sizes: Sequence[int]
) -> tuple[BlockMaskCall, Tensor]:
    *captured, block_mask = tensors
    return BlockMaskCall(
        spec, BlockMaskShape(*sizes[-4:]), block_mask.device, captured, sizes[:-4]
    ), block_mask


def _refuse(tensors: Sequence[Tensor], sizes: Sequence[int]) -> bool:
    return False

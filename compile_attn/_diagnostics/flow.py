"""Follows scores while a model runs, to find attention that no single graph holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from compile_attn._diagnostics.places import Place
from compile_attn._diagnostics.untouched import memory_of
from compile_attn._torch.operators import Operator, name_of, tree_leaves
from compile_attn._torch.watching import Bystander
from compile_attn.patterns.rules.reductions import CONTRACTIONS, MATRIX_BY_VECTOR, SOFTMAXES
from compile_attn.patterns.tracing.library_calls import is_library_name, is_sdpa_name

_SIZE_RATIO = 8  # A matmul and a softmax that differ more in size belong to different sites.


class Kind(IntEnum):
    """The role of a tensor. The result of an operator takes the highest of its inputs'."""

    PARAMETER, OTHER, SCORES, WEIGHTS = range(4)


@dataclass(frozen=True)
class Origin:
    """What a tensor was computed from, and when."""

    kind: Kind
    time: int  # For scores and weights, that of their product.
    numel: int = 0
    places: tuple[Place | None, ...] = ()  # Of the product and the softmax.
    shape: tuple[int, ...] = ()  # Of the weights.
    dtype: torch.dtype | None = None  # Likewise.


@dataclass(frozen=True)
class StraySite:
    """Attention that no single graph holds."""

    origin: Origin
    end: int  # The time of the second product.
    place: Place  # Of that product.


def is_within_a_graph(time: int) -> bool:
    """Whether a compiled graph ran at `time`. The clock ticks when one starts or ends."""
    return time % 2 == 1


class Flow(Bystander):
    """A dispatch mode that tags each tensor with its `Origin`, and collects the stray sites."""

    def __init__(self, locate: Callable[[], Place | None]) -> None:
        super().__init__()
        self.time = 0
        self.strays: list[StraySite] = []
        self._locate = locate
        self._origins = WeakIdKeyDictionary()  # By memory, which views and edits then share.

    def origin_of(self, x: Tensor) -> Origin | None:
        if isinstance(x, nn.Parameter):
            return Origin(Kind.PARAMETER, 0)
        return None if (memory := memory_of(x)) is None else self._origins.get(memory)

    def set_origin(self, x: Tensor, origin: Origin) -> None:
        if (memory := memory_of(x)) is not None:
            self._origins[memory] = origin

    def run(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        inputs = [x for x in tree_leaves(args) if isinstance(x, Tensor)]
        if is_library_name(name_of(op)) and not is_within_a_graph(self.time):
            self._note_library_call(name_of(op), inputs)
        origins = [self.origin_of(x) or Origin(Kind.OTHER, 0) for x in inputs]
        for out in tree_leaves(result):
            if memory_of(out) is None or out.is_nested:  # That has no shape.
                continue
            if origin := self._follow(op, origins, out):
                self.set_origin(out, origin)
        return result

    def _follow(self, op: Operator, origins: list[Origin], out: Tensor) -> Origin | None:
        """The origin of an operator's output, from the `origins` of its inputs."""
        name, new = name_of(op), Origin(Kind.OTHER, self.time)
        first = max(origins, key=lambda x: (x.kind, x.numel), default=new)
        if name in (*CONTRACTIONS, MATRIX_BY_VECTOR):
            if first.kind is Kind.WEIGHTS:
                self._note_second_product(first)
                return new
            if "bmm" not in name and any(x.kind is Kind.PARAMETER for x in origins[-2:]):
                return new  # A linear layer.
            return Origin(Kind.SCORES, self.time, out.numel(), (self._locate(),))
        if first.kind is Kind.SCORES and name.removesuffix("_") in (*SOFTMAXES, "exp"):
            if not first.numel / _SIZE_RATIO <= out.numel() <= first.numel * _SIZE_RATIO:
                return new
            places = (*first.places, self._locate())
            return replace(
                first, kind=Kind.WEIGHTS, places=places, shape=tuple(out.shape), dtype=out.dtype
            )
        if first.kind is Kind.OTHER:
            return None if op.is_view else new
        return first

    def _note_library_call(self, name: str, inputs: list[Tensor]) -> None:
        """One of PyTorch's own attention kernels has run outside all graphs."""
        if "backward" not in name and (place := self._locate()):
            q, k = inputs[:2]
            has_heads = is_sdpa_name(name) and not q.is_nested
            shape = (*q.shape[:-1], k.shape[-2]) if has_heads else ()
            weights = Origin(Kind.WEIGHTS, self.time, 0, (place,), shape, q.dtype)
            self.strays.append(StraySite(weights, self.time, place))

    def _note_second_product(self, weights: Origin) -> None:
        is_in_one_graph = weights.time == self.time and is_within_a_graph(self.time)
        if not is_in_one_graph and all(weights.places) and (place := self._locate()):
            self.strays.append(StraySite(weights, self.time, place))

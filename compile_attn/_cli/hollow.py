"""Builds and runs a model whose large tensors hold no data.

Masks, positions and shapes stay real, unlike on the meta device, so the model takes its usual path.
"""

from __future__ import annotations

import mmap
import tempfile
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compile_attn._diagnostics.untouched import memory_of
from compile_attn._torch.operators import Operator, tree_leaves, tree_map, written_arguments
from compile_attn._torch.watching import Bystander

_LARGE = 2**20  # Elements.


class Hollow(Bystander):
    """A dispatch mode that makes large tensors hollow: they share memory that nobody touches.

    An operator on a hollow tensor does not run. Its result is hollow too, or zero if it is small.
    """

    def __init__(self) -> None:
        super().__init__()
        self.is_building = True  # Later, a large new tensor may be a mask.
        self._memories: list[torch.UntypedStorage] = []

    def run(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        is_factory = self.is_building and not tensors and "device" in kwargs
        if op.is_view or not (is_factory or any(map(self._is_hollow, tensors))):
            return op(*args, **kwargs)
        if written_arguments(op):
            return args[0]
        on_meta = tree_map(_as_meta, (args, kwargs))
        shapes = op(*on_meta[0], **on_meta[1])
        if is_factory and not _is_large(shapes):
            return op(*args, **kwargs)
        device = kwargs.get("device") or tensors[0].device
        return tree_map(lambda x: self._stand_in(x, device), shapes)

    def _stand_in(self, like: Any, device: torch.device) -> Any:
        if not isinstance(like, Tensor):
            return like
        if not _is_large(like):
            return torch.zeros_like(like, device=device)
        size = like.untyped_storage().nbytes()
        if not self._memories or self._memories[-1].nbytes() < size:
            self._memories.append(_reserve(size, device))
        hollow = torch.empty(0, dtype=like.dtype, device=device)
        return hollow.set_(self._memories[-1][:size], 0, like.shape, like.stride())

    def _is_hollow(self, x: Tensor) -> bool:
        memory = memory_of(x)
        return memory is not None and memory.data_ptr() in (y.data_ptr() for y in self._memories)


def _reserve(size: int, device: torch.device) -> torch.UntypedStorage:
    """Address space for hollow tensors."""
    if device.type != "cpu":
        return torch.UntypedStorage(size, device=device)
    with tempfile.TemporaryFile() as file:  # Unlike plain memory, it may be larger than the RAM.
        file.truncate(size)
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8).untyped_storage()


def _is_large(x: Tensor) -> bool:
    return x.is_floating_point() and x.numel() > _LARGE


def _as_meta(x: Any) -> Any:
    if isinstance(x, Tensor):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    return torch.device("meta") if isinstance(x, torch.device) else x

"""Builds and runs a model whose large weights hold no data.

Masks, positions and shapes stay real, unlike on the meta device, so the model takes its usual path.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compile_attn import _torch

_LARGE_WEIGHT, _LARGE_RESULT = 2**20, 2**26  # In elements.


class Hollow(_torch.Bystander):
    """A hollow tensor is one zero, with strides of zero. Whatever is made from it is zero."""

    def __init__(self, is_building: bool) -> None:
        super().__init__()
        self._is_building = is_building

    def run(self, op: _torch.Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        tensors = [x for x in _torch.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        is_factory = self._is_building and not tensors and "device" in kwargs
        if op.is_view or not (is_factory or any(map(self._is_hollow, tensors))):
            return op(*args, **kwargs)
        if _torch.written_arguments(op):
            return args[0]
        on_meta = _torch.tree_map(_as_meta, (args, kwargs))
        shapes = op(*on_meta[0], **on_meta[1])
        if is_factory and not self._is_large(shapes):
            return op(*args, **kwargs)
        device = kwargs.get("device") or tensors[0].device
        return _torch.tree_map(lambda x: self._zeros(x, device), shapes)

    def _is_large(self, x: Tensor) -> bool:
        limit = _LARGE_WEIGHT if self._is_building else _LARGE_RESULT
        return x.is_floating_point() and x.numel() > limit

    def _zeros(self, like: Any, device: torch.device) -> Any:
        if not isinstance(like, Tensor):
            return like
        if self._is_large(like):
            return torch.zeros(1, dtype=like.dtype, device=device).as_strided(
                like.shape, [0] * like.dim()
            )
        return torch.zeros_like(like, device=device)

    @staticmethod
    def _is_hollow(x: Tensor) -> bool:
        return x.is_floating_point() and x.numel() > _LARGE_WEIGHT // 16 and not any(x.stride())


def _as_meta(x: Any) -> Any:
    if isinstance(x, Tensor):
        return torch.empty_like(x, device="meta", memory_format=torch.contiguous_format)
    return torch.device("meta") if isinstance(x, torch.device) else x

"""Stand-ins for a call's tensors, which a lowering can judge with no data and no guard."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from compile_attn._torch.fakes import typical_of


@dataclass(frozen=True)
class Shaped:
    """Stands for a tensor, with the sizes of the call that is being compiled."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    offset: int = 0

    @classmethod
    def like(cls, x: Tensor) -> Any:
        shape, strides = (tuple(map(typical_of, sizes)) for sizes in (x.shape, x.stride()))
        return cls(shape, strides, x.dtype, x.device, typical_of(x.storage_offset()))

    def stride(self, dim: int | None = None) -> Any:
        return self.strides if dim is None else self.strides[dim]

    def numel(self) -> int:
        return math.prod(self.shape)

    def element_size(self) -> int:
        return self.dtype.itemsize

    def data_ptr(self) -> int:
        return self.offset * self.element_size()  # Its storage is taken to be aligned.

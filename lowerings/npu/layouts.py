"""The vendor's layouts. It copies a tensor that is not contiguous in the one that it is told."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Layout(NamedTuple):
    name: str
    order: tuple[int, int, int, int]  # Of [batch, heads, length, width].
    merges_heads: bool = False

    def pack(self, x: Tensor) -> Tensor:
        x = x.permute(self.order).contiguous()
        return x.flatten(2) if self.merges_heads else x

    def unpack(self, x: Tensor, heads: int) -> Tensor:
        x = x.unflatten(2, (heads, -1)) if self.merges_heads else x
        return x.permute([self.order.index(n) for n in range(4)])


BNSD = Layout("BNSD", (0, 1, 2, 3))
BSND = Layout("BSND", (0, 2, 1, 3))
SBH = Layout("SBH", (2, 0, 1, 3), merges_heads=True)


def cheapest(tensors: Sequence[Tensor], choices: Sequence[Layout] = (BNSD, BSND, SBH)) -> Layout:
    def copied(layout: Layout) -> int:
        return sum(x.numel() for x in tensors if not x.permute(layout.order).is_contiguous())

    return min(choices, key=copied)

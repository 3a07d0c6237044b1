"""The vendor's layouts. It copies a tensor that is not contiguous in the one that it is told.

Each packs [batch, heads, length, head_dim], and statistics whose last dimension is 1.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

_LANES = 8  # The vendor repeats each row statistic this often.


@dataclass(frozen=True)
class Layout:
    """A padded layout: BNSD, BSND or SBH."""

    name: str
    order: tuple[int, int, int, int]  # Of [batch, heads, length, head_dim].
    merges_heads: bool = False

    def pack(self, x: Tensor) -> Tensor:
        x = x.permute(self.order).contiguous()
        return x.flatten(2) if self.merges_heads else x

    def unpack(self, x: Tensor, heads: int) -> Tensor:
        x = x.unflatten(2, (heads, -1)) if self.merges_heads else x
        return x.permute([self.order.index(n) for n in range(4)])

    def pack_statistic(self, x: Tensor) -> Tensor:
        return _in_lanes(x)

    def unpack_statistic(self, x: Tensor) -> Tensor:
        return x[..., :1]


BNSD = Layout("BNSD", (0, 1, 2, 3))
BSND = Layout("BSND", (0, 2, 1, 3))
SBH = Layout("SBH", (2, 0, 1, 3), merges_heads=True)


def cheapest(tensors: Sequence[Tensor], choices: Sequence[Layout] = (BNSD, BSND, SBH)) -> Layout:
    """The layout in which the fewest elements have to be copied."""

    def copied(layout: Layout) -> int:
        return sum(x.numel() for x in tensors if not x.permute(layout.order).is_contiguous())

    return min(choices, key=copied)


@dataclass(frozen=True)
class Tokens:
    """The layout TND: sequences end to end, with no gaps. Other tokens unpack as zeros."""

    batch: int
    length: int
    used: Tensor | None  # Their places among the batch's tokens. None for all.
    lengths: Tensor  # On the host.
    spans: Tensor  # [tokens, 2]: the start and the length of each token's sequence.
    name: ClassVar[str] = "TND"

    @classmethod
    def among(
        cls, batch: int, length: int, used: Tensor, lengths: Tensor, device: torch.device
    ) -> Tokens:
        """The layout for the `used` tokens. It makes all the copies to the device, which sync."""
        spans = torch.stack([lengths.cumsum(0) - lengths, lengths], 1).repeat_interleave(lengths, 0)
        places = used.to(device) if len(used) < batch * length else None
        return cls(batch, length, places, lengths, spans.to(device))

    @property
    def ends(self) -> list[int]:
        return self.lengths.cumsum(0).tolist()

    def pack(self, x: Tensor) -> Tensor:
        x = x.transpose(1, 2).flatten(0, 1)
        return (x if self.used is None else x[self.used]).contiguous()

    def unpack(self, x: Tensor, heads: int) -> Tensor:
        if self.used is not None:
            x = x.new_zeros(self.batch * self.length, *x.shape[1:]).index_copy_(0, self.used, x)
        return x.unflatten(0, (self.batch, self.length)).transpose(1, 2)

    def pack_statistic(self, x: Tensor) -> Tensor:
        by_token = self.pack(x)
        by_sequence = torch.empty_like(by_token)
        by_sequence.view(-1, 1)[self._statistic_places(by_token)] = by_token
        return _in_lanes(by_sequence)

    def unpack_statistic(self, x: Tensor) -> Tensor:
        return self.unpack(x.view(-1, _LANES)[self._statistic_places(x), :1], x.shape[1])

    def _statistic_places(self, like: Tensor) -> Tensor:
        """The flat place of each token and head in a statistic.

        It is shaped [tokens, heads], but holds one [heads, length] for each sequence.
        """
        tokens, heads, _ = like.shape
        start, length = self.spans.split([1, 1], 1)
        token, head = (torch.arange(n, device=like.device) for n in (tokens, heads))
        return start * heads + head * length + (token[:, None] - start)


def _in_lanes(x: Tensor) -> Tensor:
    return x.expand(*x.shape[:-1], _LANES).contiguous()

"""Moves local tensors within a context group. Each exchange is one all-to-all, of uneven parts.

DTensor has no placement for stripes or for shards that overlap. Its own trade of one dimension for
another blocks until it is done, so Inductor could not overlap it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from compile_attn._ir.block_mask import BLOCK
from compile_attn._torch.collectives import Group, all_to_all
from compile_attn.patterns.meshes.shares import Run, Stripes

_HEADS = 1


@dataclass(frozen=True)
class Exchange:
    """The exchanges of a tensor whose dimension `dim` lies on the ranks in these `shards`."""

    group: Group
    rank: int
    shards: Sequence[Run]
    dim: int

    def to_heads(self, x: Tensor) -> Tensor:
        """From a shard of the length to a shard of the heads."""
        ranks, rows = len(self.shards), x.movedim(self.dim, 0)
        parts = rows.unflatten(_HEADS + 1, (ranks, -1)).movedim(_HEADS + 1, 0).flatten(0, 1)
        whole = all_to_all(parts, [rows.shape[0]] * ranks, self._sizes, self.group)
        return whole.movedim(0, self.dim)

    def from_heads(self, x: Tensor) -> Tensor:
        ranks, own = len(self.shards), self._sizes[self.rank]
        parts = all_to_all(x.movedim(self.dim, 0), self._sizes, [own] * ranks, self.group)
        rows = parts.unflatten(0, (ranks, own)).movedim(0, _HEADS + 1)
        return rows.flatten(_HEADS + 1, _HEADS + 2).movedim(0, self.dim)

    def to_stripes(self, x: Tensor) -> Tensor:
        """From a shard to `Stripes`."""
        rows = x.movedim(self.dim, 0).index_select(0, self._by_owner(x.device))
        return all_to_all(rows, *self._stripe_counts(), self.group).movedim(0, self.dim)

    def from_stripes(self, x: Tensor) -> Tensor:
        received, sent = self._stripe_counts()
        rows = all_to_all(x.movedim(self.dim, 0), sent, received, self.group)
        return rows.index_select(0, self._by_owner(x.device).argsort()).movedim(0, self.dim)

    def to_runs(self, x: Tensor, wanted: Sequence[Run]) -> Tensor:
        """From a shard to the run that this rank wants. The runs of the ranks may overlap.

        A rank also sends to itself. So no rank's exchange is empty, and none drops it as dead code.
        """
        own, rows = self.shards[self.rank], x.movedim(self.dim, 0)
        sent = [_within(own, run) for run in wanted]
        received = [_within(run, wanted[self.rank]).size for run in self.shards]
        parts = torch.cat([run.take(rows, 0) for run in sent])
        found = all_to_all(parts, [run.size for run in sent], received, self.group)
        return found.movedim(0, self.dim)

    @property
    def _sizes(self) -> list[int]:
        return [x.size for x in self.shards]

    def _by_owner(self, device: torch.device) -> Tensor:
        """The rows of this rank's shard, sorted by the rank whose stripes they lie in."""
        own = self.shards[self.rank]
        positions = torch.arange(own.size, device=device) + own.start
        return (positions // BLOCK % len(self.shards)).argsort(stable=True)

    def _stripe_counts(self) -> tuple[list[int], list[int]]:
        """How many rows of its shard this rank gives to each, and how many it gets from each."""
        ranks, own = len(self.shards), self.shards[self.rank]
        given = [Stripes(n, ranks).count_in(own) for n in range(ranks - 1)]
        gotten = [Stripes(self.rank, ranks).count_in(x) for x in self.shards]
        return [*given, own.size - sum(given)], gotten  # Symbolic counts then add up visibly.


def _within(held: Run, wanted: Run) -> Run:
    """The part of `held` that is wanted, counted from its start."""
    start, stop = max(held.start, wanted.start), min(held.stop, wanted.stop)
    return Run(start - held.start, stop - held.start) if start < stop else Run(0, 0)

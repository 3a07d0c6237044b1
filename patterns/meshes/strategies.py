"""The ways in which a context group shares out a call, and the choice between them.

    Gather     each rank keeps its queries, and gathers all keys
    Striped    the same, after the queries were dealt out, so that a mask leaves all equal work
    AllToAll   each rank trades its part of the length for some whole heads
    Halo       each rank keeps its queries, and fetches only the keys in their window
    SplitKV    each rank keeps its keys, and the results are merged

All ranks must choose alike, also if one compiles anew and another does not. So the choice depends
on global sizes alone, and each comparison of dynamic ones leaves a guard.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from compile_attn._ir.block_mask import BLOCK
from compile_attn._ir.calculus import is_dense
from compile_attn._ir.call import Outputs
from compile_attn._ir.spec import Spec
from compile_attn._torch.fakes import guard_on
from compile_attn.patterns.meshes.exchanges import Exchange
from compile_attn.patterns.meshes.grid import SUM, Grid, distributed, replica
from compile_attn.patterns.meshes.merging import merged
from compile_attn.patterns.meshes.shares import Run, Share, Stripes, cut, shard
from compile_attn.patterns.meshes.windows import Window, window_of

# What a device computes while it sends one byte: some 500 TFLOP/s, over links of 250 GB/s.
FLOPS_PER_BYTE = 2000
_STATISTICS_BYTES = 8  # A row's maximum and sum.


@dataclass(frozen=True)
class Operand:
    """A tensor of a call, as one context group has it."""

    tensor: Any
    axes: str  # See `axes_of`.
    split: str | None  # See `Grid.split_of`.
    shape: tuple[int, ...]  # With the largest shard of the batch and of the heads.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.tensor.dtype.itemsize


@dataclass(frozen=True)
class Problem:
    """A call for one context group. It is the same on all ranks of the mesh."""

    spec: Spec
    sizes: Sequence[int]
    operands: Sequence[Operand]  # The queries, the keys, the values, and all else that is read.
    group_shape: tuple[int, ...]
    has_even_heads: bool = True  # Whether all context groups have as many.

    @property
    def ranks(self) -> int:
        return math.prod(self.group_shape)

    @property
    def heads(self) -> int:
        return self.operands[0].shape[1]

    @property
    def queries(self) -> int:
        return self.operands[0].shape[2]

    @property
    def keys(self) -> int:
        return self.operands[1].shape[2]

    @property
    def result_bytes(self) -> int:
        q, _, v = self.operands[:3]
        return math.prod(q.shape[:3]) * v.shape[3] * v.tensor.dtype.itemsize

    @cached_property
    def window(self) -> Window | None:
        return window_of(self.spec, self.sizes, self.queries, self.keys)

    def shard(self, axis: str, rank: int) -> Run:
        length = {"h": self.heads, "i": self.queries, "j": self.keys}[axis]
        return shard(length, self.group_shape, rank)


@dataclass(frozen=True)
class Strategy:
    """The base keeps each tensor split along `axis`, and gathers those that lack it."""

    problem: Problem
    name: ClassVar[str]
    axis: ClassVar[str] = "i"

    def share(self, rank: int) -> Share:
        """The pairs that a rank of the group computes."""
        return {self.axis: self.problem.shard(self.axis, rank)}

    def local_spec(self) -> Spec:
        """The Spec of a rank's call, before it is `restated` for the rank's share."""
        return self.problem.spec

    def fetch(self, x: Operand, grid: Grid) -> Tensor:
        """This rank's share of a tensor."""
        return grid.local(x.tensor, x.axes, self.axis)

    def take(self, whole: Tensor, x: Operand, rank: int) -> Tensor:
        """A rank's share of a tensor that it has the whole of."""
        return cut(whole, x.axes, self.share(rank))

    def finish(self, outputs: Outputs, sink: Tensor | None, grid: Grid) -> Outputs:
        """The results of this rank's call, as the DTensors of the whole call."""
        return self._distributed(outputs, grid, "i", "i")

    def bytes_sent(self) -> int:
        """By one rank in the forward pass, if the shards are even."""
        return sum(self._moved(x, self.axis) for x in self.problem.operands)

    def excess_pairs(self) -> int:
        """How many more than the mean the slowest rank has in a head.

        A mask that relates queries to keys is taken to be causal, within its window if it has one.
        """
        problem, window = self.problem, self.problem.window
        if not is_dense(problem.spec.masking.masked):
            return 0
        ramp = min(window.high - window.low, problem.queries) if window else problem.queries
        return ramp * ramp * (problem.ranks - 1) // (2 * problem.ranks**2)

    def cost(self) -> int:
        """The time by which the slowest rank exceeds an even share of the work, in FLOPs."""
        q, _, v = (x.shape for x in self.problem.operands[:3])
        flops_per_pair = 2 * q[0] * q[1] * (q[3] + v[3])
        return self.bytes_sent() * FLOPS_PER_BYTE + self.excess_pairs() * flops_per_pair

    def _moved(self, x: Operand, axis: str | None) -> int:
        """The bytes that it takes to split `x` along `axis`, or to gather it if it lacks that."""
        if x.split is None or x.split == axis:
            return 0
        return self._traded(x.nbytes) if axis and axis in x.axes else self._gathered(x.nbytes)

    def _gathered(self, nbytes: int) -> int:
        return nbytes * (self.problem.ranks - 1) // self.problem.ranks

    def _traded(self, nbytes: int) -> int:
        return nbytes * (self.problem.ranks - 1) // self.problem.ranks**2

    def _exchange(self, grid: Grid, axes: str, axis: str) -> Exchange:
        shards = [self.problem.shard(axis, rank) for rank in range(self.problem.ranks)]
        return Exchange(grid.group, grid.rank(), shards, axes.index(axis))

    def _distributed(self, found: Outputs, grid: Grid, rows: str, weights: str) -> Outputs:
        """DTensors from local results, which the group splits or sums as `rows` and `weights` say.

        Zeros stand in for statistics that only backward reads, and so these never travel.
        """
        q, k, v = (x.tensor.shape for x in self.problem.operands[:3])

        def whole(x: Any, axes: str, split: str | None, *last: int) -> Any:
            is_heads_last = axes == "bhi." and self.problem.spec.heads_last
            order = [0, 2, 1, 3] if is_heads_last else range(len(axes))
            return distributed(x, grid.mesh, grid.shards(axes, split), (*q[:3], *last), order)

        out = whole(found.outs[0], "bhi.", rows, v[3])
        returned = None if found.weights is None else whole(found.weights, "bhij", weights, k[2])
        if self.problem.spec.wants_true_maxima:
            row_max = whole(found.row_max, "bhi", None if rows == SUM else rows)
            row_sum = whole(found.row_sum, "bhi", rows)
        else:
            row_max = row_sum = replica(found.row_max.new_zeros(()).expand(q[:3]), grid.mesh)
        return Outputs((out,), row_max, row_sum, returned)


class Gather(Strategy):
    name = "all-gather"


class _Reshuffling(Strategy):
    """A strategy under which ranks compute each other's rows, and send the results back."""

    def local_spec(self) -> Spec:
        return replace(self.problem.spec, writes_twice=False)  # The caller gets a copy anyway.

    def finish(self, outputs: Outputs, sink: Tensor | None, grid: Grid) -> Outputs:
        exchange = self._exchange(grid, "bhi", "i")
        outputs = outputs._replace(outs=(self._send_back(outputs.outs[0], exchange),))
        if self.problem.spec.wants_true_maxima:
            both = self._send_back(torch.stack([outputs.row_max, outputs.row_sum], -1), exchange)
            outputs = outputs._replace(row_max=both[..., 0].detach(), row_sum=both[..., 1])
        return super().finish(outputs, sink, grid)

    def _send_back(self, x: Tensor, exchange: Exchange) -> Tensor:
        raise NotImplementedError


class Striped(_Reshuffling):
    name = "all-gather, striped queries"

    def share(self, rank: int) -> Share:
        return {"i": Stripes(rank, self.problem.ranks)}

    def fetch(self, x: Operand, grid: Grid) -> Tensor:
        if x.split and "i" in x.axes:
            return self._exchange(grid, x.axes, "i").to_stripes(grid.local(x.tensor, x.axes, "i"))
        return self.take(grid.local(x.tensor, x.axes), x, grid.rank())

    def _send_back(self, x: Tensor, exchange: Exchange) -> Tensor:
        return exchange.from_stripes(x)

    def bytes_sent(self) -> int:
        dealt = sum(x.nbytes for x in self.problem.operands if x.split and "i" in x.axes)
        return super().bytes_sent() + self._traded(dealt + self.problem.result_bytes)

    def excess_pairs(self) -> int:
        return BLOCK * self.problem.keys // 2


class AllToAll(_Reshuffling):
    name = "all-to-all"
    axis = "h"

    def fetch(self, x: Operand, grid: Grid) -> Tensor:
        if not self._is_traded(x):
            return self.take(grid.local(x.tensor, x.axes), x, grid.rank())
        assert x.split is not None
        local = self._repeated(grid.local(x.tensor, x.axes, x.split), x)
        return self._exchange(grid, x.axes, x.split).to_heads(local)

    def take(self, whole: Tensor, x: Operand, rank: int) -> Tensor:
        if "h" not in x.axes:
            return whole
        repeated = self._repeated(whole, x)
        return shard(repeated.shape[1], self.problem.group_shape, rank).take(repeated, 1)

    def _send_back(self, x: Tensor, exchange: Exchange) -> Tensor:
        return exchange.from_heads(x)

    def bytes_sent(self) -> int:
        return self._traded(self.problem.result_bytes) + sum(
            self._traded(x.nbytes * self._copies(x)) if self._is_traded(x) else self._moved(x, None)
            for x in self.problem.operands
        )

    def excess_pairs(self) -> int:
        return 0

    def _is_traded(self, x: Operand) -> bool:
        return "h" in x.axes and x.split in ("i", "j")

    def _copies(self, x: Operand) -> int:
        """How often to repeat each head of the keys, so that they too divide among the ranks."""
        ranks = self.problem.ranks
        return next(n for n in range(1, ranks + 1) if x.shape[1] * n % ranks == 0)

    def _repeated(self, local: Tensor, x: Operand) -> Tensor:
        return local if (copies := self._copies(x)) == 1 else local.repeat_interleave(copies, 1)


class Halo(Strategy):
    name = "halo exchange"

    def share(self, rank: int) -> Share:
        problem, window = self.problem, self.problem.window
        assert window is not None
        rows = problem.shard("i", rank)
        start = min(max(rows.start + window.low, 0), problem.keys - 1)
        # With no key at all, a masked row would give zeros where the program gives NaN.
        stop = max(min(rows.stop + window.high, problem.keys), start + 1)
        return {"i": rows, "j": Run(start, stop)}

    def fetch(self, x: Operand, grid: Grid) -> Tensor:
        wanted: list[Any] = [self.share(rank)["j"] for rank in range(self.problem.ranks)]
        if self._has_halo(x):
            local = grid.local(x.tensor, x.axes, "j")
            return self._exchange(grid, x.axes, "j").to_runs(local, wanted)
        return cut(super().fetch(x, grid), x.axes, {"j": wanted[grid.rank()]})

    def bytes_sent(self) -> int:
        problem, window = self.problem, self.problem.window
        assert window is not None
        # Where the windows lie aside from the shards, the rank with those keys sends them all.
        rows = max(window.high, 0) - min(window.low, 0)
        if problem.queries != problem.keys:
            rows = problem.queries + (window.high - window.low) * problem.ranks
        return sum(
            x.nbytes // problem.keys * rows if self._has_halo(x) else self._moved(x, "i")
            for x in problem.operands
        )

    def _has_halo(self, x: Operand) -> bool:
        return x.split == "j" and "i" not in x.axes


class SplitKV(Strategy):
    name = "split-KV"
    axis = "j"

    def local_spec(self) -> Spec:
        return replace(
            self.problem.spec,
            has_sink=False,
            empty_rows_are_zero=True,
            writes_twice=False,
            wants_statistics=True,
            wants_true_maxima=True,
        )

    def finish(self, outputs: Outputs, sink: Tensor | None, grid: Grid) -> Outputs:
        """The result is left as a sum over the ranks, as it is where DTensor runs the program."""
        own = torch.stack([outputs.row_max, outputs.row_sum], -1)[..., None, :]
        shape = (*self.problem.operands[0].tensor.shape[:3], self.problem.ranks, 2)
        spread = distributed(own, grid.mesh, grid.shards("bhij.", "j"), shape, range(5))
        statistics = grid.local(spread, "bhij.")
        found = merged(outputs, statistics, sink, self.problem.spec.empty_rows_are_zero)
        return self._distributed(found, grid, SUM, "j")

    def bytes_sent(self) -> int:
        problem, q = self.problem, self.problem.operands[0]
        statistics = math.prod(q.shape[:3]) * _STATISTICS_BYTES * (problem.ranks - 1)
        # The sum is a reduce-scatter for queries that were split, and else an all-reduce.
        summed = self._gathered(problem.result_bytes) * (1 if q.split else 2)
        return super().bytes_sent() + statistics + summed


def choose(problem: Problem) -> Strategy:
    """The cheapest strategy. Of equals, the simplest."""
    best, *others = candidates(problem) if problem.group_shape else [Gather(problem)]
    for other in others:
        best = other if guard_on(other.cost() < best.cost()) else best
    return best


def candidates(problem: Problem) -> Iterator[Strategy]:
    """The strategies that compute the call exactly."""
    q, k, v = problem.operands[:3]
    has_split_keys = "j" in (k.split, v.split)
    if q.split == "i" or not has_split_keys:
        yield Gather(problem)
    if has_split_keys:
        yield SplitKV(problem)
    # Our own exchanges run along one dimension of the mesh, and would have to send weights back.
    if q.split != "i" or len(problem.group_shape) != 1 or problem.spec.returned_weights:
        return
    if not all(guard_on(problem.shard(axis, problem.ranks - 1).size > 0) for axis in "ij"):
        return
    if has_split_keys and problem.window:
        yield Halo(problem)
    if problem.has_even_heads and guard_on(problem.heads % problem.ranks == 0):
        yield AllToAll(problem)
    if guard_on(problem.queries >= BLOCK * problem.ranks):
        yield Striped(problem)

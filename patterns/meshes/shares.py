"""A rank's share of a call: the positions that it has along each axis, and the Spec for them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from compile_attn._ir.block_mask import BLOCK
from compile_attn._ir.expr import Expr, index, node, substitute, walk
from compile_attn._ir.spec import Spec


@dataclass(frozen=True)
class Run:
    """Consecutive positions."""

    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def spread(self, local: Expr) -> Expr:
        """How far the position with this local index lies from `start`."""
        return local

    def take(self, x: Tensor, dim: int) -> Tensor:
        return x.narrow(dim, self.start, self.size)


@dataclass(frozen=True)
class Stripes:
    """The positions that a rank gets when the rows of tiles are dealt out in turn.

    Under any mask, neighbouring rows of tiles have about as much work. They stay whole, so the
    ranks together skip the tiles that one device would.
    """

    rank: int
    ranks: int

    @property
    def start(self) -> int:
        return self.rank * BLOCK

    def count_below(self, position: int) -> int:
        rounds, rest = position // (self.ranks * BLOCK), position % (self.ranks * BLOCK)
        in_last: Any = torch.sym_min(torch.sym_max(rest - self.start, 0), BLOCK)
        return rounds * BLOCK + in_last

    def count_in(self, run: Run) -> int:
        return self.count_below(run.stop) - self.count_below(run.start)

    def spread(self, local: Expr) -> Expr:
        return local + local // BLOCK * ((self.ranks - 1) * BLOCK)

    def take(self, x: Tensor, dim: int) -> Tensor:
        local = torch.arange(self.count_below(x.shape[dim]), device=x.device)
        return x.index_select(dim, self.start + local + local // BLOCK * ((self.ranks - 1) * BLOCK))


Share = Mapping[str, Run | Stripes]  # By axis. A rank has the whole of any other axis.


def shard(length: int, mesh_shape: Sequence[int], rank: int) -> Run:
    """The positions that DTensor gives a rank, where each dimension of a mesh splits them again."""
    start = 0
    for n, count in enumerate(mesh_shape):
        own, rank = divmod(rank, math.prod(mesh_shape[n + 1 :]))
        step = (length + count - 1) // count
        first = min(own * step, length)
        start, length = start + first, min(step, length - first)
    return Run(start, start + length)


def cut(x: Tensor, axes: str, share: Share) -> Tensor:
    """A share of a tensor that is whole along its axes. `axes` has a letter for each dimension."""
    for dim, axis in enumerate(axes):
        x = share[axis].take(x, dim) if axis in share else x
    return x


def restated(spec: Spec, sizes: Sequence[int], share: Share) -> tuple[Spec, list[int]]:
    """The Spec and the sizes of a call on this share, whose formulas see global positions.

    Where a share starts is a size, so all ranks run the same kernels. A `read` keeps its local
    indices, since its tensor is cut to the share.
    """
    replacements = {x: x for x in walk(spec.score, spec.weight) if x.op == "read"}
    used = {x.value for x in walk(spec.score, spec.weight, leaves=replacements) if x.op == "index"}
    share = {axis: part for axis, part in share.items() if axis in used}
    for number, (axis, part) in enumerate(share.items(), len(sizes)):
        start = node("size", torch.int64, value=number)
        replacements[index(axis)] = part.spread(index(axis)) + start
    score, weight = (substitute(x, replacements) for x in (spec.score, spec.weight))
    return replace(spec, score=score, weight=weight), [*sizes, *(x.start for x in share.values())]

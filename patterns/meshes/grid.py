"""What each dimension of a device mesh splits, and the way from DTensors to local ones and back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from compile_attn._ir.expr import LOADS, walk
from compile_attn._ir.spec import Spec
from compile_attn._torch.collectives import Group
from compile_attn._torch.fakes import guard_on
from compile_attn.patterns.meshes.shares import Run, shard
from compile_attn.patterns.refusal import Reason, Refusal

LENGTH = "length"  # The role of a mesh dimension that splits queries or keys.
# In place of a split dimension: the ranks hold the terms of a sum, or of a maximum.
SUM, MAX = "sum", "max"

Shards = Sequence[int | str | None]  # By mesh dimension: a tensor's dimension, SUM, MAX or None.


def placements_of(shards: Shards) -> list[Any]:
    from torch.distributed.tensor import Partial, Replicate, Shard

    return [Shard(x) if isinstance(x, int) else Partial(x) if x else Replicate() for x in shards]


def split_dims(x: Any) -> list[int | None]:
    """The dimension of the DTensor `x` that each one of the mesh splits."""
    return [getattr(kind, "dim", None) for kind in x.placements]


def is_replica(x: Any) -> bool:
    """Whether each rank has the whole of the DTensor `x`."""
    return all(kind.is_replicate() for kind in x.placements)


def replica(local: Tensor, mesh: Any) -> Any:
    """A DTensor from a tensor that is the same on all ranks."""
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(local, mesh, run_check=False)


def distributed(
    local: Tensor, mesh: Any, shards: Shards, shape: Sequence[int], order: Sequence[int]
) -> Any:
    """A DTensor whose dimensions lie in memory in this order. So do its shard's, or views fail."""
    from torch.distributed.tensor import DTensor

    places = [order.index(dim) for dim in range(len(order))]
    strides = tuple(math.prod(shape[dim] for dim in order[n + 1 :]) for n in places)
    local = local.permute(list(order)).contiguous().permute(places)
    placements = placements_of(shards)
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=strides)


def axes_of(spec: Spec, tensors: Sequence[Tensor]) -> list[str]:
    """For each tensor that a call reads, the axis of each dimension, or "." if it stays whole."""
    found = ["bhi.", "bhj.", "bhj.", *["bhi."] * spec.has_sink]
    loads = [x for x in walk(spec.score, spec.weight) if x.op in LOADS]
    for slot, tensor in enumerate(tensors[len(found) :]):
        kinds = {x.op for x in loads if x.value.number == slot}
        if len(kinds) > 1:
            raise Refusal(Reason.TRANSFORMED, "a DTensor that is read both in order and by indices")
        found.append("bhij" if "read" in kinds else "." * tensor.dim())
    return list(map(_unless_broadcast, found, tensors))


def _unless_broadcast(axes: str, x: Tensor) -> str:
    return "".join("." if size == 1 else axis for axis, size in zip(axes, x.shape, strict=True))


@dataclass(frozen=True)
class Grid:
    """A device mesh with a role for each dimension: "b", "h", LENGTH, or None if it splits nothing.

    The ranks that differ only along the dimensions for the length form the context group.
    """

    mesh: Any
    roles: tuple[str | None, ...]

    @classmethod
    def of(cls, q: Any, k: Any, v: Any) -> Grid:
        """The grid on which the queries, keys and values move least."""
        roles = []
        for dims in zip(*map(split_dims, (q, k, v)), strict=True):
            if 3 in dims:
                raise Refusal(Reason.TRANSFORMED, "DTensors that are split along head_dim")
            is_long = any(d == 2 and x.shape[2] != 1 for d, x in zip(dims, (q, k, v), strict=True))
            roles.append(LENGTH if is_long else next(("bh"[d] for d in dims if d in (0, 1)), None))
        grid = cls(q.device_mesh, tuple(roles))
        grid._check_outer_split(q.shape[0], q.shape[1], k.shape[1])
        return grid

    def _check_outer_split(self, batch: int, heads: int, key_heads: int) -> None:
        """All ranks must refuse alike, so this looks at no rank's own sizes."""
        for role, size in (("b", batch), ("h", heads)):
            shards = (shard(size, self.shape_of(role), n) for n in range(self.count(role)))
            if role in self.roles and not all(guard_on(x.size > 0) for x in shards):
                raise Refusal(Reason.TRANSFORMED, "a rank has no batch entry or no head")
        if key_heads not in (1, heads) and not guard_on(key_heads % self.count("h") == 0):
            raise Refusal(Reason.TRANSFORMED, "a split of the heads cuts through a GQA group")

    def shape_of(self, role: str) -> tuple[int, ...]:
        return tuple(self.mesh.shape[n] for n in self._dims(role))

    def count(self, role: str) -> int:
        return math.prod(self.shape_of(role))

    def rank(self, role: str = LENGTH) -> int:
        """This rank's number among those that differ from it along the dimensions of a role."""
        rank = 0
        for n in self._dims(role):
            rank = rank * self.mesh.shape[n] + self.mesh.get_coordinate()[n]
        return rank

    def own(self, role: str, size: int) -> Run:
        return shard(size, self.shape_of(role), self.rank(role))

    @property
    def group(self) -> Group:
        """The context group, if one dimension of the mesh makes it up."""
        [dim] = self._dims(LENGTH)
        return self.mesh, dim

    def split_of(self, x: Any, axes: str) -> str | None:
        """The axis along which `x` is split in the context group, "." for any other, or None."""
        dims = (split_dims(x)[n] for n in self._dims(LENGTH))
        return next((axes[dim] for dim in dims if dim is not None), None)

    def shards(self, axes: str, split: str | None) -> Shards:
        """Those of a tensor that the context group splits along this axis, sums, or repeats."""
        wanted = (split if role == LENGTH else role for role in self.roles)
        return [x if x in (None, SUM) else axes.index(x) if x in axes else None for x in wanted]

    def local(self, x: Any, axes: str, split: str | None = None) -> Tensor:
        """This rank's shard. Ranks that read the same elements sum their gradients."""
        shards = self.shards(axes, split)
        pairs = zip(shards, self.roles, strict=True)
        summed = placements_of([SUM if role and dim is None else dim for dim, role in pairs])
        return x.redistribute(placements=placements_of(shards)).to_local(grad_placements=summed)

    def _dims(self, role: str) -> list[int]:
        return [n for n, own in enumerate(self.roles) if own == role]

"""Sites on DTensors: each rank runs the operator on its share of the batch and the heads.

The graph calls the public functions here, and AOTAutograd traces them.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from compile_attn._ir import invoke
from compile_attn._ir.expr import LOADS, Expr, index, node, substitute, walk
from compile_attn._ir.serial import load_spec
from compile_attn._ir.spec import AXES, Spec
from compile_attn._torch.fakes import guard_on, is_distributed
from compile_attn.patterns.refusal import Reason, Refusal

_BATCH, _HEADS = 0, 1


def replicated(x: Tensor, like: Any) -> Any:
    """A plain tensor that is the same on all ranks, as a DTensor on the mesh of `like`."""
    from torch.distributed.tensor import DTensor

    return x if is_distributed(x) else DTensor.from_local(x, like.device_mesh, run_check=False)


def placed(x: Any, shards: Sequence[int | None]) -> Tensor:
    """`x` redistributed. `shards` names the dimension that each one of the mesh splits."""
    return x.redistribute(placements=_placements(shards))


def snapshot(x: Any) -> Tensor:
    """The operator `snapshot`, on a DTensor."""
    copy = torch.ops.compile_attn.snapshot.default(x.to_local())
    return type(x).from_local(copy, x.device_mesh, x.placements, shape=x.shape, stride=x.stride())


def attend(
    text: str, backend: str, tensors: list[Any], sizes: list[int], operator: Any = None
) -> list[Tensor]:
    """The operator `attention`, on DTensors. It takes no block mask: each rank builds its own."""
    from torch.distributed.tensor import DTensor, Partial

    spec, like = load_spec(text), next(filter(is_distributed, tensors))
    leaves, mesh = walk(spec.score, spec.weight), like.device_mesh
    if spec.lookup or any(x.op == "mix" for x in leaves):
        raise Refusal(Reason.TRANSFORMED, "dropout or indexed keys, on DTensors")
    tensors, count = [replicated(x, like) for x in tensors], 3 + spec.has_sink
    shards = _choose_shards(*tensors[:3])

    def local(x: Any, dims: Collection[int]) -> Tensor:
        """This rank's shard along `dims`. A tensor that ranks share gets a summed gradient."""
        own = [dim if dim in dims and x.shape[dim] != 1 else None for dim in shards]
        kinds = zip(_placements(own), own, shards, strict=True)
        summed = [kind if dim == split else Partial() for kind, dim, split in kinds]
        return x.redistribute(placements=_placements(own)).to_local(grad_placements=summed)

    read = [_dims_read(leaves, slot) for slot in range(len(tensors) - count)]
    operands = [local(x, (_BATCH, _HEADS)) for x in tensors[:count]]
    captured = [
        x.to_local() if dims is None else local(x, dims)
        for x, dims in zip(tensors[count:], read, strict=True)
    ]
    starts = {
        AXES[dim]: _rank(mesh, shards, dim) * operands[0].shape[dim] for dim in (_BATCH, _HEADS)
    }
    listed = invoke.attend(
        _counted_from(spec, {axis: len(sizes) + n for n, axis in enumerate(starts)}),
        backend,
        operands,
        captured,
        [*sizes, *starts.values()],
        operator=operator,
    )
    return [DTensor.from_local(x, mesh, _placements(shards), run_check=False) for x in listed]


STAND_INS: Mapping[Any, Callable[..., Any]] = {
    torch.ops.compile_attn.attention.default: attend,
    torch.ops.compile_attn.snapshot.default: snapshot,
}


def shards_of(x: Any) -> tuple[int | None, ...] | None:
    """The dimension of `x` that each one of the mesh splits. None for other placements."""
    from torch.distributed.tensor import Replicate, Shard

    if any(type(kind) not in (Replicate, Shard) for kind in x.placements):
        return None
    return tuple(getattr(kind, "dim", None) for kind in x.placements)


def _placements(shards: Sequence[int | None]) -> list[Any]:
    from torch.distributed.tensor import Replicate, Shard

    return [Replicate() if dim is None else Shard(dim) for dim in shards]


def _choose_shards(q: Any, k: Any, v: Any) -> list[int | None]:
    """Whether each dimension of the mesh splits the batch, the heads or nothing."""
    given = [[getattr(kind, "dim", None) for kind in x.placements] for x in (q, k, v)]
    shards = [next((x for x in dims if x is not None), None) for dims in zip(*given, strict=True)]
    if any(dim not in (None, _BATCH, _HEADS) for dims in given for dim in dims):
        raise Refusal(Reason.TRANSFORMED, "DTensors that are split along the length or head_dim")
    for dim in (_BATCH, _HEADS):
        ranks = torch.Size(n for n, x in zip(q.device_mesh.shape, shards, strict=True) if x == dim)
        sizes = [q.shape[dim], k.shape[dim]] if k.shape[dim] != 1 else [q.shape[dim]]
        if not all(guard_on(size % ranks.numel() == 0) for size in sizes):
            raise Refusal(Reason.TRANSFORMED, "DTensors that are split unevenly")
    return shards


def _dims_read(leaves: Sequence[Expr], slot: int) -> list[int] | None:
    """The dimensions along which a captured tensor may be split. None if no formula reads it."""
    loads = [x for x in leaves if x.op in LOADS and x.value.number == slot]
    if len({x.op for x in loads}) > 1:
        raise Refusal(Reason.TRANSFORMED, "a DTensor that is read both in order and by indices")
    if not loads:
        return None
    return [_BATCH, _HEADS] if loads[0].op == "read" else []


def _rank(mesh: Any, shards: Sequence[int | None], dim: int) -> int:
    """This rank's number among those that split the dimension `dim` of the queries."""
    rank = 0
    for size, own, split in zip(mesh.shape, mesh.get_coordinate(), shards, strict=True):
        rank = rank * size + own if split == dim else rank
    return rank


def _counted_from(spec: Spec, starts: Mapping[str, int]) -> Spec:
    """The Spec with b and h offset by the sizes with these numbers, to be global indices.

    A `read` keeps its local indices, since its tensor is a shard.
    """
    replacements = {x: x for x in walk(spec.score, spec.weight) if x.op == "read"}
    for axis, number in starts.items():
        replacements[index(axis)] = index(axis) + node("size", torch.int64, value=number)
    score, weight = (substitute(x, replacements) for x in (spec.score, spec.weight))
    return replace(spec, score=score, weight=weight)

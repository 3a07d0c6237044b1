"""Sites on DTensors: each rank runs the operator on its share of the batch, heads and length.

The graph calls the functions here, and AOTAutograd traces them down to local tensors and
functional collectives. Read `attend`, and then:

    grid         what each dimension of the mesh splits
    shares       the positions that a rank has, and the Spec that sees them as global ones
    strategies   context parallelism: the ways to share out the length, and their costs
    exchanges    the all-to-alls that these need
    windows      how far a mask lets a query see
    merging      joins the results for parts of the keys
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from compile_attn._ir import invoke
from compile_attn._ir.call import Outputs
from compile_attn._ir.expr import walk
from compile_attn._ir.serial import load_spec
from compile_attn._ir.spec import Spec
from compile_attn._torch.collectives import broadcast
from compile_attn._torch.dtensors import lift_recompile_limit
from compile_attn._torch.fakes import guard_on, is_distributed
from compile_attn._torch.nodes import example_of
from compile_attn.patterns.axes import memory_order
from compile_attn.patterns.meshes import strategies
from compile_attn.patterns.meshes.grid import (
    LENGTH,
    MAX,
    SUM,
    Grid,
    Shards,
    axes_of,
    distributed,
    placements_of,
    replica,
)
from compile_attn.patterns.meshes.shares import Run, Share, restated, shard
from compile_attn.patterns.meshes.strategies import Operand, Problem, Strategy
from compile_attn.patterns.refusal import Reason, Refusal


def attend(
    text: str, backend: str, tensors: list[Any], sizes: list[int], operator: Any = None
) -> list[Tensor]:
    """The operator `attention`, on DTensors. It takes no block mask: each rank builds its own."""
    spec = load_spec(text)
    grid, strategy = plan(spec, tensors, sizes)
    if LENGTH in grid.roles or _seeds(spec):  # Then our collectives are not the program's.
        lift_recompile_limit()
    read = strategy.problem.operands
    local = [strategy.fetch(x, grid) for x in read]
    local += [x.to_local() for x in tensors[len(read) :]]  # They are there for autograd's sake.
    local_spec, count = strategy.local_spec(), 3 + spec.has_sink
    operands, captured = local[: 3 + local_spec.has_sink], local[count:]
    for slot in _seeds(spec):  # Ranks that repeat each other's work must drop the same pairs.
        for dim in range(grid.mesh.ndim):
            captured[slot] = broadcast(captured[slot], (grid.mesh, dim))
    local_spec, sizes = restated(local_spec, sizes, _own_share(grid, strategy))
    listed = invoke.attend(local_spec, backend, operands, captured, sizes, operator=operator)
    sink = local[3] if spec.has_sink else None
    return strategy.finish(Outputs.unlisted(local_spec, listed), sink, grid).listed()


def plan(spec: Spec, tensors: Sequence[Any], sizes: Sequence[int]) -> tuple[Grid, Strategy]:
    """How the mesh shares out a call. With no split of the length, a context group is one rank."""
    if spec.lookup:
        raise Refusal(Reason.TRANSFORMED, "indexed keys, on DTensors")
    grid = Grid.of(*tensors[:3])

    def operand(x: Any, axes: str) -> Operand:
        shape = (
            shard(size, grid.shape_of(axis), 0).size
            for size, axis in zip(x.shape, axes, strict=True)
        )
        return Operand(x, axes, grid.split_of(x, axes), tuple(shape))

    read = tensors[: 3 + spec.has_sink + spec.captures]
    operands = list(map(operand, read, axes_of(spec, read)))
    has_even_heads = guard_on(tensors[0].shape[1] % grid.count("h") == 0)
    problem = Problem(spec, sizes, operands, grid.shape_of(LENGTH), has_even_heads)
    return grid, strategies.choose(problem)


def splits_the_length(node: fx.Node) -> bool:
    """Whether `node` is a fused call under context parallelism."""
    if node.target is not attend:
        return False
    tensors: Any = node.args[2]
    return LENGTH in Grid.of(*map(example_of, tensors[:3])).roles


def _own_share(grid: Grid, strategy: Strategy) -> Share:
    """This rank's share of the whole call: its share of its context group's."""
    share = dict(strategy.share(grid.rank())) if LENGTH in grid.roles else {}
    for axis, size in zip("bh", strategy.problem.operands[0].tensor.shape, strict=False):
        if axis in grid.roles:
            outer = grid.own(axis, size)
            inner: Any = share.get(axis, Run(0, outer.size))
            share[axis] = Run(outer.start + inner.start, outer.start + inner.stop)
    return share


def _seeds(spec: Spec) -> list[int]:
    """The slots of the seeds of the call's dropouts."""
    hashed = (x.args[0] for x in walk(spec.score, spec.weight) if x.op == "mix")
    return sorted({x.value.number for x in hashed if x.op == "read"})


def replicated(x: Tensor, like: Any) -> Any:
    """A plain tensor that is the same on all ranks, as a DTensor on the mesh of `like`."""
    return x if is_distributed(x) else replica(x, like.device_mesh)


def placed(x: Any, shards: Shards) -> Tensor:
    """`x` redistributed, with its strides.

    Where it becomes a sum, the first rank has it all. Where it becomes a maximum, each rank has.
    """
    mesh, kinds = x.device_mesh, zip(placements_of(shards), x.placements, strict=True)
    new = [n for n, (wanted, kind) in enumerate(kinds) if wanted.is_partial() and wanted != kind]
    new_sums = [n for n in new if shards[n] == SUM]
    moved = x.redistribute(
        placements=placements_of([None if n in new else own for n, own in enumerate(shards)])
    )
    d_shards = [
        None if own in (SUM, MAX) and n not in new_sums else own for n, own in enumerate(shards)
    ]
    local = moved.to_local(grad_placements=placements_of(d_shards))
    if new_sums:
        is_first = not any(mesh.get_coordinate()[n] for n in new_sums)
        local = local.where(local.new_full((), is_first, dtype=torch.bool), 0)
    return distributed(local, mesh, shards, x.shape, memory_order(x.stride()))


def snapshot(x: Any) -> Tensor:
    """The operator `snapshot`, on a DTensor."""
    copy = torch.ops.compile_attn.snapshot.default(x.to_local())
    return type(x).from_local(copy, x.device_mesh, x.placements, shape=x.shape, stride=x.stride())


STAND_INS: Mapping[Any, Callable[..., Any]] = {
    torch.ops.compile_attn.attention.default: attend,
    torch.ops.compile_attn.snapshot.default: snapshot,
}


def shards_of(x: Any) -> Shards | None:
    """The placements of `x`, as a graph can hold them. None if they are of any other kind."""
    found = [
        (MAX if kind.reduce_op == MAX else SUM) if kind.is_partial() else getattr(kind, "dim", None)
        for kind in x.placements
    ]
    wanted = placements_of(found)
    is_alike = all(type(a) is type(b) and a == b for a, b in zip(x.placements, wanted, strict=True))
    return tuple(found) if is_alike else None

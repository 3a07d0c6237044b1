"""DTensors in Dynamo's graphs and guards, and PyTorch's own context parallelism."""

from __future__ import annotations

import torch
from torch import fx
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import TensorProperty, TensorPropertySource

from compile_attn._torch.fakes import is_distributed
from compile_attn._torch.nodes import example_of


def is_from_local(node: fx.Node) -> bool:
    """Whether `node` calls `DTensor.from_local`, which older releases wrap."""
    is_named = getattr(node.target, "__name__", None) in ("from_local", "prim from_local")
    return is_named and node.args[:1] == tuple(node.all_input_nodes[:1])


def is_redistribution(node: fx.Node) -> bool:
    """Whether `node` gives a DTensor the placements that the program names."""
    is_method = node.op == "call_method" and node.target in ("redistribute", "full_tensor")
    return is_method or getattr(node.target, "__name__", None) == "prim_redistribute"


def guard_on_global_sizes(graph: fx.Graph) -> None:
    """Guard the static sizes along which the graph's inputs are split.

    Dynamo guards only a rank's own shard. That may stay the same while the whole grows, and the
    rank would then run the graph for the old length beside ranks that run a new one.
    """
    for node in graph.find_nodes(op="placeholder"):
        source, x = getattr(node.meta.get("grapharg"), "source", None), example_of(node)
        if source is None or not is_distributed(x):
            continue
        for dim in {kind.dim for kind in x.placements if kind.is_shard()}:
            if isinstance(x.shape[dim], int):
                size = TensorPropertySource(source, TensorProperty.SIZE, dim)
                install_guard(size.make_guard(GuardBuilder.EQUALS_MATCH))


def lift_recompile_limit() -> None:
    """Let Dynamo compile a function as often as it ever would, unless its limit is an error.

    Ranks with uneven shards reach the limit at different steps. The first would run the program as
    written, and wait in other collectives than the ranks that still have a fused graph.
    """
    config = torch._dynamo.config
    if not config.fail_on_recompile_limit_hit:
        config.recompile_limit = max(config.recompile_limit, config.accumulated_recompile_limit)


def runs_ring_attention() -> bool:
    """Whether PyTorch's context parallelism has taken over SDPA on DTensors."""
    from torch.distributed.tensor import DTensor

    handlers = DTensor._op_dispatcher._custom_op_handlers
    return torch.ops.aten._scaled_dot_product_flash_attention.default in handlers

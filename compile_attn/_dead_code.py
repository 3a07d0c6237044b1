"""Removes from an exported graph what a fused call has replaced. FX would keep edits in place."""

from __future__ import annotations

import operator
from contextlib import suppress

import torch
from torch import Tensor, fx

from compile_attn._export_examples import lending_examples
from compile_attn._torch.fakes import fake_execution, fake_mode_of, is_plain_fake, storage_id
from compile_attn._torch.nodes import example_of
from compile_attn._torch.operators import Operator, arguments_of, tree_leaves, written_arguments


def remove_dead_code(graph: fx.Graph) -> None:
    owners = _memory_owners(graph)
    needed = {node for node in graph.nodes if node.op in ("placeholder", "get_attr")}
    for node in reversed(graph.nodes):
        if written := _written_by(node):
            has_effect = any(owners[x] & needed for x in written)
        elif isinstance(node.target, Operator):
            has_effect = node.is_impure(impure_random=False) and not _only_checks_metadata(node)
        else:  # Such as a `no_grad` region, which may edit what it gets, or the end of a `vmap`.
            has_effect = node.target is not operator.getitem and node.op != "get_attr"
        if node.users or has_effect:
            needed.update(*(owners[x] for x in node.all_input_nodes))
        else:
            graph.erase_node(node)


def _memory_owners(graph: fx.Graph) -> dict[fx.Node, set[fx.Node]]:
    """For each node, those that made the memory in which its result may lie."""
    owners = {node: {node} for node in graph.nodes}
    if any(map(_written_by, graph.nodes)):  # Only an edit can tell that memory is shared.
        with lending_examples(graph):
            for node in graph.nodes:
                owners[node] = set().union(*(owners[x] for x in _aliased_by(node))) or {node}
    return owners


def _aliased_by(node: fx.Node) -> list[fx.Node]:
    """It is run again, since the examples of a loaded program share no memory.

    If it cannot be run, any of its inputs may be aliased, which only keeps more edits.
    """
    examples = {x: example_of(x) for x in node.all_input_nodes}
    tensors = {x: each for x, each in examples.items() if isinstance(each, Tensor)}
    mode = fake_mode_of(list(tensors.values()))
    if isinstance(node.target, Operator) and mode and all(map(is_plain_fake, tensors.values())):
        with suppress(RuntimeError), fake_execution(mode), torch.no_grad():
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), examples.get)
            results = tree_leaves(node.target(*args, **kwargs))
            memories = {storage_id(x) for x in results if isinstance(x, Tensor)}
            return [x for x, each in tensors.items() if storage_id(each) in memories]
    return node.all_input_nodes


def _written_by(node: fx.Node) -> list[fx.Node]:
    if not isinstance(node.target, Operator):
        return []
    given = arguments_of(node.target, node.args, node.kwargs)
    targets = tree_leaves([given[name] for name in written_arguments(node.target)])
    return [x for x in targets if x is not None]


def _only_checks_metadata(node: fx.Node) -> bool:
    """Export adds one before each cast. That of an input stays."""
    is_check = "assert_tensor_metadata" in str(node.target)
    return is_check and node.all_input_nodes[0].op != "placeholder"

"""Lets layers that each spell out the same mask share it, and its block mask.

AOTAutograd merges equal nodes only in a graph that has a backward pass.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable

import torch
from torch import fx

from compile_attn._torch.nodes import REALIZED, makes_new_symbols
from compile_attn._torch.operators import Operator, name_of


def share_block_masks(graph: fx.Graph) -> None:
    """Merge the equal nodes behind block masks, in a graph of AOTAutograd's, which is pure."""
    block_masks = graph.find_nodes(
        op="call_function", target=torch.ops.compile_attn.tile_plan.default
    )
    if len(block_masks) < 2 or any(
        "tangents" in x.name for x in graph.find_nodes(op="placeholder")
    ):
        return
    # Two results must not come to share their memory.
    returned = _reached_from(graph.output_node().all_input_nodes, _may_alias)
    candidates = _reached_from(block_masks, _is_pure) - returned
    first: dict[Hashable, fx.Node] = {}
    for node in [x for x in graph.nodes if x in candidates and _is_pure(x)]:
        # As text, which tells 0 from 0.0 and False. Nodes have names of their own.
        key = (node.target, repr(node.args), repr(node.kwargs))
        if first.setdefault(key, node) is not node:
            node.replace_all_uses_with(first[key])
            graph.erase_node(node)


def store_once(graph: fx.Graph) -> None:
    """Have Inductor store a tensor that several calls read. It would give each its own copy."""
    calls = (x for x in graph.nodes if getattr(x.target, "namespace", None) == "compile_attn")
    readers = Counter(_base_of(x) for call in calls for x in call.all_input_nodes)
    for node, count in readers.items():
        if count > 1 and node.op == "call_function":
            node.meta[REALIZED] = True


def _base_of(node: fx.Node) -> fx.Node:
    is_view = isinstance(node.target, Operator) and node.target.is_view
    return _base_of(node.all_input_nodes[0]) if is_view else node


def _reached_from(nodes: Iterable[fx.Node], is_passed: Callable[[fx.Node], bool]) -> set[fx.Node]:
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes if is_passed(node) else []
    return found


def _may_alias(node: fx.Node) -> bool:
    """Whether the result may share its input's memory: Inductor drops idle copies and casts."""
    if not isinstance(node.target, Operator):
        return True
    return node.target.namespace != "compile_attn" and len(node.all_input_nodes) == 1


def _is_pure(node: fx.Node) -> bool:
    op = node.target
    if not isinstance(op, Operator) or op.namespace not in ("aten", "prims", "compile_attn"):
        return False
    is_drawn = torch.Tag.nondeterministic_seeded in op.tags or "inductor" in name_of(op)
    return not (is_drawn or "empty" in name_of(op) or makes_new_symbols(node) or node.is_impure())

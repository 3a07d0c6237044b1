"""Removes the nodes that fused calls have replaced.

Only Inductor would do so by itself, and FX's own pass knows nothing of edits in place.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from torch import fx

from compile_attn._torch.checkpoints import has_policy
from compile_attn._torch.fakes import is_distributed
from compile_attn._torch.flex import is_flex_call
from compile_attn._torch.nodes import example_of, is_transparent, makes_new_symbols
from compile_attn.patterns.meshes import splits_the_length
from compile_attn.patterns.values import Step, Trace


@contextmanager
def removing_dead_code(trace: Trace, bypassed: Collection[Step]) -> Iterator[None]:
    """Remove the nodes that lose their users in the block, and unread edits among `bypassed`."""
    graph, steps = trace.module.graph, {step.node: step for step in trace.steps}
    had_users = {node for node in graph.nodes if node.users}
    # Noted now, since a replacement takes over the edits of the memory that it stands for.
    reads = {
        node: [memory for x in node.all_input_nodes if x in steps for memory in steps[x].results]
        for node in graph.nodes
    }
    yield
    # A policy is asked about the replaced nodes. AOTAutograd drops them, but not their collectives.
    if has_policy(trace.module) and not any(map(splits_the_length, graph.nodes)):
        return
    _ask_for_meshes_early(graph)
    needed = {value.memory for value in trace.values if value.memory.placeholder}
    checks = set(filter(_keeps_nothing_alive, graph.nodes))
    for node in reversed(graph.nodes):
        step = steps.get(node)
        if step is None or any(user not in checks for user in node.users):
            is_dead = False
        elif step.written:
            is_dead = step in bypassed and needed.isdisjoint(step.written)
        else:
            is_dead = node in had_users
        if is_dead and (is_transparent(node) or is_flex_call(node)) and not makes_new_symbols(node):
            for each in (*node.users, node):
                graph.erase_node(each)
        elif node not in checks:
            needed.update(reads[node])


def needed_by_the_result(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that the graph's outputs are computed from."""
    needed = {graph.output_node()}
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return needed


def _ask_for_meshes_early(graph: fx.Graph) -> None:
    """Have `scores.device_mesh` ask the first DTensor, or it would keep the scores alive.

    No later pass would remove the collectives that DTensor runs for them.
    """
    first: dict[object, fx.Node] = {}
    for node in graph.nodes:
        if is_distributed(example := example_of(node)):
            first.setdefault(example.device_mesh, node)
        elif node.target is getattr and node.args[1] == "device_mesh":
            node.update_arg(0, first.get(example, node.args[0]))


def _keeps_nothing_alive(node: fx.Node) -> bool:
    """Whether export has added `node`: to unpack a result that is unused, or to check a cast."""
    is_unused_part = node.target is operator.getitem and not node.users
    return is_unused_part or "assert_tensor_metadata" in str(node.target)

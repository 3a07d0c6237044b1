"""`compile_attn.fuse_exported`"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from compile_attn import _strict, lowerings
from compile_attn._dead_code import remove_dead_code
from compile_attn._fuse import fuse_attention
from compile_attn._torch.fakes import fake_mode_of, is_plain_fake, without_guards
from compile_attn._torch.operators import (
    tree_leaves,
    tree_map,
)
from compile_attn._torch.releases import require_names
from compile_attn.patterns import Outcome


def fuse_exported(
    program: ExportedProgram, backend: str = "auto", strict: bool = False
) -> ExportedProgram:
    """A copy of a program from `torch.export`, with its attention fused. It shares the weights.

    Under `torch.no_grad()` the copy is for inference alone. Otherwise every floating input may get
    a gradient, so an added mask that is an input hides no tiles. The arguments are `enable`'s.
    """
    if not isinstance(program, ExportedProgram):
        kind = type(program).__name__
        raise TypeError(f"compile_attn.fuse_exported takes an ExportedProgram, not {kind}")
    lowerings.require(backend)
    require_names("fakes", "nodes", "operators")
    module = _copy_of(program.graph_module)
    with _keeping_names(module.graph, program):
        outcomes = _fuse(module, backend)
        remove_dead_code(module.graph)
    if strict and (refuse := _strict.objection(outcomes)):
        refuse()
    return ExportedProgram(
        root=module,
        graph=module.graph,
        graph_signature=copy.deepcopy(program.graph_signature),
        state_dict=dict(program.state_dict),
        range_constraints=dict(program.range_constraints),
        module_call_graph=list(program.module_call_graph),
        example_inputs=program.example_inputs,
        constants=dict(program.constants),
        verifiers=program.verifiers,
    )


def _fuse(module: fx.GraphModule, backend: str) -> list[Outcome]:
    nodes = module.graph.nodes
    with without_guards(fake_mode_of([node.meta.get("val") for node in nodes])):
        for node in nodes:
            node.meta["example_value"] = tree_map(_as_learned, node.meta.get("val"))
        outcomes = fuse_attention(module, backend)
    for node in nodes:
        node.meta.setdefault("val", node.meta.pop("example_value"))
    return outcomes


@contextmanager
def _keeping_names(graph: fx.Graph, program: ExportedProgram) -> Iterator[None]:
    """The signatures know nodes by name. Meanwhile those of submodules count as outputs too."""
    signatures = filter(None, (entry.signature for entry in program.module_call_graph))
    names = {x.name for each in signatures for x in (*each.inputs, *each.outputs)}
    output = graph.output_node()
    results = tree_leaves(output.args)
    before = (*results, *(node for node in graph.nodes if node.name in names))
    output.args = (before,)
    yield
    after = tree_leaves(output.args)
    for old, new in zip(before, after, strict=True):
        if isinstance(old, fx.Node):
            new.name = old.name
    output.args = (tuple(after[: len(results)]),)


def _copy_of(module: fx.GraphModule) -> fx.GraphModule:
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for new, old in zip(graph.nodes, module.graph.nodes, strict=True):
        new.name, new.meta = old.name, dict(old.meta)
    copied = fx.GraphModule(module, graph)
    copied.meta = dict(module.meta)
    return copied


def _as_learned(example: Any) -> Any:
    """No guard makes sure that what had no gradient at export has none later."""
    if not is_plain_fake(example):
        return example
    return example.detach().requires_grad_(example.is_floating_point() and torch.is_grad_enabled())

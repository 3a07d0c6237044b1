"""The pass, applied to a copy of a program from `torch.export`."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager

from torch import fx
from torch.export import ExportedProgram

from compile_attn import lowerings
from compile_attn._integration.export_examples import lending_examples
from compile_attn._integration.fuse import fuse_attention
from compile_attn._integration.strict import UnfusedAttentionError, complaint_about
from compile_attn._torch.nodes import OVERWRITTEN_AFTERWARDS
from compile_attn._torch.operators import tree_leaves
from compile_attn._torch.releases import require_names


def fuse_exported(
    program: ExportedProgram, backend: str = "auto", strict: bool = False
) -> ExportedProgram:
    """A copy of a program from `torch.export`, with its attention fused. It shares the weights.

    Under `torch.no_grad()` the copy is for inference alone. Otherwise every floating input may get
    a gradient, so an added mask that is an input skips no tiles. The arguments are `enable`'s.
    """
    if not isinstance(program, ExportedProgram):
        kind = type(program).__name__
        raise TypeError(f"compile_attn.fuse_exported takes an ExportedProgram, not {kind}")
    lowerings.require(backend)
    require_names()
    module = _copy_of(program.graph_module)
    _mark_overwritten(module.graph, program)
    with _keeping_names(module.graph, program), lending_examples(module):
        outcomes = fuse_attention(module, backend)
    if strict and (complaint := complaint_about(outcomes)):
        raise UnfusedAttentionError(complaint)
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


def _mark_overwritten(graph: fx.Graph, program: ExportedProgram) -> None:
    """Mark the inputs that the caller of a decomposed graph overwrites before backward."""
    signature = program.graph_signature
    written = {x.target for x in signature.output_specs if x.kind.name.endswith("MUTATION")}
    for node, spec in zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        if (spec.target or spec.arg.name) in written:
            node.meta[OVERWRITTEN_AFTERWARDS] = True


@contextmanager
def _keeping_names(graph: fx.Graph, program: ExportedProgram) -> Iterator[None]:
    """Give replacements the names of the nodes that they replace: signatures go by name.

    Within the block, the inputs and outputs of submodules count as outputs of the graph too.
    """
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
    for name, body in list(copied.named_children()):
        if isinstance(body, fx.GraphModule):
            setattr(copied, name, _copy_of(body))
    return copied

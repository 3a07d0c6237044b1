"""Inductor's passes over the forward and backward graphs, and what it may put in a device graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, cast
from weakref import WeakSet

import torch
from torch import fx

from compile_attn._torch.operators import Operator, direct_call

_EAGER_INPUTS = "eager_input_vals"


def define_uncaptured(library: torch.library.Library, op: Operator) -> Operator:
    """The same operator under another name, with the tag that keeps it out of device graphs."""
    name = f"{op._opname}_uncaptured"
    signature = str(op._schema).removeprefix(op._schema.name)
    library.define(name + signature, tags=(*op.tags, torch.Tag.cudagraph_unsafe))
    library.impl(name, direct_call(op), "CompositeExplicitAutograd")
    torch.library.register_fake(f"{library.ns}::{name}", lambda *args: op(*args), lib=library)
    return getattr(getattr(torch.ops, library.ns), name).default


def visit_graphs(ops: Iterable[Operator], visit: Callable[[fx.Graph], None]) -> None:
    """Has Inductor pass each graph that calls one of `ops` to `visit`, once."""
    from torch._inductor.fx_passes.post_grad import pass_patterns
    from torch._inductor.pattern_matcher import CallFunctionVarArgs, register_graph_pattern

    seen: WeakSet[fx.Graph] = WeakSet()

    def on_call(match: Any, *args: Any, **kwargs: Any) -> None:
        if match.graph not in seen:
            seen.add(match.graph)
            visit(match.graph)

    for op in ops:
        register_graph_pattern(CallFunctionVarArgs(op), pass_dict=pass_patterns[0])(on_call)


def add_call(graph: fx.Graph, op: Operator, *args: Any) -> fx.Node:
    """Add a node, with its fake result, to the graph that Inductor is compiling."""
    from compile_attn._torch.fakes import fake_mode_of, without_guards

    mode = fake_mode_of([x.meta.get("val") for x in graph.nodes])
    assert mode is not None
    node = graph.call_function(op, args)
    with mode, without_guards(mode):
        node.meta["val"] = op(*fx.node.map_arg(args, lambda x: x.meta["val"]))
    return node


def replace_in_list(node: fx.Node, argument: int, old: fx.Node, new: fx.Node) -> None:
    """Put another tensor in a list of a call's, also among the examples that fix their strides."""
    node.replace_input_with(old, new)
    if (examples := node.meta.get(_EAGER_INPUTS)) is not None:
        args, kwargs = list(examples[0]), examples[1]
        pairs = zip(cast(Any, node.args[argument]), args[argument], strict=True)
        args[argument] = [new.meta["val"] if x is new else example for x, example in pairs]
        node.meta[_EAGER_INPUTS] = tuple(args), kwargs

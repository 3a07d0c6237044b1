"""Inductor's passes over the forward and backward graphs, and what it may put in a device graph."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import fx

from compile_attn._torch.operators import Operator, direct_call


def define_uncaptured(library: torch.library.Library, op: Operator) -> Operator:
    """The same operator under another name, with the tag that keeps it out of device graphs."""
    name = f"{op._opname}_uncaptured"
    signature = str(op._schema).removeprefix(op._schema.name)
    library.define(name + signature, tags=(*op.tags, torch.Tag.cudagraph_unsafe))
    library.impl(name, direct_call(op), "CompositeExplicitAutograd")
    torch.library.register_fake(f"{library.ns}::{name}", lambda *args: op(*args), lib=library)
    return getattr(getattr(torch.ops, library.ns), name).default


def visit_calls(op: Operator, visit: Callable[[fx.Node], None]) -> None:
    """Has Inductor pass each call of `op` to `visit`."""
    from torch._inductor.fx_passes.post_grad import pass_patterns
    from torch._inductor.pattern_matcher import CallFunctionVarArgs, register_graph_pattern

    register = register_graph_pattern(CallFunctionVarArgs(op), pass_dict=pass_patterns[0])
    register(lambda match, *args, **kwargs: visit(match.output_node()))

"""Finds the nodes under which a graph takes derivatives itself. No site among them is fused."""

from __future__ import annotations

from torch import fx

from compile_attn._torch.fakes import is_under_transform
from compile_attn._torch.nodes import (
    frames_of,
    location_of,
    starts_func_grad,
    takes_derivatives,
    transforms_entered_by,
)
from compile_attn._torch.regions import bodies_of
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.tracing.names import all_calls


def differentiated_spans(module: fx.GraphModule) -> list[list[fx.Node]]:
    """The runs of nodes under a `torch.func.grad`, with any transforms around it.

    Such a gradient takes all that comes from outside as constant, so other sites can be fused.
    Any other derivative may reach every node, and raises `Refusal`.
    """
    spans: list[list[fx.Node]] = []
    others: list[fx.Node] = []
    depth, span = 0, []
    for node in module.graph.nodes:
        depth += transforms_entered_by(node)
        span.append(node)
        if depth == 0:
            if any(map(starts_func_grad, span)) and not is_under_transform():
                spans.append(span)
            else:
                others += span
            span = []
    others += span
    others += [x for node in others for body in bodies_of(node) for x in all_calls(body)]
    if found := list(filter(takes_derivatives, others)):
        raise refusal_for(found)
    return spans


def refusal_for(nodes: list[fx.Node]) -> Refusal:
    """The refusal that points at the first of these nodes to take a derivative."""
    placed = (location_of(node) for node in nodes if takes_derivatives(node) and frames_of(node))
    return Refusal(Reason.DERIVATIVE, location=next(placed, None))

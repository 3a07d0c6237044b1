"""Finds the transforms of `torch.func` around the nodes of a graph, and the derivatives it takes.

The trace runs such nodes with no transform, on one sample and with no tangent. A site is then
recognised like any other, and its operator follows the transforms at run time.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator

from torch import Tensor, fx

from compile_attn._torch.fakes import is_under_transform
from compile_attn._torch.nodes import example_of, frames_of, location_of
from compile_attn._torch.operators import tree_leaves
from compile_attn._torch.transforms import (
    calls_autograd,
    gives_gradients,
    gives_tangent,
    leaves_transform,
    needs_gradient,
    transform_entered_by,
)
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.tracing.names import all_calls, may_be_attention

_Span = dict[fx.Node, tuple[fx.Node, ...]]


def transforms_around(graph: fx.Graph) -> _Span:
    """For each node, those that have entered the transforms around it.

    Left out are the nodes of a `vmap` with no attention. It is run as it is, so that the rules
    can see through it: it may build a mask.
    """
    spans = () if is_under_transform() else spans_of_transforms(graph)
    return {node: x for span in spans if not is_plain_vmap(span) for node, x in span.items()}


def spans_of_transforms(graph: fx.Graph) -> Iterator[_Span]:
    """The nodes of each outermost transform, from its start to its end. Other nodes come alone."""
    span: _Span = {}
    entered: tuple[fx.Node, ...] = ()
    for node in graph.nodes:
        span[node] = entered = (*entered, node) if transform_entered_by(node) else entered
        if not (entered := entered[:-1] if leaves_transform(node) else entered):
            yield span
            span = {}


def is_plain_vmap(span: _Span) -> bool:
    """Whether it has no other transform, and no attention."""
    kinds = set(filter(None, map(transform_entered_by, span)))
    return kinds == {"vmap"} and not any(map(may_be_attention, span))


def check_derivatives(module: fx.GraphModule) -> None:
    """Raise `Refusal` if the graph calls autograd, which may ask for any value's gradient."""
    if node := next(filter(calls_autograd, all_calls(module)), None):
        raise Refusal(Reason.DERIVATIVE, location=_place_of(node))


def check_order(entered: tuple[fx.Node, ...], may_be_slow: bool) -> None:
    """Raise `Refusal` if a site under these transforms may be differentiated twice.

    Our second derivative is right, and slower than the program's own. AOTAutograd fails to trace
    it under two `jvp`s.
    """
    kinds = [transform_entered_by(x) for x in entered]
    if may_be_slow and kinds.count("jvp") < 2:
        return
    levels = kinds.count("grad") + max(kinds.count("jvp"), kinds.count("dual"))
    if levels > 1:
        raise Refusal(Reason.DERIVATIVE, "its transforms are nested")
    derivatives = filter(_is_derivative, entered[0].graph.nodes if levels else ())
    if node := next(filter(_is_returned_with_a_gradient, derivatives), None):
        raise Refusal(Reason.DERIVATIVE, "one that it returns needs a gradient", _place_of(node))


def _is_derivative(node: fx.Node) -> bool:
    if node.target is operator.getitem and node.args[1] == 1:
        return gives_tangent(node.all_input_nodes[0])
    return gives_gradients(node)


def _is_returned_with_a_gradient(derivative: fx.Node) -> bool:
    reached, pending = {derivative}, [derivative]
    for node in pending:
        tensors = (x for x in tree_leaves(example_of(node)) if isinstance(x, Tensor))
        if any(map(needs_gradient, tensors)):
            pending += node.users.keys() - reached
            reached.update(node.users)
    return any(x.op == "output" for x in reached)


def _place_of(node: fx.Node) -> str | None:
    return location_of(node) if frames_of(node) else None

"""Searches a graph by the names of its calls, before it is traced or where that fails."""

from __future__ import annotations

import re

from torch import fx

_TELLING = r"(?i)softmax|softmin|sigmoid|attention|encoder_layer|\bexp2?_?\b"
_SOFTMAXES = "softmax|softmin|attention"
_PRODUCTS = "matmul|mm$|einsum|attention"


def may_hold_attention(module: fx.GraphModule) -> bool:
    return bool(_calls_named(module, _TELLING))


def may_be_attention(node: fx.Node) -> bool:
    return node.op.startswith("call_") and _is_named(node, _TELLING)


def softmax_calls(module: fx.GraphModule) -> list[fx.Node]:
    return _calls_named(module, _SOFTMAXES)


def product_calls(module: fx.GraphModule) -> list[fx.Node]:
    return _calls_named(module, _PRODUCTS)


def all_calls(module: fx.GraphModule) -> list[fx.Node]:
    """The call nodes of the graph and of its subgraphs."""
    graphs = (x.graph for x in module.modules() if isinstance(x, fx.GraphModule))
    return [node for graph in graphs for node in graph.nodes if node.op.startswith("call_")]


def _calls_named(module: fx.GraphModule, pattern: str) -> list[fx.Node]:
    return [x for x in all_calls(module) if _is_named(x, pattern)]


def _is_named(node: fx.Node, pattern: str) -> bool:
    return bool(re.search(pattern, getattr(node.target, "__name__", str(node.target))))

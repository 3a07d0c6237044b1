"""Gives the nodes of an exported graph examples to run on, as Dynamo gives its own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx

from compile_attn._torch.fakes import fake_mode_of, is_plain_fake, without_guards
from compile_attn._torch.operators import tree_map


@contextmanager
def lending_examples(module: fx.GraphModule) -> Iterator[None]:
    """Give each node an `example_value` within the block.

    They are aliases of export's, and add no guard, so work on them leaves the program as it was. A
    node that is added meanwhile keeps its example, under export's name for it.
    """
    graphs = [x.graph for x in module.modules() if isinstance(x, fx.GraphModule)]
    with without_guards(fake_mode_of([node.meta.get("val") for node in module.graph.nodes])):
        for node in (x for graph in graphs for x in graph.nodes):
            node.meta["example_value"] = tree_map(_alias_requiring_grad, node.meta.get("val"))
        yield
    for node in (x for graph in graphs for x in graph.nodes):
        node.meta.setdefault("val", node.meta.pop("example_value"))


def _alias_requiring_grad(example: Any) -> Any:
    """An alias that requires a gradient if it can: no guard keeps export's flag true later."""
    if not is_plain_fake(example):
        return example
    return example.detach().requires_grad_(example.is_floating_point() and torch.is_grad_enabled())

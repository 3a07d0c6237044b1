"""Regions: the nodes that run a graph of their own, such as a checkpoint, `cond` or a loop."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import fx
from torch._ops import HigherOrderOperator


class _Kind(NamedTuple):
    # The place in `args` of the operands that the last placeholders of each body get unchanged.
    place: int
    is_listed: bool = False  # Whether they are one argument. Else they are all from there on.
    is_recomputed: bool = False  # Backward runs the body again, from the operands.


_KINDS = {
    "tag_activation_checkpoint": _Kind(1, is_recomputed=True),
    "invoke_subgraph": _Kind(2),  # nested_compile_region
    "cond": _Kind(3, is_listed=True, is_recomputed=True),
    "while_loop": _Kind(3, is_listed=True, is_recomputed=True),
    "scan": _Kind(3, is_listed=True, is_recomputed=True),
    "map_impl": _Kind(2, is_listed=True, is_recomputed=True),
    "wrap_with_autocast": _Kind(5),  # These two are export's.
    "wrap_with_set_grad_enabled": _Kind(2),
}


@dataclass(frozen=True)
class Region:
    """A call of bodies that mean what their operators say, gradients included."""

    node: fx.Node
    _kind: _Kind

    @property
    def bodies(self) -> list[fx.GraphModule]:
        return bodies_of(self.node)

    @property
    def is_recomputed(self) -> bool:
        return self._kind.is_recomputed

    @property
    def operands(self) -> list[Any]:
        """What the last placeholders of each body stand for. A loop's own come before those."""
        place, args = self._kind.place, self.node.args
        return list(cast(Sequence[Any], args[place]) if self._kind.is_listed else args[place:])

    def set_operands(self, operands: Sequence[Any]) -> None:
        place = self._kind.place
        if self._kind.is_listed:
            self.node.update_arg(place, tuple(operands))
        else:
            self.node.args = (*self.node.args[:place], *operands)

    def inputs_of(self, body: fx.GraphModule) -> list[fx.Node]:
        """The placeholders for `operands`."""
        placeholders = body.graph.find_nodes(op="placeholder")
        return placeholders[len(placeholders) - len(self.operands) :]

    def modes(self) -> AbstractContextManager[Any]:
        """A context with the grad and autocast state that the region sets for its body."""
        name, args = _name_of(self.node), cast(Any, self.node.args)
        if name == "wrap_with_autocast":
            return torch.autocast(*args[:4])
        if name == "wrap_with_set_grad_enabled":
            return torch.enable_grad() if args[0] else torch.no_grad()
        return nullcontext()


def region_of(node: fx.Node) -> Region | None:
    kind = _KINDS.get(_name_of(node))
    return Region(node, kind) if kind else None


def bodies_of(node: fx.Node) -> list[fx.GraphModule]:
    """The graphs that any higher-order operator runs. Of a custom function, only its forward."""
    if not _name_of(node):
        return []
    names = [str(x.target) for x in node.all_input_nodes if x.op == "get_attr"]
    found = [getattr(node.graph.owning_module, name, None) for name in names]
    bodies = [x for x in found if isinstance(x, fx.GraphModule)]
    return bodies[:1] if _name_of(node) == "autograd_function_apply" else bodies


def _name_of(node: fx.Node) -> str:
    return node.target.__name__ if isinstance(node.target, HigherOrderOperator) else ""

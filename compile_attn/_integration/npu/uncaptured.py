"""Keeps the calls that need the host on Ascend out of Inductor's device graphs.

The tag for that belongs to an operator, and not to a call. So each operator has a tagged twin,
which takes its place in those calls just before Inductor generates code.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from compile_attn._ir.call import Call
from compile_attn._torch.post_grad import define_uncaptured
from compile_attn.lowerings.npu import is_capturable

_library = torch.library.Library("compile_attn", "FRAGMENT")
_ops = torch.ops.compile_attn
_PASSES, _BLOCK_MASK = (
    (_ops.attention.default, _ops.attention_backward.default),
    _ops.tile_plan.default,
)
_TWINS: dict[Any, Any] = {op: define_uncaptured(_library, op) for op in (*_PASSES, _BLOCK_MASK)}


def mark(calls: Mapping[fx.Node, Call]) -> None:
    """Give those calls their twins that a device graph cannot hold at their present sizes."""
    for node in (x for x, call in calls.items() if not is_capturable(call)):
        # Layers share what was read of a mask only through a block mask that each step builds.
        for x in (node, *(x for x in node.all_input_nodes if x.target is _BLOCK_MASK)):
            x.target = _TWINS[x.target]

"""Keeps the calls that need the host on Ascend out of Inductor's device graphs.

The tag for that belongs to an operator, and not to a call. So each operator has a tagged twin,
which takes its place in those calls just before Inductor generates code.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from compile_attn import lowerings
from compile_attn._ir.call import Call
from compile_attn._ir.serial import load_spec
from compile_attn._torch.post_grad import define_uncaptured, visit_calls

_library = torch.library.Library("compile_attn", "FRAGMENT")
_ops = torch.ops.compile_attn
_PASSES, _BLOCK_MASK = (
    (_ops.attention.default, _ops.attention_backward.default),
    _ops.tile_plan.default,
)
_TWINS: dict[Any, Any] = {op: define_uncaptured(_library, op) for op in (*_PASSES, _BLOCK_MASK)}


def register() -> None:
    for op in _PASSES:
        visit_calls(op, _mark)


def _mark(node: fx.Node) -> None:
    site: Any = fx.node.map_arg(node.args[:4], lambda x: x.meta["val"])
    if _is_capturable(*site):
        return
    # Layers share what was read of a mask only through a block mask that each step builds.
    for x in (node, *(x for x in node.all_input_nodes if x.target is _BLOCK_MASK)):
        x.target = _TWINS[x.target]


def _is_capturable(spec: str, backend: str, tensors: list[torch.Tensor], sizes: list[Any]) -> bool:
    """Whether a device graph can hold the call, judged by its present sizes, with no guard."""
    if lowerings.preferred(backend, tensors[0].device).name != "npu":
        return True
    from compile_attn._torch.fakes import hint_of
    from compile_attn.lowerings import npu

    def hints(values: Any) -> list[int]:
        return [1 if (hint := hint_of(x)) is None else hint for x in values]

    shaped = [torch.empty(hints(x.shape), dtype=x.dtype, device="meta") for x in tensors]
    return npu.is_capturable(Call.unpack(load_spec(spec), shaped, hints(sizes)))

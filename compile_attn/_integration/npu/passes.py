"""The pass over the forward and backward graphs, just before Inductor generates their code."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from compile_attn import lowerings
from compile_attn._integration.npu import shared_masks, uncaptured
from compile_attn._ir.call import Call
from compile_attn._ir.serial import load_spec
from compile_attn._torch.post_grad import visit_graphs

_PASSES = (
    torch.ops.compile_attn.attention.default,
    torch.ops.compile_attn.attention_backward.default,
)


def register() -> None:
    visit_graphs(_PASSES, fit_to_the_vendor)


def fit_to_the_vendor(graph: fx.Graph) -> None:
    calls = {x: call for x in graph.nodes if x.target in _PASSES and (call := _on_ascend(x))}
    if calls:
        shared_masks.share(graph, calls)
        uncaptured.mark(calls)


def _on_ascend(node: fx.Node) -> Call | None:
    """The call at its present sizes, with no data and no guard. None for another back end."""
    from compile_attn._torch.fakes import hint_of

    site: Any = fx.node.map_arg(node.args[:4], lambda x: x.meta["val"])
    spec, backend, tensors, sizes = site
    if lowerings.preferred(backend, tensors[0].device).name != "npu":
        return None

    def hints(values: Any) -> list[int]:
        return [1 if (hint := hint_of(x)) is None else hint for x in values]

    shaped = [torch.empty(hints(x.shape), dtype=x.dtype, device="meta") for x in tensors]
    return Call.unpack(load_spec(spec), shaped, hints(sizes))

"""Calls the operators for a Spec on real tensors, and not by adding nodes to a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from compile_attn._ir.serial import dumps
from compile_attn._ir.spec import Spec

# AOTAutograd merges equal calls, and misses that the graph then returns one tensor for two. It
# never merges calls of this operator, so one more, empty tensor from it keeps a call apart.
TOKEN = torch.ops.aten.empty.memory_format


def attend(
    spec: Spec,
    backend: str,
    operands: list[Tensor],
    captured: list[Tensor],
    sizes: list[int],
    further: Sequence[Tensor] = (),
    operator: Callable[..., list[Tensor]] | None = None,
    mask_builder: Callable[..., Tensor] | None = None,
) -> list[Tensor]:
    """Build the block mask, and call `attention`.

    `operands` are the query, the key, the value, and the sink if the Spec has one. `operator` and
    `mask_builder` stand in for `attention` and `tile_plan`.
    """
    block_masks = block_mask(spec, backend, operands, captured, sizes, mask_builder)
    tensors = [*operands, *block_masks, *further, *captured]
    operator = operator or torch.ops.compile_attn.attention.default
    return operator(dumps(spec), backend, tensors, sizes)


def block_mask(
    spec: Spec,
    backend: str,
    operands: list[Tensor],
    captured: list[Tensor],
    sizes: list[int],
    mask_builder: Callable[..., Tensor] | None = None,
) -> list[Tensor]:
    """The call's block mask as a list of one tensor, or of none if the Spec has none."""
    if spec.block_mask is None or not spec.takes_block_mask:
        return []
    q, k = operands[:2]
    batch, heads, queries, _ = q.shape
    mask_builder = mask_builder or torch.ops.compile_attn.tile_plan.default
    found = mask_builder(
        dumps(spec.block_mask),
        backend,
        [x.detach() if x.requires_grad else x for x in captured],
        sizes,
        list(spec.block_mask_shape(batch, heads, queries, spec.count_keys(k, sizes))),
        q.device,
    )
    return [found]

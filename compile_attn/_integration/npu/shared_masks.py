"""Has a graph build each of the vendor's masks once, for all calls that take it.

This runs after autograd, so no stored mask is saved for backward, which builds its own. As a
tensor of the graph, a mask is freed after its last call, and a device graph may record it.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from functools import partial
from itertools import starmap
from typing import Any

import torch
from torch import Tensor, fx

from compile_attn._integration.operators import TENSORS_ARGUMENT
from compile_attn._ir.block_mask import BlockMaskShape
from compile_attn._ir.call import BlockMaskCall, Call
from compile_attn._ir.expr import LOADS, TRUE, walk
from compile_attn._ir.serial import dumps, load_block_mask_spec
from compile_attn._ir.spec import BlockMaskSpec
from compile_attn._torch.post_grad import add_call, replace_in_list
from compile_attn.lowerings.npu import graph_masks, shared_mask
from compile_attn.lowerings.npu.formulas.variants import variant_of
from compile_attn.lowerings.npu.values import Extents

_library = torch.library.Library("compile_attn", "FRAGMENT")


def share(graph: fx.Graph, calls: Mapping[fx.Node, Call]) -> None:
    """`calls` are in the graph's order, at their present sizes."""
    built: dict[Hashable, fx.Node] = {}

    def once(op: Any, *args: Any) -> fx.Node:
        key = op, repr(args)  # Nodes have names of their own.
        if key not in built:
            built[key] = add_call(graph, op, *args)
        return built[key]

    def size_of(tensor: fx.Node, dim: int) -> Any:
        size = tensor.meta["val"].shape[dim]
        if isinstance(size, int):
            return size
        if str(size) not in built:  # Each layer has other queries and keys, of the same sizes.
            built[str(size)] = add_call(graph, torch.ops.aten.sym_size.int, tensor, dim)
        return built[str(size)]

    for node, shaped in calls.items():
        if (kind := shared_mask(shaped)) is None:
            continue
        site: Any = node.args
        call: Any = Call.unpack(shaped.spec, *site[2:4])  # Of nodes.
        device = call.q.meta["val"].device
        with graph.inserting_before(node):
            if kind == "compressed":
                mask = once(torch.ops.compile_attn.npu_compressed_mask.default, device)
            else:
                sides = (call.q, 0), (call.q, 1), (call.q, 2), (call.k, 2)
                extents = Extents(*starmap(size_of, sides))
                stored = torch.ops.compile_attn.npu_stored_mask.default
                mask = once(stored, *_stored_arguments(call, extents), device)
        replace_in_list(node, TENSORS_ARGUMENT, call.block_mask, mask)


def _stored_arguments(call: Call, extents: Extents) -> tuple[Any, ...]:
    spec = BlockMaskSpec(variant_of(call.spec).masked, TRUE)
    slots = {x.value.number for x in walk(spec.masked) if x.op in LOADS}
    # The last tensor fills the slots that only the rest of the score reads: layers differ there.
    tensors = [call.captured[n if n in slots else max(slots)] for n in range(spec.captures)]
    return dumps(spec), tensors, list(call.sizes), list(extents.of_mask(spec.masked))


def _stored(build: Any, spec: str, tensors: Any, sizes: Any, shape: Any, device: Any) -> Tensor:
    spec_and_shape = load_block_mask_spec(spec), BlockMaskShape(*shape)
    return build(BlockMaskCall(*spec_and_shape, device, tensors, sizes))


def _empty_compressed(device: torch.device) -> Tensor:
    return torch.empty(graph_masks.COMPRESSED_SHAPE, dtype=torch.bool, device=device)


for _name, _arguments, _real, _fake in (
    ("npu_compressed_mask", "Device device", graph_masks.new_compressed, _empty_compressed),
    (
        "npu_stored_mask",
        "str spec, Tensor[] tensors, SymInt[] sizes, SymInt[] shape, Device device",
        partial(_stored, graph_masks.new_stored),
        partial(_stored, graph_masks.empty_stored),
    ),
):
    _library.define(f"{_name}({_arguments}) -> Tensor", tags=torch.Tag.needs_exact_strides)
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"compile_attn::{_name}", _fake, lib=_library)

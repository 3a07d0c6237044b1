"""Keeps a dense mask for backward as one bit for each pair."""

from __future__ import annotations

from functools import partial, reduce

import torch
from torch import fx

from compile_attn._torch.nodes import recompute_in_backward
from compile_attn.patterns.emission.builder import Builder

aten = torch.ops.aten


def kept_as_bits(builder: Builder, mask: fx.Node) -> fx.Node:
    """A copy of a boolean tensor, which each pass unpacks from bits that only the graph has."""
    call, example = builder.call, builder.example(mask)
    length, device = example.shape[-1], example.device
    outer = [None] * (example.dim() - 1)
    count = length // 8 + 2  # Never one, on which a dynamic size would specialise.

    def arange(stop: int, dtype: torch.dtype = torch.int64) -> fx.Node:
        return call(aten.arange.default, stop, dtype=dtype, device=device)

    places = call(aten.view.default, arange(8 * count), [count, 8])
    # To pad by just what is missing would take a guard.
    octets = call(
        aten.index.Tensor, call(aten.constant_pad_nd.default, mask, [0, 16]), [*outer, places]
    )
    # Inductor has no integer power of its own, which would cost each pass three launches.
    powers = call(aten.round.default, call(aten.exp2.default, arange(8, torch.float32)))
    powers = call(aten.to.dtype, powers, torch.uint8)
    # No reduction: on a GPU, torch 2.11 fails to fuse one whose dynamic size is a sum.
    weighted = call(aten.mul.Tensor, octets, powers)
    terms = (call(aten.select.int, weighted, -1, n) for n in range(8))
    bits = reduce(partial(call, aten.add.Tensor), terms)
    bits = call(torch.ops.compile_attn.snapshot.default, bits)  # Else it may be packed in backward.

    spread = call(aten.bitwise_and.Tensor, call(aten.unsqueeze.default, bits, -1), powers)
    unpacked = call(aten.ne.Scalar, spread, 0)
    flat = call(aten.flatten.using_ints, unpacked, -2)
    copy = call(aten.index_select.default, flat, -1, arange(length))
    for node in (spread, unpacked, flat, copy):
        recompute_in_backward(node)
    return copy

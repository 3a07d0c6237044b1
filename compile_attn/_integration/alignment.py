"""Has Inductor pad the rows of a dense mask or bias, where a faster kernel then takes the call.

This runs after autograd, so no copy is saved for backward. The copy fuses with whatever computes
the tensor, and serves all layers. It is right at any length, and so needs no guard.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, cast

import torch
from torch import fx

from compile_attn import lowerings
from compile_attn._integration.operators import ALIGNMENT, TENSORS_ARGUMENT, aligned_strides
from compile_attn._integration.shaped import Shaped
from compile_attn._ir.calculus import dense_reads
from compile_attn._ir.call import Call
from compile_attn._ir.serial import load_spec
from compile_attn._torch.fakes import hint_of, typical_of
from compile_attn._torch.inductor import is_making_a_package
from compile_attn._torch.post_grad import add_call, replace_in_list, visit_graphs

_LEAST_PAIRS = 2**24  # With fewer, one more launch takes longer than it saves.
_MOST_BYTES = 2**30  # A job that only just fits would miss more.


def register() -> None:
    visit_graphs(_passes(), align_rows)


def _passes() -> tuple[Any, ...]:
    ops = torch.ops.compile_attn
    return ops.attention.default, ops.attention_backward.default


def aligned_copies(call: Call, backend: str) -> dict[int, Any]:
    """The copies that a call of `Shaped` tensors is to read, by slot."""
    batch, heads, queries, _ = call.q.shape
    if batch * heads * queries * call.keys < _LEAST_PAIRS:
        return {}
    dense: dict[int, Any] = {
        x.value.number: call.captured[x.value.number] for x in dense_reads(call.spec.score)
    }
    copies = {
        slot: replace(x, strides=aligned_strides(x.shape), offset=0)
        for slot, x in dense.items()
        if _is_misaligned(x) and x.numel() * x.element_size() <= _MOST_BYTES
    }
    return copies if copies and lowerings.needs_alignment(backend, reading(call, copies)) else {}


def reading(call: Call, copies: dict[int, Any]) -> Call:
    return replace(call, captured=[copies.get(n, x) for n, x in enumerate(call.captured)])


def align_rows(graph: fx.Graph) -> None:
    if is_making_a_package():  # That holds only kernels which take any strides.
        return
    for node in [x for x in graph.nodes if x.target in _passes()]:
        site: Any = fx.node.map_arg(node.args[:4], lambda x: x.meta["val"])
        spec, backend, tensors, sizes = site
        call = Call.unpack(load_spec(spec), [*map(Shaped.like, tensors)], [*map(typical_of, sizes)])
        for slot in aligned_copies(call, backend):
            tensor = cast(Any, node.args[TENSORS_ARGUMENT])[call.first_captured + slot]
            is_sized = None not in map(hint_of, tensor.meta["val"].shape)  # Else it is by data.
            if is_sized and tensor.target is not torch.ops.compile_attn.aligned.default:
                _copy_for_all(graph, tensor)


def _copy_for_all(graph: fx.Graph, tensor: fx.Node) -> None:
    """Give every call the copy, so that the tensor itself need not be stored."""
    ops = torch.ops.compile_attn
    readers = [x for x in tensor.users if x.target in (*_passes(), ops.tile_plan.default)]
    with graph.inserting_before(min(readers)):
        copy = add_call(graph, ops.aligned.default, tensor)
    for reader in readers:
        replace_in_list(reader, TENSORS_ARGUMENT, tensor, copy)


def _is_misaligned(x: Shaped) -> bool:
    """Whether a row starts off a multiple of 16 bytes. A tensor that repeats itself would grow."""
    steps = [step for size, step in zip(x.shape[:-1], x.strides, strict=False) if size > 1]
    is_off = any(step * x.element_size() % ALIGNMENT for step in (x.offset, *steps))
    return (is_off or x.strides[-1] != 1) and 0 not in (*steps, x.strides[-1])

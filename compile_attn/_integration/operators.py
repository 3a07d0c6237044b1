"""The `torch.library` operators that stand in a graph for fused attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from compile_attn._integration import autograd, transforms
from compile_attn._ir.block_mask import BlockMaskShape
from compile_attn._ir.call import BlockMaskCall, Call
from compile_attn._ir.serial import load_block_mask_spec, load_spec
from compile_attn._torch.operators import offer_direct_call, precede_autograd
from compile_attn._torch.transforms import precede_transforms
from compile_attn.lowerings import dispatch

_SITE = "str spec, str backend, Tensor[] tensors, SymInt[] sizes"
BACKEND_ARGUMENT, TENSORS_ARGUMENT = 1, 2
ALIGNMENT = 16  # Bytes, and so many elements of any type.
_SCHEMAS = (
    f"attention({_SITE}) -> Tensor[]",
    f"attention_backward({_SITE}, Tensor[] cotangents, int[] wanted) -> Tensor[]",
    f"attention_tangent({_SITE}, Tensor[] results, Tensor[] tangents, int[] places) -> Tensor[]",
    f"tile_plan({_SITE}, SymInt[] shape, Device device) -> Tensor",
    # A copy that backward can rely on. Inductor would remove a `clone`, or redo it too late.
    "snapshot(Tensor x) -> Tensor",
    "aligned(Tensor x) -> Tensor",  # A copy with padded rows; see `alignment.py`.
)

_library = torch.library.Library("compile_attn", "DEF")
for _schema in _SCHEMAS:
    # Inductor then passes views as they are, and lays out the rest as eager would.
    _library.define(_schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))


def _attention(spec: str, backend: str, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    outputs = _attention_fake(spec, backend, tensors, sizes)
    dispatch.forward(spec, backend, len(tensors)).run([*tensors, *outputs], sizes)
    return outputs


def _attention_fake(
    spec: str, backend: str, tensors: list[Tensor], sizes: list[int]
) -> list[Tensor]:
    return Call.unpack(load_spec(spec), tensors, sizes).new_outputs().listed()


def _attention_backward(
    spec: str,
    backend: str,
    tensors: list[Tensor],
    sizes: list[int],
    cotangents: list[Tensor],
    wanted: list[int],
) -> list[Tensor]:
    gradients = _attention_backward_fake(spec, backend, tensors, sizes, cotangents, wanted)
    backward = dispatch.backward(spec, backend, len(tensors), len(cotangents), tuple(wanted))
    backward.run([*tensors, *cotangents, *gradients], sizes)
    return gradients


def _attention_backward_fake(
    spec: str,
    backend: str,
    tensors: list[Tensor],
    sizes: list[int],
    cotangents: list[Tensor],
    wanted: list[int],
) -> list[Tensor]:
    return Call.unpack(load_spec(spec), tensors, sizes).new_gradients(wanted)


def _attention_tangent(
    spec: str,
    backend: str,
    tensors: list[Tensor],
    sizes: list[int],
    results: list[Tensor],
    tangents: list[Tensor],
    places: list[int],
) -> list[Tensor]:
    found = _attention_tangent_fake(spec, backend, tensors, sizes, results)
    tangent = dispatch.tangent(spec, backend, len(tensors), tuple(places))
    tangent.run([*tensors, *tangents, *results, *found], sizes)
    return found


def _attention_tangent_fake(
    spec: str, backend: str, tensors: list[Tensor], sizes: list[int], results: list[Tensor], *_: Any
) -> list[Tensor]:
    """The tangents of the result, and of the logarithms of the row sums."""
    out, row_max = results[:2]
    return [torch.empty_like(out), row_max.new_empty(row_max.shape)]


def _tile_plan(
    spec: str,
    backend: str,
    tensors: list[Tensor],
    sizes: list[int],
    shape: list[int],
    device: torch.device,
) -> Tensor:
    block_mask = _tile_plan_fake(spec, backend, tensors, sizes, shape, device)
    dispatch.block_mask(spec, backend, len(tensors)).run([*tensors, block_mask], [*sizes, *shape])
    return block_mask


def _tile_plan_fake(
    spec: str,
    backend: str,
    tensors: list[Tensor],
    sizes: list[int],
    shape: list[int],
    device: torch.device,
) -> Tensor:
    return BlockMaskCall(
        load_block_mask_spec(spec), BlockMaskShape(*shape), device, tensors, sizes
    ).new_block_mask()


def aligned_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1, (shape[-1] + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT]
    for size in reversed(shape[1:-1]):
        strides.append(strides[-1] * size)
    return tuple(reversed(strides))


def _aligned_fake(x: Tensor) -> Tensor:
    return x.new_empty_strided(x.shape, aligned_strides(x.shape))


def _with_lists(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """AOTInductor passes None for an empty list. No argument of ours is optional."""
    return lambda *args: kernel(*[[] if x is None else x for x in args])


for _name, _real, _fake, _tracked in (
    ("attention", _attention, _attention_fake, partial(autograd.track, _attention)),
    ("attention_backward", _attention_backward, _attention_backward_fake, None),
    ("attention_tangent", _attention_tangent, _attention_tangent_fake, None),
    ("tile_plan", _tile_plan, _tile_plan_fake, _tile_plan),
    ("snapshot", Tensor.clone, lambda x: torch.empty_like(x), None),
    ("aligned", lambda x: _aligned_fake(x).copy_(x), _aligned_fake, None),
):
    _library.impl(_name, _with_lists(_real), "CompositeExplicitAutograd")
    torch.library.register_fake(f"compile_attn::{_name}", _fake, lib=_library)
    offer_direct_call(getattr(torch.ops.compile_attn, _name).default, _real, _tracked)

torch.library.register_autograd("compile_attn::snapshot", lambda ctx, g: g, lib=_library)
torch.library.register_autograd(
    "compile_attn::attention", autograd.differentiate, setup_context=autograd.save, lib=_library
)
torch.library.register_autograd("compile_attn::attention_backward", autograd.refuse, lib=_library)
precede_autograd(_library, "attention", _with_lists(_attention), transforms.attention)
precede_autograd(_library, "attention_backward", _with_lists(_attention_backward), None)
precede_autograd(_library, "snapshot", Tensor.clone, transforms.snapshot)
precede_transforms(_library, "attention", transforms.attention)
precede_transforms(_library, "snapshot", transforms.snapshot)
# Under vmap, `attention` builds another block mask for its larger batch.
_library.impl("tile_plan", _tile_plan_fake, "FuncTorchBatchedDecomposition")

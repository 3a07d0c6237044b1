"""The `torch.library` operators that stand in a graph for fused attention."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from compile_attn._integration import autograd
from compile_attn._ir.block_mask import BlockMaskShape
from compile_attn._ir.call import BlockMaskCall, Call
from compile_attn._ir.serial import load_block_mask_spec, load_spec
from compile_attn._torch.operators import offer_direct_call, precede_autograd
from compile_attn.lowerings import dispatch
from compile_attn.lowerings.tiled.whole import differentiable

_SITE = "str spec, str backend, Tensor[] tensors, SymInt[] sizes"
BACKEND_ARGUMENT = 1
_SCHEMAS = (
    f"attention({_SITE}) -> Tensor[]",
    f"attention_backward({_SITE}, Tensor[] cotangents, int[] wanted) -> Tensor[]",
    f"tile_plan({_SITE}, SymInt[] shape, Device device) -> Tensor",
    # A copy that backward can rely on. Inductor would remove a `clone`, or redo it too late.
    "snapshot(Tensor x) -> Tensor",
)

_library = torch.library.Library("compile_attn", "DEF")
for _schema in _SCHEMAS:
    # Inductor then passes views as they are, and lays out the rest as eager would.
    _library.define(_schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))


def _attention(spec: str, backend: str, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    outputs = _attention_fake(spec, backend, tensors, sizes)
    dispatch.forward(spec, backend, len(tensors)).run([*tensors, *outputs], sizes)
    return outputs


def _attention_with_tangents(
    spec: str, backend: str, tensors: list[Tensor], sizes: list[int]
) -> list[Tensor]:
    """`attention` for forward-mode AD. It runs tiled: only PyTorch's operators pass tangents on."""
    return _attention(spec, "tiled", tensors, sizes)


def _attention_composite(
    spec: str, backend: str, tensors: list[Tensor], sizes: list[int]
) -> list[Tensor]:
    return differentiable(Call.unpack(load_spec(spec), tensors, sizes)).listed()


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


def _with_lists(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """AOTInductor passes None for an empty list. No argument of ours is optional."""
    return lambda *args: kernel(*[[] if x is None else x for x in args])


for _name, _real, _fake, _tracked in (
    ("attention", _attention, _attention_fake, partial(autograd.track, _attention)),
    ("attention_backward", _attention_backward, _attention_backward_fake, None),
    ("tile_plan", _tile_plan, _tile_plan_fake, _tile_plan),
    ("snapshot", Tensor.clone, lambda x: torch.empty_like(x), None),
):
    _library.impl(_name, _with_lists(_real), "CompositeExplicitAutograd")
    torch.library.register_fake(f"compile_attn::{_name}", _fake, lib=_library)
    offer_direct_call(getattr(torch.ops.compile_attn, _name).default, _real, _tracked)

torch.library.register_autograd("compile_attn::snapshot", lambda ctx, g: g, lib=_library)
torch.library.register_autograd(
    "compile_attn::attention", autograd.differentiate, setup_context=autograd.save, lib=_library
)
torch.library.register_autograd("compile_attn::attention_backward", autograd.refuse, lib=_library)
precede_autograd(
    _library, "attention", _with_lists(_attention), _attention_with_tangents, _attention_composite
)
precede_autograd(_library, "attention_backward", _with_lists(_attention_backward), None, None)
precede_autograd(_library, "snapshot", Tensor.clone, Tensor.clone, Tensor.clone)
# Under vmap the composite runs, which reads no block mask.
_library.impl("tile_plan", _tile_plan_fake, "FuncTorchBatchedDecomposition")

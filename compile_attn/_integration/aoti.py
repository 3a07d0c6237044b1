"""Puts attention into an AOTInductor package, which then runs without this library.

On an NVIDIA GPU a site becomes C++ that holds the portable kernels. Any other is decomposed into
PyTorch's operators. That is settled while the graph is traced, by building the kernels.
"""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from compile_attn import lowerings
from compile_attn._integration.decomposition import decomposed
from compile_attn._ir.call import Call
from compile_attn._ir.serial import load_block_mask_spec, load_spec
from compile_attn._torch.aoti import (
    CppCall,
    Layout,
    decompose,
    described,
    lower_as_layout,
    lower_to_cpp,
)

_DEVICES = ("cpu", "cuda")  # On the others, a package calls our operators.


def register() -> None:
    """After the lowerings for `torch.compile`."""
    ops = torch.ops.compile_attn
    decompose(ops.attention.default, _attention)
    decompose(ops.tile_plan.default, _block_mask)
    lower_to_cpp(ops.attention.default, _forward_in_cpp)
    lower_to_cpp(ops.tile_plan.default, _block_mask_in_cpp)
    lower_as_layout(ops.pin_strides.default)


def _attention(spec: str, backend: str, tensors: list[Tensor], sizes: list[int]) -> Any:
    call = Call.unpack(load_spec(spec), tensors, sizes)
    if call.q.device.type not in _DEVICES:
        return NotImplemented
    has_block_mask = call.block_mask is None or call.block_mask.ndim == 1
    outputs = call.new_outputs().listed()
    if has_block_mask and described(_forward_in_cpp, outputs, spec, backend, tensors, sizes):
        return NotImplemented
    return decomposed(call).listed()


def _block_mask(device: torch.device, **arguments: Any) -> Any:
    """Decompose `tile_plan` to a scalar if it has no kernel. Its sites then do without it."""
    result = torch.empty((), dtype=torch.int32, device=device)
    if device.type not in _DEVICES or described(_block_mask_in_cpp, [result], **arguments):
        return NotImplemented
    return result


def _forward_in_cpp(
    results: list[Layout], spec: str, backend: str, tensors: list[Layout], sizes: list[Any]
) -> CppCall | None:
    return _in_cpp("forward", load_spec(spec), backend, tensors, results, sizes)


def _block_mask_in_cpp(
    results: list[Layout],
    spec: str,
    backend: str,
    tensors: list[Layout],
    sizes: list[Any],
    shape: list[Any],
    device: torch.device | None = None,
) -> CppCall | None:
    return _in_cpp(
        "block_mask", load_block_mask_spec(spec), backend, tensors, results, [*sizes, *shape]
    )


def _in_cpp(
    step: str,
    spec: Any,
    backend: str,
    tensors: list[Layout],
    results: list[Layout],
    sizes: list[Any],
) -> CppCall | None:
    device = results[0].device
    wants_triton = lowerings.preferred(backend, device).name == "triton"
    if not (wants_triton and lowerings.is_installed("triton")):
        return None
    from compile_attn.lowerings.triton import cpp

    try:
        return CppCall(*getattr(cpp, step)(spec, tensors, results, sizes))
    except lowerings.BuildError as error:
        if device.type == "cuda":
            warnings.warn(f"compile_attn packages a site as plain PyTorch: {error}", stacklevel=2)
        return None

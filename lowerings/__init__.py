"""From a Spec to a kernel. Nothing here knows of graphs.

A lowering is a module with the functions of `Lowering`. The first that can run a call, runs it.
"""

from __future__ import annotations

import importlib
import importlib.util
import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor

from compile_attn._ir.call import BlockMaskCall, Call, Cotangents, InputGradients, Outputs
from compile_attn.lowerings.program import Variant

BACKENDS = ("auto", "triton", "tiled", "npu")

_unbuildable: set[Hashable] = set()


class BuildError(Exception):
    """A lowering had no objection to a call, but its compiler failed."""


class Choice(NamedTuple):
    name: str
    unsupported_reason: str | None = None  # Why the device's own kernels do not run the call.


class Lowering(Protocol):
    """The functions that compute write into tensors that they are given.

    One that returns a `Variant` has that run in its place, for all later calls of the same kind.
    """

    def unsupported_reason(self, call: Call | BlockMaskCall) -> str | None: ...

    def block_mask(self, call: BlockMaskCall, block_mask: Tensor) -> Variant | None: ...

    def forward(self, call: Call, outputs: Outputs) -> Variant | None: ...

    def backward(
        self, call: Call, cotangents: Cotangents, gradients: InputGradients
    ) -> Variant | None: ...


def serves(backend: str, device: torch.device) -> bool:
    """Whether fusing is worth it. Where we have no kernel, `auto` keeps the vendor's own."""
    if wants_npu(backend, device) and has_torch_npu():
        vendor = importlib.import_module(f"{__name__}.npu.vendor")
        if not vendor.has_fused_attention(device):
            return False
    return backend == "tiled" or device.type in ("cpu", "cuda", "npu")


def wants_npu(backend: str, device: torch.device) -> bool:
    return backend == "npu" or (backend == "auto" and device.type == "npu")


def wants_tiled(backend: str, device: torch.device) -> bool:
    """For backward, and not only as a fallback."""
    return backend == "tiled" or (backend == "auto" and device.type == "cpu")


def wants_residual(backend: str, values: Tensor) -> bool:
    """Where backward follows. The tiled lowering needs none, and Ascend's operators take none."""
    is_useless = wants_tiled(backend, values.device) or wants_npu(backend, values.device)
    return values.element_size() < 4 and not is_useless


def require(backend: str) -> None:
    """Raise if there is no such back end, or if a package that it needs is missing."""
    if backend not in BACKENDS:
        choices = ", ".join(map(repr, BACKENDS))
        raise ValueError(f"compile_attn has no backend {backend!r}; the choices are {choices}")
    if backend == "triton" and not has_triton():
        raise ImportError("compile_attn's backend 'triton' needs Triton: pip install triton")
    if backend == "npu" and not has_torch_npu():
        raise ImportError(
            "compile_attn's backend 'npu' needs Ascend's CANN toolkit, and the release of "
            "torch_npu that matches your PyTorch: pip install torch_npu"
        )


@cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@cache
def has_torch_npu() -> bool:
    return importlib.util.find_spec("torch_npu") is not None


def run(
    backend: str, call: Call | BlockMaskCall, step: Callable[[Lowering], Variant | None]
) -> Variant | None:
    """Have the first lowering that can, do `step`."""
    try:
        return step(choose(backend, call))
    except BuildError as error:
        _unbuildable.add(call.spec)
        _warn_of_fallback(f"a kernel did not build: {error}")
        return step(_load("tiled"))


def choose(backend: str, call: Call | BlockMaskCall) -> Lowering:
    if (empty := _load("empty")).unsupported_reason(call) is None:
        return empty
    name, reason = choice(backend, call)
    if reason and backend in ("triton", "npu"):
        _warn_of_fallback(reason)
    return _load(name)


def choice(backend: str, call: Call | BlockMaskCall) -> Choice:
    device = call.device if isinstance(call, BlockMaskCall) else call.q.device
    if wants_npu(backend, device):
        is_installed = has_torch_npu()
        reason = (
            _load("npu").unsupported_reason(call) if is_installed else "torch_npu is not installed"
        )
        return Choice("tiled", reason) if reason else Choice("npu")
    wants_triton = backend == "triton" or (backend == "auto" and device.type == "cuda")
    if wants_triton and not (_unbuildable and call.spec in _unbuildable):
        reason = (
            _load("triton").unsupported_reason(call) if has_triton() else "Triton is not installed"
        )
        return Choice("tiled", reason) if reason else Choice("triton")
    if (
        backend == "auto"
        and device.type == "cpu"
        and _load("cpu_library").unsupported_reason(call) is None
    ):
        return Choice("cpu_library")
    return Choice("tiled")


def check_cache_lengths(checked: Tensor, tensors: Sequence[Tensor | None], *rest: object) -> bool:
    """Fills `checked` by Triton's kernel for that. False if there is none."""
    if not has_triton() or check_cache_lengths in _unbuildable:
        return False
    try:
        importlib.import_module(f"{__name__}.triton").check_cache_lengths(checked, tensors, *rest)
    except BuildError:
        _unbuildable.add(check_cache_lengths)
    return check_cache_lengths not in _unbuildable


def _warn_of_fallback(cause: str) -> None:
    warnings.warn(f"compile_attn falls back to plain PyTorch: {cause}", stacklevel=2)


@cache
def _load(name: str) -> Lowering:
    return cast(Lowering, importlib.import_module(f"{__name__}.{name}"))

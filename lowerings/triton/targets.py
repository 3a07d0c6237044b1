"""What a device can do, and how a kernel is started on it."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from tempfile import TemporaryDirectory
from typing import Any

import torch
import triton
import triton.language as tl
from torch.torch_version import TorchVersion

from compile_attn._torch.patching import replaced
from compile_attn.lowerings import BuildError
from compile_attn.lowerings.triton.assembler import check_descriptors


@dataclass(frozen=True)
class Target:
    vendor: str  # "nvidia", "amd" or "interpreter"
    capability: int = 0  # NVIDIA's, as 90 for sm_90.
    multiprocessors: int = 1

    @property
    def is_interpreter(self) -> bool:
        return self.vendor == "interpreter"

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90

    @property
    def has_tma(self) -> bool:
        # Triton 3.6 addresses a cluster's shared memory. On sm_120 that is a call into the driver,
        # which then reserves gigabytes.
        is_costly = self.capability >= 120 and TorchVersion(triton.__version__) < "3.7"
        return self.capability >= 90 and not is_costly

    @property
    def is_too_old(self) -> bool:
        return self.vendor == "nvidia" and self.capability < 80


@cache
def target_of(device: torch.device) -> Target:
    if device.type != "cuda" or triton.knobs.runtime.interpret:
        return Target("interpreter")
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:  # With no capability: gfx90a reports 9.0, as Hopper does.
        return Target("amd", multiprocessors=card.multi_processor_count)
    return Target("nvidia", 10 * card.major + card.minor, card.multi_processor_count)


def options_of(warps: int, stages: int = 1, **options: Any) -> dict[str, Any]:
    # A fused `product * scale - row_max` keeps the rounding error of a huge maximum, and then
    # overflows the exponential. The kernels ask for a fused multiply-add where it is safe.
    return options | {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": False}


def build(kernel: Any, device: torch.device, args: Sequence[Any], options: dict[str, Any]) -> Any:
    """Compiles a kernel for such arguments, and loads it. The interpreter needs neither."""
    if target_of(device).is_interpreter:
        return None

    def compile_and_load() -> Any:
        compiled = kernel.run(*args, grid=(1,), warmup=True, **options)
        compiled[(1, 1, 1)]
        return compiled

    try:
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            compiled = with_a_cache_that_works(compile_and_load)
    except Exception as error:  # Triton, ptxas and the C compiler each raise their own kind.
        raise BuildError(_first_cause(error)) from error
    check_descriptors(compiled.asm.get("ptx", ""))
    return compiled


def start(
    kernel: Any, device: torch.device, options: dict[str, Any], programs: int, *args: Any
) -> None:
    """Launch through Triton's own launcher. The grid has one axis: the others end at 65,535."""
    if target_of(device).is_interpreter:
        _interpret(kernel, programs, *args)
    else:
        with_a_cache_that_works(partial(kernel[(programs,)], *args, **options))


def _first_cause(error: BaseException) -> str:
    """The innermost error's message. Triton wraps one for each function that it passes."""
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error)[-200:]}"


def with_a_cache_that_works(build_and_run: Callable[[], Any]) -> Any:
    """Retry in a private cache if Triton's is read-only, or has an entry that was cut short."""
    try:
        return build_and_run()
    except (OSError, json.JSONDecodeError):
        with triton.knobs.cache.scope():
            triton.knobs.cache.dir = _private_cache().name
            return build_and_run()


@cache
def _private_cache() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="compile_attn-")


_interpreter_lock = threading.Lock()


def _interpret(kernel: Any, programs: int, *args: Any) -> None:
    """Run on the CPU without TRITON_INTERPRET, which would have to be set before any import."""
    import numpy
    import triton.experimental.gluon.language  # Imported under the patches, it would keep them.
    from triton.runtime import interpreter

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        return _interpreted(function.fn).rewrite()(*args, **kwargs)

    def splat(block: Any, x: Any) -> Any:  # It would give a comparison the type of its operands.
        x = interpreter.TensorHandle(x.data, tl.int1) if x.data.dtype == bool else x
        return type(builder).create_splat(builder, block, x)

    builder = interpreter.interpreter_builder
    with (
        _interpreter_lock,
        replaced(triton.JITFunction, "__call__", call),
        replaced(builder, "create_splat", splat),
    ):
        library = interpreter._patch_lang(tl.standard.zeros.fn)  # It is written against tl.core.
        try:
            with numpy.errstate(all="ignore"):
                _interpreted(kernel.fn)[(programs,)](*args)
        finally:
            library.restore()


@cache
def _interpreted(function: Any) -> Any:
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(function)

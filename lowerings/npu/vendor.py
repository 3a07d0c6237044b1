"""The way to the vendor's operators, and what its card and its release of CANN can do."""

from __future__ import annotations

import importlib
import re
from functools import cache
from typing import Any

import torch

WITH_EMPTY_ROWS = 2  # A value of `inner_precise`.
# The first SoC version of each family. The 910A and the 310P come before all of these.
_ASCEND_910B, _ASCEND_310B, _ASCEND_910_93, _ASCEND_950 = 220, 240, 250, 260


@cache
def operators() -> Any:
    importlib.import_module("torch_npu")
    return torch.ops.npu


@cache
def sparse_package() -> Any:
    """The package that has shared-KV sparse attention, or None. Newer CANN releases bring it.

    Its parent's names go through the dispatcher, whose schema refuses the None that backward's
    metadata is before the Ascend 950.
    """
    try:
        package = importlib.import_module("cann_ops_transformer.ops")
    except ImportError:
        return None
    names = (f"sparse_flash_mla{x}" for x in ("", "_metadata", "_grad", "_grad_metadata"))
    return package if all(callable(getattr(package, x, None)) for x in names) else None


def runs_on(device: torch.device) -> bool:
    """Whether the operators run there: on Ascend, or a CPU with a kernel registered for them."""
    if device.type == "npu":
        return True
    operator = operators().npu_fusion_attention_v2.default
    return device.type == "cpu" and operator.has_kernel_for_dispatch_key("CPU")


def soc_version(device: torch.device) -> int:
    """The vendor's number for the chip. A kernel on another device counts as a 910B."""
    return _utilities().get_soc_version() if device.type == "npu" else _ASCEND_910B


def has_fused_attention(device: torch.device) -> bool:
    """Whether CANN builds the operators for this card: not for a 910A, a 310P or a 310B."""
    version = soc_version(device)
    return _ASCEND_910B <= version < _ASCEND_310B or version >= _ASCEND_910_93


def is_950_or_later(device: torch.device) -> bool:
    return soc_version(device) >= _ASCEND_950


@cache
def has_cann_8_5() -> bool:
    """Whether CANN is that release or a later one. One that does not tell its version is older."""
    found = re.match(r"(\d+)\.(\d+)", _utilities().get_cann_version())
    return found is not None and (int(found[1]), int(found[2])) >= (8, 5)


def is_capturing(device: torch.device) -> bool:
    """Whether a device graph is being recorded. Then nothing may wait for the device."""
    return device.type == "npu" and torch.get_device_module(device).is_current_stream_capturing()


def _utilities() -> Any:
    return importlib.import_module("torch_npu.npu.utils")

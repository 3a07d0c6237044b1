"""The way to the vendor's operators."""

from __future__ import annotations

import importlib
from functools import cache
from typing import Any

import torch

WITH_EMPTY_ROWS = 2  # A value of `inner_precise`.
_ASCEND_950 = 260  # Its number among the chips.


@cache
def operators() -> Any:
    importlib.import_module("torch_npu")
    return torch.ops.npu


@cache
def sparse_package() -> Any:
    """The package that has shared-KV sparse attention, or None. Newer CANN releases bring it."""
    try:
        package = importlib.import_module("cann_ops_transformer")
    except ImportError:
        return None
    return package if hasattr(package, "sparse_flash_mla_grad") else None


def runs_on(device: torch.device) -> bool:
    """On the vendor's cards, and wherever someone has registered a kernel for its operators."""
    if device.type == "npu":
        return True
    operator = operators().npu_fusion_attention_v2.default
    return device.type == "cpu" and operator.has_kernel_for_dispatch_key("CPU")


def is_950_or_later(device: torch.device) -> bool:
    if device.type != "npu":
        return False
    return importlib.import_module("torch_npu.npu.utils").get_soc_version() >= _ASCEND_950


def is_capturing(device: torch.device) -> bool:
    """Whether a device graph is being recorded. Then nothing may wait for the device."""
    return device.type == "npu" and torch.get_device_module(device).is_current_stream_capturing()

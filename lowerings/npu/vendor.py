"""The way to torch_npu's operators."""

from __future__ import annotations

import importlib
from functools import cache
from typing import Any

import torch


@cache
def operators() -> Any:
    importlib.import_module("torch_npu")
    return torch.ops.npu


def runs_on(device: torch.device) -> bool:
    """On the vendor's cards, and wherever someone has registered a kernel for its operators."""
    if device.type == "npu":
        return True
    operator = operators().npu_fusion_attention_v2.default
    return device.type == "cpu" and operator.has_kernel_for_dispatch_key("CPU")

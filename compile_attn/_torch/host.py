"""What each launch asks of PyTorch, in the ways that cost the host least."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

# Dynamo's hook, while it may compile the frames that are entered.
frame_hook = torch._C._dynamo.eval_frame.get_eval_frame_callback
is_profiling = torch.autograd._profiler_enabled
# Unlike `scaled_dot_product_attention`, it takes a mask beside `is_causal`, and returns the LSE.
cpu_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
cpu_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def current_gpu() -> Callable[[], int]:
    """A function for the index of the current GPU, once CUDA has started."""
    return torch._C._cuda_getDevice


@cache
def allocator_for(
    device: torch.device,
) -> Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]:
    """A function from a shape, strides and a type to a tensor. A GPU must be the current one."""
    if device.type == "cuda":
        return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    return lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=device
    )

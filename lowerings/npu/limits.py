"""Says why the vendor cannot take a request, though it supports the variant.

The limits are those of fusion attention, which is the last resort of every route.
"""

from __future__ import annotations

import math

import torch

from compile_attn.lowerings.npu import vendor
from compile_attn.lowerings.npu.arguments import biases, masks
from compile_attn.lowerings.npu.request import Request
from compile_attn.lowerings.npu.values import MOST_STORED

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_LARGEST_EXTENTS = {
    "batch entries": 2_000_000,
    "heads": 256,
    "queries": 1_000_000,
    "keys": 1_000_000,
}
_HEAD_DIMS = ("features in a key", "features in a value")


def unsupported_reason(request: Request) -> str | None:
    if reason := reason_in_shapes(request):
        return reason
    spec = request.call.spec
    if spec.isolates and not request.documents:
        return "Ascend keeps packed sequences apart only in its layout TND, which this call misses"
    may_vary = spec.wants_statistics and not torch.are_deterministic_algorithms_enabled()
    if spec.is_deterministic and may_vary:
        return "Ascend repeats its gradients only under torch.use_deterministic_algorithms"
    if _most_stored(request) > MOST_STORED and not request.documents:
        return f"Ascend would need the mask or bias stored, in more than {MOST_STORED:,} elements"
    return None


def reason_in_shapes(request: Request) -> str | None:
    """The limits that can be checked at compile time, since they read no tensor."""
    call = request.call
    for dtype in (call.q.dtype, call.v.dtype, call.compute_dtype):
        if dtype not in _DTYPES:
            return f"Ascend does not compute attention in {dtype}"
    sizes = (*request.extents, call.q.shape[3], call.v.shape[3])
    largest = _LARGEST_EXTENTS | dict.fromkeys(_HEAD_DIMS, largest_head_dim())
    for (name, most), size in zip(largest.items(), sizes, strict=True):
        if not 1 <= size <= most:
            return f"Ascend takes 1 to {most:,} {name}, and the call has {size:,}"
    if call.sink is not None and call.sink.numel() != call.sink.shape[1]:
        return "Ascend takes one sink for each head, and this one differs from row to row"
    return None


def largest_head_dim() -> int:
    return 768 if vendor.has_cann_8_5() else 512


def _most_stored(request: Request) -> int:
    """The elements of the mask or of the bias, whichever stores more."""
    shapes: list[tuple[int, ...]] = []
    if not (request.band.masks_nothing or masks.compressed_mode(request)):
        shapes.append(request.mask_shape)
    if request.variant.bias and not request.alibi:
        shapes.append(biases.stored_shape(request, request.variant.bias))
    return max(map(math.prod, shapes), default=0)

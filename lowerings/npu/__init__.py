"""The Ascend lowering: a `Call` goes in, and the vendor's fused operators write its results.

They run inside our operator, where our own fake kernel and autograd apply, and only for the calls
that they compute as the program means them. Read in this order:

    formulas/      reads the Spec as a variant that the vendor supports
    request        that variant with the call's tensors, and the `values` of its formulas
    graph_masks    masks that a graph builds for all its layers; `readings` are the host's
    limits         says why the vendor cannot take a request; `capture` does for device graphs
    routes         chooses the operator
    operators/     calls it, with `arguments/` in the vendor's forms, and returns `rows`
    lookups/       paged and top-k keys
    corrections/   what the vendor gets wrong or leaves out
    vendor         the chip, the release of CANN, and the way to the operators
"""

from __future__ import annotations

import math
from typing import Literal

import torch
from torch import Tensor

from compile_attn._ir.block_mask import PARTIAL_WORD
from compile_attn._ir.call import BlockMaskCall, Call, Cotangents, InputGradients, Outputs
from compile_attn._ir.spec import Spec
from compile_attn.lowerings.costs import Work
from compile_attn.lowerings.npu import capture, limits, readings, routes, vendor
from compile_attn.lowerings.npu.arguments import masks
from compile_attn.lowerings.npu.corrections import masked_rows
from compile_attn.lowerings.npu.formulas.variants import UnsupportedVariant, variant_of
from compile_attn.lowerings.npu.lookups import copies
from compile_attn.lowerings.npu.request import Request
from compile_attn.lowerings.npu.values import MOST_STORED


def serves(device: torch.device) -> bool:
    return vendor.has_fused_attention(device)


def unsupported_reason(call: Call | BlockMaskCall) -> str | None:
    """Why the vendor's operators cannot run the call. None if they can."""
    device = call.device if isinstance(call, BlockMaskCall) else call.q.device
    if not vendor.runs_on(device):
        return f"the tensors are on {device.type}, and not on an Ascend card"
    if not vendor.has_fused_attention(device):
        return "this Ascend card has no fused attention: that takes an Atlas A2 or a later one"
    if isinstance(call, BlockMaskCall):
        return None
    if call.spec.cache:
        return "the cache is latent or quantised, as it was compiled for another device"
    try:
        request = Request.of(call)
    except UnsupportedVariant as cause:
        return str(cause)
    in_graph = None if request.may_wait else capture.unsupported_reason(request)
    return in_graph or limits.unsupported_reason(request)


def work(call: Call) -> Work | None:
    """Only whether the vendor takes a call of these shapes, since its operators have no rates."""
    try:
        return None if limits.reason_in_shapes(Request.of(call)) else Work("npu")
    except UnsupportedVariant:
        return None


def is_capturable(call: Call) -> bool:
    """Whether a call belongs in a device graph. This looks only at the shapes of its tensors."""
    try:
        return capture.suits(Request.of(call))
    except UnsupportedVariant:  # The tiled lowering never waits for a card.
        return True


def shared_mask(call: Call) -> Literal["compressed", "stored"] | None:
    """Which of the `graph_masks` a call can use. This looks only at the shapes of its tensors."""
    if call.block_mask is None or call.spec.lookup or work(call) is None:
        return None
    request = Request.of(call)
    # What the host reads of a mask is shared through the block mask, so that has to stay.
    if request.variant.bias_may_be_mask or request.may_hold_documents:
        return None
    if masks.compressed_mode(request) and request.extents.queries > 1:  # One query's is stored.
        return "compressed"
    is_stored = not request.band.masks_nothing and math.prod(request.mask_shape) <= MOST_STORED
    return "stored" if is_stored else None


def seed_slot(spec: Spec) -> int | None:
    """Which captured tensor the vendor would take as the seed of its dropout."""
    try:
        dropout = variant_of(spec).dropout
    except UnsupportedVariant:
        return None
    return None if dropout is None else dropout.seed_slot


def block_mask(call: BlockMaskCall, block_mask: Tensor) -> None:
    """Mark every tile partial, which is safe for `tiled`. The vendor skips tiles by itself."""
    block_mask.fill_(PARTIAL_WORD)
    if not vendor.is_capturing(block_mask.device):
        readings.start(block_mask)


def forward(call: Call, outputs: Outputs) -> None:
    with torch.no_grad(), torch.autocast(call.q.device.type, enabled=False):
        request = Request.of(call)
        if call.spec.lookup and not request.may_wait:  # Every other route reads the places first.
            request = copies.in_order(request)
        masked_rows.forward(request, outputs, routes.forward)
        if outputs.residual is not None:  # The program was exported on another device.
            outputs.residual.zero_()


def backward(call: Call, cotangents: Cotangents, gradients: InputGradients) -> None:
    with torch.no_grad(), torch.autocast(call.q.device.type, enabled=False):
        masked_rows.backward(Request.of(call), cotangents, gradients, routes.backward)

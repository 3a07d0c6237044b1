"""PyTorch's own CPU kernel, for the calls that it computes exactly as the program means them.

It is faster than the tiled lowering, but only for inference: it keeps one log-sum-exp for each
row, which loses gradients on huge scores. It gives zeros for a row with no key.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from compile_attn._ir.call import BlockMaskCall, Call, Outputs
from compile_attn._ir.expr import Expr, positive_factor
from compile_attn._ir.masking import MASKED_ROW
from compile_attn._ir.spec import Spec
from compile_attn.lowerings.tiled import backward, block_mask
from compile_attn.lowerings.tiled.evaluate import Evaluator, Window
from compile_attn.lowerings.tiled.keys import StripKeys, joined
from compile_attn.lowerings.tiled.strips import Run, Strip, strips

__all__ = ["backward", "block_mask", "forward", "unsupported_reason"]


class _SupportedVariant(NamedTuple):
    """score = product * scale + mask"""

    scale: float
    mask: Expr | None


def unsupported_reason(call: Call | BlockMaskCall) -> str | None:
    if isinstance(call, BlockMaskCall) or _variant_of(call.spec) is None:
        return "the score is not a scaled product plus a mask, or more than the result is wanted"
    operands = (call.q, call.k, call.v)
    if len({(x.dtype, x.shape[3], x.stride(3)) for x in operands}) > 1 or call.q.stride(3) != 1:
        return "PyTorch would store all the scores for such operands"
    if not (call.spec.empty_rows_are_zero or (call.q.sum() + call.k.sum()).isfinite()):
        return "PyTorch's kernel can turn a row of NaN into zeros"
    return None if torch.backends.cuda.flash_sdp_enabled() else "PyTorch's kernel is turned off"


def forward(call: Call, outputs: Outputs) -> None:
    variant = _variant_of(call.spec)
    assert variant is not None
    whole = Window.whole(call)
    pieces: Iterable[Strip] = [Strip(whole, slice(None), (Run(whole.j, is_unmasked=False),))]
    if (
        variant.mask is not None and "i" in variant.mask.indices
    ):  # The mask must not be stored whole.
        pieces = strips(call, by_mask=True)
    for strip in pieces:
        mask = None
        if variant.mask is not None:
            mask = _mask_of(call, strip, variant.mask)
            if call.spec.masking.finite and (mask.amax(-1) <= MASKED_ROW).any():
                strip = strip.with_all_keys(call.keys)  # In a fully masked row, all keys count.
                mask = _mask_of(call, strip, variant.mask)
        rows, (k, v) = strip.window.rows, StripKeys(call, strip).as_stored()
        with torch.autocast("cpu", enabled=False):
            outputs.outs[0][rows] = F.scaled_dot_product_attention(
                call.q[rows], k[:, :, 0], v[:, :, 0], mask, scale=variant.scale, enable_gqa=True
            )


def _mask_of(call: Call, strip: Strip, mask: Expr) -> Tensor:
    parts = []
    for window in strip.stretches:
        part = torch.atleast_2d(Evaluator.on(call, window)(mask))
        parts.append(part.expand(*part.shape[:-1], window.j.stop - window.j.start))
    return joined(parts, -1)


@lru_cache(maxsize=1024)
def _variant_of(spec: Spec) -> _SupportedVariant | None:
    if spec.wants_statistics or spec.has_sink or spec.lookup or not spec.weight.equals(1):
        return None
    scaled, mask = spec.score, None
    if spec.empty_rows_are_zero and scaled.op == "add" and "product" not in scaled.args[1].ops:
        scaled, mask = scaled.args
    scale = positive_factor(scaled)
    product = scaled if scale is None else scaled.args[0]
    return _SupportedVariant(scale or 1.0, mask) if product.op == "product" else None

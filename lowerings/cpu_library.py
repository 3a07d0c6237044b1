"""PyTorch's own CPU kernel, for the calls that it computes exactly as the program means them.

It is faster than the tiled lowering, but only for inference: it keeps one log-sum-exp for each
row, which loses gradients on huge scores. It gives zeros for a row with no key.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F

from compile_attn._ir.call import Call, Outputs, PlanCall
from compile_attn._ir.expr import Expr, positive_factor
from compile_attn._ir.spec import Spec
from compile_attn.lowerings.tiled import backward, plan
from compile_attn.lowerings.tiled.evaluate import Evaluator, Window
from compile_attn.lowerings.tiled.strips import strips

__all__ = ["backward", "forward", "objection", "plan"]


class _Menu(NamedTuple):
    """score = product * scale + mask"""

    scale: float
    mask: Expr | None


def objection(call: Call | PlanCall) -> str | None:
    if isinstance(call, PlanCall) or _as_menu(call.spec) is None:
        return "the score is not a scaled product plus a mask, or more than the result is wanted"
    operands = (call.q, call.k, call.v)
    if len({(x.dtype, x.shape[3], x.stride(3)) for x in operands}) > 1 or call.q.stride(3) != 1:
        return "PyTorch would store all the scores for such operands"
    if not (call.spec.empty_rows_are_zero or (call.q.sum() + call.k.sum()).isfinite()):
        return "PyTorch's kernel can turn a row of NaN into zeros"
    return None if torch.backends.cuda.flash_sdp_enabled() else "PyTorch's kernel is turned off"


def forward(call: Call, outputs: Outputs) -> None:
    menu = _as_menu(call.spec)
    assert menu is not None
    whole = Window.whole(call)
    pieces = [(whole, slice(None))]
    if menu.mask is not None and "i" in menu.mask.indices:  # The mask must not be stored whole.
        pieces = [(strip.window, strip.key_heads) for strip in strips(call, by_mask=True)]
    for window, key_heads in pieces:
        if call.spec.masking.finite:  # Without the row maxima, a faint row would go unnoticed.
            window = window._replace(j=whole.j)
        evaluate = Evaluator.on(call, window)
        mask = None if menu.mask is None else torch.atleast_2d(evaluate(menu.mask))
        k, v = (x[window.b, key_heads, window.j] for x in (call.k, call.v))
        with torch.autocast("cpu", enabled=False):
            outputs.outs[0][window.rows] = F.scaled_dot_product_attention(
                call.q[window.rows], k, v, mask, scale=menu.scale, enable_gqa=True
            )


@lru_cache(maxsize=1024)
def _as_menu(spec: Spec) -> _Menu | None:
    if spec.wants_statistics or spec.has_sink or spec.lookup or not spec.weight.equals(1):
        return None
    scaled, mask = spec.score, None
    if spec.empty_rows_are_zero and scaled.op == "add" and "product" not in scaled.args[1].ops:
        scaled, mask = scaled.args
    scale = positive_factor(scaled)
    product = scaled if scale is None else scaled.args[0]
    return _Menu(scale or 1.0, mask) if product.op == "product" else None

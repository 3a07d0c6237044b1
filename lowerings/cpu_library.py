"""PyTorch's flash kernel for a CPU, run on the strips of keys that a mask leaves visible.

A `Call` goes in, its score is read as a scale and a mask, and the results come out.

It is faster than the tiled lowering, and less careful. It keeps one log-sum-exp for a row, gives
zeros for a row with no key, and takes `delta` from the result. On a CPU it is cheap to look at the
data, so each pass checks that none of this showed, and else has the tiled lowering do it again.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import lru_cache

import torch
from torch import Tensor

from compile_attn._ir.affine import Affine, as_affine
from compile_attn._ir.call import BlockMaskCall, Call, Cotangents, InputGradients, Outputs
from compile_attn._ir.masking import MASKED_ROW
from compile_attn._ir.spec import Spec
from compile_attn._torch.host import cpu_flash, cpu_flash_backward
from compile_attn.lowerings import tiled
from compile_attn.lowerings.costs import Work
from compile_attn.lowerings.tiled import block_mask
from compile_attn.lowerings.tiled.evaluate import Evaluator, Window
from compile_attn.lowerings.tiled.keys import StripKeys, joined
from compile_attn.lowerings.tiled.strips import Run, Strip, strips

__all__ = ["backward", "block_mask", "forward", "unsupported_reason", "work"]

_MOST_LSE = 64.0  # Its rounding error is that of every weight in the row.
_LEAST_SIGNAL = 1e4  # How many times its rounding noise a gradient must be.


def unsupported_reason(call: Call | BlockMaskCall) -> str | None:
    if isinstance(call, BlockMaskCall) or _score_of(call.spec) is None:
        return "the score is not a scaled product plus a mask, or more than the result is wanted"
    operands = (call.q, call.k, call.v)
    if len({(x.dtype, x.shape[3], x.stride(3)) for x in operands}) > 1 or call.q.stride(3) != 1:
        return "the operands differ in type or head_dim, or their features are not contiguous"
    if call.spec.keeps_residual or (call.spec.wants_statistics and call.v.element_size() < 4):
        return "in 16 bits its gradients are noisier than eager's"
    return None if torch.backends.cuda.flash_sdp_enabled() else "PyTorch's kernel is turned off"


def work(call: Call) -> Work | None:
    if unsupported_reason(call):
        return None
    return tiled.work(call, by_mask=True)._replace(kernel="cpu_library")


def forward(call: Call, outputs: Outputs) -> None:
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        is_exact = all(_forward_strip(call, strip, outputs) for strip in _strips(call))
    if not is_exact:
        tiled.forward(call, outputs)


def backward(call: Call, cotangents: Cotangents, gradients: InputGradients) -> None:
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        is_exact = _backward(call, cotangents, gradients)
    if not is_exact:
        tiled.backward(call, cotangents, gradients)


def _forward_strip(call: Call, strip: Strip, outputs: Outputs) -> bool:
    """Write a strip's results, and return whether they are the program's."""
    spec, score, mask = call.spec, _score(call), _mask_of(call, strip)
    # SDPA's own spelling, in inference, needs no check: the kernel defines what it means.
    is_sdpa = spec.empty_rows_are_zero and not (score.fills or spec.wants_statistics)
    may_differ = spec.masking.finite or spec.wants_statistics or not spec.empty_rows_are_zero
    if mask is not None and may_differ and (mask.amax(-1) <= MASKED_ROW).any():
        if not is_sdpa:
            return False
        strip = strip.with_all_keys(call.keys)  # In a fully masked row, all keys count.
        mask = _mask_of(call, strip)
    q, (k, v) = call.q[strip.window.rows], _stored(StripKeys(call, strip))
    if not is_sdpa and not (q.sum() + k.sum() + (v.sum() if spec.isolates else 0)).isfinite():
        return False  # The kernel can turn a row of NaN into zeros.
    out, lse = cpu_flash(q, k, v, attn_mask=mask, scale=score.scale)
    for result in outputs.outs:
        result[strip.window.rows] = out
    outputs.row_max[strip.window.rows], outputs.row_sum[strip.window.rows] = lse, 1
    return not (score.fills or spec.wants_statistics) or _is_moderate(lse)


def _backward(call: Call, cotangents: Cotangents, gradients: InputGradients) -> bool:
    """Returns whether the gradients are exact enough."""
    result, scale, d_out = call.result, _score(call).scale, cotangents.d_out
    lse = cotangents.row_max + cotangents.log2_sum * math.log(2)
    if not (result and result.has_all_keys and result.d_log_sum is None and _is_moderate(lse)):
        return False
    pairs = zip(gradients[:3], (call.q, call.k, call.v), strict=True)
    d_q, d_k, d_v = (torch.zeros_like(like) if x is None else x.zero_() for x, like in pairs)
    for strip in _strips(call):
        rows, keys = strip.window.rows, StripKeys(call, strip)
        given = (d_out[rows], call.q[rows], *_stored(keys), result.out[rows], lse[rows])
        d_q[rows], own_k, own_v = cpu_flash_backward(
            *given, 0.0, False, attn_mask=_mask_of(call, strip), scale=scale
        )
        keys.add([d_k], own_k[:, :, None])
        keys.add([d_v], own_v[:, :, None])
    # The error of `delta`, times the other operand. It dominates where a softmax is saturated.
    noise = torch.finfo(d_out.dtype).eps * scale * d_out.norm() * _rms(call.v)
    noise *= math.sqrt(call.q.shape[3]) * _LEAST_SIGNAL
    return bool(d_q.norm() >= noise * _rms(call.k) and d_k.norm() >= noise * _rms(call.q))


@lru_cache(maxsize=1024)
def _score_of(spec: Spec) -> Affine | None:
    """The score as the kernel takes it. None if it has no such form, or the Spec asks for more."""
    is_more = spec.has_sink or spec.lookup or spec.returned_weights or not spec.weight.equals(1)
    wants_more = spec.wants_statistics and (spec.wants_true_maxima or spec.grad_reads)
    if is_more or wants_more or spec.cache:
        return None
    score = as_affine(spec.score)
    return score if score and score.rounds_alike else None


def _score(call: Call) -> Affine:
    score = _score_of(call.spec)
    assert score is not None
    return score


def _strips(call: Call) -> Iterable[Strip]:
    """The call's strips. There is only one if nothing can be skipped and the mask is small."""
    mask, whole = _score(call).mask, Window.whole(call)
    if not mask.equals(0) and (call.spec.block_mask or "i" in mask.indices):
        return strips(call, by_mask=True)
    return [Strip(whole, slice(None), (Run(whole.j, is_unmasked=False),))]


def _stored(keys: StripKeys) -> tuple[Tensor, Tensor]:
    k, v = keys.as_stored()
    return k[:, :, 0], v[:, :, 0]


def _mask_of(call: Call, strip: Strip) -> Tensor | None:
    if (mask := _score(call).mask).equals(0):
        return None
    parts = []
    for window in strip.stretches:
        part = Evaluator.on(call, window)(mask)
        parts.append(part.expand(*(part.shape[:3] or (1, 1, 1)), window.j.stop - window.j.start))
    return joined(parts, -1).to(call.compute_dtype).contiguous()


def _is_moderate(lse: Tensor) -> bool:
    return bool(lse.abs().amax() <= _MOST_LSE)


def _rms(x: Tensor) -> Tensor:
    return x.norm() / math.sqrt(x.numel())

"""A site as PyTorch's own operators, with no decision on the host about its sizes or its values.

On a CPU, a score of the form `scale * product + bias` goes to PyTorch's flash kernel. All else is
computed on the whole matrix of scores. Inductor drops the results that nobody reads.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from compile_attn._ir.affine import Affine, as_affine
from compile_attn._ir.call import Call, Outputs
from compile_attn._ir.expr import FALSE, TRUE, index, substitute
from compile_attn._ir.masking import MASKED_ROW, OVERWHELMING
from compile_attn._torch.host import cpu_flash
from compile_attn._torch.operators import assert_async
from compile_attn.lowerings.tiled.evaluate import Evaluator, Window
from compile_attn.lowerings.tiled.whole import differentiable

_i, _j = index("i"), index("j")
# The spellings of a causal mask, with their values for a key that comes after its query.
_IN_FUTURE = {_i < _j: TRUE, _i + 1 <= _j: TRUE, _j <= _i: FALSE, _j < _i + 1: FALSE}

# Inductor compiles a branch for the strides that were traced, and may then pass it others.
_library = torch.library.Library("compile_attn", "FRAGMENT")
_library.define("pin_strides(Tensor x) -> Tensor")
_library.impl("pin_strides", Tensor.clone, "CompositeExplicitAutograd")
torch.library.register_fake(
    "compile_attn::pin_strides", lambda x: x.new_empty_strided(x.shape, x.stride()), lib=_library
)


def decomposed(call: Call) -> Outputs:
    outputs, score = differentiable(call), as_affine(call.spec.score)
    if score is None or not _suits_flash(call):
        return outputs
    out, is_exact = _flash(call, score)
    out = _unless_redone(call, out, is_exact)
    return outputs._replace(
        outs=tuple(torch.ops.aten.copy(torch.empty_like(x), out) for x in outputs.outs)
    )


def _suits_flash(call: Call) -> bool:
    spec, (q, k, v) = call.spec, (call.q, call.k, call.v)
    if spec.has_sink or spec.lookup or spec.cache or spec.isolates or not spec.weight.equals(1):
        return False
    is_alike = q.dtype == k.dtype == v.dtype and statically_known_true(q.shape[3] == v.shape[3])
    is_as_precise = call.compute_dtype == torch.promote_types(q.dtype, torch.float32)
    return q.device.type == "cpu" and is_alike and is_as_precise


def _flash(call: Call, score: Affine) -> tuple[Tensor, Tensor]:
    """The result, and whether it is the program's.

    It is not where a fill should have discarded a NaN, nor in a fully masked row whose result
    depends on the value of the fill, or on the rounding of the sum.
    """
    evaluate, mask = Evaluator.on(call, Window.whole(call)), score.mask
    is_causal = substitute(mask, _IN_FUTURE).equals(-math.inf)
    if is_causal:
        mask = substitute(mask, {x: ~value for x, value in _IN_FUTURE.items()})
    pairs = call.q.new_full((), call.q.shape[2] * call.keys, dtype=torch.int64)
    assert_async(pairs > 0, "compile_attn: PyTorch's flash kernel needs a query and a key")
    added = None
    if not mask.equals(0):
        added = _with_four_axes(evaluate(mask), call)
        added = added.expand(*added.shape[:3], call.keys).contiguous()
    operands = (
        x if statically_known_true(x.stride(3) == 1) else x.contiguous()
        for x in (call.q, call.k, call.v)
    )
    out, log_sum = cpu_flash(*operands, 0.0, is_causal, attn_mask=added, scale=score.scale)
    max_bias = _with_four_axes(evaluate(score.bias), call).amax(-1)
    if not call.spec.empty_rows_are_zero:
        out = out.masked_fill((max_bias == -math.inf)[..., None], math.nan)
    is_ordinary = (log_sum > MASKED_ROW / 2) & (max_bias > MASKED_ROW) & (max_bias < math.inf)
    is_finite = (call.q.sum(dtype=max_bias.dtype) + call.k.sum(dtype=max_bias.dtype)).isfinite()
    return out, is_finite & (is_ordinary | (max_bias <= OVERWHELMING)).all()


def _with_four_axes(x: Tensor, call: Call) -> Tensor:
    return x[(None,) * (4 - x.ndim)].to(call.compute_dtype)


def _unless_redone(call: Call, out: Tensor, is_exact: Tensor) -> Tensor:
    """`out` if it is exact, and else the plain formula, as a branch in the package.

    A branch may use only what it is passed.
    """
    tensors = call.listed()
    varying = [x for x in call.sizes if isinstance(x, torch.SymInt)]

    def redo(_: Tensor, *passed: Any) -> tuple[Tensor]:
        rest = iter(passed[len(tensors) :])
        sizes = [next(rest) if isinstance(x, torch.SymInt) else x for x in call.sizes]
        return keep(differentiable(Call.unpack(call.spec, passed[: len(tensors)], sizes)).outs[0])

    def keep(out: Tensor, *_: Any) -> tuple[Tensor]:
        return (out.clone(memory_format=torch.contiguous_format),)

    pinned = map(torch.ops.compile_attn.pin_strides, (out, *tensors))
    return torch.ops.higher_order.cond(is_exact, keep, redo, (*pinned, *varying))[0]

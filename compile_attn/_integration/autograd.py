"""The gradient of the `attention` operator."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import reduce
from itertools import compress, count
from typing import Any, NamedTuple, NoReturn, cast

import torch
from torch import Tensor

from compile_attn import lowerings
from compile_attn._ir.call import Call, Cotangents, Outputs, Result, Unreduced
from compile_attn._ir.serial import dumps, load_spec
from compile_attn._ir.spec import Spec
from compile_attn._torch.operators import are_plain, direct_call, is_transformed
from compile_attn.lowerings.tiled.whole import differentiable

_Compute = Callable[[str, str, list[Tensor], list[int]], list[Tensor]]


class Saved(NamedTuple):
    """The outputs that a derivative reads."""

    out: Tensor
    row_max: Tensor
    row_sum: Tensor
    weights: Tensor | None
    residual: Tensor | None


def save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.spec, ctx.backend, tensors, ctx.sizes = inputs
    keep(ctx, load_spec(ctx.spec), tensors, output)


def keep(
    ctx: Any, spec: Spec, tensors: Sequence[Tensor], output: Sequence[Tensor]
) -> list[Tensor | None]:
    """Save for backward what `kept_by` gives, and return it."""
    outs, row_max, row_sum, weights, residual = Outputs.unlisted(spec, output)
    ctx.mark_non_differentiable(*(x for x in (row_max, residual) if x is not None))
    ctx.set_materialize_grads(False)
    inputs = (x.clone() if x.is_inference() else x for x in tensors)  # Eager may not save a mask.
    ctx.save_for_backward(*(kept := [outs[-1], row_max, row_sum, weights, residual, *inputs]))
    return kept


def kept_by(ctx: Any) -> tuple[Saved, Sequence[Tensor]]:
    """The outputs that were saved, and the operator's tensors."""
    kept, outputs = ctx.saved_tensors, len(Saved._fields)
    return Saved(*kept[:outputs]), kept[outputs:]


def differentiate(ctx: Any, d_outputs: list[Tensor]) -> tuple[Any, ...]:
    gradients = _gradients(ctx, d_outputs, ctx.needs_input_grad[2])
    # An empty list counts as a list of tensors, and wants a list of gradients.
    return None, None, gradients, None if ctx.sizes else []


def refuse(ctx: Any, d_outputs: list[Tensor]) -> NoReturn:
    """The gradient of `attention_backward`. Without one, PyTorch would take it to be zero."""
    raise NotImplementedError("compile_attn::attention_backward has no derivative of its own")


def track(
    compute: _Compute, spec: str, backend: str, tensors: list[Tensor], sizes: list[int]
) -> list[Tensor]:
    """Autograd for plain tensors, without the time that PyTorch takes to flatten the lists."""
    if not any(x.requires_grad for x in tensors):
        return compute(spec, backend, tensors, sizes)
    return list(_Attention.apply(compute, spec, backend, sizes, *tensors))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, compute: _Compute, spec: str, backend: str, sizes: list[int], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        inputs = (spec, backend, list(tensors), sizes)
        save(ctx, inputs, output := compute(*inputs))
        return tuple(output)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, None, *_gradients(ctx, d_outputs, ctx.needs_input_grad[4:])


def _gradients(
    ctx: Any, d_outputs: Sequence[Tensor], is_needed: Sequence[bool]
) -> list[Tensor | None]:
    saved, tensors = kept_by(ctx)
    call = Call.unpack(load_spec(ctx.spec), tensors, ctx.sizes)
    if not call.spec.wants_statistics:
        raise RuntimeError("this attention was fused under torch.no_grad(), and has no gradient")
    cotangents_given = [x for x in d_outputs if x is not None]
    if torch.is_grad_enabled() or is_transformed(cotangents_given) or call.spec.cache:
        return _through_plain_operators(call, d_outputs, is_needed)
    given, needed = Outputs.unlisted(call.spec, d_outputs), [*compress(count(), is_needed)]
    return [*map(fused_gradients(call, ctx.backend, saved, given, needed).get, range(len(tensors)))]


def fused_gradients(
    call: Call, backend: str, saved: Saved, given: Outputs, needed: Collection[int]
) -> dict[int, Tensor]:
    """The gradients at some places in the call. Rare terms of `delta` are left to PyTorch."""
    (out, row_max, row_sum, weights, residual), tensors = saved, call.listed()
    d_outs = [x for x in given.outs if x is not None]
    d_out = reduce(torch.add, d_outs) if d_outs else torch.zeros_like(out)
    unreduced, spec, read = Unreduced(d_out, row_max, row_sum, residual), call.spec, tensors
    d_log_sum = None if given.row_sum is None else given.row_sum * row_sum
    wants_d_sink = call.sink is not None and 3 in needed
    is_usual = d_log_sum is None and weights is None and not wants_d_sink
    cotangents: Cotangents | Unreduced = unreduced._replace(
        residual=out if residual is None else residual
    )
    if not (is_usual and lowerings.wants_residual(backend, out)):
        _, row_max, log2_sum, delta = unreduced.reduced(out)
        if d_log_sum is not None:
            delta = delta - d_log_sum
        if given.weights is not None and weights is not None:
            read = [*tensors, given.weights]
            delta = delta + (given.weights.to(row_sum.dtype) * weights).sum(-1)
        elif weights is not None:
            spec = replace(spec, returned_weights=None)
        cotangents = Cotangents(d_out, row_max, log2_sum, delta)

    wanted = [n for n in call.differentiable if n in needed]
    listed = cast(list[Tensor], [*cotangents, *Result(out, d_log_sum, has_all_keys=True).listed()])
    if weights is not None and not lowerings.preferred(backend, out.device).returns_weights:
        backend = "tiled"  # As in forward, whose dropout the vendor cannot replay.
    operator: Any = torch.ops.compile_attn.attention_backward.default
    if are_plain([*read, *listed]):
        operator = direct_call(operator)
    found = operator(dumps(spec), backend, read, [*call.sizes], listed, wanted)
    gradients = dict(zip(wanted, found, strict=True))
    if call.sink is not None and wants_d_sink:
        by_row = -share_of(call.sink, saved) * delta[..., None]
        gradients[3] = by_row.sum_to_size(call.sink.shape).to(call.sink.dtype)
    return gradients


def share_of(sink: Tensor, saved: Saved) -> Tensor:
    """The sink's probability in each row, as [batch, heads, queries, 1]."""
    is_empty = saved.row_sum == 0
    shift, divisor = saved.row_max.masked_fill(is_empty, 0), saved.row_sum.masked_fill(is_empty, 1)
    return (sink - shift[..., None]).exp() / divisor[..., None]


def _through_plain_operators(
    call: Call, d_outputs: Sequence[Tensor], is_needed: Sequence[bool]
) -> list[Tensor | None]:
    """The gradients by plain autograd: for those to be differentiated again, or transformed."""
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        tensors = [x.view_as(x) for x in call.listed()]  # One tensor may play several parts.
        outputs = differentiable(Call.unpack(call.spec, tensors, call.sizes)).listed()
    pairs = zip(outputs, d_outputs, strict=True)
    roots, seeds = zip(
        *((x, d) for x, d in pairs if d is not None and x.requires_grad), strict=True
    )
    leaves = list(compress(tensors, is_needed))
    found = iter(
        torch.autograd.grad(roots, leaves, seeds, create_graph=keeps_graph, allow_unused=True)
    )
    return [next(found) if needs else None for needs in is_needed]

"""The `torch.library` operators that stand in a graph for fused attention."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from compile_attn import _repeats, lowerings
from compile_attn._ir.call import Call, Cotangents, Outputs, PlanCall, Result
from compile_attn._ir.plan import PlanShape
from compile_attn._ir.serial import dumps, load_plan_spec, load_spec
from compile_attn._torch.operators import Operator, bypass_autograd_when_idle, offer_direct_call

_SITE = "str spec, str backend, Tensor[] tensors, SymInt[] sizes"
BACKEND_ARGUMENT = 1
_SCHEMAS = (
    f"attention({_SITE}) -> Tensor[]",
    f"attention_backward({_SITE}, Tensor[] cotangents, int[] wanted) -> Tensor[]",
    f"tile_plan({_SITE}, SymInt[] shape, Device device) -> Tensor",
    # A copy that backward can rely on. Inductor would remove a `clone`, or redo it too late.
    "snapshot(Tensor x) -> Tensor",
)

_Computed = tuple[list[Tensor], lowerings.Repeat | None]

_library = torch.library.Library("compile_attn", "DEF")
for _schema in _SCHEMAS:
    # Inductor then passes views as they are, and lays out the rest as eager would.
    _library.define(_schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))


def _attention(spec: str, backend: str, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    def compute() -> _Computed:
        call = Call.unpack(load_spec(spec), tensors, sizes)
        outputs = call.new_outputs()
        return outputs.listed(), lowerings.run(backend, call, lambda x: x.forward(call, outputs))

    return _repeats.run((spec, backend, *sizes), tensors, compute)


def _attention_fake(
    spec: str, backend: str, tensors: list[Tensor], sizes: list[int]
) -> list[Tensor]:
    return Call.unpack(load_spec(spec), tensors, sizes).new_outputs().listed()


def _attention_backward(
    spec: str,
    backend: str,
    tensors: list[Tensor],
    sizes: list[int],
    cotangents: list[Tensor],
    wanted: list[int],
) -> list[Tensor]:
    def compute() -> _Computed:
        call = Call.unpack(load_spec(spec), tensors, sizes)
        gradients = call.new_gradients(wanted)
        given = Cotangents(*cotangents[:4])
        if result := cotangents[4:]:
            call = replace(call, result=Result(*result))
        repeat = lowerings.run(backend, call, lambda x: x.backward(call, given, gradients))
        return gradients.listed(), repeat

    return _repeats.run((spec, backend, tuple(wanted), *sizes), tensors + cotangents, compute)


def _attention_backward_fake(
    spec: str,
    backend: str,
    tensors: list[Tensor],
    sizes: list[int],
    cotangents: list[Tensor],
    wanted: list[int],
) -> list[Tensor]:
    return Call.unpack(load_spec(spec), tensors, sizes).new_gradients(wanted).listed()


def _tile_plan(
    spec: str,
    backend: str,
    tensors: list[Tensor],
    sizes: list[int],
    shape: list[int],
    device: torch.device,
) -> Tensor:
    def compute() -> _Computed:
        call = PlanCall(load_plan_spec(spec), PlanShape(*shape), device, tensors, sizes)
        plan = call.new_plan()
        return [plan], lowerings.run(backend, call, lambda x: x.plan(call, plan))

    return _repeats.run((spec, backend, device, *shape, *sizes), tensors, compute)[0]


def _tile_plan_fake(
    spec: str,
    backend: str,
    tensors: list[Tensor],
    sizes: list[int],
    shape: list[int],
    device: torch.device,
) -> Tensor:
    return PlanCall(load_plan_spec(spec), PlanShape(*shape), device, tensors, sizes).new_plan()


def _save_for_backward(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.spec, ctx.backend, tensors, ctx.sizes = inputs
    ctx.mark_non_differentiable(output[-2])
    ctx.set_materialize_grads(False)
    weights = Outputs.unlisted(load_spec(ctx.spec), output).weights
    ctx.save_for_backward(weights, *output[-3:], *tensors)


def _differentiate(ctx: Any, d_outputs: list[Tensor]) -> tuple[Any, ...]:
    """Work that is linear in the length is left to Inductor, which fuses it with its neighbours."""
    weights, out, row_max, row_sum, *tensors = ctx.saved_tensors
    call = Call.unpack(load_spec(ctx.spec), tensors, ctx.sizes)
    if not call.spec.wants_statistics:
        raise RuntimeError("this attention was fused under torch.no_grad(), and has no gradient")
    given = Outputs.unlisted(call.spec, d_outputs)
    d_out = torch.zeros_like(out) if given.outs[0] is None else given.outs[0]
    delta = (d_out.to(row_sum.dtype) * out).sum(-1)
    result = [out]
    if given.row_sum is not None:
        result.append(given.row_sum * row_sum)
        delta = delta - result[1]
    if given.weights is None:
        spec, read = replace(call.spec, returned_weights=None), tensors
    else:
        spec, read = call.spec, [*tensors, given.weights]
        delta = delta + (given.weights.to(row_sum.dtype) * weights).sum(-1)
    empty = row_sum == 0
    row_max, row_sum = row_max.masked_fill(empty, 0), row_sum.masked_fill(empty, 1)

    wanted = [n for n in call.differentiable if ctx.needs_input_grad[2][n]]
    cotangents = list(Cotangents(d_out, row_max, row_sum.log2(), delta))
    backend = ctx.backend
    if lowerings.wants_npu(backend, out.device):
        cotangents += result
        if weights is not None:  # As in forward, whose dropout the vendor cannot replay.
            backend = "tiled"
    found = torch.ops.compile_attn.attention_backward(
        dumps(spec), backend, read, ctx.sizes, cotangents, wanted
    )
    gradients = dict(zip(wanted, found, strict=True))
    if call.sink is not None and ctx.needs_input_grad[2][3]:
        share = (call.sink - row_max[..., None]).exp() / row_sum[..., None]
        gradients[3] = (-share * delta[..., None]).sum_to_size(call.sink.shape).to(call.sink.dtype)
    # An empty list counts as a list of tensors, and wants a list of gradients.
    return None, None, [gradients.get(n) for n in range(len(tensors))], None if ctx.sizes else []


ALL: list[Operator] = []
for _name, _real, _fake in (
    ("attention", _attention, _attention_fake),
    ("attention_backward", _attention_backward, _attention_backward_fake),
    ("tile_plan", _tile_plan, _tile_plan_fake),
    ("snapshot", lambda x: x.clone(), lambda x: torch.empty_like(x)),
):
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"compile_attn::{_name}", _fake, lib=_library)
    ALL.append(getattr(torch.ops.compile_attn, _name).default)
    offer_direct_call(ALL[-1], _real)

torch.library.register_autograd("compile_attn::snapshot", lambda ctx, g: g, lib=_library)
torch.library.register_autograd(
    "compile_attn::attention", _differentiate, setup_context=_save_for_backward, lib=_library
)
bypass_autograd_when_idle(_library, "attention", _attention)

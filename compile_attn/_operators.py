"""The `torch.library` operators that stand in a graph for fused attention."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from compile_attn import _autograd, _repeats, lowerings
from compile_attn._ir.call import Call, Cotangents, PlanCall, Result
from compile_attn._ir.plan import PlanShape
from compile_attn._ir.serial import load_plan_spec, load_spec
from compile_attn._torch.operators import Operator, offer_direct_call, precede_autograd
from compile_attn.lowerings.tiled.whole import differentiable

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


def _attention_with_tangents(
    spec: str, backend: str, tensors: list[Tensor], sizes: list[int]
) -> list[Tensor]:
    """Only PyTorch's own operators pass them on."""
    return _attention(spec, "tiled", tensors, sizes)


def _attention_composite(
    spec: str, backend: str, tensors: list[Tensor], sizes: list[int]
) -> list[Tensor]:
    return differentiable(Call.unpack(load_spec(spec), tensors, sizes)).listed()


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
            call = replace(call, result=Result.unlisted(*result))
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


def _with_lists(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """AOTInductor passes None for an empty list. No argument of ours is optional."""
    return lambda *args: kernel(*[[] if x is None else x for x in args])


ALL: list[Operator] = []
for _name, _real, _fake, _tracked in (
    ("attention", _attention, _attention_fake, partial(_autograd.track, _attention)),
    ("attention_backward", _attention_backward, _attention_backward_fake, None),
    ("tile_plan", _tile_plan, _tile_plan_fake, _tile_plan),
    ("snapshot", Tensor.clone, lambda x: torch.empty_like(x), None),
):
    _library.impl(_name, _with_lists(_real), "CompositeExplicitAutograd")
    torch.library.register_fake(f"compile_attn::{_name}", _fake, lib=_library)
    ALL.append(getattr(torch.ops.compile_attn, _name).default)
    offer_direct_call(ALL[-1], _real, _tracked)

torch.library.register_autograd("compile_attn::snapshot", lambda ctx, g: g, lib=_library)
torch.library.register_autograd(
    "compile_attn::attention", _autograd.differentiate, setup_context=_autograd.save, lib=_library
)
torch.library.register_autograd("compile_attn::attention_backward", _autograd.refuse, lib=_library)
precede_autograd(
    _library, "attention", _with_lists(_attention), _attention_with_tangents, _attention_composite
)
precede_autograd(_library, "attention_backward", _with_lists(_attention_backward), None, None)
precede_autograd(_library, "snapshot", Tensor.clone, Tensor.clone, Tensor.clone)
# Under vmap the composite runs, which reads no plan.
_library.impl("tile_plan", _tile_plan_fake, "FuncTorchBatchedDecomposition")

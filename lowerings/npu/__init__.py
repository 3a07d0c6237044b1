"""Ascend's fused attention operators, for the calls that they compute as the program means them.

They are called from inside our operator, where our own fake kernel and autograd apply. A call
becomes a `Request`, `limits` says whether the vendor takes it, `routes` chooses the operator, and
`corrections` stand around that.
"""

from __future__ import annotations

import torch
from torch import Tensor

from compile_attn._ir.call import Call, Cotangents, InputGradients, Outputs, PlanCall
from compile_attn._ir.plan import PARTIAL
from compile_attn._ir.spec import Spec
from compile_attn.lowerings.npu import capture, limits, readings, routes, vendor
from compile_attn.lowerings.npu.corrections import faint_rows
from compile_attn.lowerings.npu.formulas.menu import OffMenu, menu_of
from compile_attn.lowerings.npu.lookups import copies
from compile_attn.lowerings.npu.request import Request

__all__ = ["backward", "forward", "is_capturable", "objection", "plan", "seed_slot"]


def objection(call: Call | PlanCall) -> str | None:
    device = call.device if isinstance(call, PlanCall) else call.q.device
    if not vendor.runs_on(device):
        return f"the tensors are on {device.type}, and not on an Ascend card"
    if not vendor.has_fused_attention(device):
        return "this Ascend card has no fused attention: that takes an Atlas A2 or a later one"
    if isinstance(call, PlanCall):
        return None
    try:
        request = Request.of(call)
    except OffMenu as cause:
        return str(cause)
    return (None if request.may_wait else capture.objection(request)) or limits.objection(request)


def is_capturable(call: Call) -> bool:
    """Whether a call belongs in a device graph. This looks only at the shapes of its tensors."""
    try:
        return capture.suits(Request.of(call))
    except OffMenu:  # The tiled lowering never waits for a card.
        return True


def seed_slot(spec: Spec) -> int | None:
    """Which captured tensor the vendor would take as the seed of its dropout."""
    try:
        dropout = menu_of(spec).dropout
    except OffMenu:
        return None
    return None if dropout is None else dropout.seed_slot


def plan(call: PlanCall, plan: Tensor) -> None:
    """The vendor skips tiles by itself. This plan promises nothing, should `tiled` read it."""
    plan.fill_(PARTIAL)
    if not vendor.is_capturing(plan.device):
        readings.start(plan)


def forward(call: Call, outputs: Outputs) -> None:
    with torch.no_grad(), torch.autocast(call.q.device.type, enabled=False):
        request = Request.of(call)
        if call.spec.lookup and not request.may_wait:  # Every other route reads the places first.
            request = copies.in_order(request)
        faint_rows.forward(request, outputs, routes.forward)
        if outputs.remainder is not None:  # The program was exported on another device.
            outputs.remainder.zero_()


def backward(call: Call, cotangents: Cotangents, gradients: InputGradients) -> None:
    with torch.no_grad(), torch.autocast(call.q.device.type, enabled=False):
        faint_rows.backward(Request.of(call), cotangents, gradients, routes.backward)

"""Portable Triton kernels: fixed templates, into which the formulas of a Spec are generated."""

from __future__ import annotations

import torch

from compile_attn._ir.call import Call, PlanCall
from compile_attn.lowerings.triton import stacked
from compile_attn.lowerings.triton.effort import MAX_EFFORT, effort_of
from compile_attn.lowerings.triton.passes import backward, forward, plan
from compile_attn.lowerings.triton.printer import MAX_SIZE
from compile_attn.lowerings.triton.targets import target_of

__all__ = ["backward", "forward", "objection", "plan"]


def objection(call: Call | PlanCall) -> str | None:
    """Why these kernels cannot run the call, if they cannot."""
    lengths: tuple[int, ...]
    if isinstance(call, PlanCall):
        device, lengths, tensors = call.device, call.shape[2:], call.captured
    else:
        device, lengths = call.q.device, (call.q.shape[2], call.keys)
        if call.spec.lookup:
            lengths += tuple(size for pool in call.pools for size in pool.k.shape)
        tensors = (call.q, call.v, *call.captured, *([] if call.sink is None else [call.sink]))
        if call.compute_dtype == torch.float64 or call.q.dtype == torch.float64:
            return "the Triton kernels do not compute in float64"
        if stacked.is_needed(call) and (cause := stacked.objection(call)):
            return cause
        if call.spec.learns_tables and call.must_repeat:
            return "the Triton kernels sum a table's gradient in no fixed order"
        if effort_of(call.spec) > MAX_EFFORT:
            return "the formulas are so long that Triton would take many minutes to compile them"
    if max(map(abs, (*lengths, *call.sizes))) > MAX_SIZE:
        return f"the Triton kernels take lengths up to {MAX_SIZE:,}"
    target = target_of(device)
    if target.is_too_old:
        return "the Triton kernels need compute capability 8.0"
    if target.is_interpreter and any(x.dtype == torch.bfloat16 for x in tensors):
        return "Triton's interpreter has no bfloat16"
    return None

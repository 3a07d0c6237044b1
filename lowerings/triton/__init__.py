"""The GPU lowering: fixed Triton kernels, into which the formulas of a Spec are generated.

A `Call` goes in, and a program of launches comes out. Read in this order:

    passes        which kernels each pass runs; `packed_gqa` launches those for decoding, `short`
                  those for keys that fit in one tile, and `bias_gradients` those of dense biases
    families      which of those a call's shapes lead to
    rows          what backward needs first: each row's statistics and delta
    packs         how the kernels for decoding divide a call
    tangents      the pass of forward-mode differentiation
    codegen       the Spec's formulas as Triton functions, by the `printer`, within an `effort`
    dequantise    those of a quantised cache
    kernels/      the portable kernels, sized by `tiles`
    hopper/       the warp-specialised ones
    launcher      the arguments that a pass's kernels share
    launches      builds each kernel for its `targets`, and starts it through the `driver`
    assembler     finds the builds that ptxas would get wrong
    costs, cpp    its work for the cost model, and a pass as C++ for AOTInductor
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from compile_attn._ir.call import (
    BlockMaskCall,
    Call,
    Cotangents,
    InputGradients,
    Outputs,
    Unreduced,
)
from compile_attn._ir.tangents import TangentCall
from compile_attn.lowerings import BuildError, dispatch, empty, tiled
from compile_attn.lowerings.costs import Work
from compile_attn.lowerings.program import Variant
from compile_attn.lowerings.triton import costs, packed_gqa, passes, tangents
from compile_attn.lowerings.triton.effort import MAX_EFFORT, effort_of
from compile_attn.lowerings.triton.families import runs_on_hopper
from compile_attn.lowerings.triton.kernels.cache_lengths import check_lengths
from compile_attn.lowerings.triton.launcher import strided
from compile_attn.lowerings.triton.launches import Launches
from compile_attn.lowerings.triton.printer import MAX_SIZE
from compile_attn.lowerings.triton.targets import options_of, start, target_of


def unsupported_reason(call: Call | BlockMaskCall) -> str | None:
    """Why these kernels cannot run the call, if they cannot."""
    lengths: tuple[int, ...]
    if isinstance(call, BlockMaskCall):
        device, lengths, tensors = call.device, call.shape[2:], call.captured
    else:
        device, lengths = call.q.device, (call.q.shape[2], call.keys)
        if call.spec.lookup:
            lengths += tuple(size for pool in call.pools for size in pool.k.shape)
        tensors = (call.q, call.v, *call.captured, *([] if call.sink is None else [call.sink]))
        if call.compute_dtype == torch.float64 or call.q.dtype == torch.float64:
            return "the Triton kernels do not compute in float64"
        if 0 in (call.q.shape[3], call.v.shape[3]):
            return "a head_dim is zero"
        if packed_gqa.is_needed(call) and (cause := packed_gqa.unsupported_reason(call)):
            return cause
        if call.spec.has_table_grads and call.must_repeat:
            return "the Triton kernels sum a table's gradient in no fixed order"
        if effort_of(call.spec) > MAX_EFFORT:
            return "the formulas are so long that Triton would take many minutes to compile them"
    if not all(-MAX_SIZE <= n <= MAX_SIZE for n in (*lengths, *call.sizes)):
        return f"the Triton kernels take lengths up to {MAX_SIZE:,}"
    target = target_of(device)
    if target.is_too_old:
        return "the Triton kernels need compute capability 8.0"
    if target.is_interpreter and any(x.dtype == torch.bfloat16 for x in tensors):
        return "Triton's interpreter has no bfloat16"
    return None


def rivals_sdpa(device: torch.device) -> bool:
    return target_of(device).is_hopper


def needs_alignment(call: Call) -> bool:
    return not unsupported_reason(call) and runs_on_hopper(call)


def work(call: Call) -> Work | None:
    return None if unsupported_reason(call) else costs.work(call)


def block_mask(call: BlockMaskCall, block_mask: Tensor) -> Variant:
    unpack = partial(dispatch.unpack_block_mask, call.spec)
    return _run(passes.block_mask, unpack, [*call.captured, block_mask], [*call.sizes, *call.shape])


def forward(call: Call, outputs: Outputs) -> Variant:
    inputs = call.listed()
    unpack = partial(dispatch.unpack_forward, call.spec, len(inputs))
    return _run(passes.forward, unpack, [*inputs, *outputs.listed()], call.sizes)


def backward(call: Call, cotangents: Cotangents | Unreduced, gradients: InputGradients) -> Variant:
    inputs = call.listed()
    given: list[Any] = [*cotangents, *(call.result.listed() if call.result else ())]
    wanted = call.places_of(gradients)
    unpack = partial(dispatch.unpack_backward, call.spec, len(inputs), len(given), wanted)
    return _run(passes.backward, unpack, [*inputs, *given, *gradients.listed()], call.sizes)


def tangent(call: Call, given: TangentCall) -> Variant | None:
    if packed_gqa.is_needed(call):  # Those kernels have no tangent.
        tiled.tangent(call, given)
        return None
    inputs = call.listed()
    unpack = partial(dispatch.unpack_tangent, call.spec, len(inputs), tuple(given.given))
    return _run(tangents.tangent, unpack, [*inputs, *given.listed()], call.sizes)


def _run(
    step: Callable[..., None],
    unpack: Callable[..., tuple[Any, ...]],
    tensors: Sequence[Tensor],
    sizes: Sequence[int],
) -> Variant:
    """Trace a pass for all calls of this kind, and run it for this one."""
    program = Launches(tensors, sizes)
    program.require(torch.are_deterministic_algorithms_enabled)
    call, *rest = unpack(program.tensors, program.sizes)
    # Asked again, so that the program refuses a later call which would get another answer.
    empty.unsupported_reason(call)
    unsupported_reason(call)
    step(program, call, *rest)
    return program.finish(tensors, sizes)


def check_cache_lengths(checked: Tensor, tensors: Sequence[Tensor | None], *rest: object) -> None:
    """Launch `check_lengths`, whose arguments these are."""
    args = (checked, *(None if x is None else strided(x) for x in tensors), *rest)
    options = options_of(warps=1, debug=True, sanitize_overflow=False)  # Else it asserts nothing.
    try:
        with torch.cuda.device(checked.get_device()):
            start(check_lengths, checked.device, options, len(checked), *args)
    except Exception as error:
        raise BuildError(str(error)) from error

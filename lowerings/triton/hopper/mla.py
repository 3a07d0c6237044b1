"""Says which calls the Hopper MLA kernels take, and launches them.

They serve MQA with K = V and a head_dim of 512, on keys that are looked up or latent.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from operator import or_

import torch
from torch import Tensor

from compile_attn._ir.call import Call, InputGradients, Outputs
from compile_attn.lowerings.symbolic import least
from compile_attn.lowerings.triton import packed_gqa, packs
from compile_attn.lowerings.triton.codegen import attention_formulas
from compile_attn.lowerings.triton.hopper.kernels import language
from compile_attn.lowerings.triton.hopper.kernels.mla_backward import hopper_mla_backward
from compile_attn.lowerings.triton.hopper.kernels.mla_forward import hopper_mla_forward
from compile_attn.lowerings.triton.hopper.kernels.mla_loading import HEAD_DIM, ROTARY, ROWS
from compile_attn.lowerings.triton.hopper.tiles import REGISTERS
from compile_attn.lowerings.triton.kernels.arguments import RowArguments, Strided
from compile_attn.lowerings.triton.launcher import Launcher, head_dims, strided
from compile_attn.lowerings.triton.launches import Count


def unsupported_reason(kernel: str, call: Call, operands: Sequence[Tensor]) -> str | None:
    """Why this kernel cannot run the call. None if it can."""
    spec, heads, pools = call.spec, call.q.shape[1], [x for pool in call.pools for x in pool]
    is_latent = spec.cache is not None and spec.cache.is_latent
    dims = (HEAD_DIM.value + ROTARY.value * is_latent, HEAD_DIM.value)
    if not (is_latent or (spec.lookup and spec.lookup.values_are_keys)) or head_dims(call) != dims:
        return "the keys are not the values, or have another head_dim"
    if any(x.dtype != call.q.dtype for x in pools):
        return "the cache is quantised"
    if spec.isolates:
        return "they would spread a NaN across masked pairs"
    if call.q.dtype not in (torch.float16, torch.bfloat16):
        return "the operands do not have 16 bits"
    if heads // call.k.shape[1] % ROWS.value or (
        spec.block_mask and "h" in spec.block_mask.indices
    ):
        return "the heads that share keys and a mask are no multiple of 64"
    if kernel == "hopper_mla_backward" and spec.grad_reads:
        return "a bias needs its gradient"
    if not all(map(_is_aligned, (call.q, *operands[3:], *pools))):
        return "a tensor is not aligned"
    return None


def mla_forward(launcher: Launcher, call: Call, sink: Strided | None, outputs: Outputs) -> None:
    count, results = math.prod(call.q.shape[:3]) // ROWS.value, packed_gqa.results_for(outputs)
    formulas = attention_formulas(call.spec, True, constant=language.constant)
    splits = packs.count_splits(launcher, call, count, is_ragged=False)
    records = packed_gqa.new_records(launcher, call, splits)
    operands = (strided(call.q), packed_gqa.pools_of(launcher, call), sink, results, records)
    work = (Count(count * splits), 1 if records is None else Count(splits))
    programs = least(count * splits, launcher.target.multiprocessors)
    args = (*operands, *work, launcher.arguments, formulas)
    launcher.program.launch(hopper_mla_forward, programs, args, maxnreg=REGISTERS)
    if records is not None:
        packed_gqa.merge(launcher, call, records, results, splits)
    if formulas.revisits:
        packed_gqa.recompute(launcher, call, sink, outputs)


def mla_backward(
    launcher: Launcher, call: Call, rows: RowArguments, gradients: InputGradients
) -> None:
    program = launcher.program
    formulas = attention_formulas(call.spec, True, constant=language.constant)
    d_q = program.empty_like(call.q) if gradients.q is None else gradients.q
    sums = [program.zeros(*pool.k.shape) for pool in call.pools]
    operands = (strided(call.q), packed_gqa.pools_of(launcher, call), strided(launcher.operands[3]))
    count = rows.delta.numel() // ROWS.value
    results = (strided(d_q), tuple(map(strided, sums)))
    args = (*operands, rows, *results, Count(count), launcher.arguments, formulas)
    programs = least(count, launcher.target.multiprocessors)
    program.launch(hopper_mla_backward, programs, args, warps=8, maxnreg=REGISTERS)
    for (gradient, _), total in zip(gradients.pools, sums, strict=True):
        if gradient is not None:
            program.call(_copy_in_order, gradient, total)


def _copy_in_order(gradient: Tensor, sums: Tensor) -> None:
    """Copy dK out of the permuted order in which the kernel's atomics leave it."""
    in_order = sums.unflatten(-1, (-1, 4, 2, 2)).transpose(-3, -2)
    gradient.unflatten(-1, (-1, 2, 4, 2)).copy_(in_order)


def _is_aligned(x: Tensor) -> bool:
    """Whether Triton can tell that rows are aligned. It knows only multiples of 16."""
    *outer, inner = x.stride()
    return inner == 1 and reduce(or_, outer, x.data_ptr()) % 16 == 0

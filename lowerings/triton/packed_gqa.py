"""Launches the packed GQA kernels, with split-KV where they would not fill the GPU.

They serve decoding, paged and top-k keys, latent and quantised caches, and a head_dim over 256.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from compile_attn._ir.call import Call, InputGradients, Outputs
from compile_attn._ir.spec import QUANTISED
from compile_attn.lowerings.symbolic import cdiv
from compile_attn.lowerings.triton import packs, tiles
from compile_attn.lowerings.triton.kernels.arguments import (
    Pools,
    Results,
    RowArguments,
    Strided,
)
from compile_attn.lowerings.triton.kernels.deltas import packed_gqa_deltas
from compile_attn.lowerings.triton.kernels.packed_gqa_backward import packed_gqa_backward
from compile_attn.lowerings.triton.kernels.packed_gqa_forward import (
    RECOMPUTE,
    SPLIT,
    SPLIT_AND_MERGE,
    WHOLE,
    packed_gqa_forward,
)
from compile_attn.lowerings.triton.kernels.split_kv import (
    MERGED_FEATURES,
    merge_splits,
    record_size,
)
from compile_attn.lowerings.triton.launcher import (
    Launcher,
    broadcast,
    head_dims,
    results_of,
    strided,
    with_first_that_fits,
)
from compile_attn.lowerings.triton.launches import Count
from compile_attn.lowerings.triton.tiles import Tiles

MAX_HEAD_DIM = 576


def is_needed(call: Call) -> bool:
    """Whether only these kernels take the call, for its lookup, its cache or its head_dim."""
    return bool(call.spec.lookup or call.spec.cache) or max(head_dims(call)) > tiles.MAX_HEAD_DIM


def is_faster(call: Call) -> bool:
    """Whether the call has so few queries that packing speeds up forward.

    Unpacked, each head would read its keys again, and few programs would run.
    """
    queries = call.q.shape[2]
    return queries <= 16 or (queries <= 64 and (call.must_repeat or call.keys >= 1024))


def unsupported_reason(call: Call) -> str | None:
    """Why these kernels cannot run a call that needs them. None if they can."""
    spec = call.spec
    if max(head_dims(call)) > MAX_HEAD_DIM:
        return f"the Triton kernels take a head_dim up to {MAX_HEAD_DIM}"
    kernel = "the Triton kernel for indexed keys or a large head_dim"
    if spec.cache and not spec.returned_weights:
        return None  # It has no backward pass.
    if spec.returned_weights or (spec.has_table_grads and spec.wants_statistics):
        return f"{kernel} gives neither the weights nor a table's gradient"
    if (
        spec.wants_statistics
        and call.q.element_size() > 2
        and max(head_dims(call)) > tiles.MAX_HEAD_DIM
    ):
        return f"{kernel} has no room for such gradients in float32"
    if spec.wants_statistics and call.must_repeat:
        return f"{kernel} sums their gradients in no fixed order"
    return None


def forward(launcher: Launcher, call: Call, sink: Strided | None, outputs: Outputs) -> None:
    results, formulas = results_for(outputs), launcher.formulas

    def attempt(size: Tiles) -> None:
        config, count = packs.configure(launcher, call, size)
        splits = packs.count_splits(launcher, call, count, packs.is_ragged(call))
        records, mode = new_records(launcher, call, splits), WHOLE
        if records is not None:
            merges = packs.merges_in_place(launcher, call, config, count, splits)
            mode = SPLIT_AND_MERGE if merges else SPLIT
        args = (strided(call.q), pools_of(launcher, call), sink, results, records)
        rest = (1 if mode is WHOLE else Count(splits), launcher.arguments, mode, formulas, config)
        launch = partial(launcher.program.launch, warps=size.warps, stages=size.stages)
        launch(packed_gqa_forward, count * splits, (*args, *rest))
        if records is not None and mode is SPLIT:
            merge(launcher, call, records, results, splits)
        if call.spec.isolates or (mode is SPLIT and formulas.revisits):
            recompute(launcher, call, sink, outputs)

    with_first_that_fits(packs.candidates("packed_gqa_forward", launcher, call), attempt)


def new_records(launcher: Launcher, call: Call, splits: int) -> Tensor | None:
    """Room for the partial results of split-KV. None with a single split."""
    if splits < 2:
        return None
    size = record_size(head_dims(call)[1], launcher.formulas)
    return launcher.program.empty(math.prod(call.q.shape[:3]) * splits * size)


def merge(launcher: Launcher, call: Call, records: Tensor, results: Results, splits: int) -> None:
    head_dim, (at_once, warps) = head_dims(call)[1], (8, 1) if splits <= 8 else (32, 4)
    programs = math.prod(call.q.shape[:3]) * cdiv(head_dim, MERGED_FEATURES.value)
    rest = (Count(splits), launcher.arguments, launcher.formulas, head_dim, at_once)
    launcher.program.launch(merge_splits, programs, (records, results, *rest), warps)


def recompute(launcher: Launcher, call: Call, sink: Strided | None, outputs: Outputs) -> None:
    """Redo the packs with a fully masked row or a NaN, after a kernel that ignores those."""
    operands = (strided(call.q), pools_of(launcher, call), sink, results_for(outputs), None)
    _run(packed_gqa_forward, launcher, call, (*operands, 1, launcher.arguments, RECOMPUTE))


def results_for(outputs: Outputs) -> Results:
    outs, residual, row_max, row_sum = results_of(outputs)
    return Results(outs, () if residual is None else (residual,), row_max, row_sum)


def deltas(launcher: Launcher, call: Call, rest: Sequence[Any]) -> None:
    operands = (strided(call.q), pools_of(launcher, call), strided(launcher.operands[3]))
    _run(packed_gqa_deltas, launcher, call, (*operands, *rest))


def backward(launcher: Launcher, call: Call, rows: RowArguments, gradients: InputGradients) -> None:
    program, pools = launcher.program, pools_of(launcher, call)
    d_q = program.empty_like(call.q) if gradients.q is None else gradients.q
    k_sums = v_sums = [program.zeros(*pool.k.shape) for pool in call.pools]
    if not launcher.formulas.values_are_keys:
        v_sums = [program.zeros(*pool.v.shape) for pool in call.pools]
    d_pools = Pools(tuple(map(strided, k_sums)), tuple(map(strided, v_sums)), pools.extents)
    formulas = launcher.formulas
    read_sums = {n: program.zeros(*call.captured[n].shape) for n in call.spec.grad_reads}
    d_reads = tuple(
        tuple(broadcast(read_sums[n]) for n in slots)
        for slots in (formulas.by_row, formulas.by_column, formulas.dense)
    )
    given = (strided(call.q), pools, strided(launcher.operands[3]), rows, strided(d_q), d_pools)
    _run(packed_gqa_backward, launcher, call, (*given, d_reads, launcher.arguments))
    for slot, d_read in gradients.reads.items():
        program.call(Tensor.copy_, d_read, read_sums[slot])
    for targets, *sums in zip(gradients.pools, k_sums, v_sums, strict=True):
        for gradient, total in zip(targets, sums, strict=True):
            if gradient is not None:
                program.call(Tensor.copy_, gradient, total)


def pools_of(launcher: Launcher, call: Call) -> Pools:
    def aligned(x: Tensor) -> Strided:
        """The pool, copied if needed: the kernel has one stride along head_dim for all pools."""
        x = launcher.program.contiguous(x) if call.further and x.stride(3) != 1 else x
        is_bytes = x.dtype in QUANTISED  # Triton knows float8 only on some GPUs.
        return strided(x.view(torch.uint8) if is_bytes else x)

    k, v = (tuple(map(aligned, side)) for side in zip(*call.pools, strict=True))
    return Pools(k, v, tuple((pool.k.shape[0], pool.k.shape[2]) for pool in call.pools))


def _run(kernel: Any, launcher: Launcher, call: Call, args: Sequence[Any]) -> None:
    def attempt(size: Tiles) -> None:
        config, count = packs.configure(launcher, call, size)
        given = (*args, launcher.formulas, config)
        launcher.program.launch(kernel, count, given, size.warps, stages=size.stages)

    with_first_that_fits(packs.candidates(kernel.__name__, launcher, call), attempt)

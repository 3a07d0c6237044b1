"""Launches the packed GQA kernels, with split-KV where they would not fill the GPU.

They serve decoding, paged and top-k keys, and a head_dim over 256.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import triton.language as tl
from torch import Tensor

from compile_attn._ir.call import Call, InputGradients, Outputs
from compile_attn.lowerings.symbolic import cdiv, least, most, next_power_of_2
from compile_attn.lowerings.triton import tiles
from compile_attn.lowerings.triton.kernels.arguments import (
    PackedGqaConfig,
    Pools,
    RowArguments,
    Strided,
)
from compile_attn.lowerings.triton.kernels.deltas import packed_gqa_deltas
from compile_attn.lowerings.triton.kernels.packed_gqa_backward import packed_gqa_backward
from compile_attn.lowerings.triton.kernels.packed_gqa_forward import (
    MERGED_FEATURES,
    RECOMPUTE,
    SPLIT,
    WHOLE,
    merge_splits,
    packed_gqa_forward,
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
_MOST_ROWS = 256  # No pack has more.


def is_needed(call: Call) -> bool:
    """Whether only these kernels take the call, for its lookup or its large head_dim."""
    return call.spec.lookup is not None or max(head_dims(call)) > tiles.MAX_HEAD_DIM


def is_faster(call: Call) -> bool:
    """Whether the call has so few queries that packing speeds up forward.

    Unpacked, each head would read its keys again, and few programs would run.
    """
    queries = call.q.shape[2]
    return queries <= 16 or (queries <= 64 and call.keys >= 1024)


def unsupported_reason(call: Call) -> str | None:
    """Why these kernels cannot run a call that needs them. None if they can."""
    spec = call.spec
    if max(head_dims(call)) > MAX_HEAD_DIM:
        return f"the Triton kernels take a head_dim up to {MAX_HEAD_DIM}"
    kernel = "the Triton kernel for indexed keys or a large head_dim"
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


def fills_the_gpu(launcher: Launcher, call: Call) -> bool:
    """Whether there are enough queries to occupy the SMs without split-KV."""
    return 2 * call.q.shape[0] * call.q.shape[2] >= launcher.target.multiprocessors


def forward(launcher: Launcher, call: Call, sink: Strided | None, outputs: Outputs) -> None:
    packs = _configure(launcher, call, _candidates("packed_gqa_forward", launcher, call)[0])[1]
    splits = tiles.count_splits(packs, call.keys, call.block_mask is not None, launcher.target)
    if splits == 1:
        _attend(launcher, call, sink, outputs, WHOLE)
    else:
        _attend_in_splits(launcher, call, sink, outputs, splits)
    if call.spec.isolates or (splits > 1 and launcher.formulas.revisits):
        recompute(launcher, call, sink, outputs)


def _attend_in_splits(
    launcher: Launcher, call: Call, sink: Strided | None, outputs: Outputs, splits: int
) -> None:
    """Split-KV: each split writes float32 partial results, which `merge_splits` combines."""
    program, (batch, heads, queries, _), head_dim = (
        launcher.program,
        call.q.shape,
        head_dims(call)[1],
    )
    rows = (batch * splits, heads, queries)
    residual = program.empty(*rows, head_dim) if call.spec.keeps_residual else None
    accs, row_max, row_sum = (
        program.empty(*rows, head_dim),
        program.empty(*rows),
        program.empty(*rows),
    )
    parts = Outputs((accs,), row_max, row_sum, residual=residual)
    _attend(launcher, call, sink, parts, SPLIT, splits)
    programs = batch * heads * queries * cdiv(head_dim, MERGED_FEATURES.value)
    padded = int(most(8, next_power_of_2(splits)))
    rest = (Count(splits), launcher.arguments, launcher.formulas, head_dim, padded)
    program.launch(
        merge_splits,
        programs,
        (tuple(parts.listed()), *results_of(outputs), *rest),
        max(1, padded // 16),
    )


def recompute(launcher: Launcher, call: Call, sink: Strided | None, outputs: Outputs) -> None:
    """Redo the packs with a fully masked row or a NaN, after a kernel that ignores those."""
    _attend(launcher, call, sink, outputs, RECOMPUTE)


def _attend(
    launcher: Launcher,
    call: Call,
    sink: Strided | None,
    outputs: Outputs,
    mode: tl.constexpr,
    splits: int = 1,
) -> None:
    given = (strided(call.q), pools_of(launcher, call), sink, *results_of(outputs))
    count = Count(splits) if mode is SPLIT else 1
    _run(packed_gqa_forward, launcher, call, (*given, count, launcher.arguments, mode), splits)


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
        is_odd = call.further and x.stride(3) != 1
        return strided(launcher.program.contiguous(x) if is_odd else x)

    k, v = (tuple(map(aligned, side)) for side in zip(*call.pools, strict=True))
    return Pools(k, v, tuple((pool.k.shape[0], pool.k.shape[2]) for pool in call.pools))


def _run(kernel: Any, launcher: Launcher, call: Call, args: Sequence[Any], splits: int = 1) -> None:
    def attempt(size: Tiles) -> None:
        config, packs = _configure(launcher, call, size)
        given = (*args, launcher.formulas, config)
        launcher.program.launch(kernel, packs * splits, given, size.warps, stages=size.stages)

    with_first_that_fits(_candidates(kernel.__name__, launcher, call), attempt)


def _most_in_pack(call: Call) -> tuple[int, int]:
    """The most heads and queries of a pack, as powers of two. All must see the same keys."""
    spec, (_, heads, queries, _) = call.spec, call.q.shape
    members = 1 if spec.block_mask and "h" in spec.block_mask.indices else heads // call.k.shape[1]
    queries = 1 if spec.lookup and spec.lookup.is_by_query else queries
    return _rows_for(members), _rows_for(queries)


def _rows_for(count: int) -> int:
    return int(least(next_power_of_2(count), _MOST_ROWS))


def _candidates(kernel: str, launcher: Launcher, call: Call) -> list[Tiles]:
    members, queries = _most_in_pack(call)
    work = tiles.Work(max(head_dims(call)), members * queries, launcher.is_float32, False)
    return tiles.packed_gqa_candidates(kernel, launcher.target, work, call.block_mask is not None)


def _configure(launcher: Launcher, call: Call, size: Tiles) -> tuple[PackedGqaConfig, int]:
    """The kernel's config, and the number of packs."""
    members, queries = _most_in_pack(call)
    members = min(members, size.rows)
    queries = min(queries, size.rows // members)
    batch, _, length, _ = call.q.shape
    parts = call.k.shape[1] * cdiv(launcher.arguments.group, members)
    fields = (size.rows, members, queries, size.columns, size.stages, *head_dims(call))
    piece = tiles.piece_of(max(head_dims(call)), call.spec.lookup is not None)
    return _config(*fields, piece, launcher.precision), batch * parts * cdiv(length, queries)


@cache
def _config(*fields: int | str) -> PackedGqaConfig:
    return PackedGqaConfig(*map(tl.constexpr, fields))

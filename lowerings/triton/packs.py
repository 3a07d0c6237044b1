"""How the packed GQA kernels divide a call: into packs of rows, tiles of keys, and splits."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, reduce
from operator import or_
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from compile_attn._ir.call import Call
from compile_attn._ir.expr import LOADS, Expr
from compile_attn._ir.spec import QUANTISED, Cache
from compile_attn.lowerings.symbolic import cdiv, least, next_power_of_2
from compile_attn.lowerings.triton import dequantise, tiles
from compile_attn.lowerings.triton.kernels.arguments import Features, Nested, PackedGqaConfig
from compile_attn.lowerings.triton.launcher import Launcher, head_dims
from compile_attn.lowerings.triton.tiles import Tiles

_MOST_ROWS = 256  # No pack has more.
_MOST_IN_INVARIANT_SPLIT = 16  # Queries. The records of more would take much memory.


def _most_in_pack(call: Call) -> tuple[int, int]:
    """The most heads and queries of a pack, as powers of two. All must see the same keys."""
    spec, (_, heads, queries, _) = call.spec, call.q.shape
    members = 1 if spec.block_mask and "h" in spec.block_mask.indices else heads // call.k.shape[1]
    queries = 1 if spec.lookup and spec.lookup.is_by_query else queries
    return _rows_for(members), _rows_for(queries)


def _rows_for(count: int) -> int:
    return int(least(next_power_of_2(count), _MOST_ROWS))


def candidates(kernel: str, launcher: Launcher, call: Call) -> list[Tiles]:
    members, queries = _most_in_pack(call)
    work = tiles.Work(max(head_dims(call)), members * queries, launcher.is_float32, False)
    cache, is_quantised = call.spec.cache, any(x.dtype in QUANTISED for x in (call.k, call.v))
    scales = cache.key.indices | cache.value.indices if cache and is_quantised else None
    return tiles.packed_gqa_candidates(kernel, launcher.target, work, scales)


def configure(launcher: Launcher, call: Call, size: Tiles) -> tuple[PackedGqaConfig, int]:
    """The kernel's config, and the number of packs."""
    spec, (members, queries) = call.spec, _most_in_pack(call)
    members = min(members, size.rows)
    queries = min(queries, size.rows // members)
    batch, _, length, _ = call.q.shape
    parts = call.k.shape[1] * cdiv(launcher.arguments.group, members)
    cache, (keys, values) = spec.cache or Cache(), zip(*call.pools, strict=True)
    sides = _features(call, keys, cache.key), _features(call, values, cache.value)
    scanned = 0
    if spec.block_mask and not (spec.takes_block_mask or spec.block_mask.is_band):
        scanned = tiles.count_scanned(size, queries if launcher.formulas.mask_by_query else 1)
    merged = tiles.merge_step(members * queries, head_dims(call)[1])
    shape = (size.rows, members, queries, size.columns, size.stages)
    capability = launcher.target.capability
    prefetches = capability > 0 and not spec.lookup
    fields = (*shape, *sides, scanned, prefetches, *merged, launcher.precision, capability)
    return _config(*fields), batch * parts * cdiv(length, queries)


def _features(call: Call, pools: Sequence[Tensor], formula: Expr) -> Features:
    head_dim, dtype = int(pools[0].shape[3]), pools[0].dtype
    piece = tiles.piece_of(max(head_dims(call)), call.spec.lookup is not None, dtype in QUANTISED)
    is_dense = call.spec.lookup is None and pools[0].stride(2) == head_dim
    if dtype not in QUANTISED:
        return Features(head_dim, piece, is_dense)
    is_paired = head_dim % 2 == 0 and all(map(_has_aligned_pairs, pools))
    decoded = getattr(tl, _name(dequantise.decoded_dtype(formula, call.dtype)))
    return Features(head_dim, piece, is_dense, _name(dtype), is_paired, decoded)


def _has_aligned_pairs(x: Tensor) -> bool:
    *outer, inner = x.stride()
    return inner == 1 and not reduce(or_, outer, x.data_ptr()) % 2


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@cache
def _config(*fields: Any) -> PackedGqaConfig:
    """One object for equal fields, by which Triton finds a kernel again."""
    return PackedGqaConfig(
        *((Nested if isinstance(x, Features) else tl.constexpr)(x) for x in fields)
    )


def count_splits(launcher: Launcher, call: Call, packs: int, is_ragged: bool) -> int:
    if call.must_repeat:  # Neither the batch nor the room in the cache has a say.
        return tiles.INVARIANT_SPLITS if call.q.shape[2] <= _MOST_IN_INVARIANT_SPLIT else 1
    return tiles.count_splits(packs, call.keys, is_ragged, launcher.target)


def merges_in_place(
    launcher: Launcher, call: Call, config: PackedGqaConfig, packs: int, splits: int
) -> bool:
    """Whether the kernel merges its own splits. In a large step, a second launch is faster."""
    turns = config.members.value * config.queries.value // config.merged_rows.value
    if splits > tiles.MOST_MERGE_STEPS // turns * config.merged_splits.value:
        return False
    most_programs = tiles.MERGING_PROGRAMS * launcher.target.multiprocessors
    return call.must_repeat or launcher.target.is_interpreter or packs * splits <= most_programs


def is_ragged(call: Call) -> bool:
    """Whether the mask may leave the packs different numbers of keys."""
    mask = call.spec.block_mask
    return mask is not None and bool(mask.masked.ops & LOADS or mask.indices & {"b", "h"})

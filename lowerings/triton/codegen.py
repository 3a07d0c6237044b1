"""Prints the formulas of a Spec as Triton functions, which the kernel templates call.

They play the part of FlexAttention's `score_mod` and `mask_mod`. Every function takes `at`, the
indices of a tile, and `call`, the run-time arguments. `FULL` says that the tile is full: it needs
neither masks nor bounds checks.
"""

from __future__ import annotations

import hashlib
import linecache
import logging
import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any, TypeVar

import torch

from compile_attn._ir import band as bands
from compile_attn._ir.band import Band
from compile_attn._ir.calculus import is_dense, period_of
from compile_attn._ir.expr import FALSE, LOADS, TRUE, Expr, const, node, positive_factor, walk
from compile_attn._ir.masking import TileSplit, split_by_tile
from compile_attn._ir.spec import BlockMaskSpec, Gradients, Spec
from compile_attn.lowerings.triton import dequantise
from compile_attn.lowerings.triton.kernels import functions
from compile_attn.lowerings.triton.printer import SATURATED, Printer

_log = logging.getLogger("compile_attn.kernels")
_LONGEST_PERIOD = 1024  # The short kernels start so many programs, however small the batch.


@dataclass(frozen=True, eq=False, repr=False)
class Formulas:
    """The generated functions and flags of one Spec. A kernel takes it as the constexpr `F`."""

    cache_key: str  # Triton keys its caches on this, and on the `repr`.
    has_block_mask: bool = False
    mask_by_batch: bool = False
    mask_by_head: bool = False
    is_masked: bool = False
    band: Any = None  # -> the least and the greatest j - i that is visible; see `band_of`
    has_lower_limit: bool = False
    has_upper_limit: bool = False
    is_band: bool = True  # Whether the band is the whole mask.
    classify: Any = None  # -> is the tile all masked, is it all unmasked
    fetch: Any = None  # -> what `score` reads from memory
    batch_period: int = 1  # Batch entries so far apart share the most loads,
    fetched_by_batch: tuple[bool, ...] = ()  # and whether each load still varies among those.
    score: Any = None  # Of a full tile, it is still to be multiplied by `gain`.
    weight: Any = None
    gradients: Any = None  # -> of the product, and of the reads by row, by column and dense
    d_returned: Any = None
    table_indices: Any = None  # -> for each of `dense`, where a table is read
    masked: Any = None  # -> where the score is masked, for a kernel that has no block mask
    mask_by_query: bool = False
    dequantise_key: Any = None
    dequantise_value: Any = None
    prefetch_scales: Any = None
    place: Any = None  # -> the page and the slot of a key
    looks_up: bool = False
    indirections: int = 0  # The longest chain of loads behind each key's place.
    values_are_keys: bool = False
    is_latent: bool = False
    gain: float = 1.0
    reads_dense: bool = False  # Even in full tiles.
    is_weighted: bool = False
    revisits: bool = False  # The mask is finite, so a fully masked row visits empty tiles too.
    has_sink: bool = False
    empty_rows_are_zero: bool = False
    by_row: tuple[int, ...] = ()  # The slots that require gradients, as `gradients` orders them.
    by_column: tuple[int, ...] = ()
    dense: tuple[int, ...] = ()  # With the tables, which may be read at any index.
    returns_weights: bool = False
    keeps_residual: bool = False
    isolates: bool = False
    may_use_ptx: bool = False  # NVIDIA's instructions for operands of 16 bits.

    def __repr__(self) -> str:
        return self.cache_key


_Built = TypeVar("_Built", bound=Formulas)


@lru_cache(maxsize=1024)
def block_mask_formulas(spec: BlockMaskSpec) -> Formulas:
    """The function `classify`, for the kernels that build a block mask."""
    source = function("classify(at, call, FULL: tl.constexpr)", Printer().body(spec.tile_tests))
    return build(Formulas, [source], {}, **_facts_of_block_mask(spec))


@lru_cache(maxsize=1024)
def attention_formulas(spec: Spec, may_use_ptx: bool, **overrides: Any) -> Formulas:
    """The functions for the attention kernels, forward and backward."""

    def score(x: Expr) -> list[str]:
        given = {load: f"fetched[{n}]" for n, load in enumerate(_fetched(x))}
        return Printer(may_use_ptx, given).body(x)

    def gradients(found: Gradients) -> list[str]:
        return Printer(may_use_ptx).body(
            listed_gradients(found, spec), "tile({}, product, at, call, FULL)"
        )

    facts, tail = facts_of(spec), "at, call, FULL: tl.constexpr"
    scores = (without_gain(spec.masking.unmasked_score)[0], spec.score)
    source = [
        band_function(spec),
        function(f"fetch({tail})", by_kind(*(Printer().body(_fetched(x)) for x in scores))),
        function(f"score(product, fetched, {tail})", by_kind(*map(score, scores))),
        function(f"weight({tail})", Printer().body(spec.weight)),
        function(
            f"gradients(product, d_score, d_weight, {tail})",
            by_kind(gradients(spec.unmasked_gradients), gradients(spec.gradients)),
        ),
        function(f"d_returned({tail})", Printer().body(spec.d_returned)),
        function(
            f"table_indices({tail})",
            Printer().body([spec.grad_reads[n].args for n in facts["dense"]]),
        ),
    ]
    facts["batch_period"], facts["fetched_by_batch"] = _by_batch(_fetched(spec.score))
    if lookup := spec.lookup:
        source.append(function(f"place({tail})", Printer().body((lookup.page, lookup.slot))))
        facts |= {"looks_up": True, "values_are_keys": lookup.values_are_keys}
        facts["indirections"] = _count_indirections(lookup.page, lookup.slot)
    if (mask := spec.block_mask) and not spec.takes_block_mask:
        source.append(function(f"masked({tail})", Printer().body(mask.masked)))
        facts["mask_by_query"] = "i" in mask.masked.indices
    if cache := spec.cache:
        for side, x in (("key", cache.key), ("value", cache.value)):
            source.append(function(f"dequantise_{side}(stored, {tail})", dequantise.body_of(x)))
        if prefetching := dequantise.prefetching(cache.key, cache.value):
            source.append(function("prefetch_scales(at, call)", prefetching))
        facts["is_latent"] = cache.is_latent
    return build(Formulas, source, overrides, **facts, may_use_ptx=may_use_ptx)


def _by_batch(loads: Sequence[Expr]) -> tuple[int, tuple[bool, ...]]:
    periods = [period_of(x, "b") for x in loads]
    common = math.lcm(*filter(None, periods))
    common = common if common <= _LONGEST_PERIOD else 1
    return common, tuple(not period or common % period != 0 for period in periods)


def facts_of(spec: Spec) -> dict[str, Any]:
    """The fields of `Formulas` that are not functions."""
    by_row, by_column, dense = _grad_slots(spec)
    read = walk(spec.masking.unmasked_score, spec.weight)
    mask, band = spec.block_mask, band_of(spec)
    return {
        **(_facts_of_block_mask(mask) if mask and spec.takes_block_mask else {}),
        "is_masked": mask is not None,
        "has_lower_limit": band.low is not None,
        "has_upper_limit": band.high is not None,
        "is_band": mask is None or mask.is_band,
        "gain": without_gain(spec.masking.unmasked_score)[1],
        "reads_dense": any(x.op in LOADS and is_dense(x) for x in read),
        "is_weighted": not spec.weight.equals(1),
        "revisits": spec.masking.finite and spec.block_mask is not None,
        "has_sink": spec.has_sink,
        "empty_rows_are_zero": spec.empty_rows_are_zero,
        "by_row": by_row,
        "by_column": by_column,
        "dense": dense,
        "returns_weights": spec.returned_weights is not None,
        "keeps_residual": spec.keeps_residual,
        "isolates": spec.isolates,
    }


def _facts_of_block_mask(spec: BlockMaskSpec) -> dict[str, Any]:
    by_batch, by_head = ("b" in spec.indices), ("h" in spec.indices)
    return {"has_block_mask": True, "mask_by_batch": by_batch, "mask_by_head": by_head}


def tile_split_of(spec: Spec) -> TileSplit:
    """The pairs that are not masked. With no block mask, the band must hold for every tile."""
    visible = ~spec.masking.masked
    return split_by_tile(visible) if spec.has_block_mask else TileSplit(TRUE, FALSE, visible)


def band_of(spec: Spec) -> Band:
    """The band of the mask, in the tiles for which no table of blocks decides."""
    return bands.band_of(tile_split_of(spec).by_pair)


def band_function(spec: Spec) -> str:
    """The function `band`. Its limits have 32 bits, and a missing one lies beyond all keys."""
    low, high, _ = band_of(spec)
    limits = (low or const(-SATURATED, torch.int64), high or const(SATURATED, torch.int64))
    saturated = [node("saturate", torch.int64, [x]) for x in limits]
    return function("band(call)", Printer().body(saturated))


def without_gain(score: Expr) -> tuple[Expr, float]:
    """The score without its last positive factors, and their product.

    A kernel folds that into the scaling of its `exp2`.
    """
    gain = 1.0
    while scale := positive_factor(score):
        score, gain = score.args[0], gain * scale
    return score, gain


def listed_gradients(found: Gradients, spec: Spec) -> tuple[Any, ...]:
    """The gradient of the product, then those of the reads by row, by column and dense."""
    zero = const(0, torch.float32)
    reads = (tuple(found.reads.get(n, zero) for n in part) for part in _grad_slots(spec))
    return found.product or zero, *reads


def _grad_slots(spec: Spec) -> tuple[tuple[int, ...], ...]:
    """The slots that require a gradient, split into those by row, by column and dense."""

    def sides(slot: int) -> Set[str]:
        leaf = spec.grad_reads[slot]
        return {"i", "j"} if leaf.op == "gather" else leaf.indices & {"i", "j"}

    slots = sorted(spec.grad_reads)
    by_row = tuple(n for n in slots if "j" not in sides(n))
    by_column = tuple(n for n in slots if sides(n) == {"j"})
    return by_row, by_column, tuple(n for n in slots if sides(n) == {"i", "j"})


def _count_indirections(*formulas: Expr) -> int:
    """The longest chain of dependent loads that varies with the key."""
    depths: dict[Expr, int] = {}
    for x in walk(*formulas):
        is_in_loop = x.op in LOADS and "j" in x.indices
        depths[x] = is_in_loop + max((depths[arg] for arg in x.args), default=0)
    return max(depths.values())


def _fetched(score: Expr) -> list[Expr]:
    """The loads of a score that can be issued before its matmul."""
    return [x for x in walk(score) if x.op in LOADS and "product" not in x.ops]


def build(
    kind: type[_Built],
    sources: Sequence[str],
    overrides: Mapping[str, Any],
    **facts: Any,
) -> _Built:
    """Define the functions in `sources`, with `overrides` in place of those of the library."""
    source, library = "\n".join(sources), "".join(linecache.getlines(functions.__file__))
    key = "formulas_" + hashlib.sha256(f"{source}{facts}{library}".encode()).hexdigest()[:24]
    _log.debug("generated %s:\n%s", key, source)
    filename = f"<{key}>"  # Triton reads a function's source through `inspect`.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    scope = {**vars(functions), **overrides, "__name__": key}
    exec(compile(source, filename, "exec"), scope)
    facts |= {field.name: scope[field.name] for field in fields(kind) if field.name in scope}
    return kind(key, **facts)


def function(signature: str, body: Sequence[str]) -> str:
    return "\n    ".join([f"@triton.jit\ndef {signature}:", *body, "return result\n"])


def by_kind(full: Sequence[str], partial: Sequence[str]) -> list[str]:
    """A body with one branch for full tiles and one for partial tiles."""
    return ["if FULL:", *(f"    {x}" for x in full), "else:", *(f"    {x}" for x in partial)]

"""Prints the formulas of a Spec so that they take what they read from shared memory."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache, reduce
from operator import or_
from typing import Any

import torch
import triton.language as tl

from compile_attn._ir.calculus import dense_reads
from compile_attn._ir.expr import FALSE, LOADS, TRUE, Expr, positive_factor, walk
from compile_attn._ir.masking import conjuncts
from compile_attn._ir.spec import Spec
from compile_attn.lowerings.triton import codegen
from compile_attn.lowerings.triton.codegen import Formulas, by_kind, function
from compile_attn.lowerings.triton.hopper.comparisons import cheapened
from compile_attn.lowerings.triton.hopper.kernels import language, selection
from compile_attn.lowerings.triton.printer import Printer

_PER_PAIR = frozenset({"product", "d_score", "d_weight"})
_LARGEST_KEPT = 2.0**10  # Its logarithm goes into the exponents, and takes bits from them.


@dataclass(frozen=True, eq=False, repr=False)
class StagedFormulas(Formulas):
    """`Formulas` whose loads the producer warps make ahead of time; see `staging.py`.

    `score`, `weight` and `gradients` take `staged`: the vectors by query and by key, and the dense
    tiles.
    """

    by_query: Any = None  # -> the vectors
    by_key: Any = None
    query_types: tuple[tl.dtype, ...] = ()  # In which the vectors are stored.
    key_types: tuple[tl.dtype, ...] = ()
    staged_slots: tuple[int, ...] = ()  # The captured tensors that come as dense tiles.
    stages_full_tiles: bool = False
    is_plain: bool = False  # Whether a full tile's score is its product, and has no weight.
    is_biased: bool = False  # Whether that score depends on a pair's place too.
    # Whether the mask only selects between a full tile's score and none. Then `visible` gives what
    # it asks beside its band, and a partial tile is a full one with some pairs taken out.
    selects: bool = False
    visible: Any = None
    has_rest: bool = False  # Whether `visible` asks anything.
    table: Any = None  # -> of the tile at a corner: is it listed, are its band and rest waived
    has_table: bool = False
    # Whether it is plain but for dropout. Its formulas are then finite beyond the matrix.
    is_tame: bool = False
    kept: Any = None  # If the weight is `kept_gain` or zero, as in dropout: where it is the former.
    kept_gain: float = 0.0
    d_gain: float = 1.0  # The gradient of the product is still to be multiplied by it.


@lru_cache(maxsize=1024)
def staged_formulas(spec: Spec) -> StagedFormulas:
    facts = codegen.facts_of(spec)
    scores = cheapened((codegen.without_gain(spec.masking.unmasked_score)[0], spec.score))
    gradients = [
        cheapened(codegen.listed_gradients(x, spec))
        for x in (spec.unmasked_gradients, spec.gradients)
    ]
    d_gain = positive_factor(gradients[0][0])
    if d_gain and d_gain == positive_factor(gradients[1][0]):
        gradients = [(product.args[0], *rest) for product, *rest in gradients]
        facts["d_gain"] = d_gain
    gradients = [x[:3] for x in gradients]  # Dense gradients have a kernel of their own.

    mask, rest = spec.block_mask, codegen.band_of(spec).rest
    selects = mask is None or (mask.is_sharp and not dense_reads(rest))
    # Negated, a range of keys is an `or`, for which `cheapened` has one comparison.
    visible = ~cheapened(reduce(or_, (~x for x in conjuncts(rest)), FALSE)) if selects else TRUE
    listed, waived, _ = codegen.tile_split_of(spec)
    has_table = selects and (listed is not TRUE or waived is not FALSE)
    kept, kept_gain = _as_dropout(spec.weight)
    roots = [
        *scores,
        visible,
        spec.weight,
        *(x for kind in gradients for x in (kind[0], *kind[1], *kind[2])),
    ]
    by_query, by_key = _vectors(roots, "i"), _vectors(roots, "j")
    dense = dense_reads(spec.score)
    staged = {
        x: f"staged[{part}][{n}]"
        for part, exprs in enumerate((by_query, by_key, dense))
        for n, x in enumerate(exprs)
    }

    def body(results: Any, wrapper: str = "{}") -> list[str]:
        return Printer(rough_tanh=True, given=staged).body(results, wrapper)

    tail = "at, call, FULL: tl.constexpr"
    preloading = ["if not FULL:", "    preload(table, at, call)"] * has_table
    source = [
        codegen.band_function(spec),
        function(f"by_query({tail})", Printer().body(by_query)),
        function(f"by_key({tail})", [*preloading, *Printer().body(by_key)]),
        function(f"score(product, staged, {tail})", by_kind(*map(body, scores))),
        function(f"visible(staged, {tail})", body(visible)),
        function(f"table({tail})", Printer().body((listed, waived))),
        function(f"kept(staged, {tail})", body(kept)),
        function(f"weight(staged, {tail})", body(spec.weight)),
        function(
            f"gradients(product, d_score, d_weight, staged, {tail})",
            by_kind(*(body(x, "tile({}, product, at, call, True)") for x in gradients)),
        ),
    ]
    return codegen.build(
        StagedFormulas,
        source,
        {name: getattr(language, name) for name in ("constant", "draw", "select_once")}
        | {"preload": selection.preload},
        **facts,
        may_use_ptx=True,
        query_types=tuple(map(_stored_type, by_query)),
        key_types=tuple(map(_stored_type, by_key)),
        staged_slots=tuple(x.value.number for x in dense),
        is_plain=scores[0].op == "product" and spec.weight.equals(1),
        is_biased=bool(scores[0].indices & {"i", "j"}),
        selects=selects,
        has_rest=visible is not TRUE,
        has_table=has_table,
        is_tame=scores[0].op == "product" and (bool(kept_gain) or spec.weight.equals(1)),
        kept_gain=kept_gain,
        stages_full_tiles=bool(dense_reads(scores[0])),
    )


def _as_dropout(weight: Expr) -> tuple[Expr, float]:
    """Where a weight is not zero, and its one positive value there. Zero for any other weight."""
    weight, gain = codegen.without_gain(weight)
    if weight.op == "where" and weight.args[1].op == "const" and weight.args[2].equals(0):
        gain *= weight.args[1].value
        if 1 / _LARGEST_KEPT < gain < _LARGEST_KEPT:
            return weight.args[0], gain
    return TRUE, 0.0


def _vectors(roots: Iterable[Expr], side: str) -> list[Expr]:
    """The largest parts that read memory or divide, and vary along one side of a tile only."""
    found: dict[Expr, None] = {}
    seen: set[Expr] = set()

    def visit(x: Expr) -> None:
        if x in seen or not (x.ops & LOADS or any(map(_is_slow_division, walk(x)))):
            return
        seen.add(x)
        if x.indices & {"i", "j"} == {side} and not x.ops & _PER_PAIR:
            found[x] = None
        elif x.op != "read":
            for arg in x.args:
                visit(arg)

    for root in roots:
        visit(root)
    return list(found)


def _is_slow_division(x: Expr) -> bool:
    """A power of two takes one instruction, and often none, since a tile starts at a multiple."""
    if x.op not in ("floor_div", "remainder"):
        return False
    divisor = x.args[1]
    return not (divisor.op == "const" and x.dtype == torch.int64 and divisor.value.bit_count() == 1)


def _stored_type(x: Expr) -> tl.dtype:
    if x.dtype == torch.bool:
        return tl.int8
    return getattr(tl, Printer().type_of(x).removeprefix("tl."))

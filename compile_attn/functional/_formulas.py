"""The one family of Specs behind FlashAttention's functions and their kin. Each is built once.

A member is told by which of these inputs it is given. Each is an integer, or a tensor of four
dimensions that broadcasts to the scores.

    first, stop      a query sees only the keys first <= j < stop,
    shift            and stands at key i + shift;
    left, right      from there it sees this many keys to each side
    scale            if it is known only at run time
    slopes           of ALiBi
    bias             added to the score
    seed             of dropout, which also needs the numbers of `heads` and `queries`

For packed sequences, those first three follow from these:

    owner            for each query, how many boundaries lie at or before it
    query_boundaries, key_boundaries        of the sequences from 0 to `last_owner`
    query_counts, key_counts                if only so many of each sequence are in use

Keys in a cache are looked up, by these. The tensors have one row for each sequence.

    keys             how many a row of scores has
    used             the first slot in use, and the one after the last; the others are never read
    table            the pages, of which one that does not exist holds zeros; else page b is b's
    page_size        where a sequence has more than one
    capacity         of one sequence, where all lie end to end in one row
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compile_attn._ir.expr import (
    FALSE,
    Expr,
    apply,
    cast,
    clamp_to,
    compute_dtype,
    const,
    index,
    node,
    where,
)
from compile_attn._ir.spec import Lookup, Slot, Spec
from compile_attn.functional import _site

i, j = index("i"), index("j")
_BY_SEQUENCE = ("used", "table", "query_boundaries", "key_boundaries", "query_counts", "key_counts")


class _Read(NamedTuple):
    name: str
    axes: tuple[str, ...]
    dtype: torch.dtype
    requires_grad: bool


class _Form(NamedTuple):
    """All that a Spec depends on."""

    dtype: torch.dtype
    sizes: tuple[str, ...]
    scale: float | None  # None if it is one of the reads.
    softcap: float
    causal: bool
    deterministic: bool
    reads: tuple[_Read, ...] = ()
    page_size: int | None = None  # A constant, since every key is divided by it.
    dropout_p: float = 0.0
    isolates: bool = False
    has_sink: bool = False
    wants_statistics: bool = False
    returned_weights: torch.dtype | None = None


@torch.compiler.allow_in_graph  # Dynamo cannot follow the building of a Spec.
def evaluate(
    operands: list[Tensor],
    inputs: Mapping[str, Tensor | int],
    *,
    scale: float | None,
    softcap: float,
    dropout_p: float,
    causal: bool,
    deterministic: bool,
    isolates: bool,
    wants_statistics: bool = False,
    returned_weights: torch.dtype | None = None,
) -> list[Tensor]:
    """Returns the result, the row maxima, the row sums, and the weights if they are asked for.

    `operands` are q, k and v as [batch, heads, length, head_dim], and perhaps a sink. With dropout,
    a call that returns weights marks the dropped ones, and its result is of no use.
    """
    q = operands[0]
    tensors = {name: x for name, x in inputs.items() if isinstance(x, Tensor)}
    sizes = {name: x for name, x in inputs.items() if not isinstance(x, Tensor)}
    page_size = sizes.pop("page_size", None)
    factor = tensors["scale"] if "scale" in tensors else _site.scale_of(q, scale)
    if isinstance(factor, Tensor):
        tensors["scale"] = factor
    captured = list(tensors.values())
    has_backward = any(map(_site.requires_grad, operands + captured))
    form = _Form(
        dtype=compute_dtype(q.dtype),
        reads=tuple(
            _Read(
                name,
                () if name in _BY_SEQUENCE else _site.axes_of(x),
                x.dtype,
                _site.requires_grad(x),
            )
            for name, x in tensors.items()
        ),
        sizes=tuple(sizes),
        page_size=None if page_size is None else int(page_size),
        scale=None if isinstance(factor, Tensor) else factor,
        softcap=float(softcap),
        dropout_p=float(dropout_p),
        causal=bool(causal),
        deterministic=bool(deterministic),
        isolates=isolates,
        has_sink=len(operands) == 4,
        wants_statistics=wants_statistics or has_backward or returned_weights is not None,
        returned_weights=returned_weights,
    )
    found = _site.run(_spec_of(form), list(operands), captured, list(sizes.values()))
    weights = [] if found.weights is None else [found.weights]
    return [found.outs[0], found.row_max, found.row_sum, *weights]


def band_spec(dtype: torch.dtype, *fields: Any) -> Spec:
    """The member for inference that reads no tensor. `fields` are the first ones of its form."""
    return _spec_of(_Form(compute_dtype(dtype), *fields))


@lru_cache(maxsize=1024)
def _spec_of(form: _Form) -> Spec:
    given = {name: node("size", torch.int64, value=n) for n, name in enumerate(form.sizes)}
    for n, (name, axes, dtype, requires_grad) in enumerate(form.reads):
        given[name] = node("read", compute_dtype(dtype), map(index, axes), Slot(n, requires_grad))
    if "owner" in given:
        given |= _packed_reach(given)
    return Spec(
        where(_masked(form, given), -math.inf, _score(form, given)),
        _weight(form, given),
        has_sink=form.has_sink,
        empty_rows_are_zero=True,
        heads_last=True,
        wants_statistics=form.wants_statistics,
        wants_true_maxima=False,  # Only the log-sum-exp is returned.
        is_deterministic=form.deterministic,
        returned_weights=form.returned_weights,
        lookup=_lookup(given, form.page_size) if "used" in given else None,
        isolates=form.isolates,
    )


def _packed_reach(given: Mapping[str, Expr]) -> dict[str, Expr]:
    """`shift`, `first` and `stop` for varlen sequences. A query in none of them sees nothing."""
    owner = given["owner"] - 1
    nearest = clamp_to(owner, given["last_owner"])

    def entry(name: str, place: Expr) -> Expr:
        return node("gather", torch.int64, [place], given[name].value)

    def stop_of(side: str) -> Expr:
        if f"{side}_counts" in given:
            return entry(f"{side}_boundaries", nearest) + entry(f"{side}_counts", nearest)
        return entry(f"{side}_boundaries", nearest + 1)

    first, stop = entry("key_boundaries", nearest), stop_of("key")
    if (capacity := given.get("capacity")) is not None:
        first, length = nearest * capacity, clamp_to(stop - first, capacity)
        stop = first + length
    query_stop, is_owned = stop_of("query"), apply("eq", owner, nearest)
    if "query_counts" in given:
        is_owned &= i < query_stop
    return {"shift": stop - query_stop, "first": first, "stop": where(is_owned, stop, 0)}


def _lookup(given: Mapping[str, Expr], page_size: int | None) -> Lookup:
    sequence, place = index("b"), j
    if "capacity" in given:
        sequence, place = j // given["capacity"], j % given["capacity"]

    def entry(name: str, column: Expr) -> Expr:
        return node("gather", torch.int64, (sequence, column), given[name].value)

    page, slot = sequence, place
    if "table" in given:
        column, slot = (
            (place // page_size, place % page_size) if page_size else (const(0, torch.int64), place)
        )
        page = entry("table", column)
    first, stop = (entry("used", const(n, torch.int64)) for n in range(2))
    return Lookup(given["keys"], page, where((place >= first) & (place < stop), slot, -1))


def _score(form: _Form, given: Mapping[str, Expr]) -> Expr:
    product = node("product", form.dtype)
    scale = given["scale"] if form.scale is None else form.scale
    score = product * scale
    if 0 < form.softcap < math.inf:
        score = apply("tanh", product * (scale / form.softcap)) * form.softcap
    if "bias" in given:
        score += cast(given["bias"], form.dtype)
    if "slopes" in given:
        distance = apply("abs", i + given["shift"] - j)
        score -= cast(given["slopes"], form.dtype) * cast(distance, form.dtype)
    return score


def _masked(form: _Form, given: Mapping[str, Expr]) -> Expr:
    """Where a pair is masked. Limits are joined once for a row, so a pair costs two comparisons."""
    position = i + given["shift"]
    firsts = [given["first"]] if "first" in given else []
    lasts = [given["stop"] - 1] if "stop" in given else []
    if "left" in given:
        firsts.append(position - given["left"])
    if "right" in given:
        lasts.append(position + given["right"])
    if form.causal:
        lasts.append(position)
    before = j < reduce(lambda a, b: apply("maximum", a, b), firsts) if firsts else FALSE
    after = j > reduce(lambda a, b: apply("minimum", a, b), lasts) if lasts else FALSE
    return before | after


def _weight(form: _Form, given: Mapping[str, Expr]) -> Expr:
    one, keep_prob = const(1, form.dtype), 1 - form.dropout_p
    if "seed" not in given:
        return one
    kept = _site.is_kept(keep_prob, given["seed"], given["heads"], given["queries"])
    if form.returned_weights:
        return where(kept, one, -1)
    return where(kept, const(1 / keep_prob, form.dtype), 0)

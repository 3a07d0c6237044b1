"""Finds the maxima that a program takes of its scores, to log them or to clip weights later.

A call gives the maximum of each row, with no gradient. Those that need one stay with the program.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import torch

from compile_attn._ir.expr import Expr, const, walk, with_args
from compile_attn.patterns.axes import At, Span, axes_in, extent, is_whole, same
from compile_attn.patterns.describe import Describer, has_rule
from compile_attn.patterns.limits import MAX_CHAIN_AFTER_SOFTMAX
from compile_attn.patterns.recognition.products import as_one_product
from compile_attn.patterns.recognition.statistics import is_used_outside
from compile_attn.patterns.refusal import Refusal
from compile_attn.patterns.rules.reductions import ROW_LEAVES, Softmax
from compile_attn.patterns.rules.views import PERMUTATIONS, RESHAPES, VIEWS
from compile_attn.patterns.site import Byproduct, Part, Term
from compile_attn.patterns.values import FLOATS, Value

_NO_SCORES = ROW_LEAVES | {"softmax", "random"}


def find_maxima(describer: Describer, term: Term, part: Part) -> Iterator[Byproduct]:
    """The maxima over all keys, and perhaps over rows, that are used outside the site."""
    inside = {element.value for element in describer.described.values()}
    has_own = term.softmax.sink is None and term.is_normalised and term.softmax.excerpt is None
    for reduction, kept, x in _reductions(describer):
        if not is_used_outside(reduction, inside):
            continue
        if describer.has_gradient(reduction) and not _is_detached(reduction):
            continue
        if has_own and _bare(x) is _bare(term.softmax.score):
            yield Byproduct("row_max", reduction, kept)
            continue
        with suppress(Refusal):
            score, products = as_one_product(x)
            own = Term(Softmax(score), const(1, score.dtype), None)
            yield Byproduct("row_max", reduction, kept, Part(own, products, part.keys, None))


def _reductions(site: Describer) -> Iterator[tuple[Value, At, Expr]]:
    """Each maximum of a function of the scores, with its place and the formula that it reduces."""
    describer = replace(site, described=dict(site.described), scored=set(site.scored))
    pairs = axes_in(*site.outer, site.keys)
    queue = [(x.value, x.at) for x in site.described.values() if site.is_scored(x.value)]
    queue = [(x, at) for x, at in queue if is_whole(at, x.shape) and axes_in(*at) == pairs]
    seen, most = {value for value, _ in queue}, len(queue) + MAX_CHAIN_AFTER_SOFTMAX
    for value, at in queue:
        for user in (x for x in value.live_users if x not in seen and x.dtype in FLOATS):
            seen.add(user)
            if _is_maximum(user):
                with suppress(Refusal):
                    x = describer.element(value, at)
                    if "product" in x.ops and x.ops.isdisjoint(_NO_SCORES):
                        yield from ((*found, x) for found in _over_keys(user, at, describer))
            elif len(queue) < most and (place := _same_pair_in(user, value, at)):
                describer.scored.add(user)
                queue.append((user, place))


def _is_maximum(value: Value) -> bool:
    return value.name in ("amax", "max") and len(value.inputs) == 1 and not value.output


def _over_keys(maximum: Value, at: At, describer: Describer) -> Iterator[tuple[Value, At]]:
    """This maximum with its place if it covers the keys, and else those taken of it that do."""
    dims, keeps_dims = _reduced_dims(maximum), maximum.arguments.get("keepdim")
    at = tuple(Span() if n in dims else x for n, x in enumerate(at) if keeps_dims or n not in dims)
    if not describer.varies_with_key(at):
        yield maximum, at
        return
    for user in filter(_is_maximum, maximum.live_users):
        yield from _over_keys(user, at, describer)


def _same_pair_in(user: Value, value: Value, at: At) -> At | None:
    """The same pair in a user that is pointwise, or that permutes or merges dimensions."""
    if not has_rule(user) or user.op is None or user.numel != value.numel:
        return None
    if user.name in RESHAPES:
        return _merged(at, user)
    if user.name in PERMUTATIONS:  # The rule leads from the view to its source, so invert it.
        marks = tuple(Span((), n) for n in range(len(at)))
        moved = VIEWS[user.name](user, marks)
        return tuple(at[moved.index(mark)] for mark in marks)
    is_pointwise = torch.Tag.pointwise in user.op.tags or user.name in ("detach", "_to_copy")
    return at if is_pointwise and len(user.shape) == len(at) else None


def _merged(at: At, view: Value) -> At | None:
    """The place in a view that only joins axes. To split one would spoil the site's formulas."""
    left = [axis for span in at if isinstance(span, Span) for axis in span.atoms]
    spans = []
    for size in view.shape:
        count = next((n for n in range(len(left) + 1) if same(extent(left[:n]), size)), None)
        if count is None:
            return None
        spans.append(Span(tuple(left[:count])))
        del left[:count]
    return tuple(spans)


def _reduced_dims(reduction: Value) -> set[int]:
    dims, rank = reduction.arguments.get("dim"), len(reduction.source.shape)
    return {dim % rank for dim in ([dims] if isinstance(dims, int) else dims or range(rank))}


def _is_detached(value: Value) -> bool:
    """Whether no gradient can come back to it."""
    reached = [value]
    for each in reached:
        if each.name != "detach" and each.requires_grad and each.step.modes.differentiates:
            if each.escapes or len(reached) > MAX_CHAIN_AFTER_SOFTMAX:
                return False
            reached += each.live_users
    return True


def _bare(formula: Expr) -> Expr:
    """The formula without the steps that only stop gradients."""
    done: dict[Expr, Expr] = {}
    for x in walk(formula):
        args = [done[arg] for arg in x.args]
        done[x] = args[0] if x.op == "detach" else with_args(x, *args)
    return done[formula]

"""Describes the weights of a candidate, and turns them into the parts of a site.

Scores that are joined from several products are read one stretch of keys at a time.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from compile_attn._ir.expr import Expr, cast
from compile_attn.patterns.axes import (
    At,
    Span,
    agree,
    at_most,
    atoms,
    axes_in,
    broadcast,
    extent,
    hint,
    is_whole,
)
from compile_attn.patterns.describe import Describer
from compile_attn.patterns.limits import MAX_STRETCHES
from compile_attn.patterns.recognition.candidates import Candidate
from compile_attn.patterns.recognition.products import as_one_product
from compile_attn.patterns.recognition.weights import WeightsReader, unshifted_term
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.rules import VIEWS
from compile_attn.patterns.rules.indexing import Seam
from compile_attn.patterns.rules.reductions import Softmax, factors
from compile_attn.patterns.site import Part, Site, Term
from compile_attn.patterns.sources import Source
from compile_attn.patterns.values import Size, Value

_Found = TypeVar("_Found")


@dataclass(frozen=True)
class _Frame:
    """Where an element of the site's result lies in the second product."""

    at: tuple[Span, ...]
    outer: tuple[Span, ...]  # All but the features. The rows come last.
    features: Span
    divisors: tuple[tuple[Value, At], ...]  # Of late divisions, each with its quotient's place.


class Reading:
    """A candidate read as a site, supposing that `scored` derive from its queries and keys."""

    def __init__(
        self,
        candidate: Candidate,
        scored: set[Value],
        new_describer: Callable[..., Describer] = Describer,
        cuts: Sequence[Size] = (),
    ) -> None:
        """Read it, or raise `Refusal`. Keys whose weights go elsewhere are split at the `cuts`."""
        self._candidate, self.scored, self._new_describer = candidate, scored, new_describer
        self._cuts = cuts
        result = candidate.path[-1]
        at = tuple(map(Span.over, result.shape))
        # `_parts` sets these, anew in each attempt.
        self.describers: list[Describer] = []  # One for each stretch.
        self.weights: Expr  # Of the last stretch that has values.
        self._frame: _Frame
        parts = _until_settled(at, partial(self._parts, at))
        self.site = Site(
            step=result.step,
            parts=tuple(parts),
            values_dtype=candidate.contraction.inputs[1 - candidate.side].dtype,
            outer=atoms(axis for span in self._frame.outer for axis in span.axes),
            rows=self._frame.outer[-1].atoms,
            features=self._frame.features.atoms,
            result=Source(result, at),
        )

    def terms_of(self, describer: Describer, weights: Expr) -> list[Term]:
        has_backward = describer.has_gradient(self._candidate.contraction)
        try:
            return WeightsReader(describer.keys.atoms, has_backward).terms(weights)
        except Refusal as refusal:
            steps = [x for x in describer.described.values() if x.value in self.scored]
            found = (x.value for part in refusal.formulas for x in steps if x.formula is part)
            refusal.location = next((x.step.location for x in found), None)
            raise

    def _parts(self, at: At) -> list[Part]:
        self.describers.clear()
        self._frame = _frame_of(self._candidate, at)
        parts = self._by_stretch(self._weighted, 0, self._candidate.contraction.source.shape[-1])
        return parts + self._rest_of_softmaxes(parts)

    def _by_stretch(
        self, read: Callable[[Describer, Span], list[Part]], start: Size, length: Size
    ) -> list[Part]:
        """The parts for `length` keys from `start` on, split at each `Seam`."""
        contraction, step = self._candidate.contraction, self._candidate.path[-1].step
        keys = Span.over(length)

        def attempt() -> tuple[Describer, list[Part]]:
            device, dtype, outer = contraction.device, contraction.dtype, self._frame.outer
            describer = self._new_describer(step, device, dtype, outer, keys, self.scored)
            return describer, read(describer, Span(keys.axes, start))

        if len(self.describers) >= MAX_STRETCHES:
            raise Refusal(Reason.NOT_A_PRODUCT, f"more than {MAX_STRETCHES} are joined")
        try:
            describer, parts = _until_settled([keys], attempt)
        except Seam as seam:
            if not (at_most(0, seam.length) and at_most(seam.length, length)):
                raise Refusal(Reason.SIZE, "data decides which product a key lies in") from None
            first = self._by_stretch(read, start, seam.length)
            return first + self._by_stretch(read, start + seam.length, length - seam.length)
        self.describers.append(describer)
        return parts

    def _weighted(self, describer: Describer, keys: Span) -> list[Part]:
        """The parts for a stretch of keys whose weights meet this site's values."""
        side = self._candidate.side
        sides = factors(self._candidate.contraction, self._frame.at, keys)
        weights = describer.element(*sides[side])
        for divisor, place in self._frame.divisors:
            if not axes_in(*broadcast(place, divisor.shape)).isdisjoint(self._frame.features.atoms):
                raise Refusal(Reason.NOT_A_SOFTMAX)
            weights = weights / describer.operand(divisor, place, weights.dtype)
        self.weights = weights
        values = describer.matrix(*sides[1 - side])
        return [_part(term, keys, values) for term in self.terms_of(describer, weights)]

    def _rest_of_softmaxes(self, parts: list[Part]) -> list[Part]:
        """The keys that share a softmax with those of `parts`, and whose weights go elsewhere."""
        sharing: dict[Hashable, list[Term]] = defaultdict(list)
        for part in parts:
            if excerpt := part.term.softmax.excerpt:
                sharing[excerpt.row].append(part.term)
        found: list[Part] = []
        for terms in sharing.values():
            if len({term.shift for term in terms}) > 1:
                raise Refusal(Reason.NOT_A_SOFTMAX, "its shift varies with the key")
            for start, length in _gaps(terms, self._cuts):
                found += self._by_stretch(partial(_unweighted, terms[0]), start, length)
        return found


def _frame_of(candidate: Candidate, at: At) -> _Frame:
    divisors = []
    for value in reversed(candidate.path[1:]):
        if value.name == "div":
            divisors.append((value["other"], at))
        is_view = value.name in VIEWS
        at = VIEWS[value.name](value, at) if is_view else broadcast(at, value.source.shape)
    if not is_whole(at, candidate.contraction.shape):
        raise Refusal(Reason.UNKNOWN_STEP, "the result is reshaped across its axes")
    spans = tuple(x for x in at if isinstance(x, Span))
    rows, features = spans[-2:] if candidate.side == 0 else reversed(spans[-2:])
    return _Frame(spans, (*spans[:-2], rows), features, tuple(divisors))


def _until_settled(spans: Sequence[Span], attempt: Callable[[], _Found]) -> _Found:
    """Repeat `attempt` until it splits no more axes.

    Views split axes on the way, and formulas from before and after a split do not match.
    """
    while True:
        known = [span.atoms for span in spans]
        try:
            found = attempt()
        except Refusal:
            if known == [span.atoms for span in spans]:
                raise
            continue
        if known == [span.atoms for span in spans]:
            return found


def _gaps(terms: list[Term], cuts: Sequence[Size]) -> Iterator[tuple[Size, Size]]:
    """The start and length of each stretch of their softmax that the terms leave out."""
    excerpts = [x for term in terms if (x := term.softmax.excerpt)]
    softmax = excerpts[0].softmax
    stretches = sorted((x.stretch for x in excerpts), key=lambda span: hint(span.offset))
    done: Size = 0
    for stretch in (*stretches, Span((), softmax.shape[softmax["dim"]])):
        if hint(stretch.offset) < hint(done):
            raise Refusal(Reason.NOT_A_SOFTMAX, "overlapping slices of it are added")
        for cut in sorted(cuts, key=hint):
            # A call needs two keys.
            if at_most(done + 2, cut) and at_most(cut + 2, stretch.offset):
                yield done, cut - done
                done = cut
        if not agree(stretch.offset, done):
            yield done, stretch.offset - done
        done = stretch.offset + extent(stretch.axes)


def _unweighted(neighbour: Term, describer: Describer, keys: Span) -> list[Part]:
    """The part for a stretch that only adds to the sum of its neighbour's softmax."""
    assert neighbour.softmax.excerpt is not None
    excerpt = neighbour.softmax.excerpt.moved(keys)
    term = unshifted_term(Softmax(excerpt.score(describer), excerpt=excerpt))
    if term.shift is not neighbour.shift:
        raise Refusal(Reason.NOT_A_SOFTMAX, "its shift varies with the key")
    return [_part(term, keys, None)]


def _part(term: Term, keys: Span, values: Source | None) -> Part:
    if "product" not in term.softmax.score.ops:
        return Part(term, (), keys.atoms, values)
    score, products = as_one_product(term.softmax.score)
    factor = cast(term.factor, score.dtype) if term.factor.op == "const" else term.factor
    term = replace(term, softmax=replace(term.softmax, score=score), factor=factor)
    return Part(term, products, keys.atoms, values)

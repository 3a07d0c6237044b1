"""Works out whether a candidate is attention, and whether fusing it is safe."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from compile_attn._ir.expr import Expr, cast, node, substitute, walk
from compile_attn.patterns.axes import At, Span, atoms, axes_in, broadcast, extent, hint, is_whole
from compile_attn.patterns.candidates import Candidate
from compile_attn.patterns.describe import Describer
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.rules import VIEWS
from compile_attn.patterns.rules.reductions import factors
from compile_attn.patterns.site import Part, Site
from compile_attn.patterns.sources import Source
from compile_attn.patterns.statistics import find_statistics
from compile_attn.patterns.values import FLOATS, Value
from compile_attn.patterns.weights import Term, read_terms

MAX_HEAD_SIZE = 1024


def recognise(candidate: Candidate) -> Site | None:
    """None if it is not attention at all. Raises `Refusal` if it is, or looks like it."""
    refusals = []
    for products in candidate.product_choices():
        try:
            return _recognise(candidate, candidate.derived_from(products))
        except Refusal as refusal:
            refusals.append(refusal)
    if refusals and candidate.has_softmax:
        raise refusals[0]
    return None


@dataclass(frozen=True)
class _Reading:
    describer: Describer
    weights: Expr
    values: Source
    features: Span


def _recognise(candidate: Candidate, scored: set[Value]) -> Site:
    contraction, result = candidate.contraction, candidate.path[-1]
    _check_tensors(contraction)
    at = tuple(map(Span.over, result.shape))
    keys = Span.over(contraction.source.shape[-1])
    known = None
    while known != (known := atoms(axes for span in (*at, keys) for axes in span.axes)):
        reading = _read(candidate, scored, at, keys)  # Again, if views have split an axis.
    describer = reading.describer
    terms = read_terms(reading.weights)
    parts = tuple(map(_part, terms))
    site = Site(
        step=result.step,
        parts=parts,
        values=reading.values,
        values_dtype=contraction.inputs[1 - candidate.side].dtype,
        outer=atoms(
            axis for span in describer.outer if isinstance(span, Span) for axis in span.axes
        ),
        rows=describer.rows.atoms,
        keys=keys.atoms,
        features=reading.features.atoms,
        result=Source(result, at),
        statistics=(),
    )
    for part in parts:
        _check_part(site, part)
    _check_weights_are_private(describer, candidate)
    return _with_statistics(site, describer, terms[0]) if len(terms) == 1 else site


def _read(candidate: Candidate, scored: set[Value], at: At, keys: Span) -> _Reading:
    contraction, step = candidate.contraction, candidate.path[-1].step
    divisors = []
    for value in reversed(candidate.path[1:]):
        if value.name == "div":
            divisors.append((value["other"], at))
        at = (
            VIEWS[value.name](value, at)
            if value.name in VIEWS
            else broadcast(at, value.source.shape)
        )
    if not is_whole(at, contraction.shape):
        raise Refusal(Reason.UNKNOWN_STEP, "the result is reshaped across its axes")
    rows, features = at[-2:] if candidate.side == 0 else at[:-3:-1]
    assert isinstance(rows, Span) and isinstance(features, Span)
    describer = Describer(
        step, contraction.device, contraction.dtype, (*at[:-2], rows), rows, keys, scored
    )
    sides = factors(contraction, at, keys)
    weights = describer.element(*sides[candidate.side])
    for divisor, place in divisors:
        if not axes_in(*broadcast(place, divisor.shape)).isdisjoint(features.atoms):
            raise Refusal(Reason.NOT_A_SOFTMAX)
        weights = weights / describer.operand(divisor, place, weights.dtype)
    return _Reading(describer, weights, describer.matrix(*sides[1 - candidate.side]), features)


def _part(term: Term) -> Part:
    """A sum of products is one product, of queries and keys joined along their features."""
    score = term.softmax.score
    total = [x for x in walk(score) if "product" in x.ops and x.ops <= {"product", "add"}][-1]
    one = node("product", total.dtype)
    score = substitute(score, {total: one})
    if any(x.op == "product" and x is not one for x in walk(score)):
        raise Refusal(Reason.NOT_A_PRODUCT)
    products = tuple(x.value for x in _summands(total))
    factor = cast(term.factor, score.dtype) if term.factor.op == "const" else term.factor
    return Part(replace(term, softmax=replace(term.softmax, score=score), factor=factor), products)


def _summands(x: Expr) -> Iterator[Expr]:
    if x.op == "add":
        yield from (term for arg in x.args for term in _summands(arg))
    else:
        yield x


def _check_tensors(contraction: Value) -> None:
    if contraction.step.modes.transformed or not contraction.is_plain:
        raise Refusal(Reason.TRANSFORMED)
    if contraction.dtype not in FLOATS or contraction.dtype != contraction.source.dtype:
        raise Refusal(Reason.DTYPE)
    if any(hint(size) == 0 for factor in contraction.inputs for size in factor.shape):
        raise Refusal(Reason.SIZE, "it is empty")


def _check_part(site: Site, part: Part) -> None:
    term = part.term
    widths = (sum(hint(extent(x.features)) for x in part.products), hint(extent(site.features)))
    if min(widths) == 0 or max(widths) > MAX_HEAD_SIZE:
        raise Refusal(Reason.SIZE, f"head sizes of {widths[0]} and {widths[1]}")
    if not site.keys:
        raise Refusal(Reason.SIZE, "there is one key")
    dtypes = {product.dtype for product in part.products}
    if len(dtypes) > 1 or not dtypes <= set(FLOATS):
        raise Refusal(Reason.DTYPE)
    row_terms = [x for x in (term.shift, term.softmax.sink) if x is not None]
    if not axes_in(*row_terms).isdisjoint(site.keys):
        raise Refusal(Reason.NOT_A_SOFTMAX, "its shift varies with the key")
    key_axes = set().union(*(product.key.axes for product in part.products))
    if not site.rows and not site.values.axes.intersection(site.outer) <= key_axes:
        raise Refusal(Reason.NOT_A_PRODUCT, "each row mixes values of its own, as a router does")
    if not term.is_normalised and key_axes.isdisjoint(site.outer):
        raise Refusal(Reason.NOT_A_SOFTMAX, "it is two linear layers")


def _check_weights_are_private(describer: Describer, candidate: Candidate) -> None:
    """Shared weights would be computed twice, and with dropout they would not even agree."""
    inside = {value for value, _, _ in describer.described.values()} | set(candidate.path)
    for value, _, x in describer.described.values():
        is_normalised = "product" in x.ops and not x.ops.isdisjoint(
            {"row_sum", "row_lse", "sigmoid"}
        )
        is_shared = value.escapes or any(x.is_live and x not in inside for x in value.users)
        if is_shared and (is_normalised or not x.ops.isdisjoint({"softmax", "random"})):
            raise Refusal(Reason.WEIGHTS_USED)


def _with_statistics(site: Site, describer: Describer, term: Term) -> Site:
    """The call moves up to the first statistic that it provides, if its inputs exist by then."""
    [part] = site.parts
    sources = site.sources(part)

    def is_in_time(value: Value) -> bool:
        is_ready = all(source.value.is_reachable_at(value.step) for source in sources)
        return value.step.modes == site.step.modes and (value.time > site.step.time or is_ready)

    found = tuple(x for x in find_statistics(describer, term) if is_in_time(x.value))
    step = min([site.step, *(x.value.step for x in found)], key=lambda step: step.time)
    return replace(site, step=step, statistics=found)

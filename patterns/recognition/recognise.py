"""Works out whether a candidate is attention, and whether fusing it is safe."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from compile_attn._torch.fakes import may_be_zero
from compile_attn._torch.nodes import example_of
from compile_attn._torch.transforms import count_vmaps
from compile_attn.patterns.axes import axes_in, extent, hint
from compile_attn.patterns.caches import beats_a_copy, with_stored_cache
from compile_attn.patterns.limits import MAX_HEAD_DIM, MAX_STEPS
from compile_attn.patterns.lookups.chosen import lister_for, with_chosen_keys
from compile_attn.patterns.lookups.indexed import with_indexed_keys
from compile_attn.patterns.recognition.candidates import Candidate
from compile_attn.patterns.recognition.maxima import find_maxima
from compile_attn.patterns.recognition.near_misses import cause_of
from compile_attn.patterns.recognition.reading import Reading
from compile_attn.patterns.recognition.sharing import find_shared_weights
from compile_attn.patterns.recognition.statistics import find_statistics
from compile_attn.patterns.refusal import Reason, Refusal, falling_back
from compile_attn.patterns.site import Byproduct, Part, Site
from compile_attn.patterns.values import FLOATS, Size, Step, Value

_SHARE_ROWS = (
    "Let the queries share their keys and values. docs/fusion.md says when a table's row for each"
    " pair is fused."
)


class Recogniser:
    """Turns the candidates of one graph, which may share their weights, into sites."""

    def __init__(
        self, candidates: Sequence[Candidate], reads_caches: Callable[[torch.device], bool]
    ) -> None:
        self._reads_caches = reads_caches
        self._ending_in: dict[Value, list[Candidate]] = {}
        for candidate in candidates:
            self._ending_in.setdefault(candidate.contraction, []).append(candidate)
        self._candidates = candidates
        self._cuts: dict[tuple[Value, ...], list[Size]] = {}
        self._is_readable: dict[Value, bool] = {}
        self._unreadable: dict[Value, Refusal] = {}  # Why, before any weights were replaced.

    def recognise(self, candidate: Candidate) -> list[Site]:
        """The ways to fuse a candidate, the best first. None if it is not attention at all.

        Raises `Refusal` if it is attention, or looks like it, and cannot be fused.
        """
        self._check_respelled(candidate)
        try:
            reading = _read(candidate)
            if reading.site.shares_statistics:
                reading = _read(candidate, self._cuts_of(candidate))
            weights = find_shared_weights(candidate, reading, self._can_fuse)
            site = _with_byproducts(reading, weights)
        except Refusal as refusal:
            if candidate.softmaxes:
                first = self._unreadable.get(candidate.contraction, refusal)
                raise cause_of(candidate, first) from None
            return []
        _check_samples(site)
        if site.step.modes.has_tangents:  # Their kernel takes plain keys, in order.
            return [site.refined()]
        ways = [self._by_chosen_keys(candidate, reading, site)]
        if not site.step.modes.entered and (stored := self._as_stored(site)):
            ways += [x for x in (with_indexed_keys(stored), stored) if x and beats_a_copy(x)]
        return [x.refined() for x in (*ways, with_indexed_keys(site), site) if x is not None]

    def _check_respelled(self, candidate: Candidate) -> None:
        """Refuse a softmax of the record's if the program would go on computing its own."""
        drops = any(x.name == "native_dropout" for x in candidate.upstream)
        for own in (x.stands_for for x in candidate.softmaxes):
            if (
                own
                and own.is_live
                and (drops or all(own not in x.upstream for x in self._candidates))
            ):
                raise Refusal(Reason.WEIGHTS_USED)

    def _by_chosen_keys(self, candidate: Candidate, reading: Reading, dense: Site) -> Site | None:
        """The site as a lookup of the keys that its mask leaves, where that is faster."""
        if not any(x.part for x in dense.byproducts) and (lister := lister_for(candidate, dense)):
            with falling_back("visit only the keys that a mask leaves"):
                site = _with_byproducts(Reading(candidate, reading.scored, lister), [])
                if [x.value for x in site.byproducts] == [x.value for x in dense.byproducts]:
                    stored = self._as_stored(site) if len(site.parts) == 1 else None
                    # A scale's formula would not follow its key into the list.
                    return with_chosen_keys(
                        stored if stored and not stored.parts[0].dequantised else site
                    )
        return None

    def _as_stored(self, site: Site) -> Site | None:
        return with_stored_cache(site) if self._reads_caches(site.result.value.device) else None

    def _cuts_of(self, candidate: Candidate) -> list[Size]:
        """Where the stretches start that any site takes from the same softmax."""
        softmaxes = tuple(candidate.softmaxes)
        if softmaxes not in self._cuts:
            cuts = self._cuts[softmaxes] = []
            for other in (x for x in self._candidates if x.upstream.keys() & softmaxes):
                with suppress(Refusal):
                    excerpts = (part.term.softmax.excerpt for part in _read(other).site.parts)
                    cuts += (x.stretch.offset for x in excerpts if x)
        return self._cuts[softmaxes]

    def _can_fuse(self, contraction: Value) -> bool:
        if contraction not in self._is_readable:
            try:
                found = any(map(_read, self._ending_in.get(contraction, [])))
            except Refusal as refusal:
                found, self._unreadable[contraction] = False, refusal
            self._is_readable[contraction] = found
        return self._is_readable[contraction]


def _read(candidate: Candidate, cuts: Sequence[Size] = ()) -> Reading:
    """The reading for the first choice of query-key products that passes all checks."""
    refusals = []
    for products in candidate.product_choices():
        try:
            _check_tensors(candidate.contraction)
            if len(scored := candidate.derived_from(products)) > MAX_STEPS:
                raise Refusal(Reason.SIZE, f"more than {MAX_STEPS} steps between the products")
            reading = Reading(candidate, scored, cuts=cuts)
            for part in reading.site.parts:
                if part.products:
                    _check_part(reading.site, part)
                    _check_copies(reading.site, part, candidate)
                elif may_be_zero(extent(part.keys)):
                    raise Refusal(Reason.SIZE, "its count of sinks may be zero")
            return reading
        except Refusal as refusal:
            refusals.append(refusal)
    raise refusals[0] if refusals else Refusal(Reason.NOT_A_PRODUCT)


def _check_tensors(contraction: Value) -> None:
    if contraction.step.modes.transformed or not contraction.is_plain:
        raise Refusal(Reason.TRANSFORMED)
    if contraction.dtype not in FLOATS or contraction.dtype != contraction.source.dtype:
        raise Refusal(Reason.DTYPE)
    if any(hint(size) == 0 for factor in contraction.inputs for size in factor.shape):
        raise Refusal(Reason.SIZE, "it is empty")


def _check_part(site: Site, part: Part) -> None:
    term = part.term
    head_dims = (sum(hint(extent(x.features)) for x in part.products), hint(extent(site.features)))
    if min(head_dims) == 0 or max(head_dims) > MAX_HEAD_DIM:
        raise Refusal(Reason.SIZE, f"a head_dim of {head_dims[0]} and of {head_dims[1]}")
    if not part.keys:
        is_alone = len(site.parts) == 1
        raise Refusal(Reason.ONE_KEY) if is_alone else Refusal(Reason.SIZE, "a stretch has one key")
    dtypes = {product.dtype for product in part.products}
    if len(dtypes) > 1 or not dtypes <= set(FLOATS):
        raise Refusal(Reason.DTYPE)
    row_terms = [x for x in (term.shift, term.softmax.sink) if x is not None]
    if not axes_in(*row_terms).isdisjoint(part.keys):
        raise Refusal(Reason.NOT_A_SOFTMAX, "its shift varies with the key")
    key_axes = set().union(*(product.key.axes for product in part.products))
    if key_axes.isdisjoint(part.keys):
        raise Refusal(Reason.NOT_A_PRODUCT, "neither factor varies with the key")
    if not site.rows and not part.keyed_axes.intersection(site.outer) <= key_axes:
        raise Refusal(Reason.NOT_ATTENTION, "each row mixes values of its own")
    if not term.is_normalised and key_axes.isdisjoint(site.outer):
        raise Refusal(Reason.NOT_A_SOFTMAX, "it is two linear layers")


def _check_copies(site: Site, part: Part, candidate: Candidate) -> None:
    """Refuse if keys or values, broadcast to one shape, would outgrow all the program has."""
    rows = hint(extent([*part.keyed_axes.intersection(site.outer), *part.keys]))
    scores = hint(extent(site.outer + part.keys))
    matrices = [(x.features, x.key_numel) for x in part.products]
    if part.values:
        matrices.append((site.features, candidate.contraction.inputs[1 - candidate.side].numel))
    if any(rows * hint(extent(features)) > max(scores, numel) for features, numel in matrices):
        detail = "each query has keys or values of its own"
        raise Refusal(Reason.NOT_A_PRODUCT, detail, remedy=_SHARE_ROWS)


def _check_samples(site: Site) -> None:
    """Refuse one query that `vmap` maps past shared keys, if the call would copy those for each."""
    if site.rows or not site.step.modes.entered:
        return
    holders = (x.value.holder for y in site.parts[0].products[:1] for x in (y.query, y.key))
    vmaps = [count_vmaps(example_of(x.node)) for x in holders if x]
    if len(vmaps) == 2 and vmaps[0] > vmaps[1] and not with_indexed_keys(site):
        remedy = "Multiply all the queries with the keys at once, and keep vmap for the batch."
        raise Refusal(Reason.TRANSFORMED, "vmap over single queries that share keys", remedy=remedy)


def _with_byproducts(reading: Reading, weights: list[Byproduct]) -> Site:
    """The site with the weights and statistics that the program uses elsewhere.

    The call moves up to the first of them, if its inputs exist by then.
    """
    site = reading.site
    if len(site.parts) > 1:
        return site
    describer = reading.describers[0]
    [term] = reading.terms_of(describer, reading.weights)
    maxima = find_maxima(describer, term, site.parts[0])
    if weights and site.step.modes.has_tangents:
        raise Refusal(Reason.WEIGHTS_USED, "no kernel gives their tangent")
    if not all(_step_for(x, site) for x in weights):
        raise Refusal(Reason.WEIGHTS_USED, "the values do not exist yet at the softmax")
    found = [*weights, *find_statistics(describer, term), *maxima]
    steps = {x: step for x in found if (step := _step_for(x, site))}
    first = min([site.step, *steps.values()], key=lambda step: step.time)
    return replace(site, step=first, byproducts=tuple(steps))


def _step_for(byproduct: Byproduct, site: Site) -> Step | None:
    """The latest step that the call can precede to give a byproduct. None if there is none."""
    step: Step | None = byproduct.value.step
    if byproduct.kind == "row_max":  # It may be taken under `no_grad`, where the call cannot stand.
        while step and step.modes != site.step.modes:
            step = step.previous
    if step is None or step.modes != site.step.modes:
        return None
    step = min(step, site.step, key=lambda x: x.time)
    sources = (x for part in (site.parts[0], byproduct.part) if part for x in part.sources)
    return step if all(x.value.is_reachable_at(step) for x in sources) else None

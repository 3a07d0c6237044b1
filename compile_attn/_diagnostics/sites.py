"""Makes the sites of a report from what the pass did, and from the calls that then ran."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from compile_attn import lowerings
from compile_attn._diagnostics.breaks import Blame
from compile_attn._diagnostics.features import features_of, features_of_library_call
from compile_attn._diagnostics.findings import CUTS_A_SITE, Reason, Site
from compile_attn._diagnostics.flow import StraySite
from compile_attn._diagnostics.formula import formula_of
from compile_attn._diagnostics.picture import picture_of
from compile_attn._diagnostics.places import Place, line_at
from compile_attn._ir.calculus import is_dense
from compile_attn._ir.call import Call
from compile_attn._ir.expr import walk
from compile_attn._torch.fakes import hint_of
from compile_attn.patterns import Outcome, refusal
from compile_attn.patterns.axes import hint
from compile_attn.patterns.meshes.strategies import Strategy
from compile_attn.patterns.values import Value

_OPERANDS = ("query", "key", "value")


def of_outcome(outcome: Outcome, place: Place) -> Site:
    """The site for one outcome of the pass. `as_called` completes a fused one at run time."""
    value = outcome.value
    if outcome.refusal is not None:
        site = _refused(place, outcome.refusal)
        if value is None:
            return site
        return replace(site, shapes=_shapes(weights=value), dtype=_name(value.dtype))
    site = Site(outcome.call is not None, *line_at(place.location), place.module)
    if estimate := outcome.estimate:
        if not estimate.is_worth_fusing:
            site = _refused(place, refusal.Refusal(refusal.Reason.FASTER_AS_WRITTEN))
        site = replace(site, gain=float(f"{estimate.gain:.2g}"))
    if value is None:
        return site
    shapes = _shapes(**{name: value[name] for name in _OPERANDS if name in value.arguments})
    site = replace(site, backend="pytorch", shapes=shapes, dtype=_name(value.dtype))
    return replace(site, features=features_of_library_call(value.arguments, shapes))


def of_stray(stray: StraySite, breaks: list[Blame]) -> Site:
    """The site for attention that no single graph holds, perhaps because of these `breaks`."""
    if not breaks:
        site = _refused(stray.place, refusal.Refusal(refusal.Reason.NOT_COMPILED))
    else:
        location, effect, remedy = breaks[0]
        reason, detail = refusal.Reason.GRAPH_BREAK, ""
        if effect != CUTS_A_SITE:
            reason, detail = refusal.Reason.NOT_COMPILED, "because of a graph break"
        site = _refused(stray.place, refusal.Refusal(reason, detail, location, remedy))
    weights = stray.origin
    shapes = {"weights": weights.shape} if weights.shape else {}
    return replace(site, shapes=shapes, dtype=_name(weights.dtype))


def as_called(site: Site, call: Call, backend: str, saves_weights: bool) -> Site:
    """`site` with what only a real call tells: shapes, features, lowering and mask."""
    choice, operands = lowerings.choice(backend, call), (call.q, call.k, call.v)
    weights = math.prod(call.q.shape[:3]) * call.keys * call.dtype.itemsize
    return replace(
        site,
        shapes={name: tuple(x.shape) for name, x in zip(_OPERANDS, operands, strict=True)},
        dtype=_name(call.dtype),
        features=features_of(call),
        backend=choice.name,
        fallback=choice.unsupported_reason,
        formula=formula_of(call.spec.score, call.sizes),
        memory_saved=weights if saves_weights and not call.spec.returned_weights else 0,
        mask=picture_of(call),
    )


def on_a_mesh(site: Site, strategy: Strategy) -> Site:
    """`site`, which `as_called` has completed for one rank, with what holds for all together."""
    problem = strategy.problem
    spec, tensors = problem.spec, [x.tensor for x in problem.operands]
    q, k, v = (x.to_local().new_empty(()).expand(x.shape) for x in tensors[:3])
    captured = [x.full_tensor() for x in tensors[3 + spec.has_sink :]]
    whole = Call(spec, q, k, v, None, None, (), captured, problem.sizes)
    site = replace(site, features=features_of(whole), formula=formula_of(spec.score, whole.sizes))
    if problem.ranks == 1:
        return site
    return replace(site, strategy=strategy.name, bytes_sent=strategy.bytes_sent())


def dense_masks(call: Call) -> list[Tensor]:
    """The captured [queries, keys] tensors that the call's mask reads."""
    masking = call.spec.masking
    reads = (x for x in walk(masking.masked, masking.unmasked) if x.op == "read" and is_dense(x))
    return [call.captured[x.value.number] for x in reads]


def _refused(place: Place, why: refusal.Refusal) -> Site:
    culprit = line_at(why.location or place.location)
    reason = Reason(why.reason.code, str(why), why.remedy, *culprit)
    return Site(False, *line_at(place.location), place.module, reason=reason)


def _shapes(**values: Value) -> dict[str, tuple[int, ...]]:
    """None at all, if a size depends on data."""
    if any(hint_of(size) is None for x in values.values() for size in x.shape):
        return {}
    return {name: tuple(map(hint, x.shape)) for name, x in values.items()}


def _name(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")

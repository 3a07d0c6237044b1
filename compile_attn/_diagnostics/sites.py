"""Makes the sites of a report from what the pass did, and from the calls that then ran."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from compile_attn import lowerings
from compile_attn._diagnostics.features import features_of, features_of_library_call
from compile_attn._diagnostics.findings import Reason, Site
from compile_attn._diagnostics.flow import StraySite
from compile_attn._diagnostics.formula import formula_of
from compile_attn._diagnostics.picture import picture_of
from compile_attn._diagnostics.places import Place, line_at
from compile_attn._ir.calculus import is_dense
from compile_attn._ir.call import Call
from compile_attn._ir.expr import walk
from compile_attn._torch.fakes import hint_of
from compile_attn.patterns import Outcome, refusal
from compile_attn.patterns.values import Value

_OPERANDS = ("query", "key", "value")


def of_outcome(outcome: Outcome, place: Place) -> Site:
    """The site for one outcome of the pass. `as_called` completes a fused one at run time."""
    value = outcome.value
    if outcome.refusal is not None:
        site = _refused(place, outcome.refusal)
        if value is None:
            return site
        return replace(site, shapes={"weights": _shape(value)}, dtype=_name(value.dtype))
    site = Site(outcome.call is not None, *line_at(place.location), place.module)
    if estimate := outcome.estimate:
        if not estimate.is_worth_fusing:
            site = _refused(place, refusal.Refusal(refusal.Reason.FASTER_AS_WRITTEN))
        site = replace(site, gain=float(f"{estimate.gain:.2g}"))
    if value is None:
        return site
    shapes = {name: _shape(value[name]) for name in _OPERANDS if name in value.arguments}
    site = replace(site, backend="pytorch", shapes=shapes, dtype=_name(value.dtype))
    return replace(site, features=features_of_library_call(value.arguments, shapes))


def of_stray(stray: StraySite, breaks: list[str]) -> Site:
    """The site for attention that spans several graphs. `breaks` are the locations inside it."""
    if breaks:
        why = refusal.Refusal(refusal.Reason.GRAPH_BREAK, location=breaks[0])
    else:
        why = refusal.Refusal(refusal.Reason.NOT_COMPILED)
    site, weights = _refused(stray.place, why), stray.origin
    return replace(site, shapes={"weights": weights.shape}, dtype=_name(weights.dtype))


def as_called(site: Site, call: Call, backend: str) -> Site:
    """`site` with what only a real call tells: shapes, features, lowering and mask."""
    choice, operands = lowerings.choice(backend, call), (call.q, call.k, call.v)
    weights = math.prod(call.q.shape[:3]) * call.keys * call.v.dtype.itemsize
    return replace(
        site,
        shapes={name: tuple(x.shape) for name, x in zip(_OPERANDS, operands, strict=True)},
        dtype=_name(call.v.dtype),
        features=features_of(call),
        backend=choice.name,
        fallback=choice.unsupported_reason,
        formula=formula_of(call.spec.score, call.sizes),
        memory_saved=0 if call.spec.returned_weights else weights,
        mask=picture_of(call),
    )


def dense_masks(call: Call) -> list[Tensor]:
    """The captured [queries, keys] tensors that the call's mask reads."""
    masking = call.spec.masking
    reads = (x for x in walk(masking.masked, masking.unmasked) if x.op == "read" and is_dense(x))
    return [call.captured[x.value.number] for x in reads]


def _refused(place: Place, why: refusal.Refusal) -> Site:
    culprit = line_at(why.location or place.location)
    reason = Reason(why.reason.code, str(why), why.reason.remedy, *culprit)
    return Site(False, *line_at(place.location), place.module, reason=reason)


def _shape(value: Value) -> tuple[int, ...]:
    return tuple(hint_of(size) or 0 for size in value.shape)


def _name(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")

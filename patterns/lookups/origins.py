"""Follows a copy of keys or values back, through indexing and `cat`, to the tensors behind it."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch

from compile_attn._ir.expr import TRUE, Expr, walk
from compile_attn._ir.spec import QUANTISED
from compile_attn.patterns.axes import (
    At,
    Axis,
    Span,
    axes_in,
    identify,
    index_expr,
    lies_within,
    shifted,
    size_expr,
    with_position,
)
from compile_attn.patterns.describe import Describer, has_rule
from compile_attn.patterns.limits import MAX_INLINED, MAX_POOLS
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.rules import VIEWS
from compile_attn.patterns.rules.indexing import INDEXINGS, pieces_of
from compile_attn.patterns.site import Part, Site
from compile_attn.patterns.sources import Source
from compile_attn.patterns.values import Value

_Follower = TypeVar("_Follower", bound="Follower")


@dataclass(frozen=True)
class Origin:
    """A tensor that keys or values were copied from, and the place in it."""

    source: Source  # The place of a feature is never a formula.
    is_here: Expr = TRUE  # Of several origins, the first for which this holds has the element.
    is_indexed: bool = False

    @property
    def formulas(self) -> list[Expr]:
        return [x for x in self.source.at if isinstance(x, Expr)]


@dataclass
class Follower(Describer):
    """A describer that inlines only indices, and those as far back as it can.

    A program may compute the same ones twice, for its keys and for its values. They then get one
    formula.
    """

    _reads: dict[Hashable, Expr] = field(default_factory=dict)

    @classmethod
    def of(cls: type[_Follower], site: Site, part: Part) -> _Follower:
        result, spans = site.result.value, (Span(site.outer),)
        return cls(site.step, result.device, result.dtype, spans, Span(part.keys), set())

    def origins(self, value: Value, at: At, features: set[Axis]) -> list[Origin]:
        """The earliest reachable tensors that hold `value[at]`."""
        own = None
        with suppress(Refusal):
            own = self._itself(value, at, features)
        try:
            behind = self._behind(value, at, features)
        except Refusal:
            if own is None:
                raise
            return [own]
        return [own] if own and _is_handier(own, behind) else behind

    def reads_dense(self, x: Expr) -> bool:
        return False

    def _itself(self, value: Value, at: At, features: set[Axis]) -> Origin:
        places = zip(at, value.shape, strict=True)
        at = tuple(x if lies_within(x, 0, size) else index_expr(x) for x, size in places)
        origin = Origin(Source(value, at, self.has_gradient(value)))
        spanned = [axis for x in at if isinstance(x, Span) for axis in x.atoms]
        if len(set(spanned)) < len(spanned) or not features.isdisjoint(axes_in(*origin.formulas)):
            raise Refusal(Reason.NOT_A_PRODUCT)
        if not value.is_reachable_at(self.step):
            raise Refusal(Reason.OVERWRITTEN)
        return origin

    def _behind(self, value: Value, at: At, features: set[Axis]) -> list[Origin]:
        if is_reinterpreted(value):
            return [_viewed_like(value, x) for x in self.origins(value.source, at, features)]
        is_kept_anyway = value.escapes and value.name == "cat"
        if has_rule(value) and not self._is_detached(value) and not is_kept_anyway:
            if value.name in VIEWS:
                return self.origins(value.source, VIEWS[value.name](value, at), features)
            if value.is_float_cast and _is_widened(value):
                return self.origins(value.source, at, features)
            if value.name in INDEXINGS:
                place = INDEXINGS[value.name](self, value, at)
                found = self.origins(value.source, place, features)
                return [replace(origin, is_indexed=True) for origin in found]
            if value.name == "cat":
                return self._joined(value, at, features)
        raise Refusal(Reason.UNKNOWN_STEP, value.name)

    def _joined(self, value: Value, at: At, features: set[Axis]) -> list[Origin]:
        dim, position, pieces = value["dim"], at[value["dim"]], pieces_of(value)
        if within := [x for x in pieces if lies_within(position, x[1], x[0].shape[dim])]:
            pieces = within
        elif not self.varies_with_key((position,)) or not features.isdisjoint(axes_in(position)):
            raise Refusal(Reason.NOT_A_PRODUCT)
        found: list[Origin] = []
        for n, (piece, start) in enumerate(pieces, 1):
            if torch.promote_types(piece.dtype, value.dtype) != value.dtype:
                raise Refusal(Reason.DTYPE)
            stop = size_expr(start + piece.shape[dim])
            is_here = TRUE if n == len(pieces) else index_expr(position) < stop
            own = self.origins(piece, with_position(at, dim, shifted(position, -start)), features)
            found += (replace(origin, is_here=is_here & origin.is_here) for origin in own)
        if len(found) > MAX_POOLS:
            raise Refusal(Reason.NOT_A_PRODUCT)
        return found

    def _describe(self, value: Value, at: At) -> Expr:
        if value.is_synthetic or not value.dtype.is_floating_point:
            with suppress(Refusal):
                if len(walk(x := self._by_rule(value, at))) <= MAX_INLINED:
                    return x
        x = self._capture(value, at)
        return self._reads.setdefault((x.value.value, identify(x.value.at)), x)


def is_reinterpreted(value: Value) -> bool:
    """Whether `value` views 8 bits as another type, as where a buffer of bytes holds float8.

    PyTorch follows such a view with a `detach`, which counts too.
    """
    is_view = value.name == "detach" or (value.name == "view" and "dtype" in value.arguments)
    return is_view and value.dtype in QUANTISED and value.source.dtype in QUANTISED


def _viewed_like(view: Value, origin: Origin) -> Origin:
    """The origin with the type of `view`, as if the program had taken that view of it first."""
    whole = origin.source.value
    viewed = replace(
        view,
        shape=whole.shape,
        strides=whole.strides,
        time=whole.time,
        memory=whole.memory,
        arguments=view.arguments | {"self": whole},
        inputs=(whole,),
        holder=None,
    )
    return replace(origin, source=replace(origin.source, value=viewed))


def _is_widened(cast: Value) -> bool:
    return torch.promote_types(cast.source.dtype, cast.dtype) == cast.dtype


def _is_handier(own: Origin, behind: list[Origin]) -> bool:
    """Whether to read a view and not its source: it is free, and may spare divisions."""
    value, other = own.source.value, behind[0].source.value
    is_view = len(behind) == 1 and value.memory is other.memory and value.numel <= other.numel
    return is_view and len(own.formulas) < len(behind[0].formulas)

"""Helpers for tensors that are put together from pieces, by `cat`, `pad` or a slice's edit."""

from __future__ import annotations

from typing import TYPE_CHECKING

from compile_attn._ir.calculus import requires_grad
from compile_attn._ir.expr import Expr, substitute, walk, where
from compile_attn._torch.fakes import may_be_zero
from compile_attn.patterns.axes import Position, Span, lies_within, shifted, with_position
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.rules.reductions import CONTRACTIONS, ROW_LEAVES
from compile_attn.patterns.values import Size

if TYPE_CHECKING:
    from compile_attn.patterns.describe import Describer

_LINEAR = frozenset({"add", "sub", "neg", "where", "cast", "narrow", "detach", "read"})


def pieced(is_first: Expr, first: Expr, second: Expr) -> Expr:
    """`where` for two pieces, each of which has no value outside its own stretch."""
    return where(is_first, _confined(first, is_first, second), _confined(second, ~is_first, first))


def check_readable(piece: Expr, length: Size) -> None:
    """Outside its stretch, a piece is read at its nearest element. So it must have one."""
    if "read" in piece.ops and may_be_zero(length):
        raise Refusal(Reason.SIZE, "a piece of a tensor may be empty")


def along_all_keys(describer: Describer, piece: Expr, position: Position) -> Expr:
    """A piece of one key, restated over the same product as its neighbours.

    It counts only where `position` is zero. The site then has one product, and not two.
    """
    parts, wider = set(walk(piece)), {}
    for value, at, x in list(describer.described.values()):
        if value.name in CONTRACTIONS and x in parts and describer.is_along_keys(position):
            for dim in (-2, -1):
                if isinstance(own := at[dim], Span) and not own.axes:
                    place = shifted(position, own.offset)
                    if lies_within(place, 0, value.shape[dim]):
                        wider[x] = describer.element(value, with_position(at, dim, place))
    return substitute(piece, wider)


def _confined(piece: Expr, is_here: Expr, neighbour: Expr) -> Expr:
    """The piece with its inputs zeroed outside `is_here`.

    There its formula may be infinite, which would turn a gradient of zero into NaN.
    """
    shared = set(walk(neighbour))
    own = [x for x in walk(piece) if x not in shared]
    is_weights = bool(piece.ops & ROW_LEAVES)
    if is_weights or all(map(_has_finite_derivative, own)):
        return piece
    inputs = [x for x in walk(piece) if x in shared or x.op in ("product", "read")]
    return substitute(piece, {x: where(is_here, x, 0) for x in inputs if _has_gradient(x)})


def _has_finite_derivative(x: Expr) -> bool:
    if x.op in ("mul", "div") and not (x.args[1].indices or _has_gradient(x.args[1])):
        return True
    return x.op in _LINEAR or not x.args or not _has_gradient(x)


def _has_gradient(x: Expr) -> bool:
    return x.dtype.is_floating_point and ("product" in x.ops or requires_grad(x))

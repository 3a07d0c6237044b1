"""Named axes, in which recognition follows an element through views.

A dimension is a tuple of axes, and a view only regroups or splits them. So no index arithmetic is
left to simplify, unless a reshape cuts across axes.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from compile_attn._ir.expr import Expr, clamp_to, const, index, node
from compile_attn._ir.linear import extremes_of
from compile_attn._torch.fakes import guard_on, symbol_of, typical_of
from compile_attn.patterns.values import Size


@dataclass(eq=False)
class Axis:
    """One axis of the program's tensors. Axes are equal only if they are the same object."""

    size: Size
    parts: tuple[Axis, ...] = ()  # Once a view has split it: outer, then inner.


Axes = tuple[Axis, ...]


def atoms(axes: Iterable[Axis]) -> Axes:
    """The finest axes that these have been split into so far, outermost first."""
    return tuple(atom for axis in axes for atom in (atoms(axis.parts) if axis.parts else [axis]))


def extent(axes: Iterable[Axis]) -> Size:
    """The product of the axes' sizes."""
    return math.prod(axis.size for axis in axes)


@dataclass(frozen=True, eq=False)
class Span:
    """An index that counts through some axes, the last fastest, from an offset.

    It may overhang its dimension where a `where` discards the element. Reads are clamped.
    """

    axes: Axes = ()
    offset: Size = 0

    @classmethod
    def over(cls, size: Size) -> Span:
        """A span over one new axis of this size, or over none if the size is 1."""
        return cls(() if same(size, 1) else (Axis(size),))

    @property
    def atoms(self) -> Axes:
        return atoms(self.axes)

    def covers(self, size: Size) -> bool:
        """Whether the span passes over all of a dimension of this size."""
        return same(self.offset, 0) and agree(extent(self.axes), size)


Position = Span | Expr  # An index along one dimension. A formula is the last resort.
At = tuple[Position, ...]  # A place in a tensor: one position for each dimension.


def hint(size: Size) -> int:
    """The value of a size in the call that is being compiled, or a guess. It adds no guard."""
    return typical_of(size)


def are_fixed(*sizes: Size) -> bool:
    return all(isinstance(size, int) for size in sizes)


def same(a: Size, b: Size) -> bool:
    """Whether two sizes are equal for all inputs. It adds no guard."""
    return bool(statically_known_true(a == b))


def agree(a: Size, b: Size) -> bool:
    """Whether two sizes are equal now. If sympy cannot prove that for all inputs, it guards."""
    return hint(a) == hint(b) and guard_on(a == b)


def at_most(a: Size, b: Size) -> bool:
    """Whether `a <= b` now, with a guard if sympy cannot prove it. False adds no guard."""
    return hint(a) <= hint(b) and guard_on(a <= b)


def lies_within(position: Position, start: Size, size: Size) -> bool:
    """Whether a position stays in [start, start + size). False for any formula."""
    if not isinstance(position, Span):
        return False
    stop = position.offset + extent(position.axes)
    fits_now = hint(start) <= hint(position.offset) and hint(stop) <= hint(start + size)
    return fits_now and at_most(start, position.offset) and at_most(stop, start + size)


def memory_order(strides: Sequence[Size]) -> list[int]:
    """The dimensions, outermost first."""
    return sorted(range(len(strides)), key=lambda n: -hint(strides[n]))


def laid_out_like(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """`x` with its dimensions in the memory order of `like`, on which later views may rely."""
    order = memory_order(like.stride())
    return x.permute(order).contiguous().permute([order.index(n) for n in range(x.dim())])


def size_expr(size: Size) -> Expr:
    symbol = symbol_of(size)
    if isinstance(symbol, int) or symbol.is_number:
        return const(int(symbol), torch.int64)
    return node("size", torch.int64, value=symbol)


def index_expr(position: Position) -> Expr:
    if isinstance(position, Expr):
        return position
    offset = size_expr(position.offset)
    return index(position.atoms) + offset if position.axes else offset


def axes_in(*positions: Position) -> set[Axis]:
    """The atoms that the positions vary along."""
    groups = (axes for x in positions for axes in (x.indices if isinstance(x, Expr) else [x.axes]))
    return {atom for axes in groups for atom in atoms(axes)}


def identify(at: At) -> Hashable:
    """A hashable key that equal places share."""
    return tuple(x if isinstance(x, Expr) else (x.atoms, symbol_of(x.offset)) for x in at)


def is_whole(at: At, shape: Sequence[Size]) -> bool:
    """Whether `at` passes over every element, and is no formula."""
    return all(isinstance(x, Span) and x.covers(size) for x, size in zip(at, shape, strict=True))


def with_position(at: At, dim: int, position: Position) -> At:
    dim %= len(at)
    return (*at[:dim], position, *at[dim + 1 :])


def shifted(position: Position, by: Size) -> Position:
    if isinstance(position, Span):
        return Span(position.axes, position.offset + by)
    return position + size_expr(by)


def clamp(x: Expr, size: Size) -> Expr:
    low, high = extremes_of(x)
    is_inside = isinstance(size, int) and 0 <= low <= high < size
    return x if is_inside else clamp_to(x, size_expr(size - 1))


def clamped(position: Position, size: Size) -> Position:
    """The position, forced into a dimension of this size where it may overhang."""
    return position if lies_within(position, 0, size) else clamp(index_expr(position), size)


def flat_index(places: Iterable[tuple[Expr, Size]]) -> Expr:
    """The row-major index, from an index and a size for each dimension."""
    flat = const(0, torch.int64)
    for x, size in places:
        flat = _count_on(flat, size_expr(size), x)
    return flat


def broadcast(at: At, shape: Sequence[Size]) -> At:
    """The place in an operand of `shape` that the place `at` of a broadcast result reads."""
    own = at[len(at) - len(shape) :]
    return tuple(Span() if same(size, 1) else x for x, size in zip(own, shape, strict=True))


def reshape(at: At, shape: Sequence[Size], new_shape: Sequence[Size]) -> At:
    """The place of the same element, in row-major order, in a tensor of another shape."""
    given = [(x, size) for x, size in zip(at, shape, strict=True) if not same(size, 1)]
    wanted = [size for size in new_shape if not same(size, 1)]
    found: list[Position] = []
    while given and wanted:  # Take the shortest runs of dimensions that hold the same elements.
        run, sizes = [given.pop(0)], [wanted.pop(0)]
        while given or wanted:
            have, want = math.prod(size for _, size in run), math.prod(sizes)
            if agree(have, want):
                break
            if given and (hint(have) < hint(want) or not wanted):
                run.append(given.pop(0))
            else:
                sizes.append(wanted.pop(0))
        found += _regroup(run, sizes) or _unravel(run, sizes)
    places = iter(found)
    return tuple(Span() if same(size, 1) else next(places, Span()) for size in new_shape)


def _regroup(run: list[tuple[Position, Size]], sizes: list[Size]) -> list[Position] | None:
    """A reshape as a regrouping of axes, which may split one. None if it is no such thing."""
    if len(run) == len(sizes) == 1:
        return [run[0][0]]
    if not is_whole(*zip(*run, strict=True)):
        return None
    left = [atom for span, _ in run if isinstance(span, Span) for atom in span.atoms]
    spans: list[Position] = []
    for size in reversed(sizes[1:]):
        taken: list[Axis] = []
        while hint(extent(taken)) * hint(left[-1].size) <= hint(size):
            taken.insert(0, left.pop())
        if not agree(extent(taken), size):  # The dimension ends within the next axis.
            axis, inner = left.pop(), size // extent(taken)
            outer = axis.size // inner
            if not (agree(inner * extent(taken), size) and agree(outer * inner, axis.size)):
                return None
            axis.parts = (Axis(outer), Axis(inner))
            left.append(axis.parts[0])
            taken.insert(0, axis.parts[1])
        spans.insert(0, Span(tuple(taken)))
    return [Span(tuple(left)), *spans]


def _unravel(run: list[tuple[Position, Size]], sizes: list[Size]) -> list[Position]:
    """A reshape by floor division and remainder, which always works."""
    flat = const(0, torch.int64)
    for position, size in run:
        flat = _rejoined(flat, size_expr(size), index_expr(position))
    places: list[Position] = []
    for size in reversed(sizes[1:]):
        places.insert(0, flat % size_expr(size))
        flat = flat // size_expr(size)
    return [_as_position(flat), *places]


def _rejoined(outer: Expr, size: Expr, inner: Expr) -> Expr:
    if inner.op == "remainder" and inner.args[1] is size and outer is inner.args[0] // size:
        return inner.args[0]  # An earlier reshape took it apart.
    return _count_on(outer, size, inner)


def _count_on(outer: Expr, size: Expr, inner: Expr) -> Expr:
    return inner if outer.equals(0) else outer * size + inner


def _as_position(x: Expr) -> Position:
    counted, offset = x.args if x.op == "add" else (x, const(0, torch.int64))
    return Span(counted.value, offset.value) if (counted.op, offset.op) == ("index", "const") else x

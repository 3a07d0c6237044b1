"""Views from the program's arrangement of the axes to the operator's, and back."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import fx

from compile_attn.patterns.axes import Axes, atoms, extent, memory_order, same
from compile_attn.patterns.emission.builder import Builder
from compile_attn.patterns.sources import Source
from compile_attn.patterns.values import Size

aten = torch.ops.aten


def arrange(
    builder: Builder, x: fx.Node, source: Source, dimensions: Sequence[Axes], expand: bool
) -> fx.Node:
    """`x`, which holds the source, with these dimensions. Those it lacks expand, or get size 1."""
    assert source.spans is not None
    for dim, (span, size) in enumerate(zip(source.spans, source.value.shape, strict=True)):
        if not span.covers(size):
            x = builder.call(
                aten.slice.Tensor, x, dim, span.offset, span.offset + extent(span.axes)
            )
    return regroup(builder, x, [span.axes for span in source.spans], dimensions, expand)


def regroup(
    builder: Builder,
    x: fx.Node,
    given: Sequence[Axes],
    dimensions: Sequence[Axes],
    expand: bool = False,
) -> fx.Node:
    """As `arrange`, for an `x` whose dimensions are `given`."""
    own = atoms(axis for axes in given for axis in axes)
    wanted = [
        atoms(axes) if expand or not set(own).isdisjoint(atoms(axes)) else () for axes in dimensions
    ]
    order = [axis for axes in wanted for axis in axes]
    x = _permuted(builder, x, own, [axis for axis in order if axis in own])
    if len(order) > len(own):
        x = _reshaped(builder, x, [axis.size if axis in own else 1 for axis in order])
        x = builder.call(aten.expand.default, x, [axis.size for axis in order])
    return _reshaped(builder, x, [extent(axes) for axes in wanted])


def restore(builder: Builder, x: fx.Node, dimensions: Sequence[Axes], target: Source) -> fx.Node:
    """`x`, which has these dimensions, with the shape, type and strides of the target."""
    assert target.spans is not None
    value = target.value
    own = atoms(axis for axes in dimensions for axis in axes)
    x = _permuted(builder, x, own, atoms(axis for span in target.spans for axis in span.axes))
    x = converted(builder, _reshaped(builder, x, value.shape), value.dtype)
    if value.is_overwritten:  # Backward needs the operator's own results.
        x = builder.call_anew(aten.clone.default, x)
    order = memory_order(value.strides)
    x = builder.call(aten.contiguous.default, _reordered(builder, x, order))
    return _reordered(builder, x, [order.index(dim) for dim in range(len(order))])


def converted(builder: Builder, x: fx.Node, dtype: torch.dtype) -> fx.Node:
    return x if builder.example(x).dtype == dtype else builder.call(aten.to.dtype, x, dtype)


def _permuted(builder: Builder, x: fx.Node, own: Axes, order: Sequence[object]) -> fx.Node:
    """`x` with one dimension for each axis, in this order. `x` itself if it has that order."""
    if list(own) == list(order):
        return x
    x = _reshaped(builder, x, [axis.size for axis in own])
    return _reordered(builder, x, [own.index(axis) for axis in order])


def _reordered(builder: Builder, x: fx.Node, dims: list[int]) -> fx.Node:
    return x if dims == sorted(dims) else builder.call(aten.permute.default, x, dims)


def _reshaped(builder: Builder, x: fx.Node, shape: Sequence[Size]) -> fx.Node:
    own = builder.example(x).shape
    if len(own) == len(shape) and all(map(same, own, shape)):
        return x
    return builder.call(aten.reshape.default, x, list(shape))

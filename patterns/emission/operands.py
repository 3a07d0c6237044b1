"""Brings the queries, keys and values of a call into the operator's shapes and types."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import fx

from compile_attn._ir.expr import Expr, apply, index
from compile_attn._ir.spec import QUANTISED
from compile_attn.patterns.axes import Axes, Axis, extent
from compile_attn.patterns.emission.arrange import arrange, converted
from compile_attn.patterns.emission.binding import Binder
from compile_attn.patterns.emission.block_biases import key_axes_of
from compile_attn.patterns.emission.builder import Builder
from compile_attn.patterns.emission.in_graph import InGraph
from compile_attn.patterns.site import Layout, Part, Pool, Site, product_dtype
from compile_attn.patterns.sources import Source

aten = torch.ops.aten

_IDLE_HEAD_DIM = 8  # Of the values that stand in where only the row statistics are wanted.


def operands(
    site: Site, part: Part, layout: Layout, builder: Builder, binder: Binder
) -> list[fx.Node]:
    """The nodes for the queries, and then for the keys and values of each pool."""
    dtype = product_dtype(site, part)

    def held(source: Source, dtype: torch.dtype, is_pool: bool = False) -> fx.Node:
        """The node for an operand. Where eager's backward does not read it, ours gets a copy.

        An input with a gradient that only `matmul` copies is watched: a copy would slow each step.
        """
        value = source.value
        is_watched = value.requires_grad and value.memory.placeholder and value.distributed is None
        if source.is_copied or is_pool or not (source.is_saved or is_watched):
            return builder.kept(value)
        if builder.may_change(value) and not source.is_saved:
            binder.watch(value, dtype)
        return builder.tensor(value)

    def by_query(source: Source, features: Axes, gain: Expr | None = None) -> fx.Node:
        dimensions = [*layout.rows, features]
        x = arrange(builder, held(source, dtype), source, dimensions, expand=True)
        if gain is None:
            return x
        factor = InGraph(builder, dimensions, source.value.device)(gain)
        return builder.call(aten.mul.Tensor, converted(builder, x, gain.dtype), factor)

    def by_key(pool: Pool, source: Source, features: Axes, dtype: torch.dtype) -> fx.Node:
        dimensions = [pool.pages, layout.key_heads, pool.slots, features]
        x = held(source, dtype, part.places is not None)
        return widened(arrange(builder, x, source, dimensions, expand=True), dtype)

    def widened(x: fx.Node, dtype: torch.dtype) -> fx.Node:
        is_stored = part.dequantised and builder.example(x).dtype in QUANTISED
        return x if is_stored else converted(builder, x, dtype)

    def joined(pieces: list[fx.Node]) -> fx.Node:
        pieces = [widened(x, dtype) for x in pieces]
        return pieces[0] if len(pieces) == 1 else builder.call(aten.cat.default, pieces, -1)

    queries = [by_query(x.query, x.features, x.gain) for x in part.latent or part.products]
    codes = []
    for bias in part.biases:
        features = key_axes_of(bias, part)
        # The zeros of the code would turn an overflow into NaN.
        x = by_query(bias, features)
        queries.append(builder.call(aten.clamp_min.default, x, torch.finfo(bias.value.dtype).min))
        keys = (layout.b, layout.key_heads, layout.j)
        codes.append(_one_hot(features, keys, builder, bias.value.device))
    found = [joined(queries)]
    in_order = Pool(part.products, part.values, site.features, layout.b, layout.j)
    for pool in part.places.pools if part.places else [in_order]:
        k = joined([*(by_key(pool, x.key, x.features, dtype) for x in pool.products), *codes])
        if pool.values is None:
            idle = builder.call(aten.slice.Tensor, k, -1, 0, _IDLE_HEAD_DIM)
            v = builder.call(aten.detach.default, idle)
        else:
            v = by_key(pool, pool.values, pool.features, site.values_dtype)
        found += [k, v]
    return found


def _one_hot(axes: Axes, keys: Sequence[Axes], builder: Builder, device: torch.device) -> fx.Node:
    """For each key, the one-hot code of its place along `axes`."""
    places = (Axis(extent(axes)),)
    return InGraph(builder, [*keys, places], device).expanded(
        apply("eq", index(axes), index(places))
    )

"""Writes one part of a site into the Dynamo graph, as a call of the operator."""

from __future__ import annotations

import operator
from typing import NamedTuple

import torch
from torch import fx

from compile_attn._ir.expr import Expr
from compile_attn._ir.invoke import TOKEN
from compile_attn._ir.serial import dumps
from compile_attn._ir.spec import STORED, BlockMaskSpec, Cache, Lookup, Spec
from compile_attn.patterns.axes import atoms, axes_in, extent, hint, memory_order, size_expr
from compile_attn.patterns.emission import mild_masks
from compile_attn.patterns.emission.arguments import Arguments
from compile_attn.patterns.emission.binding import Binder
from compile_attn.patterns.emission.block_biases import with_biases_as_features
from compile_attn.patterns.emission.builder import Builder
from compile_attn.patterns.emission.in_graph import InGraph
from compile_attn.patterns.emission.operands import operands
from compile_attn.patterns.layout import choose_layout
from compile_attn.patterns.limits import WIDE_HEAD_DIM
from compile_attn.patterns.policy import Policy
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.rules import VIEWS
from compile_attn.patterns.site import OUT, Byproduct, Layout, Part, Places, Site
from compile_attn.patterns.sources import Source
from compile_attn.patterns.values import Value

aten = torch.ops.aten


class Results(NamedTuple):
    call: fx.Node
    layout: Layout
    out: fx.Node
    row_max: fx.Node
    row_sum: fx.Node
    weights: fx.Node | None


def emit_part(site: Site, part: Part, builder: Builder, policy: Policy) -> Results:
    part = part if part.places or part.has_cache else with_biases_as_features(part)
    layout = part.places.layout if part.places else choose_layout(site, part)
    softmax, result, device = part.term.softmax, site.result.value, site.result.value.device
    binder = Binder(builder, layout, site.outer, device)
    q, *pools = operands(site, part, layout, builder, binder)
    tensors, is_distributed = [q, *pools[:2]], result.distributed is not None
    if is_distributed and not builder.is_distributed(q):
        raise Refusal(Reason.TRANSFORMED, "plain queries beside DTensors")
    if softmax.sink is not None:
        tensors.append(_sink(softmax.sink, layout, builder, device))
    score, weight = binder.bind(softmax.score), binder.bind(part.term.factor)
    has_plain_keys = not (is_distributed or part.places or part.has_cache)
    may_bound = policy.bounds_scores(device) and has_plain_keys
    if may_bound and (mild := mild_masks.mild_terms(softmax.score, layout)):
        score = mild_masks.with_mild_masks(score, [*map(binder.bind, mild)], q, pools[0], builder)
    takes_block_mask = True
    if (block_mask := Spec(score, weight).block_mask) and not is_distributed:
        is_step = not builder.has_backward and hint(builder.example(q).shape[3]) <= WIDE_HEAD_DIM
        lengths = extent(layout.i) if is_step else None, extent(layout.j)
        if takes_block_mask := policy.wants_block_mask(device, block_mask, *lengths):
            tensors.append(_block_mask(block_mask, layout, builder, policy.backend, device))
    arguments = Arguments()
    is_final = part.term.result is OUT and softmax.excerpt is None
    returned = next((x.value.dtype for x in site.byproducts if x.kind == "weights"), None)
    cache = _cache(site, part, layout, builder, arguments) if part.has_cache else None
    values_are_keys = pools[::2] == pools[1::2] and (not cache or cache.key is cache.value)
    spec = Spec(
        arguments.number(score),
        arguments.number(weight),
        has_sink=softmax.sink is not None,
        empty_rows_are_zero=softmax.empty_rows_are_zero or softmax.excerpt is not None,
        heads_last=_wants_heads_last(site.result, layout),
        writes_twice=builder.has_backward and is_final and _leaves_the_graph(result),
        keeps_residual=builder.has_backward
        and policy.wants_residual(builder.example(pools[1]), extent(layout.j)),
        wants_statistics=builder.has_backward or bool(site.byproducts) or not is_final,
        wants_true_maxima=not is_final or any(map(_needs_true_maxima, site.byproducts)),
        returned_weights=returned,
        lookup=_lookup(part.places, values_are_keys, binder, arguments) if part.places else None,
        takes_block_mask=takes_block_mask,
        cache=cache,
    )
    tensors += [*pools[2:], *arguments.tensors]
    tensors += [x for x in dict.fromkeys(binder.watched) if x not in tensors]
    handed_on = [x.value for x in site.byproducts if x.kind == "weights"] + [result] * is_final
    if any(map(_leaves_the_graph, handed_on)):
        tensors.append(builder.call_anew(TOKEN, [0], device=device))
    # The sites of one joined softmax each need the statistics of all its stretches.
    listed = (builder.call_anew if part.values else builder.call)(
        torch.ops.compile_attn.attention.default,
        dumps(spec),
        policy.backend,
        tensors,
        [builder.number(size) for size in arguments.sizes],
    )
    places = range(len(builder.example(listed)))
    nodes = [builder.call_anew(operator.getitem, listed, n) for n in places]
    weights = nodes.pop(0) if returned else None
    return Results(listed, layout, nodes[0], nodes[-2], nodes[-1], weights)


def _needs_true_maxima(byproduct: Byproduct) -> bool:
    """A log-sum-exp is the same under any shift, so FlexAttention's needs none.

    Another might lie on a mesh, which then keeps no statistics, or be priced for a library kernel
    that has no gradient for it.
    """
    return byproduct.kind != "row_lse" or not byproduct.value.step.stores_no_pairs


def _lookup(places: Places, values_are_keys: bool, binder: Binder, arguments: Arguments) -> Lookup:
    formulas = (size_expr(extent(places.layout.j)), places.page, places.slot)
    keys, page, slot = (arguments.number(binder.bind(x)) for x in formulas)
    return Lookup(keys, page, slot, len(places.pools), values_are_keys)


def _cache(site: Site, part: Part, layout: Layout, builder: Builder, arguments: Arguments) -> Cache:
    formulas = []
    for x, features in zip(
        part.dequantised, (part.products[0].features, site.features), strict=False
    ):
        if not axes_in(x).isdisjoint(layout.i):
            raise Refusal(Reason.NOT_A_PRODUCT, "each query picks scales of its own")
        own = Layout(layout.b, layout.key_heads, (), atoms(features), layout.j)
        binder = Binder(builder, own, site.outer, site.result.value.device)
        formulas.append(arguments.number(binder.bind(x)))
    key, value = formulas or (STORED, STORED)
    return Cache(key, value, is_latent=bool(part.latent))


def _sink(logit: Expr, layout: Layout, builder: Builder, device: torch.device) -> fx.Node:
    x = InGraph(builder, list(layout.dimensions.values()), device)(logit)
    return x if builder.example(x).dim() else builder.call(aten.view.default, x, [1] * 4)


def _block_mask(
    spec: BlockMaskSpec, layout: Layout, builder: Builder, backend: str, device: torch.device
) -> fx.Node:
    arguments = Arguments()
    numbered = BlockMaskSpec(arguments.number(spec.masked), arguments.number(spec.unmasked))
    told_apart = spec.indices | {"i", "j"}
    return builder.call(
        torch.ops.compile_attn.tile_plan.default,
        dumps(numbered),
        backend,
        [builder.call(aten.detach.default, x) for x in arguments.tensors],
        [builder.number(size) for size in arguments.sizes],
        [extent(axes) if name in told_apart else 1 for name, axes in layout.dimensions.items()],
        device,
    )


def _wants_heads_last(result: Source, layout: Layout) -> bool:
    assert result.spans is not None
    order = atoms(x for dim in memory_order(result.value.strides) for x in result.spans[dim].axes)
    return bool(layout.h and layout.i) and order.index(layout.i[0]) < order.index(layout.h[0])


def _leaves_the_graph(value: Value) -> bool:
    """Whether the caller gets `value`: itself, a view, or a copy that Inductor may elide."""
    aliases = (user for user in value.users if user.name in VIEWS or user.name == "detach")
    return value.escapes or any(map(_leaves_the_graph, aliases))

"""Finds MLA with absorbed weights: each key is its value, followed by a rotary part.

The program may sum two products, join the two parts with `cat`, or slice the values from the keys.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import torch

from compile_attn._torch.fakes import symbol_of
from compile_attn.patterns.axes import (
    At,
    Axes,
    Span,
    agree,
    atoms,
    broadcast,
    extent,
    hint,
    identify,
    lies_within,
    shifted,
    with_position,
)
from compile_attn.patterns.caches.quantised import STEPS
from compile_attn.patterns.describe import has_rule
from compile_attn.patterns.lookups.origins import Follower, is_reinterpreted
from compile_attn.patterns.rules import VIEWS
from compile_attn.patterns.rules.indexing import INDEXINGS, pieces_of
from compile_attn.patterns.rules.reductions import Product
from compile_attn.patterns.site import Part, Site
from compile_attn.patterns.values import Size, Value

_Element = tuple[Value, At]


def with_latent_keys(site: Site, part: Part) -> Part:
    """The part with only the rotary part as its keys, if their other features are the values."""
    if not site.features or len(part.products) > 2:
        return part
    follower, head_dim_v = Follower.of(site, part), extent(site.features)
    for first, *others in (part.products, part.products[::-1]):
        rest = extent(first.features) - head_dim_v
        is_shaped_so = agree(rest, 0) if others else hint(rest) > 0
        if is_shaped_so and _starts_with_values(first, site, part, follower):
            rotary = others[0] if others else _last_features(first, head_dim_v, follower)
            return replace(part, products=(rotary,), latent=(first, *others))
    return part


def _starts_with_values(product: Product, site: Site, part: Part, follower: Follower) -> bool:
    start = _at_features(product, site.features, 0)
    if start is None or part.values is None:
        return False
    pair = ((product.key.value, start), (part.values.value, part.values.at))
    # Places match only once views have split their axes.
    return any(_are_equal(pair, follower, site.values_dtype) for _ in range(2))


def _last_features(product: Product, start: Size, follower: Follower) -> Product:
    features = Span.over(extent(product.features) - start).axes
    at = _at_features(product, features, start)
    assert at is not None
    piece = _piece(product.key.value, at)
    key = follower.matrix(*piece) if piece else replace(product.key, at=at)
    return replace(product, key=key, features=features)


def _at_features(product: Product, features: Axes, start: Size) -> At | None:
    """The place of some features of a key. None if they have no dimension to themselves."""
    for dim, span in enumerate(product.key.spans or ()):
        if span.atoms == atoms(product.features):
            return with_position(product.key.at, dim, Span(features, span.offset + start))
    return None


def _are_equal(
    pair: Iterable[_Element], follower: Follower, dtype: torch.dtype | None = None
) -> bool:
    """Whether two elements are the same, or computed alike, once both are cast to `dtype`.

    A program may convert its cache twice, for the keys and for the values.
    """
    (a, a_at), (b, b_at) = (_origin(*x, follower, dtype) for x in pair)
    if a is b:
        return identify(a_at) == identify(b_at)

    def agree_on(x: object, y: object) -> bool:
        if isinstance(x, Value) and isinstance(y, Value):
            places = broadcast(a_at, x.shape), broadcast(b_at, y.shape)
            return _are_equal(zip((x, y), places, strict=True), follower)
        return symbol_of(x) == symbol_of(y)

    is_step = a.name in STEPS or is_reinterpreted(a)
    is_alike = is_step and (a.op, a.name, a.dtype) == (b.op, b.name, b.dtype)
    return is_alike and all(map(agree_on, a.arguments.values(), b.arguments.values()))


def _origin(value: Value, at: At, follower: Follower, dtype: torch.dtype | None) -> _Element:
    """The earliest element of which this one is only a view, a copy, or a cast to `dtype`."""
    behind: _Element | None
    if has_rule(value) and value.name in INDEXINGS:
        behind = value.source, INDEXINGS[value.name](follower, value, at)
    elif has_rule(value) and value.name in VIEWS and value.dtype == value.source.dtype:
        behind = value.source, VIEWS[value.name](value, at)
    elif has_rule(value) and value.is_float_cast and value.dtype == dtype:
        behind = value.source, at
    else:
        behind = _piece(value, at)
    return _origin(*behind, follower, dtype) if behind else (value, at)


def _piece(value: Value, at: At) -> _Element | None:
    """If `value` is a `cat`, the operand that holds all of `value[at]`, and the place in it."""
    for piece, start in pieces_of(value) if value.name == "cat" and has_rule(value) else ():
        dim = value["dim"]
        if piece.dtype == value.dtype and lies_within(at[dim], start, piece.shape[dim]):
            return piece, with_position(at, dim, shifted(at[dim], -start))
    return None

"""`Site`: what recognition found, which is all that emission needs to replace it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from compile_attn._ir.expr import Expr, node
from compile_attn.patterns.axes import At, Axes, Axis, atoms, axes_in
from compile_attn.patterns.rules.reductions import Product, Softmax
from compile_attn.patterns.sources import Source, sources_in
from compile_attn.patterns.values import Step, Value

# What a call of the operator returns for each row, as leaves of `Term.result`.
OUT, ROW_MAX, ROW_SUM = (
    node(f"call_{name}", torch.float32) for name in ("out", "row_max", "row_sum")
)


@dataclass(frozen=True)
class Term:
    """A softmax times a factor. The weights of a site are a sum of these."""

    softmax: Softmax
    factor: Expr  # It does not derive from the product.
    shift: Expr | None  # What the program took from the scores. It must not vary with the key.
    is_normalised: bool = True  # Else the weight is exp(score), and no row sum divides it.
    result: Expr = OUT  # What is then done to whole rows, as a formula of OUT, ROW_MAX and ROW_SUM.


@dataclass(frozen=True)
class Layout:
    """Which axes make up each dimension of a call."""

    b: Axes
    key_heads: Axes
    group: Axes  # The GQA group: along these, queries share their keys and values.
    i: Axes
    j: Axes

    @property
    def h(self) -> Axes:
        return self.key_heads + self.group

    @property
    def rows(self) -> tuple[Axes, Axes, Axes]:
        return self.b, self.h, self.i

    @property
    def dimensions(self) -> dict[str, Axes]:
        return {"b": self.b, "h": self.h, "i": self.i, "j": self.j}

    def lines_up(self, source: Source) -> bool:
        """Whether the tensor has all or none of the axes of each dimension."""
        axes = source.axes
        whole = (axes.isdisjoint(x) or axes.issuperset(x) for x in self.dimensions.values())
        return source.spans is not None and all(whole)


@dataclass(frozen=True, eq=False)
class Pool:
    """The tensors from which a call takes its keys and values."""

    products: tuple[Product, ...]
    values: Source | None
    features: Axes  # Of the values.
    pages: Axes = ()
    slots: Axes = ()

    @property
    def matrices(self) -> list[tuple[Source, Axes]]:
        """The keys and the values, each with its feature axes."""
        keys = [(x.key, x.features) for x in self.products]
        return [*keys, (self.values, self.features)] if self.values else keys

    @property
    def sources(self) -> list[Source]:
        return [source for source, _ in self.matrices]

    @property
    def is_view(self) -> bool:
        """Whether views alone give the operator's shape, with no copy."""
        return all(
            source.merges(atoms(axes))
            for source, features in self.matrices
            for axes in (self.pages, self.slots, features)
        )


@dataclass(frozen=True, eq=False)
class Places:
    """Where indexed keys lie, as in a paged KV cache. It becomes the Spec's `Lookup`."""

    layout: Layout
    pools: tuple[Pool, ...]
    page: Expr
    slot: Expr

    @property
    def is_by_query(self) -> bool:
        return not axes_in(self.page, self.slot).isdisjoint(self.layout.i)


@dataclass(frozen=True, eq=False)
class Part:
    """One call of the operator. The results of a site's parts are added up."""

    term: Term  # Its score has one `product` leaf,
    products: tuple[Product, ...]  # which is the sum of these. With none, it needs no call.
    keys: Axes
    values: Source | None  # None: these keys only add to the sum of a softmax that others share.
    biases: tuple[Source, ...] = ()  # They join the product; see `block_biases`.
    places: Places | None = None  # Then its pools stand in for the keys and the values.
    # For MLA, the program's own products. Their queries meet the values, and then the key above.
    latent: tuple[Product, ...] = ()
    dequantised: tuple[Expr, ...] = ()  # What an element of the keys stands for, and of the values.

    @property
    def has_cache(self) -> bool:
        """Whether its Spec gets a `Cache`."""
        return bool(self.latent or self.dequantised)

    def refined(self) -> Part:
        """The same part, after more views have split its axes."""
        return replace(self, keys=atoms(self.keys))

    def with_score(self, score: Expr) -> Part:
        softmax = replace(self.term.softmax, score=score)
        return replace(self, term=replace(self.term, softmax=softmax))

    @property
    def sources(self) -> list[Source]:
        """What the call reads, other than its sink."""
        gains = (x.gain for x in self.latent or self.products if x.gain is not None)
        captured = sources_in(self.term.softmax.score, self.term.factor, *gains, *self.dequantised)
        sides = [x.query for x in self.latent or self.products] + [x.key for x in self.products]
        return [*([self.values] if self.values else []), *captured, *sides, *self.biases]

    @property
    def keyed_axes(self) -> set[Axis]:
        """The axes along which the keys or the values vary."""
        axes = self.values.axes if self.values else set()
        return axes.union(*(product.key.axes for product in self.products))


@dataclass(frozen=True)
class Byproduct:
    """An intermediate that the program uses outside the site, and that the call can return."""

    kind: str  # "row_max", "row_sum", "row_lse" or "weights"
    value: Value
    at: At  # A maximum may also be over rows, whose axes it then lacks.
    # For a maximum of other scores than the softmax's: a call with no values, that gives it.
    part: Part | None = None


@dataclass(frozen=True)
class Site:
    """One attention: all between a product of queries and keys, and the one with the values."""

    step: Step  # The call goes before it.
    parts: tuple[Part, ...]
    values_dtype: torch.dtype
    outer: Axes  # All axes but the keys and the features.
    rows: Axes  # Those of them that the program has as rows of its matrices.
    features: Axes  # Of the values.
    result: Source  # The value that the call replaces.
    byproducts: tuple[Byproduct, ...] = ()

    @property
    def has_backward(self) -> bool:
        return self.step.modes.grad and self.result.value.requires_grad

    @property
    def shares_statistics(self) -> bool:
        """Whether all its row sums must come from calls with no values, which sites can share.

        Where some of a softmax's weights meet their values in another site, the two give each row
        sum gradients that cancel. They must do so before a call rounds to 16 bits.
        """
        is_split = any(part.products and not part.values for part in self.parts)
        return is_split and self.has_backward and self.values_dtype.itemsize == 2

    def refined(self) -> Site:
        """The same site, after more views have split its axes."""
        parts = tuple(part.refined() for part in self.parts)
        return replace(self, parts=parts, outer=atoms(self.outer), rows=atoms(self.rows))


def product_dtype(site: Site, part: Part) -> torch.dtype:
    """The type in which the call multiplies queries and keys."""
    if part.has_cache:
        return site.values_dtype
    products = part.products
    if part.places:
        products = tuple(x for pool in part.places.pools for x in pool.products)
    given = {side.value.dtype for x in products for side in (x.query, x.key)}
    given |= {bias.value.dtype for bias in part.biases}
    dtype, gains = products[0].dtype, [x.gain for x in products if x.gain]
    # The product of two 16-bit numbers is exact in float32, so an upcast before it changes nothing.
    is_upcast = dtype == torch.float32 and given == {site.values_dtype}
    if is_upcast and not gains and site.values_dtype.itemsize == 2:
        return site.values_dtype
    return torch.float32 if dtype == torch.float16 and not all(map(_keeps_range, gains)) else dtype


def _keeps_range(gain: Expr) -> bool:
    """Whether a float16 query times `gain` can neither overflow nor lose many bits."""
    return gain.op == "const" and 2**-6 <= abs(gain.value) <= 1

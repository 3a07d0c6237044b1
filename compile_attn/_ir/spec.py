"""The Spec: all that one attention site means, with no tensor and no length in it.

    out[b, h, i] = sum over j of softmax_j(score) * weight * v[b, h // group, j]

The formulas are over these leaves:

    product          the dot product of q[b, h, i] and k[b, h // group, j]
    index            b, h, i or j
    size             a run-time integer
    read             a captured tensor that broadcasts to [batch, heads, queries, keys]
    gather           a captured tensor of any shape, at indices that are in range

With a `Lookup`, the keys and values do not lie in order, and formulas say where each one is. With a
`Cache`, they are stored in another form.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from compile_attn._ir.band import Band, band_of
from compile_attn._ir.block_mask import BlockMaskShape
from compile_attn._ir.calculus import backpropagate, is_dense, throughout_tile
from compile_attn._ir.expr import FALSE, LOADS, TRUE, Expr, const, index, node, walk, where
from compile_attn._ir.masking import Masking, conjuncts, find_masks

AXES = ("b", "h", "i", "j")
QUANTISED = (torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2)
STORED = node("stored", torch.float32)


class Slot(NamedTuple):
    """Which captured tensor a `read` or `gather` refers to."""

    number: Any  # Its place in the call. While a call is being built, whatever stands for it.
    requires_grad: bool = False  # If so, only one leaf refers to it.


@dataclass(frozen=True)
class BlockMaskSpec:
    """The two conditions by which a block mask sorts tiles into empty, partial and full."""

    masked: Expr
    unmasked: Expr

    @cached_property
    def indices(self) -> frozenset[str]:
        return self.masked.indices | self.unmasked.indices

    @cached_property
    def captures(self) -> int:
        """How many captured tensors the conditions read."""
        return _count_captured(self.masked, self.unmasked)

    @cached_property
    def band(self) -> Band:
        """The pairs that are not masked, as a band and a rest."""
        return band_of(~self.masked)

    @cached_property
    def is_sharp(self) -> bool:
        """Whether each pair is masked or unmasked, with nothing like a mild bias in between."""
        return set(conjuncts(~self.masked)) == set(conjuncts(self.unmasked))

    @cached_property
    def is_band(self) -> bool:
        """Whether the band is the whole mask."""
        return self.is_sharp and self.band.rest is TRUE

    @cached_property
    def tile_tests(self) -> tuple[Expr, Expr]:
        """Two conditions on a tile: that all its pairs are masked, and that none is."""
        return throughout_tile(self.masked), throughout_tile(self.unmasked)

    @cached_property
    def reads_whole_tiles(self) -> bool:
        """Whether the tests visit every pair of a tile, and not only its two sides."""
        return any(x.op.startswith("tile_") and is_dense(x) for x in walk(*self.tile_tests))


@dataclass(frozen=True)
class Lookup:
    """Indexed keys: key j is `k[page, h // group, slot]`, and its value lies at the same place.

    That covers a paged KV cache, and top-k keys that each query picks. A place outside the tensors
    holds zeros.
    """

    keys: Expr  # How many there are: a constant, or a `size`.
    page: Expr  # Both are formulas of b, j and perhaps i.
    slot: Expr
    pools: int = 1  # Pairs of k and v, through which the slots count on as if they were joined.
    values_are_keys: bool = False  # K = V, as in MLA. The k then gets both gradients.

    @cached_property
    def is_by_query(self) -> bool:
        """Whether the queries of a sequence see different keys."""
        return "i" in self.page.indices | self.slot.indices


@dataclass(frozen=True)
class Cache:
    """Keys and values that are read as a KV cache stores them: `QUANTISED`, latent, or both.

    The formulas say what an element of k or of v stands for. Their leaf `stored` is that element, h
    counts the key heads, and i the features. Their results, and the call's, have the type of q.
    Only the forward pass has kernels for this.
    """

    key: Expr = STORED
    value: Expr = STORED
    is_latent: bool = False  # MLA: a key is its value, followed by the features that k holds.


@dataclass(frozen=True)
class Gradients:
    """The backward formulas of a Spec, over its leaves, `d_score` and `d_weight`."""

    product: Expr | None
    reads: dict[int, Expr]  # By slot. Not yet summed over the pairs that read one element.


@dataclass(frozen=True)
class Spec:
    """The formulas and flags of one site.

    Its fields, and those of its parts and of `BlockMaskSpec`, are the keys of the stored format.
    """

    score: Expr
    weight: Expr  # A factor after the softmax, such as dropout. It does not use the product.
    has_sink: bool = False  # One more logit joins each row's softmax, and has no value.
    empty_rows_are_zero: bool = False  # Else a row of -inf gives NaN.
    heads_last: bool = False  # The result lies in memory as [batch, queries, heads, head_dim].
    # The graph's caller may overwrite the result, so backward gets a copy of its own.
    writes_twice: bool = False
    keeps_residual: bool = False  # See `Outputs.residual`.
    wants_statistics: bool = True  # Else nobody reads the row maxima and sums.
    # Else backward alone reads them, and a row's maximum may be any shift that its sum agrees with.
    wants_true_maxima: bool = True
    is_deterministic: bool = False  # Whether gradients must repeat, whatever PyTorch's setting.
    returned_weights: torch.dtype | None = None  # Of one more result: softmax(score) * weight.
    lookup: Lookup | None = None
    cache: Cache | None = None
    # No NaN or infinity passes through a pair whose score is -inf, so packed sequences never touch.
    isolates: bool = False
    # Else a call has none even under a mask, and a kernel skips only what lies outside its band.
    takes_block_mask: bool = True

    @cached_property
    def masking(self) -> Masking:
        return find_masks(self.score)

    @cached_property
    def block_mask(self) -> BlockMaskSpec | None:
        """The conditions for a block mask. None if the score has no mask."""
        if self.masking.masked is FALSE and self.masking.unmasked is TRUE:
            return None
        return BlockMaskSpec(self.masking.masked, self.masking.unmasked)

    @cached_property
    def has_block_mask(self) -> bool:
        """Whether a block mask is among the tensors of a call."""
        return self.takes_block_mask and self.block_mask is not None

    @cached_property
    def captures(self) -> int:
        """How many captured tensors its formulas read. A call may have more, for autograd."""
        places = (self.lookup.page, self.lookup.slot) if self.lookup else ()
        elements = (self.cache.key, self.cache.value) if self.cache else ()
        return _count_captured(self.score, self.weight, *places, *elements)

    def count_keys(self, k: torch.Tensor, sizes: Sequence[int]) -> int:
        if self.lookup is None:
            return k.shape[2]
        count = self.lookup.keys
        return sizes[count.value] if count.op == "size" else count.value

    def block_mask_shape(self, batch: int, heads: int, queries: int, keys: int) -> BlockMaskShape:
        """The shape of the block mask, with 1 for the axes that the mask does not vary along."""
        indices = self.block_mask.indices if self.block_mask else frozenset()
        return BlockMaskShape(
            batch if "b" in indices else 1, heads if "h" in indices else 1, queries, keys
        )

    @cached_property
    def grad_reads(self) -> dict[int, Expr]:
        """The `read` and `gather` leaves that a gradient reaches, by slot."""
        reached = self.gradients.reads
        leaves = walk(self.score, self.weight)
        return {
            x.value.number: x for x in leaves if _requires_grad(x) and x.value.number in reached
        }

    @cached_property
    def has_table_grads(self) -> bool:
        """Whether a gathered tensor, such as a table of relative biases, needs a gradient."""
        return any(x.op == "gather" for x in self.grad_reads.values())

    @cached_property
    def d_returned(self) -> Expr:
        """The cotangent of the returned weights. Backward gets it as its last captured tensor."""
        if self.returned_weights is None:
            return const(0, self.score.dtype)
        return node("read", self.score.dtype, map(index, AXES), Slot(-1))

    @cached_property
    def gradients(self) -> Gradients:
        """The backward formulas, derived from the score and the weight."""
        found = self._differentiate(self.score)
        if self.isolates and found.product and "product" in found.product.ops:
            # A soft cap's derivative at a NaN would undo the mask's zero.
            return replace(found, product=where(self.masking.masked, 0, found.product))
        return found

    @cached_property
    def unmasked_gradients(self) -> Gradients:
        """The backward formulas for full tiles, derived from the score without its mask."""
        return self._differentiate(self.masking.unmasked_score)

    def _differentiate(self, score: Expr) -> Gradients:
        seeds = {
            score: node("d_score", score.dtype),
            self.weight: node("d_weight", self.weight.dtype),
        }
        reached = backpropagate(seeds)
        product = next((g for x, g in reached.items() if x.op == "product"), None)
        return Gradients(
            product, {x.value.number: g for x, g in reached.items() if _requires_grad(x)}
        )


def _requires_grad(x: Expr) -> bool:
    return x.op in LOADS and x.value.requires_grad


def _count_captured(*formulas: Expr) -> int:
    return max((x.value.number + 1 for x in walk(*formulas) if x.op in LOADS), default=0)

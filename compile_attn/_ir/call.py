"""A Spec together with the tensors of one call, and the tensors that the call returns."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compile_attn._ir.block_mask import BlockMaskShape
from compile_attn._ir.expr import compute_dtype
from compile_attn._ir.spec import BlockMaskSpec, Spec

RESIDUAL_GAIN = 128.0  # A residual is stored so much larger, or it would underflow in float16.


class Outputs(NamedTuple):
    """The tensors that the forward pass writes."""

    outs: tuple[Tensor, ...]  # [batch, heads, queries, head_dim_v]; see `Spec.writes_twice`.
    # Both [batch, heads, queries]. Next to finfo.min, their log-sum-exp would lose the sum.
    row_max: Tensor
    row_sum: Tensor  # Of exp(score - row_max), the sink included.
    weights: Tensor | None = None  # [batch, heads, queries, keys]
    # What the result lost to rounding. In `delta`, all keys of a row would share that error, and
    # it would add up where they and their values have a common part.
    residual: Tensor | None = None

    def listed(self) -> list[Tensor]:
        """The tensors in the order that the operator returns them."""
        found = (self.weights, *self.outs, self.residual, self.row_max, self.row_sum)
        return [x for x in found if x is not None]

    @classmethod
    def unlisted(cls, spec: Spec, listed: Sequence[Any]) -> Outputs:
        """The inverse of `listed`, also for what stands for the tensors."""
        *outs, row_max, row_sum = listed
        weights = None if spec.returned_weights is None else outs.pop(0)
        residual = outs.pop() if spec.keeps_residual else None
        return cls(tuple(outs), row_max, row_sum, weights, residual)


class Cotangents(NamedTuple):
    """What the backward pass needs besides the inputs. All but the first are one number a row."""

    d_out: Tensor
    row_max: Tensor  # Zero on empty rows,
    log2_sum: Tensor  # and so is this.
    delta: Tensor  # d_score = probability * (d_probability - delta)


class Unreduced(NamedTuple):
    """What `Cotangents` are made from, for a lowering that does so in one kernel of its own."""

    d_out: Tensor
    row_max: Tensor
    row_sum: Tensor
    # In a call its rank tells the two forms apart, so `out` stands in if the Spec keeps none.
    residual: Tensor | None

    def reduced(self, out: Tensor) -> Cotangents:
        d_out, row_max, row_sum, residual = self
        products = torch.addcmul(row_sum.new_zeros(1), d_out, out)  # It widens both with no copy.
        if residual is not None:
            products.addcmul_(d_out, residual, value=1 / RESIDUAL_GAIN)
        is_empty = row_sum == 0
        log2_sum = row_sum.masked_fill(is_empty, 1).log2()
        return Cotangents(d_out, row_max.masked_fill(is_empty, 0), log2_sum, products.sum(-1))


class Result(NamedTuple):
    """Forward's result, for a backward kernel that works out `delta` by itself.

    The given `delta` comes from `out`, and so has its rounding error. All keys of a row share that
    error, so it adds up where they have a common part, and dominates where one has all the weight.
    The sum of probability * d_probability has no such error, if the call has all keys of the row.
    """

    out: Tensor
    d_log_sum: Tensor | None = None  # None counts as zero.
    has_all_keys: bool = False  # Else `out` may be from more, as in ring attention.

    def listed(self) -> list[Tensor]:
        """The tensors that follow the `Cotangents` in a call. A second `out` stands for None."""
        if not self.has_all_keys:
            return [self.out]
        return [self.out, self.out if self.d_log_sum is None else self.d_log_sum]

    @classmethod
    def unlisted(cls, out: Tensor, d_log_sum: Tensor | None = None) -> Result:
        if d_log_sum is None:
            return cls(out)
        return cls(out, d_log_sum if d_log_sum.ndim < out.ndim else None, has_all_keys=True)

    @property
    def slack(self) -> float:
        """How far from one a row's probabilities may sum, if the call has all its keys."""
        return math.inf if self.has_all_keys else max(torch.finfo(self.out.dtype).eps / 16, 1e-6)


class Pool(NamedTuple):
    """One K and V of a `Lookup`, both [pages, heads / group, slots, head_dim]."""

    k: Tensor
    v: Tensor


class InputGradients(NamedTuple):
    """The tensors that the backward pass writes. Those that nobody asked for are None."""

    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    reads: dict[int, Tensor]  # By slot.
    further: Sequence[Tensor | None] = ()

    @property
    def pools(self) -> list[tuple[Tensor | None, Tensor | None]]:
        return [(self.k, self.v), *zip(self.further[::2], self.further[1::2], strict=True)]

    def listed(self) -> list[Tensor]:
        found = (self.q, self.k, self.v, *self.further, *self.reads.values())
        return [x for x in found if x is not None]


@dataclass(frozen=True, slots=True)
class Call:
    """A Spec with the tensors and run-time sizes of one call of `attention`."""

    spec: Spec
    q: Tensor  # [batch, heads, queries, head_dim]
    k: Tensor  # [batch, heads / group, keys, head_dim], or the first pool.
    v: Tensor  # [batch, heads / group, keys, head_dim_v]
    sink: Tensor | None  # Broadcasts to [batch, heads, queries, 1].
    block_mask: Tensor | None
    further: Sequence[Tensor]  # The k and v of the second pool, then of the third.
    captured: Sequence[Tensor]
    sizes: Sequence[int]
    result: Result | None = None  # In backward.

    @classmethod
    def unpack(cls, spec: Spec, tensors: Sequence[Tensor], sizes: Sequence[int]) -> Call:
        """Name the operator's `tensors`: they are in the order of the fields, less absent ones."""
        q, k, v, *rest = tensors
        sink = rest.pop(0) if spec.has_sink else None
        block_mask = rest.pop(0) if spec.has_block_mask else None
        count = 2 * (spec.lookup.pools - 1) if spec.lookup else 0
        return cls(spec, q, k, v, sink, block_mask, rest[:count], rest[count:], sizes)

    def listed(self) -> list[Tensor]:
        """The inverse of `unpack`."""
        optional = (x for x in (self.sink, self.block_mask) if x is not None)
        return [self.q, self.k, self.v, *optional, *self.further, *self.captured]

    @property
    def keys(self) -> int:
        return self.spec.count_keys(self.k, self.sizes)

    @property
    def pools(self) -> list[Pool]:
        return [Pool(self.k, self.v), *map(Pool, self.further[::2], self.further[1::2])]

    @property
    def first_captured(self) -> int:
        """Where the captured tensors start in the operator's list."""
        return 3 + (self.sink is not None) + (self.block_mask is not None) + len(self.further)

    @property
    def differentiable(self) -> list[int]:
        """The places in the operator's list that backward reaches, other than the sink's."""
        spec, first = self.spec, self.first_captured
        keys = [1, *range(first - len(self.further), first, 2)]
        places = [first + slot for slot in spec.grad_reads]
        if spec.gradients.product:
            places += [0, *keys]
        values_are_keys = spec.lookup and spec.lookup.values_are_keys
        return sorted({*places, *(keys if values_are_keys else [n + 1 for n in keys])})

    @property
    def dtype(self) -> torch.dtype:
        """That of the result, and of the values as they meet the weights."""
        return self.q.dtype if self.spec.cache else self.v.dtype

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.promote_types(self.spec.score.dtype, compute_dtype(self.dtype))

    @property
    def must_repeat(self) -> bool:
        """Whether the gradients must be the same each time, bit for bit."""
        return self.spec.is_deterministic or torch.are_deterministic_algorithms_enabled()

    def new_outputs(self) -> Outputs:
        batch, heads, queries, _ = self.q.shape
        head_dim = self.v.shape[-1]
        inner = (queries * head_dim, head_dim)
        if self.spec.heads_last:
            inner = (head_dim, heads * head_dim)
        shape, strides = (batch, heads, queries, head_dim), (heads * queries * head_dim, *inner, 1)
        row_max = self.q.new_empty(shape[:3], dtype=self.compute_dtype)
        like = self.q if self.spec.cache else self.v
        outs = [like.new_empty_strided(shape, strides) for _ in range(1 + self.spec.writes_twice)]
        weights = None
        if dtype := self.spec.returned_weights:
            weights = self.q.new_empty(batch, heads, queries, self.keys, dtype=dtype)
        residual = self.v.new_empty_strided(shape, strides) if self.spec.keeps_residual else None
        return Outputs(tuple(outs), row_max, torch.empty_like(row_max), weights, residual)

    def new_gradients(self, wanted: Collection[int]) -> list[Tensor]:
        """Allocate the gradients of the tensors at these places in the operator's list."""
        tensors, first = self.listed(), self.first_captured
        return [
            torch.empty_like(tensors[n]) if n < first else tensors[n].new_empty(tensors[n].shape)
            for n in sorted(wanted)
        ]

    def gradients_in(self, listed: Sequence[Tensor], wanted: Collection[int]) -> InputGradients:
        """The inverse of `InputGradients.listed`."""
        found, first = dict(zip(sorted(wanted), listed, strict=True)), self.first_captured
        q, k, v, *further = map(found.get, (0, 1, 2, *range(first - len(self.further), first)))
        return InputGradients(
            q, k, v, {n - first: x for n, x in found.items() if n >= first}, further
        )

    def places_of(self, gradients: InputGradients) -> list[int]:
        """The places in the operator's list of the tensors that these are gradients of."""
        first = self.first_captured
        places = (0, 1, 2, *range(first - len(self.further), first))
        pairs = zip(places, (*gradients[:3], *gradients.further), strict=False)
        return [n for n, x in pairs if x is not None] + [first + slot for slot in gradients.reads]


@dataclass(frozen=True, slots=True)
class BlockMaskCall:
    """A mask with the tensors and run-time sizes of one call of `tile_plan`."""

    spec: BlockMaskSpec
    shape: BlockMaskShape
    device: torch.device
    captured: Sequence[Tensor]
    sizes: Sequence[int]

    def new_block_mask(self) -> Tensor:
        return torch.empty(self.shape.numel, dtype=torch.int32, device=self.device)

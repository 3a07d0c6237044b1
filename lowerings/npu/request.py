"""`Request`: one call in the vendor's terms, with the tensors that its formulas come to."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from compile_attn._ir.call import Call
from compile_attn._ir.expr import LOADS, Expr, apply, compute_dtype, index, node, walk
from compile_attn._ir.spec import Lookup, Slot
from compile_attn.lowerings.npu import graph_masks, readings, vendor
from compile_attn.lowerings.npu.arguments.documents import Documents, documents_of
from compile_attn.lowerings.npu.arguments.reach import reach_of
from compile_attn.lowerings.npu.formulas.alibi import Alibi, alibi_of
from compile_attn.lowerings.npu.formulas.band import Band, band_of
from compile_attn.lowerings.npu.formulas.variants import SupportedVariant, variant_of
from compile_attn.lowerings.npu.values import Extents, Values
from compile_attn.lowerings.tiled.evaluate import Evaluator, Window


@dataclass(frozen=True)
class Request:
    """A call and its variant. What is derived from them is computed once, on demand."""

    call: Call
    variant: SupportedVariant

    @classmethod
    def of(cls, call: Call) -> Request:
        return cls(call, variant_of(call.spec))

    def restated(self, lookup: Lookup | None, variant: SupportedVariant, **tensors: Any) -> Request:
        """The same attention, put another way. Only `variant` then says what its scores are."""
        spec = replace(self.call.spec, lookup=lookup)
        return Request(replace(self.call, spec=spec, block_mask=None, **tensors), variant)

    def with_operands(self, **operands: Tensor) -> Request:
        """The request with another q, k or v of the same lengths. Cached results are kept."""
        other = copy.copy(self)
        vars(other)["call"] = replace(self.call, **operands)  # type: ignore[arg-type]
        return other

    def without_dropout(self) -> Request:
        other = copy.copy(self)
        vars(other)["variant"] = replace(self.variant, dropout=None)
        return other

    @property
    def extents(self) -> Extents:
        batch, heads, queries, _ = self.call.q.shape
        return Extents(batch, heads, queries, self.call.keys)

    @property
    def values(self) -> Values:
        return Values(self.extents, self.call.captured, self.call.sizes, self.call.q.device)

    @property
    def mask_shape(self) -> Extents:
        return self.extents.of_mask(self.variant.masked)

    @property
    def pairs(self) -> int:
        """The count of query-key pairs in all heads, as the vendor counts them."""
        if documents := self.documents:
            return documents.pairs * self.extents.heads
        return math.prod(self.extents)

    @property
    def window(self) -> Window:
        return Window.whole(self.call)

    @property
    def lookup(self) -> Lookup:
        assert self.call.spec.lookup is not None
        return self.call.spec.lookup

    @property
    def is_by_query(self) -> bool:
        lookup = self.call.spec.lookup
        return lookup is not None and lookup.is_by_query and self.extents.queries > 1

    @property
    def may_wait(self) -> bool:
        """Whether the host may synchronise, which it may not while a device graph is recorded."""
        return not vendor.is_capturing(self.call.q.device)

    @property
    def has_only_a_shared_mask(self) -> bool:
        """Whether all heads share their mask, and there is no bias."""
        return "h" not in self.variant.masked.indices and not self.alibi and not self.dense_bias

    @property
    def may_hold_documents(self) -> bool:
        """Whether the mask is worth reading on the host. Mere padding is not."""
        may_pack = self.band.rest_is_pairwise and self.extents.queries > 1 and not self.is_by_query
        return may_pack and self.has_only_a_shared_mask

    @property
    def sinks(self) -> Tensor | None:
        sink = self.call.sink
        return (
            None if sink is None else sink.flatten().float().expand(self.extents.heads).contiguous()
        )

    @cached_property
    def band(self) -> Band:
        _, _, queries, keys = self.extents
        return band_of(self.variant.masked, tuple(self.call.sizes), queries, keys)

    @cached_property
    def alibi(self) -> Alibi | None:
        bias = self.variant.bias
        return None if bias is None else alibi_of(bias, tuple(self.call.sizes), self.band)

    @cached_property
    def dense_bias(self) -> Expr | None:
        """The bias that has to be stored, if any.

        Where an opaque tensor may be no more than a mask, this synchronises to tell.
        """
        bias = None if self.alibi else self.variant.bias
        if bias is None or not self.variant.bias_may_be_mask:
            return bias
        matters = ~self.variant.masked & ~apply("eq", bias, 0)
        # Layers that share a block mask share only the tensors that it reads.
        masking = self.call.spec.masking
        is_shared = _loads(matters) <= _loads(masking.masked, masking.unmasked)
        block_mask = self.call.block_mask if is_shared else None
        key = matters, self.extents.of(matters), *self.call.sizes
        is_bias = readings.shared(block_mask, key, lambda: bool(self.stored(matters).any()))
        return bias if is_bias else None

    @cached_property
    def masked(self) -> Tensor:
        built = graph_masks.stored_in(self.call.block_mask, self.mask_shape)
        return built.masked if built else self.stored(self.variant.masked)

    @cached_property
    def empty_rows(self) -> Tensor | None:
        """The rows with no key, broadcast to [batch, heads, queries, 1]. None if there are none."""
        if self._reading is not None:
            return self._reading.empty_rows
        if self.band.leaves_each_row_a_key:
            return None
        if self.band.is_whole_mask:
            return self.stored(self.band.misses_the_row)
        built = graph_masks.stored_in(self.call.block_mask, self.mask_shape)
        return built.empty_rows if built else self.masked.all(-1, keepdim=True)

    @property
    def documents(self) -> Documents | None:
        return None if self._reading is None else self._reading.documents

    @cached_property
    def _reading(self) -> readings.Reading | None:
        if not (self.may_wait and self.may_hold_documents):
            return None
        key = self.variant.masked, self.extents._replace(heads=1), *self.call.sizes
        return readings.shared(self.call.block_mask, key, self._read_mask)

    def _read_mask(self) -> readings.Reading:
        """Copy each row's range of keys to the host, and look for documents. This synchronises."""
        (batch, _, _, keys), device = self.extents, self.call.q.device
        reach = reach_of(self.variant.masked, self.values)
        documents = documents_of(reach.expand(batch, -1, -1), keys, device)
        is_empty = reach[:, None, :, 2:] == 0
        return readings.Reading(documents, is_empty.to(device) if is_empty.any() else None)

    @cached_property
    def row_scale(self) -> Tensor | None:
        """A scale that is not one number known to the host. It goes into the queries."""
        scale = self.variant.scale
        return self.stored(scale) if scale.indices or scale.ops & LOADS else None

    @cached_property
    def scale(self) -> float:
        scale = self.variant.scale
        if self.row_scale is not None:
            return 1.0
        on_host = Evaluator(self.window, (), self.call.sizes, torch.device("cpu"))
        return float(scale.value if scale.op == "const" else on_host(scale))

    def operands(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self.call.q, self.call.k, self.call.v
        return self.row_scaled(q).to(dtype), k.to(dtype), v.to(dtype)

    def row_scaled(self, x: Tensor) -> Tensor:
        """`x` times `row_scale`: the queries on the way in, and their gradient on the way out."""
        return x if self.row_scale is None else x * self.row_scale

    def stored(self, x: Expr, dtype: torch.dtype | None = None) -> Tensor:
        """A formula's values, with length 1 along the axes that it does not vary with."""
        return self.values.stored(x, dtype)


def _loads(*formulas: Expr) -> set[Expr]:
    return {x for x in walk(*formulas) if x.op in LOADS}


def capture(tensor: Tensor, axes: str, captured: list[Tensor]) -> Expr:
    """Appends a tensor that varies along these axes, and returns the leaf that reads it."""
    captured.append(tensor)
    return node("read", compute_dtype(tensor.dtype), map(index, axes), Slot(len(captured) - 1))

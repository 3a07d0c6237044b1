"""`Request`: one call in the vendor's terms, with the tensors that its formulas come to."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compile_attn._ir.call import Call
from compile_attn._ir.expr import LOADS, Expr, apply, compute_dtype, index, node
from compile_attn._ir.spec import AXES, Lookup, Slot
from compile_attn.lowerings.npu import readings, vendor
from compile_attn.lowerings.npu.arguments.documents import Documents, documents_of, reach_of
from compile_attn.lowerings.npu.formulas.alibi import Alibi, alibi_of
from compile_attn.lowerings.npu.formulas.band import Band, band_of
from compile_attn.lowerings.npu.formulas.variants import SupportedVariant, variant_of
from compile_attn.lowerings.tiled.evaluate import Evaluator, Window

_PAIRS_AT_ONCE = 2**26  # Bounds what a formula's intermediate values take.


class Extents(NamedTuple):
    batch: int
    heads: int
    queries: int
    keys: int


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
        return bias if self.stored(matters).any() else None

    @cached_property
    def masked(self) -> Tensor:
        return self.stored(self.variant.masked)

    @cached_property
    def empty_rows(self) -> Tensor | None:
        """The rows with no key, broadcast to [batch, heads, queries, 1]. None if there are none."""
        if self._reading is not None:
            return self._reading.empty_rows
        return None if self.band.leaves_each_row_a_key else self.masked.all(-1, keepdim=True)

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
        reach = self.by_row(self.variant.masked, reach_of).cpu()
        documents = documents_of(reach[:, 0].expand(batch, -1, -1), keys, device)
        is_empty = reach[..., 2:] == 0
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

    def shape_of(self, x: Expr) -> list[int]:
        return [n if axis in x.indices else 1 for axis, n in zip(AXES, self.extents, strict=True)]

    def stored(self, x: Expr, dtype: torch.dtype | None = None) -> Tensor:
        """A formula's values, with length 1 along the axes that it does not vary with."""
        return self.by_row(x, lambda values: values.to(dtype or x.dtype))

    def by_row(self, x: Expr, summarise: Callable[[Tensor], Tensor]) -> Tensor:
        """What `summarise` makes of a formula's values, which it gets a few rows at a time."""
        batch, heads, queries, keys = self.shape_of(x)
        step, parts = max(1, _PAIRS_AT_ONCE // (batch * heads * keys)), []
        for start in range(0, queries, step):
            stop = min(start + step, queries)
            window = self.window._replace(i=slice(start, stop))
            values = Evaluator.on(self.call, window)(x)
            parts.append(summarise(values.expand(batch, heads, stop - start, keys)))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 2)


def capture(tensor: Tensor, axes: str, captured: list[Tensor]) -> Expr:
    """Appends a tensor that varies along these axes, and returns the leaf that reads it."""
    captured.append(tensor)
    return node("read", compute_dtype(tensor.dtype), map(index, axes), Slot(len(captured) - 1))

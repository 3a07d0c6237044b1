"""Reads the keys and values of a strip, and adds to their gradients, wherever they lie.

They are [batch, key heads, sets, keys, head_dim]. All queries share one set, or each has its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from compile_attn._ir.call import Call
from compile_attn._ir.expr import Expr
from compile_attn._ir.spec import STORED
from compile_attn.lowerings.tiled.evaluate import Evaluator, Window
from compile_attn.lowerings.tiled.strips import Strip


class Keys:
    """The keys and values of one window."""

    def __init__(self, call: Call, window: Window, key_heads: slice) -> None:
        self._call, self._window, self._heads = call, window, key_heads
        self._in_order = (window.b, key_heads, None, window.j)
        self._places = list(_places(call, window))

    def read(self) -> tuple[Tensor, Tensor]:
        k, v = self.as_stored()
        if cache := self._call.spec.cache:
            k, v = self._dequantised(k, cache.key), self._dequantised(v, cache.value)
            k = torch.cat([v, k], -1) if cache.is_latent else k
        return k, v

    def _dequantised(self, stored: Tensor, formula: Expr) -> Tensor:
        first = self._heads.start or 0
        heads, features = slice(first, first + stored.shape[1]), slice(0, stored.shape[4])
        evaluate = Evaluator.on(self._call, self._window._replace(h=heads, i=features))
        evaluate.given["stored"] = stored.permute(2, 0, 1, 4, 3)
        x = evaluate.given["stored"] if formula is STORED else evaluate(formula)
        return x.permute(1, 2, 0, 4, 3).to(self._call.dtype)

    def as_stored(self) -> tuple[Tensor, Tensor]:
        lookup, pools = self._call.spec.lookup, self._call.pools
        k = self._read([pool.k for pool in pools])
        if lookup and lookup.values_are_keys:
            return k, k
        return k, self._read([pool.v for pool in pools])

    def add(self, totals: Sequence[Tensor | None], part: Tensor) -> None:
        """Add `part` to the gradients `totals`, of which there is one for each pool."""
        if not self._places and totals[0] is not None:
            totals[0][self._in_order].add_(part)
        for total, (page, slot, is_here) in zip(totals, self._places, strict=False):
            if total is not None and total.numel():
                own = part.movedim(1, 3).where(is_here, 0)
                total[:, self._heads].transpose(1, 2).index_put_((page, slot), own, accumulate=True)

    def _read(self, tensors: Sequence[Tensor]) -> Tensor:
        if not self._places:
            return tensors[0][self._in_order]
        first = tensors[0][:, self._heads]
        found = first.new_zeros(()).expand(*self._places[0][0].shape, *first.shape[1::2])
        for x, (page, slot, is_here) in zip(tensors, self._places, strict=True):
            if x.numel():
                found = x[page, self._heads, slot].where(is_here, found)
        return found.movedim(3, 1)


class StripKeys:
    """The keys and values of all stretches of a strip, end to end."""

    def __init__(self, call: Call, strip: Strip) -> None:
        self._dtype, windows = call.compute_dtype, strip.stretches
        self._parts = [Keys(call, window, strip.key_heads) for window in windows]
        self._lengths = [window.j.stop - window.j.start for window in windows]

    def read(self) -> tuple[Tensor, Tensor]:
        k, v = self.as_stored()
        computed = k.to(self._dtype)
        return computed, computed if v is k else v.to(self._dtype)

    def as_stored(self) -> tuple[Tensor, Tensor]:
        ks, vs = zip(*(part.read() for part in self._parts), strict=True)
        return joined(ks, 3), joined(vs, 3)

    def add(self, totals: Sequence[Tensor | None], gradient: Tensor) -> None:
        for part, own in zip(self._parts, gradient.split(self._lengths, 3), strict=True):
            part.add(totals, own)


def joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(tuple(parts), dim)


def isolated(product: Callable[[Tensor, Tensor], Tensor], factors: Tensor, rows: Tensor) -> Tensor:
    """`product(factors, rows)`, in which a factor of zero stops a NaN or infinity in `rows`."""
    if rows.is_cpu and rows.sum().isfinite():
        return product(factors, rows)
    is_finite = rows.isfinite()
    is_tainted = ~is_finite.all(-1, keepdim=True)
    is_reached = product((factors != 0).to(rows.dtype), is_tainted.to(rows.dtype)) > 0
    return product(factors, rows.where(is_finite, 0)).masked_fill(is_reached, math.nan)


def matmul(rows: Tensor, keys: Tensor) -> Tensor:
    """`rows @ keys` under GQA. `rows` and the result are [batch, heads, queries, ...]."""
    return (_by_set(rows, keys) @ keys).transpose(2, 3).reshape(*rows.shape[:-1], keys.shape[-1])


def sum_by_key(weights: Tensor, rows: Tensor, keys: Tensor) -> Tensor:
    """For each key, the weighted sum of `rows`. `keys` gives only the layout."""
    return _by_set(weights, keys).mT @ _by_set(rows, keys)


def _by_set(x: Tensor, keys: Tensor) -> Tensor:
    """`x` with a group's heads packed into its rows, so that their keys need no copy."""
    batch, key_heads, sets = keys.shape[:3]
    rows = x.shape[1] * x.shape[2] // (key_heads * sets)
    return x.reshape(batch, key_heads, rows, sets, x.shape[-1]).transpose(2, 3)


def _places(call: Call, window: Window) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each pool of a lookup: the nearest page and slot, and whether the key is there."""
    if (lookup := call.spec.lookup) is None:
        return
    evaluate = Evaluator.on(call, window)
    batch, _, queries, keys = (part.stop - part.start for part in window)
    shape = (batch, 1, queries if lookup.is_by_query else 1, keys)
    page, slot = (evaluate(x).expand(shape)[:, 0] for x in (lookup.page, lookup.slot))
    for pool in call.pools:
        pages, _, slots, _ = pool.k.shape
        own = page.clamp(0, pages - 1), slot.clamp(0, slots - 1)
        yield *own, ((own[0] == page) & (own[1] == slot))[..., None, None]
        slot = slot - slots

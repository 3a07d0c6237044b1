"""Reads a mask as a range of keys for each query, so that no one has to look at its pairs.

That covers documents from ids, from lengths or in chunks, with a band and padding.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import torch

from compile_attn._ir.expr import TRUE, Expr, apply, const, index, where
from compile_attn._ir.linear import ONE, Linear, margin_of
from compile_attn._ir.masking import conjuncts

_FAR = 2**48  # Beyond all keys.
_ZERO, _UNBOUNDED = const(0, torch.int64), const(_FAR, torch.int64)


class Ranges(NamedTuple):
    """A pair is visible if `first <= j < stop`, the key `is_used`, and the two ids are equal."""

    first: Expr = _ZERO  # These three do not vary with the key,
    stop: Expr = _UNBOUNDED
    query_id: Expr = _ZERO
    key_id: Expr = _ZERO  # and these two not with the query.
    is_used: Expr = TRUE


@lru_cache(maxsize=1024)
def ranges_of(masked: Expr) -> Ranges | None:
    ranges: Ranges | None = Ranges()
    for condition in conjuncts(~masked):
        ranges = ranges and _narrowed(ranges, condition)
    return ranges


def _narrowed(ranges: Ranges, condition: Expr) -> Ranges | None:
    if "j" not in condition.indices:
        return ranges._replace(stop=where(condition, ranges.stop, 0))
    if "i" not in condition.indices:
        return ranges._replace(is_used=ranges.is_used & condition)
    if condition.op == "eq":
        return _with_ids(ranges, *condition.args) or _with_ids(ranges, *condition.args[::-1])
    margin = dict(margin_of(condition, lambda term: term) or {})
    per_key, rest = margin.pop(index("j"), 0), _sum_of(margin)
    if abs(per_key) != 1 or "j" in rest.indices:
        return None
    if per_key == 1:
        return ranges._replace(first=apply("maximum", ranges.first, -rest))
    return ranges._replace(stop=apply("minimum", ranges.stop, rest + 1))


def _with_ids(ranges: Ranges, query_id: Expr, key_id: Expr) -> Ranges | None:
    are_ids = key_id.dtype == torch.int64 and "j" not in query_id.indices
    if not are_ids or "i" in key_id.indices or ranges.key_id is not _ZERO:
        return None
    return ranges._replace(query_id=query_id, key_id=key_id)


def _sum_of(form: Linear) -> Expr:
    """The form as a formula. A term such as the largest integer, for "no limit", must not wrap."""
    total = const(max(-_FAR, min(form.get(ONE, 0), _FAR)), torch.int64)
    for term, factor in form.items():
        if term is not ONE:
            total += apply("minimum", apply("maximum", term, -_FAR), _FAR) * factor
    return total

"""Each row's *reach*: its first visible key, the one past its last, and their number."""

from __future__ import annotations

import torch
from torch import Tensor

from compile_attn._ir.expr import Expr
from compile_attn.lowerings.npu.formulas.ranges import Ranges, ranges_of
from compile_attn.lowerings.npu.values import Values


def reach_of(masked: Expr, values: Values) -> Tensor:
    """[batch or 1, queries, 3] on the host, for a mask that all heads share. This synchronises."""
    if ranges := ranges_of(masked):
        return _within(*_on_the_host(ranges, values.extents.of(masked).batch, values))
    return values.by_row(masked, _of_pairs).cpu()[:, 0]


def _of_pairs(masked: Tensor) -> Tensor:
    keys = masked.shape[-1]
    j = torch.arange(keys, dtype=torch.int32, device=masked.device)
    first, stop = torch.where(masked, keys, j).amin(-1), torch.where(masked, 0, j + 1).amax(-1)
    return torch.stack([first, stop, keys - masked.sum(-1, dtype=torch.int32)], -1)


def _on_the_host(ranges: Ranges, batch: int, values: Values) -> list[Tensor]:
    """The values of the five formulas, as [batch, queries or keys]. They share one copy."""
    _, _, queries, keys = values.extents
    lengths = [queries] * 3 + [keys] * 2
    parts = (values.stored(x, torch.int64).flatten(1) for x in ranges)
    joined = torch.cat([x.expand(batch, n) for x, n in zip(parts, lengths, strict=True)], 1)
    return [x.contiguous() for x in joined.cpu().split(lengths, 1)]


def _within(
    first: Tensor, stop: Tensor, query_id: Tensor, key_id: Tensor, is_used: Tensor
) -> Tensor:
    """Sorted by id and then by place, the keys that a query sees are neighbours."""
    keys, ids = key_id.shape[1], key_id.sort().values
    j = torch.arange(keys, device=ids.device)
    ranked = torch.where(is_used != 0, torch.searchsorted(ids, key_id) * keys + j, keys * keys)
    ranked = ranked.sort().values
    rank = torch.searchsorted(ids, query_id).clamp_max(keys - 1)
    low, high = (torch.searchsorted(ranked, rank * keys + x.clamp(0, keys)) for x in (first, stop))
    count = (high - low).clamp_min(0) * (ids.gather(1, rank) == query_id)
    first, last = (ranked.gather(1, x.clamp(0, keys - 1)) % keys for x in (low, high - 1))
    return torch.stack([first, last + 1, count], -1)

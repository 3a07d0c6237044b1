"""A call of `flex_attention`, spelled out for the trace.

It means what its compiled kernels compute. A pair counts if its block is listed as full, or as
partial and `mask_mod` keeps it. So the block mask has the last word where the two disagree.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from compile_attn._torch.fakes import is_distributed, is_plain_fake
from compile_attn._torch.flex import BlockList, FlexCall
from compile_attn._torch.operators import safe_softmax
from compile_attn.patterns.axes import agree, are_fixed, laid_out_like, same
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.values import Value

_UNLISTED, _PARTIAL, _FULL = range(3)
_MOST_COMPARED = 2**22  # A GPU does so many in about the time of one launch.


class FlexSpeller:
    """Spells out the calls of one graph. Those with the same block mask share its table."""

    def __init__(self, value_of: Callable[[Tensor], Value]) -> None:
        self._value_of = value_of
        self._tables: dict[Hashable, Tensor] = {}

    def __call__(self, call: FlexCall, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The result, laid out `like` the operator's, and the rows' statistics in base 2."""
        _check(call)
        dtype, group = torch.promote_types(like.dtype, torch.float32), _group_of(call)
        with torch.autocast(like.device.type, enabled=False):
            q, k, v = (x.to(like.dtype) for x in (call.query, call.key, call.value))
            k, v = (x.repeat_interleave(group, 1) if group > 1 else x for x in (k, v))
            scores = q.to(dtype) @ k.to(dtype).mT * call.scale
            at = [torch.arange(size, device=like.device) for size in scores.shape]
            try:
                scores, visible = call.score_mod(scores, *at).to(dtype), call.mask_mod(*at)
            except RuntimeError as error:  # As for inline assembly, which only a kernel can run.
                raise Refusal(Reason.UNKNOWN_STEP, str(error)) from error
            if call.lists:
                kind = self._kinds(call, at)
                visible = (kind != _UNLISTED) & ((kind == _FULL) | visible)
            scores = torch.where(visible, scores, -math.inf)
            out = laid_out_like(safe_softmax(scores).to(like.dtype) @ v, like)
            return out, scores.logsumexp(-1) / math.log(2), scores.amax(-1).detach() / math.log(2)

    def _kinds(self, call: FlexCall, at: Sequence[Tensor]) -> Tensor:
        """The kind of each pair's block."""
        (b, h, i, j), (height, width) = at, call.block_size
        columns = (j.shape[0] + width - 1) // width
        key = (*(self._value_of(x) for each in call.lists for x in each), str(columns))
        if key not in self._tables:
            self._tables[key] = _table(call.lists, columns)
        table = self._tables[key]
        b, h = (_wrapped(x, size) for x, size in zip((b, h), table.shape, strict=False))
        return table[b.view(-1, 1, 1, 1), h.view(-1, 1, 1), (i // height)[:, None], j // width]


def _check(call: FlexCall) -> None:
    operands = (call.query, call.key, call.value)
    if not all(is_plain_fake(x) and not is_distributed(x) for x in operands):
        raise Refusal(Reason.TRANSFORMED)
    if any(x.element_size() < 2 for x in operands):
        raise Refusal(Reason.DTYPE)
    if not (agree(call.key.shape[0], call.query.shape[0]) or same(call.key.shape[0], 1)):
        raise Refusal(Reason.SIZE, "the keys repeat along the batch")
    if any((x.counts.dim(), x.columns.dim()) != (3, 4) for x in call.lists):
        raise Refusal(Reason.SIZE, "the block mask has no batch or head dimension")


def _group_of(call: FlexCall) -> int:
    return int(call.query.shape[1] // call.key.shape[1])


def _table(lists: Sequence[BlockList], columns: int) -> Tensor:
    """The kind of each block."""
    shape = lists[0].columns.shape
    are_alike = all(are_fixed(*x.columns.shape) and x.columns.shape == shape for x in lists)
    is_small = are_alike and are_fixed(columns) and 0 < math.prod(shape) * columns <= _MOST_COMPARED
    return _searched(lists, columns) if is_small else _scattered(lists, columns)


def _searched(lists: Sequence[BlockList], columns: int) -> Tensor:
    """Each block looks for itself in its row's lists. That takes cubic time, but one launch."""
    column = torch.arange(columns, device=lists[0].counts.device)[:, None]
    found = column.new_zeros((), dtype=torch.int32)
    for kind, each in zip((_PARTIAL, _FULL), lists, strict=False):
        is_here = (each.columns[..., None, :] == column) & _is_meant(each)[..., None, :]
        found = torch.where(is_here, kind, found)
    return found.amax(-1)


def _scattered(lists: Sequence[BlockList], columns: int) -> Tensor:
    """Each entry marks its block. One more column takes those that are not meant."""
    counts = lists[0].counts
    table = torch.zeros(*counts.shape, columns + 1, dtype=torch.int32, device=counts.device)
    for kind, each in zip((_PARTIAL, _FULL), lists, strict=False):
        is_meant = _is_meant(each) & (each.columns >= 0) & (each.columns < columns)
        table = table.scatter(-1, torch.where(is_meant, each.columns.long(), columns), kind)
    return table


def _is_meant(listed: BlockList) -> Tensor:
    counts, columns = listed
    return torch.arange(columns.shape[-1], device=columns.device) < counts[..., None]


def _wrapped(positions: Tensor, size: int) -> Tensor:
    """Batch entries or heads, as places in a block mask that repeats after `size` of them."""
    if same(size, 1):
        return positions.new_zeros(1)
    return positions if agree(positions.shape[0], size) else positions % size

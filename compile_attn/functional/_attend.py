"""Attention with the options that kernel libraries share, on [batch, length, heads, head_dim]."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compile_attn._ir.expr import compute_dtype
from compile_attn._ir.ops import DRAWS
from compile_attn.functional._formulas import evaluate


@dataclass(frozen=True)
class Options:
    """What shapes the scores, and what is returned.

    The tensors have four dimensions, and broadcast to [batch, heads, queries, keys].
    """

    scale: float | Tensor | None = None
    causal: bool = False
    left: int | Tensor = -1  # Of a window; see `window_side`.
    right: int | Tensor = -1
    softcap: float = 0.0
    dropout_p: float = 0.0
    deterministic: bool = False
    slopes: Tensor | None = None
    bias: Tensor | None = None
    sink: Tensor | None = None
    empty_lse: float | None = None  # That of a row with no key. None if no row's is wanted.
    probs_dtype: torch.dtype | None = None  # None if no probabilities are wanted.
    # The log-sum-exp counts ALiBi from a sequence's first key, and not from the query.
    alibi_from_first_key: bool | Tensor = False
    isolates: bool = False  # The keys are of several sequences; see `Spec.isolates`.


class Reach(NamedTuple):
    """The keys that each query may see: from `first` to before `stop`.

    Query i stands at key `i + shift`.
    """

    shift: Tensor | int
    first: Tensor | None = None
    stop: Tensor | None = None

    def positions(self, q: Tensor) -> Tensor:
        """Where each query stands, counted from the first key of its sequence."""
        shift = self.shift if self.first is None else self.shift - self.first
        return torch.arange(q.shape[2], device=q.device)[:, None] + shift


class PackedReach(NamedTuple):
    """A `Reach` for varlen sequences, by the one that owns each query; see `_formulas`."""

    owner: Tensor
    last_owner: int
    query_boundaries: Tensor
    key_boundaries: Tensor
    query_counts: Tensor | None = None
    key_counts: Tensor | None = None

    def positions(self, q: Tensor) -> Tensor:
        queries = counts_of(self.query_boundaries, self.query_counts)
        keys = counts_of(self.key_boundaries, self.key_counts)
        shifts = keys - queries - self.query_boundaries[:-1]
        return Reach(shifts[(self.owner - 1).clamp(0, self.last_owner)]).positions(q)


@dataclass(frozen=True)  # In torch 2.10, Dynamo cannot read a property of a NamedTuple.
class Paging:
    """Where the keys lie in a cache of [pages, slots, heads, head_dim]."""

    used: Tensor  # [sequences, 2]. Other slots may hold NaN, which a weight of zero would not stop.
    table: Tensor | None  # [sequences, pages of one]
    capacity: int  # Of a sequence.
    is_packed: bool = False  # Whether the sequences lie end to end, in a batch of one.

    @property
    def keys(self) -> int:
        return self.capacity * (self.used.shape[0] if self.is_packed else 1)


class Attended(NamedTuple):
    out: Tensor
    lse: Tensor | None  # [batch, heads, queries]
    probs: Tensor | None  # [batch, heads, queries, keys], negative where dropped.


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    reach: Reach | PackedReach | None = None,
    paging: Paging | None = None,
) -> Attended:
    """Attention with these options. Without a `reach`, the last query stands at the last key."""
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    keys = k.shape[2] if paging is None else paging.keys
    if q.numel() == 0 or k.numel() == 0 or keys == 0:
        if paging is not None:  # No page is read, but the result still leads back to them.
            k, v = (x[:0].sum((0, 2), True).expand(q.shape[0], -1, keys, -1) for x in (k, v))
        return _attend_to_nothing(q, k, v, options)
    reach = Reach(keys - q.shape[2]) if reach is None else reach
    inputs = _inputs(q, keys, options, reach)
    call = partial(
        evaluate,
        [q, k, v] if options.sink is None else [q, k, v, options.sink],
        inputs if paging is None else {**inputs, **_places(k, paging)},
        scale=None if isinstance(options.scale, Tensor) else options.scale,
        softcap=options.softcap,
        dropout_p=options.dropout_p,
        deterministic=options.deterministic,
        isolates=options.isolates,
        causal=options.causal and q.shape[2] > 1,  # A lone query stands at the last key.
    )
    # The operator returns the weights that it uses, and those do not show what was dropped.
    needs_second_call = options.probs_dtype is not None and options.dropout_p > 0
    out, row_max, row_sum, *probs = call(
        wants_statistics=options.empty_lse is not None,
        returned_weights=None if needs_second_call else options.probs_dtype,
    )
    if needs_second_call:
        probs = call(returned_weights=options.probs_dtype)[3:]
    lse = None
    if options.empty_lse is not None:
        is_empty = row_sum == 0
        lse = row_max + row_sum.masked_fill(is_empty, 1).log()
        if options.alibi_from_first_key is not False and options.slopes is not None:
            positions = reach.positions(q) * options.alibi_from_first_key
            lse = lse + (options.slopes * positions)[..., 0]
        lse = lse.masked_fill(is_empty, options.empty_lse)
    return Attended(out.transpose(1, 2), lse, probs[0] if probs else None)


def window_side(side: int | Tensor, most: int) -> int | Tensor | None:
    """A side of a window, cut to `most`: more masks nothing, and could overflow in a kernel.

    A negative side has no limit. That gives None, or `most` for a tensor, which is not read here.
    """
    if isinstance(side, Tensor):
        return torch.where(side < 0, most, side.clamp(max=most))
    return min(side, most) if side >= 0 else None


def limits_of(options: Options, queries: int, keys: int) -> dict[str, Any]:
    """The sides of the window that have a limit, by name."""
    right = None if options.causal else window_side(options.right, queries)
    sides = {"left": window_side(options.left, keys), "right": right}
    return {name: side for name, side in sides.items() if side is not None}


def counts_of(boundaries: Tensor, counts: Tensor | None) -> Tensor:
    """How many tokens of each packed sequence are in use: by default all."""
    return boundaries.diff() if counts is None else counts


def written(result: Tensor, out: Tensor | None) -> Tensor:
    """The result, copied into the caller's `out` if there is one."""
    if out is None:
        return result
    if out.requires_grad:  # A buffer that is used again must not lead back into the step before.
        out.detach().copy_(result.detach())
        return result
    return out.copy_(result)


def _inputs(
    q: Tensor, keys: int, options: Options, reach: Reach | PackedReach
) -> dict[str, Tensor | int]:
    _, heads, queries, _ = q.shape
    inputs: dict[str, Tensor | int | None] = {
        **reach._asdict(),
        "slopes": options.slopes,
        "bias": options.bias,
        "scale": options.scale if isinstance(options.scale, Tensor) else None,
    }
    for name, side in limits_of(options, queries, keys).items():
        inputs[name] = side.view(1, 1, 1, 1) if isinstance(side, Tensor) else side
    if options.dropout_p > 0:
        seed = torch.randint(DRAWS, (1, 1, 1, 1), device=q.device)
        inputs.update(seed=seed, heads=heads, queries=queries)
    return {name: x for name, x in inputs.items() if x is not None}


def _places(k: Tensor, paging: Paging) -> dict[str, Tensor | int]:
    inputs: dict[str, Tensor | int] = {"keys": paging.keys, "used": paging.used}
    if paging.table is not None:
        inputs["table"] = paging.table
        if paging.table.shape[1] > 1:
            inputs["page_size"] = k.shape[2]
    if paging.is_packed:
        inputs["capacity"] = paging.capacity
    return inputs


def _attend_to_nothing(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Attended:
    """Zeros that have gradients, for empty operands, which the operator does not take."""
    given = (options.scale, options.slopes, options.bias, options.sink)
    scores = sum((x[:0].sum() for x in given if isinstance(x, Tensor)), q @ k[:, :1].mT)
    out = (scores @ v[:, :1]).transpose(1, 2).to(q.dtype).contiguous()
    lse = None
    if options.empty_lse is not None:
        alone = options.empty_lse if options.sink is None else options.sink[..., 0]
        lse = scores.sum(-1, dtype=compute_dtype(q.dtype)) + alone
    return Attended(out, lse, scores.to(options.probs_dtype) if options.probs_dtype else None)

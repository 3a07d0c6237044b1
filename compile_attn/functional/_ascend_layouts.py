"""Cuts tensors in Ascend's five layouts into pieces of [batch, heads, length, head_dim], and back.

Packed sequences (TND) are one piece each. The other layouts are one piece in all.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

_LANES = 8  # Each row statistic is repeated this often.
_ORDERS = {"BNSD": (0, 1, 2, 3), "BSND": (0, 2, 1, 3), "BSH": (0, 2, 1, 3), "SBH": (2, 0, 1, 3)}


class Piece(NamedTuple):
    """The queries and keys of one call of the operator."""

    number: int  # Among the packed sequences, the empty ones included.
    queries: slice
    keys: slice


@dataclass(frozen=True)
class Packing:
    """One of Ascend's layouts, and the pieces that it holds."""

    layout: str
    heads: int
    key_heads: int
    pieces: Sequence[Piece]
    sequences: int
    has_statistics_by_token: bool = False  # `softmax_layout` is TND.

    def of_queries(self, x: Tensor, piece: Piece) -> Tensor:
        return self._unpacked(x, self.heads)[:, :, piece.queries]

    def of_keys(self, x: Tensor, piece: Piece) -> Tensor:
        return self._unpacked(x, self.key_heads)[:, :, piece.keys]

    def of_statistics(self, x: Tensor, piece: Piece) -> Tensor:
        """A piece's statistics, as [batch, heads, queries].

        Under TND they are shaped [T, N, 8], but by default hold one [N, S, 8] for each sequence.
        """
        if self.has_statistics_by_token:
            return self.of_queries(x, piece)[..., 0]
        x = x[piece.queries].reshape(1, self.heads, -1, _LANES) if self.layout == "TND" else x
        return x[..., 0]

    def statistics_shape(self, query: Tensor) -> tuple[int, ...]:
        rows = query if self.layout == "TND" else self._unpacked(query, self.heads)
        return (*rows.shape[:-1], _LANES)

    def joined(self, parts: Sequence[Tensor], spans: Sequence[slice], like: Tensor) -> Tensor:
        """The pieces' results in this layout. Tokens that belong to no piece get zeros."""
        if self.layout != "TND":
            x = parts[0].permute(_ORDERS[self.layout])
            return (x.flatten(2) if "H" in self.layout else x).contiguous()
        return _placed([x[0].transpose(0, 1) for x in parts], spans, like.shape[0])

    def joined_statistics(self, parts: Sequence[Tensor], query: Tensor) -> Tensor:
        lanes = [x[..., None].expand(*x.shape, _LANES).contiguous() for x in parts]
        if self.layout != "TND":
            return lanes[0]
        spans = [piece.queries for piece in self.pieces]
        if self.has_statistics_by_token:
            return self.joined(lanes, spans, query)
        return _placed([x.view(-1, self.heads, _LANES) for x in lanes], spans, query.shape[0])

    def _unpacked(self, x: Tensor, heads: int) -> Tensor:
        if self.layout == "TND":
            return x.transpose(0, 1)[None]
        x = x.unflatten(2, (heads, -1)) if "H" in self.layout else x
        return x.permute([_ORDERS[self.layout].index(n) for n in range(4)])


def packing_of(
    operands: Sequence[Tensor],
    head_num: int,
    input_layout: str,
    query_ends: Sequence[int] | None,
    key_ends: Sequence[int] | None,
    softmax_layout: str,
) -> Packing:
    query, key, _ = operands
    layout = input_layout.upper()
    if layout not in (*_ORDERS, "TND"):
        raise ValueError(f"input_layout must be BSH, SBH, BSND, BNSD or TND, not {input_layout!r}")
    if softmax_layout and not softmax_layout == layout == "TND":
        raise ValueError(f"softmax_layout must be empty, or TND beside TND, not {softmax_layout!r}")
    key_heads = _checked_key_heads(operands, head_num, layout)
    if layout != "TND":
        if query_ends or key_ends:
            raise ValueError("actual_seq_qlen and actual_seq_kvlen go only with input_layout TND")
        whole = Piece(0, slice(None), slice(None))
        return Packing(layout, head_num, key_heads, [whole], query.shape[layout.index("B")])
    if not query_ends or not key_ends or len(query_ends) != len(key_ends):
        raise ValueError("TND needs actual_seq_qlen and actual_seq_kvlen, of one length")
    queries = _spans("actual_seq_qlen", query_ends, query.shape[0])
    keys = _spans("actual_seq_kvlen", key_ends, key.shape[0])
    every = (Piece(n, *spans) for n, spans in enumerate(zip(queries, keys, strict=True)))
    pieces = [x for x in every if x.queries.start < x.queries.stop]
    if not pieces or any(x.keys.start == x.keys.stop for x in pieces):
        raise ValueError("actual_seq_qlen needs a query, and actual_seq_kvlen a key for each")
    return Packing(layout, head_num, key_heads, pieces, len(query_ends), bool(softmax_layout))


def _checked_key_heads(operands: Sequence[Tensor], head_num: int, layout: str) -> int:
    """The number of key heads. Raises unless the operands fit the layout and each other."""
    query, key, value = operands
    shapes = ", ".join(str(list(x.shape)) for x in operands)
    if any(x.dim() != len(layout) or x.numel() == 0 for x in operands):
        raise ValueError(f"{layout} needs non-empty {len(layout)}-d operands, not {shapes}")
    if not query.is_floating_point() or not query.dtype == key.dtype == value.dtype:
        raise ValueError("query, key and value must have one floating-point dtype")
    if "H" in layout:
        fits = head_num > 0 and query.shape[2] % head_num == 0
        key_heads, rest = divmod(key.shape[2], query.shape[2] // head_num) if fits else (0, 1)
        fits = rest == 0 and value.shape[2] % key_heads == 0
    else:
        key_heads = key.shape[layout.index("N")]
        fits = query.shape[layout.index("N")] == head_num and query.shape[-1] == key.shape[-1]
    batch = layout.find("B")
    fits = fits and (layout == "TND" or query.shape[batch] == key.shape[batch])
    if not fits or head_num % key_heads or key.shape[:-1] != value.shape[:-1]:
        raise ValueError(f"operands of {shapes} are not {layout} with head_num={head_num}")
    return key_heads


def _spans(name: str, ends: Sequence[int], tokens: int) -> list[slice]:
    """Each sequence's slice, from the running totals. Zeros at the end are unused sequences."""
    used = list(ends)
    while used and used[-1] == 0:
        used.pop()
    spans = [slice(start, stop) for start, stop in pairwise([0, *used])]
    if any(not x.start <= x.stop <= tokens for x in spans):
        raise ValueError(f"{name} must be running totals of at most {tokens}, not {list(ends)}")
    return spans + [slice(0, 0)] * (len(ends) - len(used))


def _placed(parts: Sequence[Tensor], spans: Sequence[slice], tokens: int) -> Tensor:
    def zeros(count: int) -> Tensor:
        return parts[0].new_zeros(count, *parts[0].shape[1:])

    rows, reached = [], 0
    for part, span in zip(parts, spans, strict=True):
        rows += [zeros(span.start - reached), part]
        reached = span.stop
    with torch.autocast("cpu", enabled=False):  # Its `cat` refuses the other type of 16 bits.
        return torch.cat([*rows, zeros(tokens - reached)])

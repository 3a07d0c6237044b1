"""Finds packed documents in a mask: runs of queries that see only a run of keys of their own.

It goes by each row's reach, so it does not matter how the program marks the documents.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from compile_attn.lowerings.npu.arguments.layouts import Tokens

_MOST_DOCUMENTS, _MOST_TOKENS = 1024, 1_000_000


class Documents(NamedTuple):
    """Packed sequences (varlen), each with the same window, aligned at the bottom right."""

    queries: Tokens
    keys: Tokens
    before: int | None  # Keys that a query sees before its own. None for all of them.
    after: int | None

    @property
    def pairs(self) -> int:
        return int(self.queries.lengths @ self.keys.lengths)


def documents_of(reach: Tensor, keys: int, device: torch.device) -> Documents | None:
    """The documents of a mask, or None. Tokens that meet no other are left out.

    `reach` is [batch, queries, 3], from `reach_of`, on the host.
    """
    batch, queries, _ = reach.shape
    [rows] = reach[..., 2].flatten().nonzero(as_tuple=True)
    first, stop, count = reach.flatten(0, 1)[rows].unbind(1)
    if not len(rows) or not torch.equal(stop - first, count):
        return None
    first, stop = (x + rows // queries * keys for x in (first, stop))  # As if in one sequence.

    opens = first >= stop.roll(1)  # A row that shares no key with the one above opens a document.
    opens[0] = True
    owner = opens.cumsum(0) - 1
    query_lengths = owner.bincount()
    last_rows = query_lengths.cumsum(0) - 1
    begin, end = first[opens], stop[last_rows]
    # The key on each row's diagonal, which runs through its document's bottom right corner.
    own_key = (end - 1 - last_rows)[owner] + torch.arange(len(rows), device=rows.device)
    before, after = int((own_key - first).max()), int((stop - 1 - own_key).max())
    is_band = torch.equal(first, (own_key - before).maximum(begin[owner]))
    if not is_band or not torch.equal(stop, (own_key + after + 1).minimum(end[owner])):
        return None

    key_lengths = end - begin
    tokens = int(key_lengths.sum())
    sees_all_before = torch.equal(first, begin[owner])
    sees_all_after = torch.equal(stop, end[owner])
    if not (sees_all_before and sees_all_after) and (query_lengths > key_lengths).any():
        return None
    if len(begin) > _MOST_DOCUMENTS or max(len(rows), tokens) > _MOST_TOKENS:
        return None
    skipped = (end - key_lengths.cumsum(0)).repeat_interleave(key_lengths)
    columns = torch.arange(tokens, device=rows.device) + skipped
    return Documents(
        Tokens.among(batch, queries, rows, query_lengths, device),
        Tokens.among(batch, keys, columns, key_lengths, device),
        None if sees_all_before else before,
        None if sees_all_after else after,
    )

"""Finds a matmul's operand that holds one row of a short table for each pair of query and key."""

from __future__ import annotations

from typing import NamedTuple

import torch

from compile_attn.patterns.axes import Span, extent, hint, identify
from compile_attn.patterns.rules import VIEWS
from compile_attn.patterns.rules.views import PERMUTATIONS, RESHAPES, place_behind
from compile_attn.patterns.values import Modes, Value


class TableRows(NamedTuple):
    """`table[places]`, as an operand of `bmm` whose batch is one dimension of `places`."""

    table: Value
    places: Value
    is_transposed: bool  # Whether that is the second dimension.
    wraps: bool  # Whether a negative place counts from the end.


def table_rows_in(operand: Value, features_last: bool, modes: Modes) -> TableRows | None:
    """The lookup that `operand` merely rearranges, with a row along its last or middle axis."""
    steps, lookup = rearrangements_of(operand, modes)
    if lookup is None or not _takes_rows(lookup):
        return None
    batch, first, second = given = tuple(map(Span.over, operand.shape))
    pairs, features = (first, second) if features_last else (second, first)
    at = place_behind((x for x in steps if x.name in VIEWS), given)
    orders = [identify((batch, pairs, features)), identify((pairs, batch, features))]
    if 2 * hint(lookup.source.shape[0]) > hint(extent(pairs.axes)) or identify(at) not in orders:
        return None
    wraps = lookup.name == "index"
    places = lookup["indices"][0] if wraps else lookup["indices"]
    return TableRows(lookup.source, places, identify(at) == orders[1], wraps)


def rearrangements_of(value: Value, modes: Modes) -> tuple[list[Value], Value | None]:
    """The views and at most one cast that lead up to `value`, last first, and their source.

    That is None if any of them ran under other modes, or on DTensors.
    """
    chain = [value]
    while chain[-1].name in (*RESHAPES, *PERMUTATIONS, "expand") or chain[-1].is_float_cast:
        chain.append(chain[-1].source)
    *steps, source = chain
    is_plain = all(x.step.modes == modes and x.distributed is None for x in chain)
    casts = sum(x.dtype != x.source.dtype for x in steps)
    return steps, source if is_plain and casts == sum(x.is_float_cast for x in steps) <= 1 else None


def _takes_rows(value: Value) -> bool:
    """Whether it is `table[places]` for two matrices, with a plain gradient."""
    if (
        value.name not in ("embedding", "index")
        or len(value.shape) != 3
        or len(value.source.shape) != 2
    ):
        return False
    if value.name == "index":
        places = value["indices"]
        return len(places) == 1 and places[0].dtype in (torch.int32, torch.int64)
    return value["padding_idx"] == -1 and not (value["scale_grad_by_freq"] or value["sparse"])

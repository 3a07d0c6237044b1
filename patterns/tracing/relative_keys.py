"""Records a product with one row of a table for each pair, as with Shaw's relative keys.

    q[i] · table[place[i, j]]  =  (q @ table.T)[i, place[i, j]]

The left side stores a row for each pair. The right side is a bias that a kernel looks up.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from compile_attn.patterns.axes import At, Span, extent, hint, identify
from compile_attn.patterns.rules import VIEWS
from compile_attn.patterns.rules.views import PERMUTATIONS, RESHAPES
from compile_attn.patterns.values import Modes, Value


def product_by_table(
    a: Tensor,
    b: Tensor,
    value_of: Callable[[Tensor], Value],
    tensor_of: Callable[[Value], Tensor | None],
    modes: Modes,
) -> Tensor | None:
    """`bmm(a, b)` by the right side. None if neither holds the rows of a short table."""
    for vectors, rows, is_first in ((a, b, False), (b, a, True)):
        if found := _lookup_behind(value_of(rows), is_first, modes):
            lookup, is_transposed = found
            given = lookup["indices"][0] if lookup.name == "index" else lookup["indices"]
            table, places = tensor_of(lookup.source), tensor_of(given)
            if table is None or places is None:  # It was overwritten since.
                return None
            places = (places.T if is_transposed else places).long()
            if lookup.name == "index":
                places = torch.where(places < 0, places + table.shape[0], places)
            products = (vectors.mT if is_first else vectors) @ table.to(vectors.dtype).T
            out = products.gather(2, places[:, None].expand(-1, products.shape[1], -1))
            return out.mT.contiguous() if is_first else out
    return None


def _lookup_behind(operand: Value, is_first: bool, modes: Modes) -> tuple[Value, bool] | None:
    """The lookup that a bmm's operand rearranges, and whether its batch is the second index."""
    chain = [operand]
    while chain[-1].name in (*RESHAPES, *PERMUTATIONS, "expand") or chain[-1].is_float_cast:
        chain.append(chain[-1].source)
    *steps, lookup = chain
    is_plain = all(x.step.modes == modes and x.distributed is None for x in chain)
    casts = sum(x.dtype != x.source.dtype for x in steps)
    if not (is_plain and _takes_rows(lookup) and casts == sum(x.is_float_cast for x in steps) <= 1):
        return None
    batch, first, second = given = tuple(map(Span.over, operand.shape))
    pairs, features = (first, second) if is_first else (second, first)
    at: At = given
    for step in (x for x in steps if x.name in VIEWS):
        at = VIEWS[step.name](step, at)
    if 2 * hint(lookup.source.shape[0]) > hint(extent(pairs.axes)):
        return None
    orders = [identify((batch, pairs, features)), identify((pairs, batch, features))]
    return (lookup, identify(at) == orders[1]) if identify(at) in orders else None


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

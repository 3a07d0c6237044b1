"""Records a product with one row of a table for each pair, as with Shaw's relative keys.

    q[i] · table[place[i, j]]  =  (q @ table.T)[i, place[i, j]]

The left side stores a row for each pair. The right side is a bias that a kernel looks up.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from compile_attn.patterns.tracing.table_rows import table_rows_in

if TYPE_CHECKING:
    from compile_attn.patterns.tracing.recorder import Recorder


def with_relative_keys(a: Tensor, b: Tensor, recorder: Recorder) -> Tensor | None:
    """`bmm(a, b)` by the right side. None if neither holds the rows of a short table."""
    for vectors, operand, is_first in ((a, b, False), (b, a, True)):
        if rows := table_rows_in(recorder.value_of(operand), is_first, recorder.steps[-1].modes):
            table, places = recorder.tensor_of(rows.table), recorder.tensor_of(rows.places)
            if table is None or places is None:  # It was overwritten since.
                return None
            table, places = _kept(table, recorder), _kept(places, recorder)
            places = (places.T if rows.is_transposed else places).long()[:, None]
            products = _products(vectors.mT if is_first else vectors, table.to(vectors.dtype))
            if rows.wraps:
                i, b = (torch.arange(n, device=a.device)[:, None] for n in products.shape[:2])
                out = products[i[:, None], b, places].contiguous()
            else:
                out = products.gather(2, places.expand(-1, products.shape[1], -1))
            return out.mT.contiguous() if is_first else out
    return None


def _products(vectors: Tensor, table: Tensor) -> Tensor:
    """`vectors @ table.T`. A NaN in a row that no pair picks must stay out of the gradient."""
    if not torch.is_grad_enabled():
        return vectors @ table.T
    is_finite = table.isfinite().all(1)
    return (vectors @ table.where(is_finite[:, None], 0).T).masked_fill(~is_finite, torch.nan)


def _kept(x: Tensor, recorder: Recorder) -> Tensor:
    """A copy for backward, if the caller has `x`. Eager's reads only the rows that it gathered."""
    may_change = torch.is_grad_enabled() and recorder.memory_of(x).is_the_callers
    return torch.ops.compile_attn.snapshot.default(x) if may_change else x

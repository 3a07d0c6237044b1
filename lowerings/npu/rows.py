"""What passes into and out of the vendor's operators. All are [batch, heads, queries, ...]."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Rows(NamedTuple):
    """The result of a forward pass, with its statistics."""

    out: Tensor
    row_max: Tensor  # These two have one number in their last dimension.
    row_sum: Tensor

    def with_sink(self, sink: Tensor | None) -> Rows:
        """These rows with a sink added to each softmax, for an operator that takes none."""
        if sink is None:
            return self
        row_max = self.row_max.maximum(sink)
        share = self.row_sum * (self.row_max - row_max).exp()
        row_sum = share + (sink - row_max).exp()
        return Rows(self.out * (share / row_sum), row_max, row_sum)


class Given(NamedTuple):
    """What backward starts from: forward's results, and their cotangents."""

    rows: Rows
    d_out: Tensor
    d_log_sum: Tensor | None


# Of the queries, then of each pool's keys and values. None for values that are the keys.
Gradients = Sequence[Tensor | None]

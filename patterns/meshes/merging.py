"""Joins the results of ranks that each saw some of the keys, by their row statistics."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from compile_attn._ir.call import Outputs


def merged(
    own: Outputs, statistics: Tensor, sink: Tensor | None, empty_rows_are_zero: bool
) -> Outputs:
    """This rank's terms of the result and of the row sums, its weights, and the true row maxima.

    `statistics` holds those of all ranks, as [batch, heads, queries, ranks, 2]. The local calls had
    no sink, so that it counts once.
    """
    maxima, sums = statistics[..., 0].detach(), statistics[..., 1]
    row_max = maxima.amax(-1)
    if sink is not None:
        row_max = torch.maximum(row_max, sink.detach()[..., 0].to(row_max.dtype))
    shift = row_max.masked_fill(row_max == -math.inf, 0)
    total = (sums * (maxima - shift[..., None]).exp()).sum(-1)
    row_sum = mass = own.row_sum * (own.row_max - shift).exp()
    if sink is not None:
        sunk = (sink[..., 0].to(shift.dtype) - shift).exp()
        total, row_sum = total + sunk, mass + sunk / maxima.shape[-1]
    if empty_rows_are_zero:
        total = total.masked_fill(total == 0, 1)

    def scaled(x: Tensor) -> Tensor:
        return (x * (mass / total)[..., None]).to(x.dtype)

    weights = None if own.weights is None else scaled(own.weights)
    return Outputs((scaled(own.outs[0]),), row_max, row_sum, weights)

"""PyTorch's functional collectives. They are imported late, since a build may lack them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Group = tuple[Any, int]  # A device mesh, and one of its dimensions.


def all_to_all(x: Tensor, sent: Sequence[int], received: Sequence[int], group: Group) -> Tensor:
    """Send and receive so many rows of the first dimension, rank by rank. It has a gradient."""
    return _AllToAll.apply(x, list(sent), list(received), group)


class _AllToAll(torch.autograd.Function):
    """Not every release gives the functional collective a gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sent: list[int], received: list[int], group: Group) -> Tensor:
        from torch.distributed import _functional_collectives as collectives

        ctx.way_back = received, sent, group
        return _awaited(collectives.all_to_all_single(x.contiguous(), received, sent, group))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(gradient, *ctx.way_back), None, None, None


def broadcast(x: Tensor, group: Group) -> Tensor:
    """The first rank's `x`."""
    from torch.distributed import _functional_collectives as collectives

    return _awaited(collectives.broadcast(x, 0, group))


def _awaited(x: Any) -> Tensor:
    """In eager the result is a subclass that waits when it is used. Kernels need a plain tensor."""
    from torch.distributed import _functional_collectives as collectives

    return collectives.wait_tensor(x) if isinstance(x, collectives.AsyncCollectiveTensor) else x

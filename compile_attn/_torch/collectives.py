"""PyTorch's functional collectives, and the state of its own context parallelism.

`torch.distributed` is imported late, since a build may lack it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Group = tuple[Any, int]  # A device mesh, and one of its dimensions.


def all_to_all(x: Tensor, sent: Sequence[int], received: Sequence[int], group: Group) -> Tensor:
    """Send and receive so many rows of the first dimension, rank by rank. It has a gradient."""
    from torch.distributed import _functional_collectives as collectives

    found = collectives.all_to_all_single(x.contiguous(), list(received), list(sent), group)
    return _awaited(found)


def broadcast(x: Tensor, group: Group) -> Tensor:
    """The first rank's `x`."""
    from torch.distributed import _functional_collectives as collectives

    return _awaited(collectives.broadcast(x, 0, group))


def _awaited(x: Any) -> Tensor:
    """In eager the result is a subclass that waits when it is used. Kernels need a plain tensor."""
    from torch.distributed import _functional_collectives as collectives

    return collectives.wait_tensor(x) if isinstance(x, collectives.AsyncCollectiveTensor) else x


def runs_ring_attention() -> bool:
    """Whether PyTorch's context parallelism has taken over SDPA on DTensors."""
    from torch.distributed.tensor import DTensor

    handlers = DTensor._op_dispatcher._custom_op_handlers
    return torch.ops.aten._scaled_dot_product_flash_attention.default in handlers

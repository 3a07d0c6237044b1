"""A call that looks like an earlier one repeats its kernels, and decides nothing again.

Short calls are won or lost on the host.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from compile_attn.lowerings import Repeat


class _Known(NamedTuple):
    allocations: Sequence[Callable[[], Tensor]]
    repeat: Repeat


def run(
    arguments: Hashable,
    tensors: list[Tensor],
    compute: Callable[[], tuple[list[Tensor], Repeat | None]],
) -> list[Tensor]:
    """`arguments` are all but the tensors. `compute` returns the results, and how to repeat it."""
    places = [*map(id, tensors)]
    looks = [(x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16) for x in tensors]
    is_float32 = torch.float32 in [look[2] for look in looks[:3]]
    known = _known(
        arguments,
        torch.are_deterministic_algorithms_enabled(),
        is_float32 and torch.backends.cuda.matmul.fp32_precision,  # It is slow to read.
        *map(places.index, places),  # One tensor may play several parts.
        *looks,
    )
    if known:
        allocations, repeat = known[0]
        results = [allocate() for allocate in allocations]
        repeat(tensors + results)
        return results
    results, found = compute()
    if found is not None:
        known.append(_Known([_allocation_like(x) for x in results], found))
    return results


def forget() -> None:
    _known.cache_clear()


@lru_cache(maxsize=1024)
def _known(*likeness: Hashable) -> list[_Known]:
    """Empty at first. The key holds no address, and keeps no tensor alive."""
    return []


def _allocation_like(x: Tensor) -> Callable[[], Tensor]:
    return partial(torch.empty_strided, tuple(x.shape), x.stride(), dtype=x.dtype, device=x.device)

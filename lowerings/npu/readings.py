"""Caches what the host has read of a mask, for all layers that share it and for backward.

The cache is keyed on the block mask. A graph builds that once for each mask and step, and backward
gets it too. The mask's own tensors would not do: Inductor reuses their memory.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

from compile_attn.lowerings.npu.arguments.documents import Documents

_Found = TypeVar("_Found")


class Reading(NamedTuple):
    documents: Documents | None
    empty_rows: Tensor | None  # On the device. None if there are none.


_by_block_mask: WeakKeyDictionary[UntypedStorage, dict[Hashable, Any]] = WeakKeyDictionary()


def start(block_mask: Tensor) -> None:
    """Open a cache for a block mask that was just built. One that a graph replays has none."""
    _by_block_mask[block_mask.untyped_storage()] = {}


def shared(block_mask: Tensor | None, key: Hashable, read: Callable[[], _Found]) -> _Found:
    known = {} if block_mask is None else _by_block_mask.get(block_mask.untyped_storage(), {})
    if key not in known:
        known[key] = read()
    return known[key]

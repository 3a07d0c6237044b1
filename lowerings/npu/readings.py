"""Keeps what the host has read of a mask, for all layers that share the mask and for backward.

A reading belongs to the mask's tile plan. A graph makes that once for each mask and step, and
backward gets it too. The mask's own tensors would not do: Inductor reuses their memory.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

from compile_attn.lowerings.npu.arguments.documents import Documents


class Reading(NamedTuple):
    documents: Documents | None
    empty_rows: Tensor | None  # On the device. None if there are none.


_by_plan: WeakKeyDictionary[UntypedStorage, dict[Hashable, Reading]] = WeakKeyDictionary()


def start(plan: Tensor) -> None:
    """For a plan that was just made. Any other, such as one that a graph replays, keeps none."""
    _by_plan[plan.untyped_storage()] = {}


def shared(plan: Tensor | None, key: Hashable, read: Callable[[], Reading]) -> Reading:
    known = {} if plan is None else _by_plan.get(plan.untyped_storage(), {})
    if key not in known:
        known[key] = read()
    return known[key]

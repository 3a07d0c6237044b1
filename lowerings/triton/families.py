"""Which family of kernels a call's shapes lead to, for its launches and its cost alike."""

from __future__ import annotations

from enum import Enum, auto

from compile_attn._ir.call import Call
from compile_attn.lowerings.triton import hopper, packed_gqa, short, targets


class Family(Enum):
    PACKED_GQA = auto()
    SHORT = auto()
    PREFILL = auto()  # Hopper's kernels, or the portable ones.


def family_of(call: Call) -> Family:
    """That of the forward pass."""
    if packed_gqa.is_needed(call) or packed_gqa.is_faster(call):
        return Family.PACKED_GQA
    return Family.SHORT if short.takes(call, targets.target_of(call.q.device)) else Family.PREFILL


def runs_on_hopper(call: Call) -> bool:
    """Whether its passes take Hopper's prefill kernels."""
    is_hopper = targets.target_of(call.q.device).is_hopper
    return is_hopper and family_of(call) is Family.PREFILL and hopper.takes(call)

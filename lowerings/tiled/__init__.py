"""Attention in plain PyTorch, a few rows at a time, in memory that is linear in the length.

Any `Call` goes in, on any device, and its results come out. This is the readable statement of what
a Spec means. Read in this order:

    whole         a Spec on the whole matrix of scores, in twenty lines
    evaluate      formulas as tensors
    attention     forward and backward, one of the `strips` at a time
    tangents      forward-mode differentiation, likewise
    keys          reads keys, in order or through a lookup
    block_masks   builds and reads a block mask
    costs         its work, for the cost model
"""

from __future__ import annotations

from compile_attn._ir.call import BlockMaskCall, Call
from compile_attn.lowerings.tiled.attention import backward, forward
from compile_attn.lowerings.tiled.block_masks import block_mask
from compile_attn.lowerings.tiled.costs import work
from compile_attn.lowerings.tiled.tangents import tangent

__all__ = ["backward", "block_mask", "forward", "tangent", "unsupported_reason", "work"]


def unsupported_reason(call: Call | BlockMaskCall) -> str | None:
    return None

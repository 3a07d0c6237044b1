"""Attention in plain PyTorch, a few rows at a time, in memory that is linear in the length.

It runs every Spec on every device, and is the readable statement of what a Spec means.
"""

from __future__ import annotations

from compile_attn._ir.call import BlockMaskCall, Call
from compile_attn.lowerings.tiled.attention import backward, forward
from compile_attn.lowerings.tiled.block_masks import block_mask
from compile_attn.lowerings.tiled.costs import work

__all__ = ["backward", "block_mask", "forward", "unsupported_reason", "work"]


def unsupported_reason(call: Call | BlockMaskCall) -> str | None:
    return None

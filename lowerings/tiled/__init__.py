"""Attention in plain PyTorch, a few rows at a time, in memory that is linear in the length.

It runs every Spec on every device, and is the readable statement of what a Spec means.
"""

from __future__ import annotations

from compile_attn._ir.call import Call, PlanCall
from compile_attn.lowerings.tiled.attention import backward, forward
from compile_attn.lowerings.tiled.planning import plan

__all__ = ["backward", "forward", "objection", "plan"]


def objection(call: Call | PlanCall) -> str | None:
    return None

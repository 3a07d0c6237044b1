"""The work of the tiled lowering, for the cost model."""

from __future__ import annotations

import math

from compile_attn._ir.call import Call
from compile_attn._ir.expr import walk
from compile_attn.lowerings import costs
from compile_attn.lowerings.costs import Work
from compile_attn.lowerings.tiled.strips import count_strips

_OPS_IN_STRIP = 20  # Besides those of the formulas. Python takes a fixed time for each.


def work(call: Call, by_mask: bool = False) -> Work:
    """The work of a call. `by_mask` is the argument of `strips`."""
    pairs = math.prod(call.q.shape[:3]) * call.keys * costs.visited_share(call)
    kernel = "tiled_cpu" if call.q.device.type == "cpu" else "tiled_gpu"
    operators = _OPS_IN_STRIP + len(walk(call.spec.score, call.spec.weight))
    calls = (1 + count_strips(call, by_mask)) * operators
    return costs.on_pairs(kernel, call, pairs)._replace(calls=calls)

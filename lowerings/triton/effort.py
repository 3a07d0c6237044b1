"""Estimates how much code the formulas of a Spec make, to refuse what compiles too slowly.

A kernel repeats them for each pair that a thread holds, and the compiler's time grows faster than
the code. Near the limits here it takes a few minutes.
"""

from __future__ import annotations

from functools import lru_cache

from compile_attn._ir.expr import walk
from compile_attn._ir.spec import Spec
from compile_attn.lowerings.costs import COSTLY_FUNCTIONS

MAX_EFFORT = 400
MAX_HOPPER_EFFORT = 150  # Its threads hold twice the pairs, in more copies of the loop.

# A sine brings its own code for huge arguments.
_EFFORT_BY_OP = dict.fromkeys(COSTLY_FUNCTIONS, 12) | dict.fromkeys(("sin", "cos"), 75)


@lru_cache(maxsize=1024)
def effort_of(spec: Spec) -> int:
    """The cost of one pair in simple operators, such as sums. In training, with derivatives."""
    formulas = [spec.score, spec.weight]
    if spec.wants_statistics:
        formulas += [spec.gradients.product or spec.score, *spec.gradients.reads.values()]
    return sum(_EFFORT_BY_OP.get(x.op, 1) for x in walk(*formulas) if x.args)

"""The gradients of biases and scales, which the vendor does not give.

`tiled` works them out from the vendor's statistics, with two of backward's five matmuls.
"""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from compile_attn._ir.call import Call, Cotangents, InputGradients
from compile_attn._ir.expr import Expr, walk, with_args
from compile_attn._ir.spec import Spec
from compile_attn.lowerings.tiled import attention as tiled


def gradients(call: Call, cotangents: Cotangents, like: dict[int, Tensor]) -> list[Tensor]:
    found = InputGradients(None, None, None, {n: torch.empty_like(x) for n, x in like.items()})
    if like:
        found = found._replace(further=[None] * len(call.further))
        call = replace(call, spec=_unrounded(call.spec), block_mask=None)
        tiled.backward(call, cotangents, found)
    return found.listed()


@lru_cache(maxsize=1024)
def _unrounded(spec: Spec) -> Spec:
    """The Spec with no rounding of its scores, so that they agree with the vendor's statistics."""
    done: dict[Expr, Expr] = {}
    for x in walk(spec.score):
        args = [done[arg] for arg in x.args]
        done[x] = args[0] if x.op == "narrow" and "product" in x.ops else with_args(x, *args)
    return replace(spec, score=done[spec.score])

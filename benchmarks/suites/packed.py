"""Causal sequences packed end to end, beside the same work as a dense batch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from compile_attn.functional import flash_attn_func, flash_attn_varlen_func
from suites.parts import randn
from suites.problem import DEVICE, Call, Entry, Problem, device_time, replayed_time, workload

TOKENS = 16384


def packed(n: int, timer: Callable[[Call], float]) -> Problem:
    leaves = [randn(TOKENS, 16, 128) for _ in "qkv"]
    boundaries = torch.arange(0, TOKENS + 1, n, device=DEVICE, dtype=torch.int32)

    def ours() -> Tensor:
        return flash_attn_varlen_func(*leaves, boundaries, boundaries, n, n, causal=True)

    def dense() -> Tensor:
        batch = (x.unflatten(0, (-1, n)) for x in leaves)
        return flash_attn_func(*batch, causal=True).flatten(0, 1)

    return Problem(partial(Entry, ours, leaves), {"dense": partial(Entry, dense, leaves)}, timer)


for _n in (1024, 2048, 4096, 8192):
    workload("packed", f"packed_{_n}", n=_n, timer=device_time)(packed)
    workload("packed", f"packed_{_n}_replayed", n=_n, timer=replayed_time)(packed)

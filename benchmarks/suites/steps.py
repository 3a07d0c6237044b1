"""A few queries on a cache, as released models decode."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from suites.decode import step_inputs
from suites.parts import (
    attend,
    blocks,
    flex,
    hide,
    randn,
    scores,
    sdpa,
)
from suites.problem import (
    DEVICE,
    Problem,
    kernel_problem,
    replayed_time,
    workload,
)


@workload("steps", "step_chat", shape=(1, 32, 8, 1, 2048, 128))
@workload("steps", "step_draft", shape=(16, 32, 8, 5, 8192, 128))
@workload("steps", "step_chunk", shape=(1, 32, 8, 256, 32768, 128))
def few_queries(shape: tuple[int, ...]) -> Problem:
    b, h, hk, nq, nk, d = shape

    def program(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        s, i, j = scores(q, k)
        return attend(hide(s, j <= i + nk - nq), v)

    inputs = (randn(b, h, nq, d, grad=False), *step_inputs(b, h, hk, nk, d)[1:])
    keep = torch.ones(nq, nk, dtype=torch.bool, device=DEVICE).tril(nk - nq)
    mask = blocks(lambda b, h, i, j: j <= i + nk - nq, None, nq, nk)
    peers = dict(
        sdpa=partial(sdpa, mask=keep if nq > 1 else None), flex=lambda q, k, v: flex(q, k, v, mask)
    )
    problem = kernel_problem(program, inputs, replayed_time, **peers)
    problem.bytes_read, problem.flops = 2 * inputs[1].nbytes, 4 * b * h * nq * nk * d
    return problem


@workload("steps", "step_latent_128", heads=128)
@workload("steps", "step_latent_16", heads=16)
def step_latent(heads: int) -> Problem:
    """MLA with absorbed weights: all heads read one cache, whose first part is the value."""

    def program(q: Tensor, q_place: Tensor, cache: Tensor, places: Tensor) -> Tensor:
        s = torch.einsum("bshc,btc->bsht", q, cache) + torch.einsum(
            "bshr,btr->bsht", q_place, places
        )
        return torch.einsum(
            "bsht,btc->bshc", (s * 0.04).softmax(-1, dtype=torch.float32).type_as(q), cache
        )

    inputs = tuple(
        randn(*shape, grad=False)
        for shape in [(64, 1, heads, 512), (64, 1, heads, 64), (64, 8192, 512), (64, 8192, 64)]
    )
    problem = kernel_problem(program, inputs, replayed_time, stock=program)
    problem.bytes_read, problem.flops = (
        inputs[2].nbytes + inputs[3].nbytes,
        2 * 64 * heads * 8192 * (576 + 512),
    )
    return problem

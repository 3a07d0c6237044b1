"""What people write by hand, each with its FlexAttention twin."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from suites.parts import (
    N,
    attend,
    blocks,
    causal_program,
    cudnn,
    fa4,
    flex,
    hide,
    is_causal,
    qkv,
    randn,
    scores,
)
from suites.problem import DEVICE, DTYPE, Problem, kernel_problem, workload


@workload("tuning", "wide_heads", shape=(2, 8, 4, N, 256))
@workload("variants", "causal", shape=(4, 16, 16, N, 128))
@workload("variants", "grouped_heads", shape=(2, 32, 4, N, 64))
def causal(shape: tuple[int, ...]) -> Problem:
    mask = blocks(is_causal, None, N, N)
    peers = dict(
        stock=causal_program,
        flex=lambda q, k, v: flex(q, k, v, mask),
        cudnn=partial(cudnn, causal=True),
        fa4=partial(fa4, causal=True),
    )
    return kernel_problem(causal_program, qkv(*shape), **peers)


@workload("variants")
def softcap() -> Problem:
    def program(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        s, i, j = scores(q, k)
        return attend(hide(30 * torch.tanh(s / 30), j <= i), v)

    def peer(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return flex(q, k, v, mask, lambda s, b, h, i, j: 30 * torch.tanh(s / 30))

    mask = blocks(is_causal, None, N, N)
    return kernel_problem(program, qkv(4, 16, 16, N, 128), stock=program, flex=peer)


@workload("variants")
def window() -> Problem:
    def program(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        s, i, j = scores(q, k)
        return attend(hide(s, (j <= i) & (i - j < 1024)), v)

    mask = blocks(lambda b, h, i, j: (j <= i) & (i - j < 1024), None, N, N)
    return kernel_problem(
        program, qkv(4, 16, 16, N, 128), stock=program, flex=lambda q, k, v: flex(q, k, v, mask)
    )


@workload("variants")
def sinks() -> Problem:
    def program(q: Tensor, k: Tensor, v: Tensor, sink: Tensor) -> Tensor:
        s, i, j = scores(q, k)
        return attend(hide(s, j <= i), v, sink)

    mask = blocks(is_causal, None, N, N)
    inputs = (*qkv(2, 32, 4, N, 64), randn(32))
    return kernel_problem(
        program, inputs, stock=program, flex=lambda q, k, v, sink: flex(q, k, v, mask, sink=sink)
    )


@workload("variants")
def alibi() -> Problem:
    def program(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor) -> Tensor:
        s, i, j = scores(q, k)
        return attend(hide(s + slopes[:, None, None] * (j - i), j <= i), v)

    def peer(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor) -> Tensor:
        return flex(q, k, v, mask, lambda s, b, h, i, j: s + slopes[h] * (j - i))

    mask = blocks(is_causal, None, N, N)
    slopes = 2.0 ** (-torch.arange(1, 17, device=DEVICE) / 2)
    return kernel_problem(program, (*qkv(4, 16, 16, N, 128), slopes), stock=program, flex=peer)


@workload("variants")
def learned_bias() -> Problem:
    def program(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        return attend(scores(q, k)[0] + bias, v)

    def peer(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        return flex(q, k, v, None, lambda s, b, h, i, j: s + bias[h, i, j])

    def sdpa(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, bias[None])

    inputs = (*qkv(8, 16, 16, 2048, 64), randn(16, 2048, 2048))
    return kernel_problem(program, inputs, stock=program, flex=peer, sdpa=sdpa)


@workload("variants")
def documents() -> Problem:
    def program(q: Tensor, k: Tensor, v: Tensor, ids: Tensor) -> Tensor:
        s, i, j = scores(q, k)
        return attend(hide(s, (j <= i) & (ids[:, None, :, None] == ids[:, None, None, :])), v)

    ids = (torch.rand(4, N, device=DEVICE) < 1 / 700).cumsum(-1)
    mask = blocks(lambda b, h, i, j: (j <= i) & (ids[b, i] == ids[b, j]), 4, N, N)
    inputs = (*qkv(4, 16, 16, N, 128), ids)
    return kernel_problem(
        program, inputs, stock=program, flex=lambda q, k, v, ids: flex(q, k, v, mask)
    )


@workload("variants")
def forgetting_gate() -> Problem:
    def program(q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
        s, i, j = scores(q, k)
        total = F.logsigmoid(gate + 5).cumsum(-1)
        return attend(hide(s + (total[..., :, None] - total[..., None, :]), j <= i), v)

    def peer(q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
        total = F.logsigmoid(gate + 5).cumsum(-1)
        negated = -total  # FlexAttention lets a tensor with a gradient be indexed only once.
        return flex(q, k, v, mask, lambda s, b, h, i, j: s + (total[b, h, i] + negated[b, h, j]))

    mask = blocks(is_causal, None, N, N)
    inputs = (*qkv(4, 16, 16, N, 128), randn(4, 16, N, dtype=torch.float32))
    problem = kernel_problem(program, inputs, stock=program, flex=peer)
    problem.tolerance = 0.1  # The gate's gradient is a long sum of terms that nearly cancel.
    return problem


@workload("variants")
def opaque_mask() -> Problem:
    """Causal with padding on the right, arriving as a dense finfo.min tensor."""

    def program(q: Tensor, k: Tensor, v: Tensor, dense: Tensor) -> Tensor:
        return attend(scores(q, k)[0] + dense, v)

    lengths = torch.tensor([N, 3500, 3000, 2000], device=DEVICE)
    j = torch.arange(N, device=DEVICE)
    keep = (j <= j[:, None]) & (j < lengths[:, None, None, None])
    dense = torch.zeros_like(keep, dtype=DTYPE).masked_fill(~keep, torch.finfo(DTYPE).min)
    mask = blocks(lambda b, h, i, j: (j <= i) & (j < lengths[b]), 4, N, N)
    peers = dict(
        stock=program,
        flex=lambda q, k, v, dense: flex(q, k, v, mask),
        sdpa=F.scaled_dot_product_attention,
    )
    return kernel_problem(program, (*qkv(4, 16, 16, N, 128), dense), **peers)

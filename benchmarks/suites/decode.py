"""One query on a cache."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from suites.parts import attend, blocks, cudnn, flex, hide, randn, scores, unmasked_program
from suites.problem import DEVICE, Problem, kernel_problem, replayed_time, workload


def step_inputs(b: int, h: int, hk: int, n: int, d: int) -> tuple[Tensor, ...]:
    return (
        randn(b, h, 1, d, grad=False),
        randn(b, hk, n, d, grad=False),
        randn(b, hk, n, d, grad=False),
    )


@workload("decode", "step_batch", shape=(32, 32, 8, 4096, 128))
@workload("decode", "step_long", shape=(1, 32, 8, 32768, 128))
def step(shape: tuple[int, ...]) -> Problem:
    inputs = step_inputs(*shape)
    peers = dict(stock=unmasked_program, flex=lambda q, k, v: flex(q, k, v, None), cudnn=cudnn)
    problem = kernel_problem(unmasked_program, inputs, replayed_time, **peers)
    problem.bytes_read = 2 * inputs[1].nbytes
    return problem


@workload("decode", "step_float8", dtype=torch.float8_e4m3fn, by_token=False)
@workload("decode", "step_int8", dtype=torch.int8, by_token=False)
@workload("decode", "step_int8_by_token", dtype=torch.int8, by_token=True)
def step_quantised(dtype: torch.dtype, by_token: bool) -> Problem:
    """`step_batch` on a cache of 8 bits, with a scale for each head or for each token."""

    def program(q: Tensor, k: Tensor, v: Tensor, k_scale: Tensor, v_scale: Tensor) -> Tensor:
        return unmasked_program(q, k.to(q.dtype) * k_scale, v.to(q.dtype) * v_scale)

    q, *cache = step_inputs(32, 32, 8, 4096, 128)
    scales = [x.abs().amax(-1 if by_token else (0, 2, 3), keepdim=True) / 120 for x in cache]
    stored = [(x / scale).to(dtype) for x, scale in zip(cache, scales, strict=True)]
    problem = kernel_problem(program, (q, *stored, *scales), replayed_time, stock=program)
    problem.bytes_read = 2 * (stored[0].nbytes + scales[0].nbytes)
    return problem


@workload("decode")
def step_sinks() -> Problem:
    def program(q: Tensor, k: Tensor, v: Tensor, sink: Tensor) -> Tensor:
        return attend(scores(q, k)[0], v, sink)

    inputs = (*step_inputs(32, 64, 8, 4096, 64), randn(64, grad=False))
    problem = kernel_problem(
        program,
        inputs,
        replayed_time,
        stock=program,
        flex=lambda q, k, v, sink: flex(q, k, v, None, sink=sink),
    )
    problem.bytes_read = 2 * inputs[1].nbytes
    return problem


@workload("decode")
def step_partly_filled() -> Problem:
    """A static cache whose lengths are known only through a dense mask."""

    def program(q: Tensor, k: Tensor, v: Tensor, keep: Tensor) -> Tensor:
        return attend(hide(scores(q, k)[0], keep), v)

    def sdpa(q: Tensor, k: Tensor, v: Tensor, keep: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, keep, enable_gqa=True)

    lengths = torch.randint(200, 4096, (32,), device=DEVICE)
    keep = torch.arange(8192, device=DEVICE) < lengths[:, None, None, None]
    mask = blocks(lambda b, h, i, j: j < lengths[b], 32, 1, 8192)
    inputs = (*step_inputs(32, 32, 8, 8192, 128), keep)
    problem = kernel_problem(
        program,
        inputs,
        replayed_time,
        stock=program,
        flex=lambda q, k, v, keep: flex(q, k, v, mask),
        sdpa=sdpa,
    )
    problem.bytes_read = 2 * inputs[1].nbytes * keep.float().mean().item()
    return problem


@workload("decode")
def step_paged() -> Problem:
    def program(
        q: Tensor, k_pages: Tensor, v_pages: Tensor, table: Tensor, lengths: Tensor
    ) -> Tensor:
        k, v = (x[table].flatten(1, 2).transpose(1, 2) for x in (k_pages, v_pages))
        s, _, j = scores(q, k)
        return attend(hide(s, j < lengths[:, None, None, None]), v)

    pages = [randn(32 * 256, 16, 8, 128, grad=False) for _ in "kv"]
    table = torch.randperm(32 * 256, device=DEVICE).view(32, 256)
    lengths = torch.randint(2048, 4096, (32,), device=DEVICE)
    problem = kernel_problem(
        program,
        (randn(32, 32, 1, 128, grad=False), *pages, table, lengths),
        replayed_time,
        stock=program,
    )
    problem.bytes_read = 2 * pages[0].nbytes * lengths.float().mean().item() / 4096
    return problem

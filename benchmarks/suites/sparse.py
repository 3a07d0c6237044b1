"""DeepSeek-V4's attention, with 64 heads on one key of size 512."""

from __future__ import annotations

import torch
from torch import Tensor

from suites.parts import N, attend, hide, randn, scores
from suites.problem import DEVICE, Problem, kernel_problem, workload


@workload("sparse", "shared_topk", n=4096, with_stock=True)
@workload("sparse", "shared_topk_8k", n=8192, with_stock=False)
@workload("sparse", "shared_topk_80k", n=81920, with_stock=False)
def shared_topk(n: int, with_stock: bool) -> Problem:
    def program(q: Tensor, kv: Tensor, compressed: Tensor, sink: Tensor, top: Tensor) -> Tensor:
        c = compressed.shape[-2]
        near = torch.ones(n, n, dtype=torch.bool, device=q.device).tril().triu(-127)
        far = near.new_zeros(n, c + 1).scatter(-1, torch.where(top < 0, c, top), True)[:, :c]
        keys = torch.cat([kv, compressed], -2)
        return attend(hide(scores(q, keys)[0], torch.cat([near, far], -1)), keys, sink)

    done = torch.arange(n // 4, device=DEVICE) < (torch.arange(n, device=DEVICE)[:, None] + 1) // 4
    best, index = torch.rand(n, n // 4, device=DEVICE).masked_fill_(~done, -1.0).topk(512)
    top = index.masked_fill(best < 0, -1)
    inputs = (randn(1, 64, n, 512), randn(1, 1, n, 512), randn(1, 1, n // 4, 512), randn(64), top)
    problem = kernel_problem(program, inputs, **({"stock": program} if with_stock else {}))
    problem.flops = 4 * 64 * 512 * (128 * n + (top >= 0).sum().item())

    @torch.no_grad()
    def last_rows() -> Tensor:
        q, kv, compressed, sink, _ = inputs
        chosen = {
            i: torch.cat([kv[:, :, i - 127 : i + 1], compressed[:, :, top[i]]], 2)
            for i in range(n - 8, n)
        }
        return torch.cat(
            [attend(scores(q[:, :, i : i + 1], keys)[0], keys, sink) for i, keys in chosen.items()],
            2,
        )

    problem.last_rows = last_rows
    return problem


@workload("sparse")
def shared_all_compressed() -> Problem:
    def program(q: Tensor, kv: Tensor, compressed: Tensor, sink: Tensor) -> Tensor:
        keys = torch.cat([kv, compressed], -2)
        s, i, j = scores(q, keys)
        near, far = (j[:N] <= i) & (i - j[:N] < 128), j[: N // 128] < (i + 1) // 128
        return attend(hide(s, torch.cat([near, far], -1)), keys, sink)

    inputs = (randn(1, 64, N, 512), randn(1, 1, N, 512), randn(1, 1, N // 128, 512), randn(64))
    problem = kernel_problem(program, inputs, stock=program)
    problem.flops = 4 * 64 * 512 * N * (128 + N / 256)
    return problem

"""What cuDNN is tuned for: 16,384 tokens at a model width of 2,048."""

from __future__ import annotations

from functools import partial

from suites.parts import causal_program, cudnn, fa4, qkv, unmasked_program
from suites.problem import Problem, kernel_problem, workload


def plain(d: int, n: int, causal: bool) -> Problem:
    b, h = 16384 // n, 2048 // d
    program = causal_program if causal else unmasked_program
    peers = dict(cudnn=partial(cudnn, causal=causal), fa4=partial(fa4, causal=causal))
    problem = kernel_problem(program, qkv(b, h, h, n, d), **peers)
    problem.flops = 4 * b * h * n * n * d / (2 if causal else 1)
    return problem


for _d in (64, 128):
    for _n in (1024, 4096, 16384):
        for _causal in (False, True):
            workload("plain", f"d{_d}_n{_n}{'_causal' * _causal}", d=_d, n=_n, causal=_causal)(
                plain
            )

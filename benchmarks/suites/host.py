"""What a site costs the host: the sites are so small that the GPU waits.

One call is 25 steps through 4 sites, so 1 ms is 10 µs a site. Where lengths are new, cuDNN is
switched off, here and in the jobs, since it plans for about 60 ms at each.
"""

from __future__ import annotations

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from suites.parts import (
    first_keys,
    qkv,
    randn,
)
from suites.problem import (
    Entry,
    Problem,
    wall_time,
    workload,
)


@workload("host", "host_same_length", new=False)
@workload("host", "host_new_lengths", new=True)
@workload("host", "host_growing_cache", new=True, decoding=True)
def host_cost(new: bool, decoding: bool = False) -> Problem:
    def layers(q: Tensor, k: Tensor, v: Tensor, valid: Tensor) -> Tensor:
        for _ in range(4):
            q = F.scaled_dot_product_attention(q, k, v, valid[:, None, None])
        return q

    def entry() -> Entry:
        torch.backends.cuda.enable_cudnn_sdp(not new)
        model = torch.compile(layers, dynamic=True, fullgraph=True)
        lengths = range(130, 130 + 25 * 14) if new else [200]
        sets = [
            (
                randn(2, 4, 1 if decoding else n, 64, grad=not decoding),
                *qkv(2, 4, 4, n, 64)[1:],
                first_keys(2, n, 0.5),
            )
            for n in lengths
        ]
        steps = {training: itertools.cycle(sets) for training in (False, True)}

        def call() -> Tensor:
            training = torch.is_grad_enabled()
            for inputs in itertools.islice(steps[training], 25):
                out = model(*inputs)
                if training:
                    torch.autograd.grad(out, inputs[:3], out)
            return out.detach().mean() + leaf

        leaf = randn()
        return Entry(call, [] if decoding else [leaf])

    return Problem(entry, dict(stock=entry), wall_time, tolerance=math.inf)

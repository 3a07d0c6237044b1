"""The Hopper MLA kernels, where work tiles have holes, odd numbers of tiles, or no key at all."""

import math

import pytest
import torch

from tests.harness import check
from tests.lowerings import test_hopper
from tests.lowerings.test_hopper import fast_kernels

pytestmark = test_hopper.pytestmark
BOTH = {"hopper_mla_forward", "hopper_mla_backward"}
CHOSEN = 550


def scores(q, kv, index):
    chosen = kv[torch.arange(len(kv), device=kv.device)[:, None, None], index]
    return torch.einsum("bhid,bijd->bhij", q, chosen) * 0.04, chosen


def with_sink(q, kv, index, keep, sink):
    s, chosen = scores(q, kv, index)
    s = torch.cat([s.masked_fill(~keep, -math.inf), sink.expand(*s.shape[:3], 1)], -1)
    return torch.einsum("bhij,bijd->bhid", s.softmax(-1)[..., :-1], chosen)


def capped_and_finite(q, kv, index, keep, sink):
    s, chosen = scores(q, kv, index)
    s = (torch.tanh(s / 5) * 5).masked_fill(~keep, -1e30)
    return torch.einsum("bhij,bijd->bhid", s.softmax(-1), chosen)


def inputs_with_holes(m, queries):
    """One sequence sees nothing, one has holes of whole tiles, and one ends early."""
    j = torch.arange(CHOSEN, device=m.device)
    keep = torch.stack([j < 0, (j // 128 % 2 == 0) & (j % 7 > 0), (j >= 130) & (j < 300)])
    index = torch.randint(200, (3, queries, CHOSEN), generator=torch.Generator().manual_seed(0))
    operands = m.randn(3, 64, queries, 512), m.randn(3, 200, 512)
    return *operands, index.to(m.device), keep[:, None, None], m.randn(64, 1, 1)


@pytest.mark.parametrize("queries", [20, 140])  # Split along the keys, and several for each SM.
@pytest.mark.parametrize("program", [with_sink, capped_and_finite])
def test_holes_and_empty_work_tiles(program, queries):
    with fast_kernels() as names:
        check(
            program, lambda m: inputs_with_holes(m, queries), backend="triton", dtype=torch.bfloat16
        )
    assert names == BOTH

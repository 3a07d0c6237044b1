"""The order in which programs take their tiles."""

import heapq
from itertools import product

import pytest
import torch
import triton
import triton.language as tl

from compile_attn.lowerings.triton import targets
from compile_attn.lowerings.triton.kernels.memory import swizzled
from tests.harness import DEVICE


@triton.jit
def list_tiles(found, blocks, heads, together):
    number = tl.arange(0, 512)
    head, block = swizzled(number, blocks, heads, together)
    tl.store(found + 2 * number, head, number < blocks * heads)
    tl.store(found + 2 * number + 1, block, number < blocks * heads)


def order_of(blocks, heads, together):
    found = torch.empty(blocks * heads, 2, dtype=torch.int32, device=DEVICE)
    targets.start(list_tiles, found.device, {}, 1, found, blocks, heads, together)
    return [tuple(x) for x in found.tolist()]


@pytest.mark.parametrize(("heads", "together"), [(1, 8), (3, 8), (8, 8), (15, 8), (17, 8), (7, 1)])
def test_each_tile_is_taken_once(heads, together):
    assert sorted(order_of(5, heads, together)) == list(product(range(heads), range(5)))


@pytest.mark.parametrize("heads", [9, 12, 15, 17, 20])
def test_heads_that_are_left_over_leave_no_long_causal_block_for_the_end(heads):
    blocks, steps = 24, [0] * 132
    for _, block in order_of(blocks, heads, 8):
        heapq.heapreplace(steps, steps[0] + blocks - block)
    assert max(steps) <= 1.15 * max(blocks, sum(steps) / len(steps))

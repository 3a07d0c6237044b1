"""With a back end that removes nothing itself, what a fused call replaces does not run."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import compile_attn  # noqa: F401
from compile_attn._torch.operators import TorchDispatchMode, tree_leaves
from tests.harness import DEVICE, run
from tests.programs.case import Maker, grid, logits

LENGTH = 45


def pure(q, k, v):
    i, j = grid(s := logits(q, k))
    return s.masked_fill((j > i) | (i - j > 9), -math.inf).softmax(-1) @ v


def edited_in_place(q, k, v):
    mask = torch.zeros(LENGTH, LENGTH, device=q.device)
    mask[:, 30:] = -math.inf
    s = q @ k.mT
    s *= 0.2
    s += mask
    return s.softmax(-1) @ v


def with_edits_that_matter(q, k, v):
    q, k = q * 1, k * 1
    q[:, :, :5] = 0
    k.mul_(2)
    out = pure(q, k, v)
    out[:, 0] += 1
    return out, k


def checkpointed(q, k, v):
    return checkpoint(pure, q, k, v, use_reentrant=False)


class Shapes(TorchDispatchMode):
    """It sees a fused call as one operator."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.seen |= {tuple(x.shape[-2:]) for x in tree_leaves(result) if torch.is_tensor(x)}
        return result


@pytest.mark.parametrize("program", [pure, edited_in_place, with_edits_that_matter, checkpointed])
def test_nothing_of_queries_by_keys_is_computed(program):
    shapes = Shapes()

    def watched(graph, _):
        def call(*inputs):
            with shapes:
                return graph(*inputs)

        return call

    compiled = torch.compile(program, backend="compile_attn", options={"backend": watched})
    found = (run(x, Maker(DEVICE, torch.float32).qkv(LENGTH)) for x in (compiled, program))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
    assert (LENGTH, 32) in shapes.seen
    assert (LENGTH, LENGTH) not in shapes.seen

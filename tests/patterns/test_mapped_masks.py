"""A mask that `vmap` builds from index functions is a formula, in a region too."""

import pytest
import torch
from torch import vmap
from torch.export import export

import compile_attn
from tests import zoo
from tests.harness import DEVICE, run
from tests.patterns.test_regions import (
    attend,
    checkpointed,
    dense_nodes,
    fused_graph,
    inputs,
    is_fused,
    masked,
)
from tests.programs.case import Maker
from tests.stacks.test_export import Wrapped, assert_same


def for_all_pairs(function, keep, **options):
    """`function(row of keep, i, j)`, as [batch, 1, queries, keys]."""
    positions = torch.arange(keep.shape[1], device=keep.device)
    for dims in ((None, None, 0), (None, 0, None), (0, None, None)):
        function = vmap(function, dims, **options)
    return function(keep, positions, positions)[:, None]


def is_visible(keep, i, j):
    return (j <= i) & keep[j[None]][0]


def mapped(keep):
    return torch.where(for_all_pairs(is_visible, keep), 0.0, -1e30)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("region", [attend, checkpointed])
def test_it_is_not_stored(region, dynamic):
    module = fused_graph(masked(region, mapped), dynamic=dynamic)
    assert is_fused(module) and not dense_nodes(module)


def test_one_vmap_reads_another():
    def twice(keep):
        return mapped(vmap(lambda x: x | x.roll(1))(keep))

    module = fused_graph(masked(checkpointed, twice))
    assert is_fused(module) and not dense_nodes(module)


@zoo.needs_release_5
def test_the_mask_of_transformers():
    from transformers import masking_utils

    def make_mask(keep):
        (batch, n), window = keep.shape, masking_utils.sliding_window_causal_mask_function(9)
        function = masking_utils.and_masks(window, masking_utils.padding_mask_function(keep))
        indices = (torch.arange(x, device=keep.device) for x in (batch, 1, n, n))
        with masking_utils.TransformGetItemToIndex():
            return masking_utils._vmap_expansion_sdpa(function)(*indices).logical_not() * -1e30

    module = fused_graph(masked(checkpointed, make_mask))
    assert is_fused(module) and not dense_nodes(module)


def learned(q, k, v, keep):
    slope = q.mean()
    return checkpointed(q, k, v, for_all_pairs(lambda _, i, j: slope * (i - j), keep))


def random(q, k, v, keep):
    def draw(_, i, j):
        return torch.rand((), device=i.device)

    mask = for_all_pairs(draw, keep, randomness="different")
    return checkpointed(q, k, v, mask) - checkpointed(q, k, v, mask)


def edited_within(q, k, v, keep):
    return checkpointed(q, k, v, for_all_pairs(lambda *x: is_visible(*x).float().mul_(9), keep))


def edited_afterwards(q, k, v, keep):
    mask = for_all_pairs(is_visible, keep)
    mask[..., 1] = False
    keep[:, 2] = False
    return checkpointed(q, k, v, mask * 9.0)


@pytest.mark.parametrize("program", [learned, random, edited_within, edited_afterwards])
def test_others_keep_their_meaning(program):
    assert is_fused(fused_graph(program))


def test_exported():
    program = masked(attend, mapped)
    exported = export(Wrapped(program), inputs(Maker(DEVICE, torch.float32)))
    fused = compile_attn.fuse_exported(exported, strict=True).module()
    assert_same(*(run(f, inputs(Maker(DEVICE, torch.float32))) for f in (fused, program)))

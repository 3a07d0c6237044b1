"""A selective checkpoint saves a fused call if its policy saves what that call replaces."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor.utils import clear_caches, fresh_cache
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import compile_attn
from tests.harness import DEVICE, check, observe
from tests.programs.case import Maker, causal, logits

aten = torch.ops.aten
OURS, BMM, MM = torch.ops.compile_attn.attention.default, aten.bmm.default, aten.mm.default
SDPA = [
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
]


def inputs(m):
    return *m.qkv(40), m.keep(40, 40)


def plain(q, k, v, keep):
    return causal(logits(q.sin(), k)).softmax(-1) @ v


def library(q, k, v, keep):
    return F.scaled_dot_product_attention(q.sin(), k, v, keep)


def both(q, k, v, keep):
    return library(plain(q, k, v, keep), k, v, keep)


def saves_sdpa(ctx, op, *args, **kwargs):
    return op in SDPA


def saves_nothing(ctx, op, *args, **kwargs):
    return CheckpointPolicy.MUST_RECOMPUTE


def checkpointed(block, policy, cache_hash=None):
    contexts = partial(create_selective_checkpoint_contexts, policy)
    if cache_hash:
        contexts.cache_hash = cache_hash

    def program(*args):
        return checkpoint(block, *args, use_reentrant=False, context_fn=contexts).sin()

    return program


def recomputed(program):
    observed = check(program, inputs)
    return observed.ran["tiled", "forward"] - observed.sites


@pytest.mark.parametrize(
    ("block", "policy", "calls"),
    [
        (plain, [BMM], 0),
        (plain, [OURS], 0),
        (plain, [MM, *SDPA], 1),
        (library, SDPA, 0),
        (library, [OURS], 0),
        (library, [MM, BMM], 1),
        (library, saves_sdpa, 0),
        (library, saves_nothing, 1),
        (both, SDPA, 1),
        (both, [BMM, *SDPA], 0),
    ],
)
def test_what_backward_runs_again(block, policy, calls):
    assert recomputed(checkpointed(block, policy)) == calls


def test_each_checkpoint_follows_its_own_policy():
    first, second = checkpointed(plain, [MM]), checkpointed(plain, [BMM])
    assert recomputed(lambda q, *rest: second(first(q, *rest), *rest)) == 1


def test_a_policy_is_asked_about_the_same_products_as_without_us():
    def block(q, k, v, keep):
        return both(q @ k[0, 0, :32], k, v, keep) @ v[0, 0, :32]

    def policy(ctx, op, *args, **kwargs):
        if op in (MM, BMM, *SDPA) and not ctx.is_recompute:
            asked[-1].append((op, args[0].shape, args[1].shape))
        return CheckpointPolicy.PREFER_SAVE if op in SDPA else CheckpointPolicy.PREFER_RECOMPUTE

    asked = []
    for switch in (compile_attn.disable, compile_attn.enable):
        switch()
        asked.append([])
        with observe() as observed:
            torch.compile(checkpointed(block, policy))(*inputs(Maker(DEVICE, torch.float32)))
    assert observed.sites == 2
    assert asked[0] and asked[0] == asked[1]


@pytest.mark.builds
def test_the_cache_tells_policies_apart():
    def step(policy, cache_hash):
        torch.compiler.reset()
        clear_caches()
        counters.clear()
        program = torch.compile(checkpointed(library, policy, cache_hash))
        loss = program(*inputs(Maker(DEVICE, torch.float32))).sum()
        with torch.profiler.profile() as profile:
            loss.backward()
        runs_again = any(x.name == "compile_attn::attention" for x in profile.events())
        return runs_again, counters["aot_autograd"]["autograd_cache_hit"]

    compile_attn.enable("tiled")
    with fresh_cache():
        assert [step(saves_sdpa, None), step(saves_nothing, None)] == [(False, 0), (True, 0)]
        assert [step(saves_sdpa, "a"), step(saves_nothing, "b")] == [(False, 0), (True, 0)]
        reads_the_hash = torch.__version__ >= "2.11"
        assert step(saves_sdpa, "a") == (False, reads_the_hash)

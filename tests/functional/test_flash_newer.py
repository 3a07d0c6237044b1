"""What callers of later FlashAttention releases pass: tensors for numbers, sinks and seqused."""

import math

import numpy as np
import pytest
import torch

from compile_attn.functional import (
    _site,
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)
from tests.functional import plain
from tests.functional.plain import HEADS, as_flash, assert_agree, boundaries, grid, ints, slopes_of
from tests.functional.test_flash import dense, packed
from tests.harness import DEVICE


@pytest.fixture(params=["tiled", "triton"])
def backend(request, monkeypatch):
    monkeypatch.setattr(_site, "BACKEND", request.param)
    return request.param


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)


def with_lse(*args, **options):
    function = flash_attn_func if args[0].dim() == 4 else flash_attn_varlen_func
    return function(*args, return_attn_probs=True, **options)[:2]


def test_a_learned_scale_and_sinks(backend):
    scale, sink = torch.tensor(0.3, requires_grad=True), slopes_of(HEADS)
    options = {
        "softmax_scale": scale,
        "softcap": 2.0,
        "causal": True,
        "alibi_slopes": sink.detach(),
    }
    second = compiled(with_lse) if backend == "tiled" else with_lse  # Both get the same graph.
    for function, lengths in ((with_lse, (7, 11)), (second, (11, 4))):
        qkv = dense(*lengths)
        got = function(*qkv, learnable_sink=sink, **options)
        assert_agree(got, plain.batched(*qkv, sink=sink, **options)[:2], [*qkv, scale, sink])


@pytest.mark.parametrize("lengths", [(0, 3), (3, 0)])
@pytest.mark.parametrize("name", ["softmax_scale", "alibi_slopes", "s_aux"])
def test_with_no_pair_an_option_still_gets_its_gradient(name, lengths):
    leaf = torch.ones(1 if name == "softmax_scale" else HEADS, device=DEVICE, requires_grad=True)
    flash_attn_func(*dense(*lengths, grad=False), **{name: leaf}).sum().backward()
    assert torch.equal(leaf.grad, torch.zeros_like(leaf))


def test_with_no_key_the_sink_is_the_log_sum_exp():
    out, lse = with_lse(*dense(3, 0), s_aux=(sink := slopes_of(HEADS)))
    assert not out.any() and torch.equal(lse, sink[:, None].expand_as(lse))


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (None, (-1, -1)),
        ((None, 1), (-1, 1)),
        (np.array([3, 0]), (3, 0)),
        (ints([3, 0]), (3, 0)),
        ((torch.tensor(2), None), (2, -1)),
    ],
    ids=["none", "open side", "array", "tensor", "tensor side"],
)
def test_forms_of_a_window(given, meant):
    qkv = dense()
    for function in (with_lse, compiled(with_lse)):
        assert_agree(function(*qkv, window_size=given), with_lse(*qkv, window_size=meant), qkv)


WINDOWS = [(3, 2), (-1, 0), (-1, -1), (2**31 - 1, 0)]


def test_one_graph_serves_each_window_in_a_tensor():
    function, qkv, slopes = compiled(with_lse), dense(), slopes_of(HEADS)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for window in WINDOWS:
            got = function(*qkv, window_size=ints(window), alibi_slopes=slopes)
            wanted = with_lse(*qkv, window_size=window, alibi_slopes=slopes)
            assert_agree(got, wanted, [*qkv, slopes])


@grid(is_paged=[False, True])
def test_a_cache_with_a_window_in_a_tensor_and_sinks(is_paged):
    (q, k, v), sink = (x.detach() for x in dense(3, 3)), slopes_of(HEADS)
    cos, sin = torch.randn(2, 12, 4, device=DEVICE)
    caches = torch.randn(2, *((7, 4) if is_paged else (2, 12)), *k.shape[2:], device=DEVICE)
    table = plain.shuffled_table(2, 3) if is_paged else None

    def step(caches, window):
        options = {"block_table": table, "window_size": window, "s_aux": sink}
        return flash_attn_with_kvcache(q, *caches, k, v, cos, sin, ints([8, 2]), **options)

    function = compiled(step)
    for window in WINDOWS:
        got = function([x.clone() for x in caches], ints(window))
        assert_agree([got], [step(caches.clone(), window)])


def test_sinks_on_a_cache():
    qkv, sink = dense(2, 9), slopes_of(HEADS)
    got = flash_attn_with_kvcache(*qkv, cache_seqlens=ints([9, 9]), s_aux=sink)
    assert_agree([got], plain.batched(*qkv, sink=sink)[:1], [*qkv, sink])


QUERIES, KEYS, USED_QUERIES, USED_KEYS = [5, 2, 9, 3], [7, 4, 6, 2], [3, 0, 9, 2], [7, 1, 4, 0]


def is_used(lengths, used):
    return torch.cat([torch.arange(n) < m for n, m in zip(lengths, used)]).to(DEVICE)


@grid(is_paged=[False, True], mask=[{"causal": True}, {"window_size": (2, 1)}])
def test_seqused(is_paged, mask, backend):
    qkv, options = packed(QUERIES, KEYS), mask | {"alibi_slopes": slopes_of(4, HEADS)}
    rows, columns = is_used(QUERIES, USED_QUERIES), is_used(KEYS, USED_KEYS)
    q, k, v = (x.where(m[:, None, None], math.nan) for x, m in zip(qkv, (rows, columns, columns)))
    used = {"seqused_q": ints(USED_QUERIES), "seqused_k": ints(USED_KEYS)}
    if is_paged:
        used["block_table"] = table = plain.shuffled_table(4, 2)
        k, v = (plain.paged(x[columns].split(USED_KEYS), table, 4) for x in (k, v))
    packing = boundaries(QUERIES), None if is_paged else boundaries(KEYS), 9, 7
    function = compiled(with_lse) if "causal" in mask and backend == "tiled" else with_lse
    out, lse = function(q, k, v, *packing, **used, **options)
    assert not out[~rows].any() and lse[:, ~rows].isposinf().all()
    ks, vs = (x[columns].split(USED_KEYS) for x in qkv[1:])
    wanted = plain.packed(qkv[0][rows], ks, vs, USED_QUERIES, **as_flash(options))
    assert_agree((out[rows], lse[:, rows]), wanted[:2], qkv)


@pytest.mark.skipif(DEVICE != "cpu", reason="elsewhere an assertion ends the process")
@grid(name=["seqused_q", "seqused_k"], count=[-1, 6])
def test_seqused_out_of_range(name, count):
    packing = boundaries([5, 2]), boundaries([5, 2]), 5, 5
    with pytest.raises(RuntimeError, match=f"{name} is out of range"):
        flash_attn_varlen_func(*packed([5, 2], [5, 2]), *packing, **{name: ints([count, 1])})

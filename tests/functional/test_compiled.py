"""The functions compile with no graph break, never read a tensor on the host, and run as kernels.

Each program comes with a function that makes its inputs from a length.
"""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import compile_attn
from compile_attn import functional
from compile_attn._torch.operators import are_plain
from compile_attn.functional import MetaData, _formulas, _site
from tests.functional.plain import HEAD_DIM, HEADS, KEY_HEADS, boundaries, ints, maker, slopes_of
from tests.functional.test_flash import dense as dense_operands
from tests.functional.test_flash import packed as packed_operands
from tests.functional.test_gated import operands as gated_operands
from tests.harness import DEVICE, observe, run

PROGRAMS = {}


def program(inputs):
    def register(function):
        PROGRAMS[function.__name__] = function, inputs
        return function

    return register


def caches(*shape):
    """A query, two caches of this shape, and two new keys and values for each of 3 sequences."""
    make = maker()
    stored = make.many(2, *shape, KEY_HEADS, HEAD_DIM, grad=False)
    return make.randn(3, 2, HEADS, HEAD_DIM), *stored, *make.many(2, 3, 2, KEY_HEADS, HEAD_DIM)


@program(lambda n: (*dense_operands(n, n + 6), slopes_of(HEADS), n - 2, 0.25))
def dense(q, k, v, slopes, window, scale):
    options = {"softcap": 3.0, "alibi_slopes": slopes, "return_attn_probs": True}
    return functional.flash_attn_func(q, k, v, 0.0, scale, True, (window, 0), **options)


@program(
    lambda n: (
        *packed_operands([n, 0, 4], [n + 3, 2, 1]),
        boundaries([n, 0, 4]),
        boundaries([n + 3, 2, 1]),
        n + 3,
        slopes_of(3, HEADS),
    )
)
def packed(q, k, v, queries, keys, longest, slopes):
    options = {"causal": True, "alibi_slopes": slopes, "out": torch.empty_like(q)}
    return functional.flash_attn_varlen_func(q, k, v, queries, keys, longest, longest, **options)


@program(
    lambda n: (
        *caches(3 * n, 5),
        *maker().many(2, 5 * n, 6, grad=False),
        ints([3, 0, 5 * n - 2]),
        torch.randperm(3 * n, device=DEVICE).view(3, n),
    )
)
def paged_append(q, k_cache, v_cache, k, v, cos, sin, lengths, table):
    options = {"block_table": table, "window_size": (9, 0), "return_softmax_lse": True}
    return functional.flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, cos, sin, lengths, **options
    )


@program(lambda n: (*caches(3, n + 20), n))
def append_at_an_int(q, k_cache, v_cache, k, v, length):
    return functional.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=length)


@program(lambda n: (*dense_operands(n, n + 6), maker().randn(1, HEADS, n, n + 6)))
def prefill(q, k, v, bias):
    metadata = MetaData(0.3, "bshd", bias=bias)
    metadata.need_causal()
    return functional.attention_prefill(q, k, v, torch.empty_like(q), metadata)[:2]


@program(lambda n: (*packed_operands([n, 4], [n, 4]), boundaries([n, 4])))
def packed_prefill(q, k, v, ends):
    metadata = MetaData(0.3)
    metadata.set_varlen_params(ends, ends)
    return functional.attention_prefill(q, k, v, torch.empty_like(q), metadata)[:2]


@program(lambda n: (*caches(5, n + 20), ints([n, 0, 2]), ints([4, 0, 2])))
def decode(q, k_cache, v_cache, k, v, lengths, rows):
    metadata = MetaData(0.3, "bshd", True, cache_seqlens=lengths, cache_batch_idx=rows)
    metadata.new_kv, metadata.k_new, metadata.v_new = True, k, v
    return functional.attention_decode(q, k_cache, v_cache, metadata)


@program(lambda n: (*gated_operands([n, 0, 3], KEY_HEADS), boundaries([n, 0, 3]), slopes_of(HEADS)))
def gated(q, k, v, g, ends, sink):
    return functional.attn_decoding_one_step(q, k, v, g, None, ends, True, sink_bias=sink)


def results(function, inputs, n):
    torch.manual_seed(0)
    return run(function, inputs(n))


def assert_close(got, wanted):
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["packed", "paged_append", "prefill", "gated"])
def test_with_static_shapes(name):
    function, inputs = PROGRAMS[name]
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_close(results(compiled, inputs, 7), results(function, inputs, 7))


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_graph_serves_all_lengths(name):
    function, inputs = PROGRAMS[name]
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="eager")
    for n, stance in ((7, "default"), (11, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            assert_close(results(compiled, inputs, n), results(function, inputs, n))


def check_appending_one_token():
    def program(q, k_cache, v_cache, k, v, lengths):
        return functional.flash_attn_with_kvcache(
            q, k_cache, v_cache, k[:, :1], v[:, :1], cache_seqlens=lengths
        )

    def inputs(n):
        return *caches(3, n), ints([n - 1, 3, -1])

    got = results(torch.compile(program, fullgraph=True), inputs, 9)
    assert_close(got, results(program, inputs, 9))


@pytest.mark.builds
def test_appending_one_token_in_inductors_vectorised_code():
    """Inductor decides once in a process whether to vectorise."""
    script = f"from {__name__} import check_appending_one_token; check_appending_one_token()"
    vectorised = os.environ | {"TORCHINDUCTOR_VEC_ISA_OK": "1"}
    subprocess.run([sys.executable, "-c", script], env=vectorised, check=True)


def test_an_edit_before_backward_raises_as_in_eager():
    def program(q, k, v, slopes):
        return functional.flash_attn_func(q, k, v.detach(), causal=True, alibi_slopes=slopes)

    compiled, inputs = torch.compile(program, fullgraph=True), (*dense_operands(), slopes_of(HEADS))
    for edited in inputs:
        out = compiled(*inputs)
        edited.detach().mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.backward(torch.ones_like(out))


def test_with_dynamic_shapes_while_enabled():
    function, inputs = PROGRAMS["dense"]
    compile_attn.enable(strict=True)
    with observe() as observed:
        compiled = torch.compile(function, fullgraph=True, dynamic=True)
        for n in (7, 11):
            assert_close(results(compiled, inputs, n), results(function, inputs, n))
    assert observed.sites == 1


def test_a_new_scale_is_not_mistaken_for_the_old_one():
    qkv = dense_operands(grad=False)
    compiled = torch.compile(functional.flash_attn_func, dynamic=True, backend="aot_eager")
    for scale in (0.2, 0.5):
        assert_close(compiled(*qkv, 0.0, scale), functional.flash_attn_func(*qkv, 0.0, scale))


def with_scale(q, k, v, scale):
    metadata, ends = MetaData(scale, "bshd"), boundaries([7])
    return (
        functional.flash_attn_func(q, k, v, softmax_scale=scale, softcap=2.0),
        functional.attention_prefill(q, k, v, None, metadata)[0],
        functional.attn_decoding_one_step(q[:1, :1], k[:1], v[:1], None, scale, ends),
        functional.npu_sparse_attn_shared_kv(q, k[:, :7, 0], None, None, None, scale, 1),
        functional.npu_fusion_attention(q, k, v, HEADS, "BSND", scale=scale)[0],
    )


@pytest.mark.parametrize("kind", [np.float64, np.float32])
def test_a_numpy_scale(kind):
    qkv = dense_operands(grad=False)
    compiled = torch.compile(with_scale, fullgraph=True, backend="aot_eager")
    for scale in (0.25, 0.5):
        assert_close(compiled(*qkv, kind(scale)), with_scale(*qkv, scale))


def test_equal_calls_return_tensors_of_their_own():
    def twice(*qkv):
        return functional.flash_attn_func(*qkv), functional.flash_attn_func(*qkv)

    qkv = dense_operands()
    first, second = torch.compile(twice, fullgraph=True, backend="aot_eager_decomp_partition")(*qkv)
    first.detach().zero_()
    assert_close(second, functional.flash_attn_func(*qkv))


def test_dropout_is_drawn_anew_and_replayed_in_backward():
    q, k, _ = dense_operands(HEAD_DIM, HEAD_DIM, hk=HEADS)
    v = torch.eye(HEAD_DIM, device=DEVICE)[:, None].repeat(2, 1, HEADS, 1).requires_grad_()
    compiled = torch.compile(functional.flash_attn_func, fullgraph=True, backend="aot_eager")
    weights = compiled(q, k, v, 0.5)
    assert not torch.equal(weights, compiled(q, k, v, 0.5))
    [d_v] = torch.autograd.grad(weights.sum(), v)
    assert_close(d_v[..., 0], weights.sum(1).mT)


def test_a_wrong_argument_raises_the_same_error():
    q, k, v = dense_operands()
    with pytest.raises(ValueError, match=r"v must have the shape \[2, 11, 2, head_dim\]"):
        torch.compile(functional.flash_attn_func, backend="eager")(q, k, v[:, 1:])


@pytest.mark.parametrize("name", PROGRAMS)
def test_no_value_is_read_on_the_host(name):
    """A fake tensor has no values, and raises if asked for one."""
    function, inputs = PROGRAMS[name]
    real = inputs(7)
    with FakeTensorMode() as mode:
        function(*(mode.from_tensor(x) if isinstance(x, torch.Tensor) else x for x in real))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_only_plain_calls_skip_the_dispatcher(mode):
    def causal(q, k, v):
        return functional.flash_attn_func(q, k, v, causal=True)

    def negated_lazily(x):
        return torch._neg_view(-x)

    qkv = dense_operands(grad=False)
    others = [x + 1 for x in qkv]
    wanted = causal(*others)
    with mode():
        assert are_plain([*qkv, qkv[0] + 1])
        assert_close(causal(*others), wanted)
        assert_close(causal(*map(negated_lazily, others)), wanted)
        assert causal(*(x.to("meta") for x in qkv)).shape == wanted.shape
        for pre_dispatch in (False, True):
            assert_close(make_fx(causal, pre_dispatch=pre_dispatch)(*qkv)(*others), wanted)


def test_a_spec_is_built_once_for_all_lengths():
    function, inputs = PROGRAMS["dense"]
    _formulas._spec_of.cache_clear()
    for n in (7, 11, 13):
        function(*inputs(n))
    assert _formulas._spec_of.cache_info().misses == 1


@pytest.mark.parametrize("name", ["dense", "packed", "paged_append", "prefill", "gated"])
def test_the_triton_kernels_agree_with_plain_pytorch(name, monkeypatch):
    found = []
    for backend in ("triton", "tiled"):
        monkeypatch.setattr(_site, "BACKEND", backend)
        with observe() as observed:
            found.append(results(*PROGRAMS[name], 7))
        assert observed.lowerings == {backend}
    assert_close(*found)

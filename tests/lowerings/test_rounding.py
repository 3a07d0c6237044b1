"""Gradients in 16 bits, where keys and values have a large common part that must cancel."""

import math
from unittest import mock

import pytest
import torch

import compile_attn
from compile_attn import lowerings
from compile_attn.functional import (
    _site,
    flash_attn_func,
    npu_fusion_attention,
    npu_fusion_attention_grad,
    npu_sparse_attn_shared_kv,
)
from compile_attn.lowerings import tiled, triton
from compile_attn.lowerings.triton import tiles
from tests.harness import ANY_LOWERING, DEVICE, KERNEL_DTYPES, assert_agree, check, observe, run
from tests.programs.case import Maker, causal, logits

SETTINGS = [
    *(("tiled", dtype) for dtype in (torch.float16, torch.bfloat16)),
    *(("triton", dtype) for dtype in KERNEL_DTYPES[1:]),
]
each_setting = pytest.mark.parametrize(("backend", "dtype"), SETTINGS, ids=str)
NO_FLOOR = 1e-9  # The usual one would hide the rounding of the weights.


def with_common_part(m, queries=200, keys=200, heads=2, head_dim=32):
    keys_and_values = m.many(2, 1, 1, keys, head_dim, mean=8)
    return m.randn(1, heads, queries, head_dim, std=0.5), *keys_and_values


def weigh(scores):
    """Eager's own gradient is much noisier if the softmax has 16 bits."""
    return scores.to(torch.promote_types(scores.dtype, torch.float32)).softmax(-1).to(scores.dtype)


def plain(q, k, v):
    return weigh(logits(q, k)) @ v


def masked_twice(q, k, v):
    is_masked = torch.arange(k.shape[2], device=k.device) % 5 == 0
    return weigh(logits(q, k).masked_fill(is_masked, -math.inf)).masked_fill(is_masked, 0) @ v


def with_sink(q, k, v):
    scores = logits(q, k)
    return weigh(torch.cat([scores, torch.full_like(scores[..., :1], -9)], -1))[..., :-1] @ v


def with_log_sums(q, k, v):
    scores = logits(q, k)
    return weigh(scores) @ v, scores.logsumexp(-1)


def with_weights(q, k, v):
    weights = weigh(logits(q, k))
    return weights @ v, weights


def joined(q, k, v):
    scores = torch.cat([logits(q, k[:, :, :70]), logits(q, k[:, :, 70:])], -1)
    return weigh(scores) @ v


def joined_and_split(q, k, v):
    weights = weigh(torch.cat([logits(q, k[:, :, :70]), logits(q, k[:, :, 70:])], -1))
    return weights[..., :70] @ v[:, :, :70] + weights[..., 70:] @ v[:, :, 70:]


def split_in_three(q, k, v):
    parts = zip(weigh(logits(q, k)).split(80, -1), v.split(80, -2))
    return sum(weights @ values for weights, values in parts)


def with_a_factor_by_head(q, k, v):
    factor = torch.arange(1, 3, device=q.device)[:, None, None] * 0.37
    wide = torch.promote_types(q.dtype, torch.float32)
    return (logits(q, k).to(wide).softmax(-1) * factor).to(v.dtype) @ v


def with_a_factor_of_both_signs(q, k, v):
    signs = torch.arange(k.shape[2], device=q.device) % 2 * 2 - 1
    return (weigh(logits(q, k)) * signs) @ v


PROGRAMS = [
    plain,
    masked_twice,
    with_sink,
    with_log_sums,
    with_weights,
    joined,
    joined_and_split,
    split_in_three,
    with_a_factor_by_head,
    with_a_factor_of_both_signs,
]


@each_setting
@pytest.mark.parametrize("program", PROGRAMS)
def test_programs(program, backend, dtype):
    assert check(program, with_common_part, backend=backend, dtype=dtype, floor=NO_FLOOR).sites


@pytest.mark.parametrize("dtype", KERNEL_DTYPES[1:], ids=str)
@pytest.mark.parametrize(
    ("queries", "head_dim", "splits"),
    [(40, 32, 1), (200, 72, 1), (200, 128, 1), (200, 256, 1), (8, 32, 1), (8, 32, 3), (8, 320, 2)],
)
def test_each_forward_kernel(queries, head_dim, splits, dtype):
    def inputs(m):
        return with_common_part(m, queries, keys=400, head_dim=head_dim)

    with mock.patch.object(tiles, "count_splits", return_value=splits):
        assert check(plain, inputs, backend="triton", dtype=dtype, floor=NO_FLOOR).sites == 1


@pytest.mark.parametrize("backend", ["tiled", "triton"])
def test_values_so_small_that_their_rounding_errors_underflow(backend):
    def program(q, k, v):
        return plain(q, k, v * 2.0**-13) * 2.0**13

    options = {"backend": backend, "dtype": torch.float16, "floor": NO_FLOOR}
    assert check(program, with_common_part, **options).sites == 1


def test_the_tiled_lowering_gives_a_residual_where_it_stands_in_for_a_kernel(monkeypatch):
    monkeypatch.setattr(lowerings, "wants_residual", lambda *_: True)
    monkeypatch.setattr(tiled, "backward", triton.backward)
    options = {"dtype": torch.float16, "floor": NO_FLOOR, "lowering": ANY_LOWERING}
    observed = check(plain, with_common_part, backend="tiled", **options)
    assert [spec.keeps_residual for spec in observed.specs] == [True]


def check_function(function, program, inputs, dtype):
    with observe():
        got = run(function, inputs(Maker(DEVICE, dtype)))
    eager, exact = (run(program, inputs(Maker(DEVICE, x))) for x in (dtype, torch.float64))
    assert_agree(got, eager, exact, NO_FLOOR)


@each_setting
def test_a_function(monkeypatch, backend, dtype):
    def function(*operands):
        return flash_attn_func(*(x.transpose(1, 2) for x in operands)).transpose(1, 2)

    monkeypatch.setattr(_site, "BACKEND", backend)
    check_function(function, plain, with_common_part, dtype)


@each_setting
@pytest.mark.parametrize("rate", [0.01, 0.1])
def test_dropout(monkeypatch, backend, dtype, rate):
    def function(*operands, **options):
        torch.manual_seed(0)
        return flash_attn_func(*(x.transpose(1, 2) for x in operands), rate, **options)

    def program(q, k, v):
        return ((weigh(logits(q, k)) * is_kept / (1 - rate)) @ v).transpose(1, 2)

    monkeypatch.setattr(_site, "BACKEND", backend)
    is_kept = function(*with_common_part(Maker(DEVICE, dtype)), return_attn_probs=True)[2] > 0
    check_function(function, program, with_common_part, dtype)


@each_setting
@pytest.mark.parametrize("pieces", [1, 2])
def test_the_gradient_function_of_ascend(monkeypatch, backend, dtype, pieces):
    """Given only some of the keys, it has nothing but the rounded result to go by."""

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *qkv):
            found = npu_fusion_attention(*qkv, 2, "BNSD", scale=32**-0.5)[:3]
            ctx.save_for_backward(*qkv, *found)
            return found[0]

        @staticmethod
        def backward(ctx, d_out):
            q, k, v, *found = ctx.saved_tensors
            given = dict(zip(("attention_in", "softmax_max", "softmax_sum"), found))
            parts = [
                npu_fusion_attention_grad(q, *kv, d_out, 2, "BNSD", scale=32**-0.5, **given)
                for kv in zip(k.chunk(pieces, 2), v.chunk(pieces, 2))
            ]
            d_q, d_k, d_v, _ = zip(*parts)
            return sum(d_q), torch.cat(d_k, 2), torch.cat(d_v, 2)

    monkeypatch.setattr(_site, "BACKEND", backend)
    inputs = with_common_part if pieces == 1 else lambda m: m.qkv(70, b=1, h=2)
    check_function(Attention.apply, plain, inputs, dtype)


def looked_up(q, k, v):
    order = torch.arange(3 * k.shape[2], device=k.device) * 7 % (3 * k.shape[2])
    k, v = (x[:, :, order % k.shape[2]] for x in (k, v))
    masked = order >= k.shape[2] // 3
    return logits(q[:, :, :9], k).masked_fill(masked, -math.inf).softmax(-1) @ v


@pytest.mark.parametrize("backend", ["tiled", "triton"])
@pytest.mark.parametrize("program", [plain, with_sink, with_log_sums, looked_up])
def test_a_saturated_softmax_in_float32(program, backend):
    def inputs(m):
        return *m.many(2, 1, 2, 100, 64, std=3000), m.randn(1, 2, 100, 64)

    def of_the_scores(values):
        return max(values[f"gradient of input {n}"].abs().max() for n in range(2))

    def first(*qkv):
        result = program(*qkv)
        return result if program is not with_log_sums else result[0] + 0 * result[1][..., None]

    compile_attn.enable(backend)
    with observe() as observed:
        got = run(torch.compile(first), inputs(Maker(DEVICE, torch.float32)))
    assert observed.lowerings == {backend}
    assert (
        of_the_scores(got) == of_the_scores(run(first, inputs(Maker(DEVICE, torch.float32)))) == 0
    )


@each_setting
def test_wide_keys_that_are_also_the_values(monkeypatch, backend, dtype):
    heads = 64 if DEVICE == "cuda" else 1  # So many take Hopper's MLA kernel.

    def function(q, k):
        out = npu_sparse_attn_shared_kv(q.permute(2, 0, 1, 3), k[:, None], *[None] * 4, 1)
        return out.permute(1, 2, 0, 3)

    def program(q, k):
        return weigh(causal(logits(q, k))) @ k

    def inputs(m):
        return m.randn(1, heads, 70, 512, std=0.1), m.randn(70, 512, mean=8)

    monkeypatch.setattr(_site, "BACKEND", backend)
    check_function(function, program, inputs, dtype)


@each_setting
def test_training_gives_the_result_of_inference(backend, dtype):
    compile_attn.enable(backend)
    with observe() as observed:
        program, inputs = torch.compile(plain), with_common_part(Maker(DEVICE, dtype))
        results = [run(program, inputs, train)["output 0"] for train in (True, False)]
    assert [spec.keeps_residual for spec in observed.specs] == [backend == "triton", False]
    assert torch.equal(*results)


@each_setting
def test_a_call_of_version_2_has_no_residual_and_keeps_its_gradients(backend, dtype):
    spec = (
        '{"version":2,"nodes":[["product","float32",null],["const","float32",0.25],'
        '["mul","float32",null,0,1],["const","float32",1.0]],"formulas":{"score":2,"weight":3},'
        '"flags":{"has_sink":false,"empty_rows_are_zero":false,"heads_last":false,'
        '"writes_twice":false,"wants_statistics":true,"wants_true_maxima":true,'
        '"is_deterministic":false,"returned_weights":null,"lookup":null}}'
    )

    def saved(*operands):
        out, _row_max, _row_sum = torch.ops.compile_attn.attention(spec, backend, operands, [])
        return out

    def inputs(m):
        return with_common_part(m, heads=1, head_dim=16)

    check_function(saved, plain, inputs, dtype)

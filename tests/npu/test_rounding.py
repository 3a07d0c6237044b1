"""Gradients in 16 bits, where keys and values have a large common part that must cancel."""

import math

import pytest
import torch

import compile_attn
from compile_attn.functional import (
    _site,
    flash_attn_func,
    npu_fusion_attention,
    npu_fusion_attention_grad,
)
from tests.harness import DEVICE, assert_agree, check, cotangent, observe, run
from tests.lowerings import test_rounding as anywhere
from tests.lowerings.test_rounding import NO_FLOOR, plain, weigh, with_common_part
from tests.npu.emulator import BACKWARD, FORWARD, operators
from tests.programs.case import Maker, grid, logits


def check_rounding(program, inputs=with_common_part, dtype=torch.bfloat16, **options):
    assert check(program, inputs, backend="npu", dtype=dtype, floor=NO_FLOOR, **options).sites


@pytest.fixture
def functions_on_ascend(monkeypatch):
    monkeypatch.setattr(_site, "BACKEND", "npu")


@pytest.mark.parametrize("program", [plain, anywhere.with_log_sums, anywhere.joined])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_programs(program, dtype):
    check_rounding(program, dtype=dtype)


def test_many_keys_and_sharp_queries():
    """Each row's mean key is then far from the mean of all keys, as measured by eager's error."""
    check_rounding(plain, lambda m: (m.randn(1, 2, 32, 32), *m.many(2, 1, 1, 8192, 32, mean=8)))


@pytest.mark.parametrize("sink", [-6, 3])
def test_a_sink(sink):
    def program(q, k, v):
        scores = logits(q - q.mean(-1, keepdim=True), k)
        sinks = torch.full_like(scores[..., :1], sink)
        return weigh(torch.cat([scores, sinks], -1))[..., :-1] @ v

    check_rounding(program)


def test_a_scale_for_each_head():
    def program(q, k, v, scale):
        return weigh(logits(q, k) * scale) @ v

    check_rounding(program, lambda m: (*with_common_part(m), m.ints([[[1]], [[-2]]])))


@pytest.mark.parametrize(("within", "layout"), [(torch.ge, "TND"), (torch.ne, "BNSD")])
def test_documents_with_common_parts_of_their_own(calls, within, layout):
    def program(q, k, v, ids):
        scores = logits(q, k)
        is_seen = (ids[:, None] == ids) & within(*grid(scores))
        return weigh(scores.masked_fill(~is_seen, -math.inf)) @ v

    def inputs(m):
        q, *pair = with_common_part(m)
        ids = m.ints([1] * 120 + [-1] * 80)
        return q, *((x.detach() * ids[:, None]).requires_grad_() for x in pair), ids

    check_rounding(program, inputs)
    assert {x.input_layout for x in calls} == {layout}


def test_left_padding():
    def program(q, k, v):
        scores = logits(q, k)
        i, j = grid(scores)
        lowest = torch.finfo(scores.dtype).min
        mask = torch.zeros_like(scores).masked_fill((j > i) | (j < 150), lowest)
        return weigh(scores + mask) @ v

    check_rounding(program)


@pytest.mark.parametrize("junk", [1e4, math.nan])
def test_what_masked_keys_hold_does_no_harm(junk):
    def program(q, k, v, ids):
        scores = logits(q, k)
        is_seen = (ids[:, None] == ids) & (ids >= 0)
        return (weigh(scores.masked_fill(~is_seen, torch.finfo(q.dtype).min)) @ v)[:, :, :150]

    def inputs(m, junk=0):
        q, k, v = with_common_part(m)
        k.detach()[:, :, 150:] = junk
        return q, k, v, m.ints([0] * 70 + [1] * 80 + [-1] * 50)

    def d_q(function, dtype, junk=0):
        name = "gradient of input 0"
        return {name: run(function, inputs(Maker(DEVICE, dtype), junk))[name][:, :, :150]}

    compile_attn.enable("npu")
    with observe():
        got = d_q(torch.compile(program), torch.bfloat16, junk)
    assert_agree(got, d_q(program, torch.bfloat16), d_q(program, torch.float32), NO_FLOOR)


def test_dropout(functions_on_ascend):
    def function(*operands):
        torch.manual_seed(0)
        return flash_attn_func(*(x.transpose(1, 2) for x in operands), 0.1).transpose(1, 2)

    def inputs(dtype):
        return with_common_part(Maker(DEVICE, dtype), keys=128)

    q, k, _ = inputs(torch.bfloat16)
    blocks = torch.eye(128, device=DEVICE, dtype=q.dtype)[None, None].split(32, 3)
    kept = torch.cat([function(q, k, x) != 0 for x in blocks], 3)

    def program(q, k, v):
        return (weigh(logits(q, k)) * kept / 0.9) @ v

    eager, exact = (run(program, inputs(x)) for x in (torch.bfloat16, torch.float32))
    assert_agree(run(function, inputs(torch.bfloat16)), eager, exact, NO_FLOOR)


def test_statistics_from_more_keys_than_the_call_has(functions_on_ascend):
    """As in ring attention. The scores' gradient then has no known sum."""
    q, k, v = Maker(DEVICE, torch.bfloat16).qkv(40, h=2, mean=1)
    out, row_max, row_sum, *_ = npu_fusion_attention(q, k, v, 2, "BNSD", scale=0.2)
    given = {"softmax_max": row_max, "softmax_sum": row_sum, "attention_in": out, "scale": 0.2}
    d_out, halves = cotangent(out, 0), zip(k.chunk(2, 2), v.chunk(2, 2))
    parts = [npu_fusion_attention_grad(q, *x, d_out, 2, "BNSD", **given)[0] for x in halves]
    [whole] = torch.autograd.grad(out, q, d_out)
    torch.testing.assert_close(sum(parts), whole, atol=0.04, rtol=0.02)


def test_the_correction_takes_one_forward_call_and_keeps_the_layout(calls, functions_on_ascend):
    run(flash_attn_func, Maker(DEVICE, torch.bfloat16).qkv(d=64, order="blhd"))
    assert operators(calls) == [FORWARD, BACKWARD, FORWARD]
    assert [(x.input_layout, x.key.shape[3]) for x in calls] == [("BSND", n) for n in (64, 80, 64)]

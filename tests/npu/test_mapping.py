"""Each variant takes the cheapest form that is exact, or says why it has none."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import compile_attn
from compile_attn.lowerings.npu.corrections import masked_rows
from tests.harness import DEVICE, check, cotangent, observe, run
from tests.npu.emulator import INFERENCE, LOWEST, UNLIMITED
from tests.programs import BY_NAME
from tests.programs.case import Maker, grid
from tests.test_programs import check_case


def masked(visible, fill=-math.inf):
    def program(q, k, v):
        s = q @ k.mT * 0.25
        return s.masked_fill(~visible(*grid(s)), fill).softmax(-1) @ v

    return program


def biased(bias):
    def program(q, k, v, slopes):
        s = q @ k.mT * 0.25
        i, j = grid(s)
        return (s + slopes * bias(i, j)).masked_fill(j > i, -math.inf).softmax(-1).to(v.dtype) @ v

    return program


@pytest.fixture
def searches():
    """Counts the searches for fully masked rows, each of which waits for the device."""
    with mock.patch.object(
        masked_rows, "_rows_to_recompute", wraps=masked_rows._rows_to_recompute
    ) as spy:
        yield spy


@pytest.mark.parametrize(
    ("visible", "lengths", "wanted"),
    [
        (lambda i, j: j <= i, (20, 30), (2, UNLIMITED, UNLIMITED, None)),
        (lambda i, j: j <= i + 10, (20, 30), (3, UNLIMITED, UNLIMITED, None)),
        (lambda i, j: j + 10 <= i, (30, 20), (3, UNLIMITED, UNLIMITED, None)),
        (lambda i, j: (j - i < 13) & (i + 6 < j), (20, 30), (4, 3, 2, None)),
        (lambda i, j: (j <= i) | (j < 7), (20, 20), (6, UNLIMITED, UNLIMITED, [7, 7])),
        (lambda i, j: (j < i) & (j > i - 5), (20, 20), (0, 4, 0, None)),
        (lambda i, j: (j <= i) & (j % 2 == 0), (20, 20), (0, UNLIMITED, 0, None)),
    ],
    ids=["top left", "bottom right", "empty rows", "band", "prefix", "off the corner", "strided"],
)
def test_masks(calls, searches, visible, lengths, wanted):
    check(masked(visible, LOWEST), lambda maker: maker.qkv(*lengths), backend="npu")
    assert [(x.sparse_mode, x.pre_tokens, x.next_tokens, x.prefix) for x in calls] == [wanted] * 2
    assert not searches.called


@pytest.mark.parametrize(
    ("bias", "wanted"),
    [
        (lambda i, j: j - i, (2, [0], [0])),
        (lambda i, j: -(i + 3 - j).abs(), (2, [3], [0])),
        (lambda i, j: (j + 2 - i).abs().sqrt(), (3, [0], [2])),
        (lambda i, j: j + 2 - i, (0, None, None)),  # It changes its sign where it is visible.
    ],
    ids=["signed", "shifted", "root", "no distance"],
)
def test_alibi(calls, bias, wanted):
    def inputs(maker):
        return *maker.qkv(), maker.randn(3, 1, 1, std=0.2, grad=False)

    check(biased(bias), inputs, backend="npu")
    assert [(x.pse_type, x.q_start_idx, x.kv_start_idx) for x in calls] == [wanted] * 2
    assert calls[0].pse.shape == ((3,) if wanted[0] else (1, 3, 45, 45))


@pytest.mark.parametrize("bias_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_bias_is_never_cast_down(calls, bias_dtype):
    def program(q, k, v, bias):
        return ((q @ k.mT + bias) * 0.3).softmax(-1).to(v.dtype) @ v

    def inputs(maker):
        return *maker.qkv(), maker.randn(45, 45, grad=False, dtype=bias_dtype)

    check(program, inputs, backend="npu", dtype=torch.bfloat16)
    assert [(x.query.dtype, x.pse_type) for x in calls] == [(bias_dtype, 1)] * 3


@pytest.mark.parametrize(("order", "name"), [("bhld", "BNSD"), ("blhd", "BSND"), ("lbhd", "SBH")])
def test_operands_are_not_copied(emulated, calls, order, name):
    def program(q, k, v):
        s = torch.einsum(f"{order},{order.replace('l', 'm')}->bhlm", q, k)
        s = s.masked_fill(torch.lt(*grid(s)), -math.inf)
        return torch.einsum(f"bhlm,{order.replace('l', 'm')}->{order}", s.softmax(-1), v)

    given = Maker("cpu", torch.float32).qkv(order=order)
    compile_attn.enable("npu")
    with observe():
        got = run(torch.compile(program), given)
    torch.testing.assert_close(got, run(program, given), atol=1e-4, rtol=1e-4)
    for call in calls:
        assert call.input_layout == name
        passed = (call.query, call.key, call.value)
        assert [x.data_ptr() for x in passed] == [x.data_ptr() for x in given]


def test_an_opaque_mask_is_no_bias(calls):
    def inputs(maker):
        return *maker.qkv(), maker.additive(maker.keep(2, 1, 45, 45, empty=(3,)), LOWEST)

    check(lambda q, k, v, mask: (q @ k.mT + mask).softmax(-1) @ v, inputs, backend="npu")
    assert [(x.pse, x.atten_mask.shape) for x in calls] == [(None, (2, 1, 45, 45))] * 2


def test_a_float32_mask_that_overflows_in_bfloat16_leaves_nan():
    def program(q, k, v):
        s = q @ k.mT
        s += torch.where(torch.gt(*grid(s)), 0, LOWEST)
        return s.softmax(-1) @ v

    check(program, backend="npu", dtype=torch.bfloat16, train=False)


def test_left_padding_does_not_wait_for_the_device(searches):
    check_case(BY_NAME["left_padding_added_min"], backend="npu", dtype=torch.bfloat16)
    assert not searches.called


@pytest.mark.parametrize("fill", [-math.inf, LOWEST])
def test_one_query_with_a_bias_and_a_sequence_with_no_key(calls, fill):
    def program(q, k, v, bias, keep):
        s = (q @ k.mT * 0.25 + bias).float()
        return s.masked_fill(~keep[:, None, None], fill).softmax(-1).to(v.dtype) @ v

    def inputs(maker):
        return *maker.qkv(1, 50), maker.randn(3, 1, 50), maker.first([0, 31], 50)

    check(program, inputs, backend="npu", dtype=torch.bfloat16, train=False)
    [call] = calls
    assert call.operator == INFERENCE
    assert (call.pse_shift.shape, call.atten_mask.shape) == ((2, 3, 1, 50), (2, 1, 1, 50))


def test_dropout_follows_the_seed_and_is_replayed_beside_empty_rows():
    def program(q, k, v, rate=0.25):
        s = q @ k.repeat_interleave(2, 1).mT * 0.25
        i, j = grid(s)
        weights = (s + torch.where((j <= i) & (j > 4), 0, LOWEST)).softmax(-1)
        return F.dropout(weights, rate) @ v.repeat_interleave(2, 1)

    q, k, _ = Maker(DEVICE, torch.float32).qkv(64, d=64, h=4, hk=2)
    v = torch.eye(64, device=DEVICE).repeat(2, 2, 1, 1).requires_grad_()
    compile_attn.enable("npu")
    with observe() as observed:
        compiled, runs = torch.compile(program), []
        for seed in (1, 1, 2):
            torch.manual_seed(seed)
            runs.append(run(compiled, (q, k, v)))
    first, again, other = (x["output 0"] for x in runs)
    assert observed.ran["npu", "forward"] == observed.ran["npu", "backward"] == 3
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    weights = program(q, k, v.detach(), rate=0)
    assert (first[weights > 0] == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert (first[:, :, :5] == 0).float().mean().item() == pytest.approx(0.25, abs=0.08)
    out = (weights * (first != 0) / 0.75) @ v.repeat_interleave(2, 1)
    wanted = (out, *torch.autograd.grad(out, (q, k, v), cotangent(out, 0)))
    got = (first, *(runs[0][f"gradient of input {n}"] for n in range(3)))
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)


def test_dropout_passes_one_seed_to_all_three_operators(emulated, calls):
    case = BY_NAME["dropout_causal"]
    compile_attn.enable("npu")
    with observe():
        run(torch.compile(case.fn), case.make_inputs("cpu", torch.float32))
    draw, forward, backward = calls
    assert draw.seed == forward.seed == backward.seed != 0
    assert (draw.p, forward.keep_prob, backward.keep_prob) == pytest.approx((0.2, 0.8, 0.8))
    assert backward.numels == math.prod(draw.size) == 2 * 3 * 133 * 133
    assert forward.sparse_mode == 2


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("softcap", "no soft cap"),
        ("mask_after_softmax", "changed after the softmax"),
        ("mask_filled_with_zero", "more than a scaled product"),
    ],
)
def test_what_the_vendor_cannot_do_is_tiled_with_a_reason(name, cause):
    with pytest.warns(UserWarning, match=cause):
        check_case(BY_NAME[name], backend="npu", lowering="tiled")


def test_a_size_past_the_limits_is_tiled_with_a_reason():
    with pytest.warns(UserWarning, match="1 to 256 heads, and the call has 257"):
        check(masked(torch.ge), lambda m: m.qkv(4, h=257), backend="npu", lowering="tiled")


def test_two_softmaxes_under_one_dropout_drop_the_same_pairs():
    def program(q, k, v):
        return F.dropout((q @ k.mT).softmax(-1) - 0.5 * (k @ q.mT).softmax(-1), 0.25) @ v

    q, k, _ = Maker(DEVICE, torch.float32).qkv(64, std=0.3)
    compile_attn.enable("npu")
    with observe() as observed:
        weights = torch.compile(program)(q, k, torch.eye(64, device=DEVICE).repeat(2, 3, 1, 1))
    assert observed.ran == {("tiled", "forward"): 2}
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)

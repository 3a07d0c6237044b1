"""Programs in which it matters when a tensor is read, and where a gradient stops."""

import logging

import pytest
import torch

import compile_attn
from compile_attn.patterns.refusal import Reason
from tests.harness import DEVICE, check, observe
from tests.programs import BY_NAME
from tests.programs.case import Maker, causal, logits


def with_bias(m):
    return *m.qkv(), m.randn(3, 45, 45)


def detached_keys(q, k, v, bias):
    return (logits(q, k.detach()) + bias).softmax(-1) @ v


def detached_scores(q, k, v, bias):
    return (logits(q, k).detach() + bias).softmax(-1) @ v


def bias_scaled_under_no_grad(q, k, v, bias):
    with torch.no_grad():
        frozen = bias * 2
    return (logits(q, k) + frozen + bias).softmax(-1) @ v


def keys_viewed_under_no_grad(q, k, v, bias):
    with torch.no_grad():
        k = k.mT.contiguous()
    return (q @ k / 5).softmax(-1) @ v


def input_overwritten_afterwards(q, k, v, bias):
    bias = bias * 1.5
    out = (logits(q, k) + bias).softmax(-1) @ v
    return out, bias.zero_()


def mask_edited_between_two_sites(q, k, v, bias):
    mask = bias.detach() > 1
    first = logits(q, k).masked_fill(mask.clone(), -1e4).softmax(-1) @ v
    mask[:, :, 5:9] = True
    return logits(first, k).masked_fill(mask, -1e4).softmax(-1) @ v


def transposed_in_place(q, k, v, bias):
    return (q @ (k * 0.2).transpose_(-1, -2) + (bias * 1).transpose_(-1, -2)).softmax(-1) @ v


def log_sum_exp_used_first(q, k, v, bias):
    s = causal(logits(q, k))
    gate = (s.logsumexp(-1, keepdim=True) - bias[..., :1]).sigmoid()
    return gate * (s.softmax(-1) @ v)


@pytest.mark.parametrize(
    "program",
    [
        detached_keys,
        detached_scores,
        bias_scaled_under_no_grad,
        keys_viewed_under_no_grad,
        input_overwritten_afterwards,
        mask_edited_between_two_sites,
        transposed_in_place,
        log_sum_exp_used_first,
    ],
)
def test_fused_exactly(program):
    observed = check(program, with_bias)
    assert observed.sites == 1 + (program is mask_edited_between_two_sites)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="Dynamo itself breaks the graph at a hook")
@pytest.mark.parametrize("hooked", ["query", "bias", "scores", "same_scores", "weights", "out"])
def test_a_hook_counts_for_the_uses_before_it(hooked):
    if hooked == "same_scores" and torch.__version__ < "2.13":
        pytest.skip("Dynamo itself loses this hook")

    def program(q, k, v, bias):
        query, bias = q * 0.3, bias * 2
        weights = (scores := query @ k.mT + bias).softmax(-1)
        result = (out := weights @ v) * 2
        tensors = {"query": query, "bias": bias, "scores": scores, "weights": weights, "out": out}
        tensors["same_scores"] = scores.contiguous()
        tensors[hooked].register_hook(lambda g: g * 3)
        return result

    assert check(program, with_bias).sites == (hooked in ("query", "bias", "out"))


@pytest.mark.parametrize("train", [False, True])
def test_equal_results_do_not_share_memory(train):
    def program(q, k, v):
        s = logits(q, k)
        statistics = s.logsumexp(-1), s.logsumexp(-1, True), *(s.detach().amax(-1) for _ in "ab")
        return s.softmax(-1) @ v, logits(q, k).softmax(-1) @ v, *statistics

    compile_attn.enable("tiled")
    with observe() as observed, torch.set_grad_enabled(train):
        results = torch.compile(program)(*Maker(DEVICE, torch.float32).qkv())
    assert observed.sites == 2 and len({x.data_ptr() for x in results}) == len(results)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32], ids=str)
def test_training_with_a_mask_from_inference_mode(dtype):
    def program(q, k, v, keep):
        return (logits(q, k) + (keep if keep.is_floating_point() else keep * 3)).softmax(-1) @ v

    def inputs(m):
        with torch.inference_mode():
            keep = m.keep(45, 45).to(dtype)
        return *m.qkv(), keep

    assert check(program, inputs).sites == 1


def test_a_returned_log_sum_exp_comes_from_the_kernel():
    case = BY_NAME["returned_lse"]
    assert not check(case.fn, lambda m: m.qkv(70)).stores(70, 70)


def clamped_under_no_grad(q, k, v):
    s = logits(q, k)
    with torch.no_grad():
        s.clamp_(-1, 1)  # The gradient passes as if it had not happened.
    return s.softmax(-1) @ v


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.softmax(-1)

    @staticmethod
    def backward(ctx, g):
        return g


def in_a_custom_function(q, k, v):
    return Softmax.apply(logits(q, k)) @ v


def broken_before_the_softmax(q, k, v):
    s = logits(q, k)
    torch._dynamo.graph_break()
    return s.softmax(-1) @ v


def broken_after_the_softmax(q, k, v):
    p = logits(q, k).softmax(-1)
    torch._dynamo.graph_break()
    return p @ v


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (in_a_custom_function, Reason.OPAQUE_CODE),
        (broken_before_the_softmax, Reason.GRAPH_BREAK),
        (broken_after_the_softmax, Reason.GRAPH_BREAK),
        (clamped_under_no_grad, Reason.UNKNOWN_STEP),
    ],
)
def test_left_alone_with_a_reason(program, reason, caplog):
    with caplog.at_level(logging.INFO, "compile_attn"):
        assert check(program, fullgraph="broken" not in program.__name__).sites == 0
    assert reason.value in caplog.text


def test_two_linear_layers_are_not_attention():
    def perceptron(x, first, second):
        return torch.sigmoid(x @ first) @ second

    def inputs(m):
        return m.randn(2, 9, 8), m.randn(8, 16), m.randn(16, 8)

    assert check(perceptron, inputs).sites == 0


def test_inference_mode():
    case = BY_NAME["gqa_repeat_interleave"]
    compile_attn.enable()
    with torch.inference_mode(), observe() as observed:
        inputs = [x.detach() for x in case.make_inputs(DEVICE, torch.float32)]
        torch.testing.assert_close(
            torch.compile(case.fn)(*inputs), case.fn(*inputs), atol=1e-4, rtol=1e-4
        )
    assert observed.sites == 1


def added(q, k, v, bias):
    return (logits(q, k) + bias).softmax(-1) @ v


def test_a_mask_that_the_graph_overwrites_after_the_site():
    def program(q, k, v, keep):
        out = added(q, k, v, torch.where(keep, 0, -1e9).to(q.dtype))
        keep.fill_(True)
        return out

    assert check(program, lambda m: (*m.qkv(), m.keep(45, 45)), codegen=True).sites == 1


@pytest.mark.parametrize("returned", ["out", "weights"])
def test_equal_sites_return_tensors_of_their_own(returned):
    def site(q, k, v):
        weights = causal(logits(q * 2, k)).softmax(-1)
        return (weights @ v,) if returned == "out" else (weights, (weights @ v).sum())

    compile_attn.enable()
    qkv = Maker(DEVICE, torch.float32).qkv()
    with observe() as observed:
        first, second = torch.compile(lambda *x: (site(*x), site(*x)))(*qkv)
    first[0].detach().zero_()
    torch.testing.assert_close(second, site(*qkv), atol=1e-4, rtol=1e-4)
    assert observed.sites == 2


def filled_twice(q, k, v, keep):
    s = (q @ k.mT).masked_fill(~keep, -torch.inf) / q.shape[-1] ** 0.5
    return s.softmax(-1).masked_fill(keep == 0, 0) @ v


def emptied_by_a_logarithm(q, k, v, keep):
    return (logits(q, k) + keep.to(q.dtype).log()).softmax(-1).masked_fill(~keep, 0) @ v


def assigned_under_a_mask(q, k, v, keep):
    s = logits(q, k)
    s[:, :, ~keep] = -1e4
    return s.softmax(-1) @ v


def filled_with_a_number_that_overflows(q, k, v, keep):
    return torch.where(keep, logits(q, k), torch.tensor(-1e9)).softmax(-1) @ v


@pytest.mark.parametrize(
    ("program", "options"),
    [
        (filled_twice, {"dynamic": True}),
        (emptied_by_a_logarithm, {}),
        (assigned_under_a_mask, {}),
        (filled_with_a_number_that_overflows, {"dtype": torch.float16}),
    ],
)
def test_a_row_with_no_key(program, options):
    assert check(program, lambda m: (*m.qkv(), m.keep(45, 45, empty=(3,))), **options).sites == 1


def test_a_bias_that_passes_through_complex_numbers_is_still_learned():
    def program(q, k, v, bias):
        return added(q, k, v, torch.fft.irfft(torch.fft.rfft(bias), 45))

    assert check(program, with_bias).sites == 1


def test_detaching_in_place_stops_the_gradient():
    check(lambda q, k, v, bias: added(q, k, v, (bias * 2).detach_()), with_bias, fullgraph=False)


def test_a_learned_soft_mask_has_a_gradient_where_it_masks_nothing():
    def inputs(m):
        keep = torch.ones(256, 256, device=m.device, dtype=m.dtype).tril()
        return *m.qkv(256, b=1, h=1), keep.requires_grad_()

    assert check(lambda q, k, v, keep: added(q, k, v, (1 - keep) * -1e4), inputs).sites == 1


@pytest.mark.parametrize("coarse", [torch.float8_e4m3fn, torch.bfloat16], ids=str)
def test_weights_that_are_rounded_on_purpose_are_left_alone(coarse):
    def program(q, k, v):
        return logits(q, k).softmax(-1).to(coarse).to(v.dtype) @ v

    compile_attn.enable()
    with observe() as observed:
        torch.compile(program)(*Maker(DEVICE, torch.float32).qkv(grad=False))
    assert (len(observed.graphs), observed.sites) == (1, 0)

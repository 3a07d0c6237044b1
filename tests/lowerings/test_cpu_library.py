"""On a CPU, PyTorch's own kernel runs where it is exact, and `tiled` elsewhere."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.harness import ANY_LOWERING, DEVICE, check
from tests.programs import BY_NAME
from tests.programs.case import causal, leaf, logits

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="the harness puts its inputs on the GPU")
N = 300
MASKS = {
    "padding": lambda m: m.first([N, 170], N)[:, None, None],
    "causal, with an empty row": lambda m: m.keep(2, 1, N, N, empty=(200,)).tril(),
    "left padding": lambda m: m.additive(
        ~m.first([0, 140], N)[:, None, None] & m.keep(N, N).tril(), -1e35
    ),
    "by head": lambda m: m.randn(4, N, N, grad=False),
}


def lowerings_of(program, inputs, **options):
    """Those that ran, once the result has agreed with eager's."""
    observed = check(program, inputs, backend="auto", lowering=ANY_LOWERING, **options)
    assert observed.sites
    return set(observed.ran)


def check_inference(program, inputs, lowering, **options):
    ran = lowerings_of(program, inputs, train=False, **options)
    assert (("tiled", "forward") in ran) == (lowering == "tiled")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("mask", MASKS)
def test_masked_library_calls(mask, dtype):
    def program(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    check_inference(
        program, lambda m: (*m.qkv(N, h=4, hk=2), MASKS[mask](m)), "cpu_library", dtype=dtype
    )


@pytest.mark.parametrize(
    "name", ["matmul_divide", "scale_on_query", "huge_logits", "logits_near_1e10"]
)
def test_no_mask(name):
    case = BY_NAME[name]
    check_inference(case.fn, lambda m: case.make_inputs(m.device, m.dtype), "cpu_library")


@pytest.mark.parametrize("poisoned", range(3))
@pytest.mark.parametrize("length", [5, 70])
def test_a_nan_is_not_hidden(poisoned, length):
    def inputs(m):
        qkv = m.qkv(length, grad=False)
        qkv[poisoned][0, 1, 3, 2] = math.nan
        return tuple(map(leaf, qkv))

    check_inference(
        BY_NAME["matmul_divide"].fn, inputs, "cpu_library" if poisoned == 2 else "tiled"
    )


@pytest.mark.parametrize(
    "name", ["empty_rows_minus_inf", "returned_max_and_sum", "value_head_dim_differs"]
)
def test_the_rest_stays_tiled(name):
    case = BY_NAME[name]
    check_inference(case.fn, lambda m: case.make_inputs(m.device, m.dtype), "tiled")


IN_THE_LIBRARY = {("cpu_library", "forward"), ("cpu_library", "backward")}
SPELLINGS = {
    "none": lambda s, keep: s,
    "causal": lambda s, keep: causal(s),
    "filled": lambda s, keep: s.masked_fill(~keep, -1e9),
    "added": lambda s, keep: s + torch.where(keep, 0.0, -1e35).to(s.dtype),
    "subtracted, then the lowest": lambda s, keep: (s - keep * 2.0).where(keep, -1e35),
    "both": lambda s, keep: torch.where(keep, causal(s) + 0.5, -math.inf),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_training(spelling):
    def program(q, k, v, keep):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        return SPELLINGS[spelling](logits(q, k), keep).softmax(-1) @ v

    def inputs(m):
        return *m.qkv(N, h=4, hk=2), MASKS["padding"](m)

    assert lowerings_of(program, inputs) == IN_THE_LIBRARY


@pytest.mark.parametrize(
    ("gain", "mean", "first_key", "redone"),
    [(30, 0, 0, "forward"), (1, 1000, 0, "backward"), (1, 0, 5, "forward")],
    ids=["huge scores", "values with a common part", "a fully masked row"],
)
def test_what_the_kernel_would_get_wrong_is_done_again(gain, mean, first_key, redone):
    def program(q, k, v):
        is_padding = torch.arange(N) < first_key
        scores = (logits(q, k) * gain).masked_fill(is_padding, -1e9)
        return scores.masked_fill(torch.ones(N, N).triu(1) > 0, -1e9).softmax(-1) @ (v + mean)

    assert ("tiled", redone) in lowerings_of(program, lambda m: m.qkv(N))


@pytest.mark.parametrize("loss", [torch.sum, lambda x: x.mT.flatten().cumsum(0).square().mean()])
def test_a_gradient_whose_features_are_not_contiguous(loss):
    def program(q, k, v):
        return loss(causal(logits(q, k)).softmax(-1) @ v)

    assert lowerings_of(program, lambda m: m.qkv(N)) == IN_THE_LIBRARY

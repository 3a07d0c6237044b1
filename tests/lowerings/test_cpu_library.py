"""On a CPU, inference takes PyTorch's own kernel where that is exact, and `tiled` elsewhere."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.harness import DEVICE, check
from tests.programs import BY_NAME
from tests.programs.case import leaf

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


def check_inference(program, inputs, lowering, **options):
    assert check(program, inputs, backend="auto", lowering=lowering, train=False, **options).sites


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

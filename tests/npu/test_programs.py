"""Programs give eager's results on Ascend. `ALL_TESTS=1` runs all of them."""

import pytest
import torch

from tests.harness import ANY_LOWERING, slow
from tests.programs import BY_NAME
from tests.test_programs import REPEATABLE, check_case

EDGES = [
    "empty_rows_minus_inf",
    "empty_rows_filled_min",
    "empty_rows_zeroed",
    "left_padding_added_min",
    "finite_mask_leaks",
    "logits_near_1e10",
    "nan_in_masked_keys",
    "negative_scale_then_mask",
    "output_modified_in_place",
    "returned_lse",
    "sdpa_dense_mask",
    "shared_kv_all_compressed",
    "value_head_dim_differs",
]


@pytest.mark.parametrize("name", EDGES)
def test_edge_cases_reach_the_vendor(name):
    check_case(BY_NAME[name], backend="npu")


@pytest.mark.parametrize("name", ["left_padding_added_min", "returned_lse"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_in_16_bits(name, dtype):
    check_case(BY_NAME[name], backend="npu", dtype=dtype)


def test_with_dynamic_shapes(calls):
    check_case(BY_NAME["causal_bottom_right"], backend="npu", dynamic=True)
    assert [x.sparse_mode for x in calls] == [3, 3]


@slow
@pytest.mark.filterwarnings("ignore:compile_attn falls back")
@pytest.mark.parametrize("name", [name for name in REPEATABLE if name != "float64"])
@pytest.mark.parametrize(
    ("dtype", "dynamic"),
    [(torch.float32, False), (torch.float32, True), (torch.bfloat16, False)],
    ids=["float32", "dynamic", "bfloat16"],
)
def test_every_program(name, dtype, dynamic):
    check_case(BY_NAME[name], backend="npu", lowering=ANY_LOWERING, dtype=dtype, dynamic=dynamic)

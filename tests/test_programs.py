"""Every program gives eager's results, with its sites fused, through the chosen lowering."""

import pytest
import torch

from tests.harness import DEVICE, KERNEL_DTYPES, ROUNDING_FLOOR, check, some
from tests.programs import BY_NAME, CASES, LARGE_CASES

BEYOND_THE_KERNELS = {"float64", "head_dim_576"}  # The latter in float32.
BEYOND_THE_INTERPRETER = {"batch_over_65535", "autocast_bfloat16"}
BEYOND_THE_INTERPRETER |= {x.name for x in CASES if x.name.startswith("shared_kv")}  # Minutes each.
# One of each kind that a kernel treats differently.
VARIANTS = [
    "gqa_expand_reshape",
    "window_left",
    "key_padding",
    "documents_from_ids",
    "alibi_causal",
    "softcap",
    "sink_concatenated",
    "forgetting_gate",
    "dense_bias",
    "value_head_dim_differs",
]
REPEATABLE = [case.name for case in CASES if not case.random]


def check_case(case, **options):
    floors = {"autocast_bfloat16": torch.bfloat16, "float64": torch.float64}
    observed = check(
        case.fn,
        lambda maker: case.make_inputs(maker.device, maker.dtype),
        floor=ROUNDING_FLOOR.get(floors.get(case.name)),
        keep_nan=case.name != "nan_in_masked_values",  # A skipped tile never reads the NaN.
        fullgraph=not case.graph_break,
        **options,
    )
    if case.sites is not None:
        assert observed.sites >= case.sites if case.sites else observed.sites == 0


def for_the_kernels(names):
    left_out = BEYOND_THE_KERNELS | (BEYOND_THE_INTERPRETER if DEVICE == "cpu" else set())
    return [name for name in names if name not in left_out]


@pytest.mark.parametrize("name", REPEATABLE)
def test_tiled(name):
    check_case(BY_NAME[name])


# The interpreter is slow, and spellings and traps try the pass more than the kernels.
TELLING = [x for x in REPEATABLE if DEVICE != "cpu" or BY_NAME[x].group not in ("spelling", "trap")]


@pytest.mark.parametrize("name", some(for_the_kernels(TELLING), interpreted=True))
def test_triton(name):
    check_case(BY_NAME[name], backend="triton")


@pytest.mark.parametrize("name", some(VARIANTS, interpreted=True))
@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("tiled", torch.bfloat16), *(("triton", dtype) for dtype in KERNEL_DTYPES[1:])],
    ids=str,
)
def test_in_16_bits(name, backend, dtype):
    check_case(BY_NAME[name], backend=backend, dtype=dtype)


@pytest.mark.parametrize(
    "name",
    [
        *some(VARIANTS[:7]),
        "bmm_with_head_views",
        "causal_bottom_right",
        "checkpointed",
        "sdpa_dense_mask",
    ],
)
def test_with_dynamic_shapes(name):
    check_case(BY_NAME[name], dynamic=True)


@pytest.mark.parametrize("name", [*VARIANTS[-4:], "t5_buckets", "returned_max_and_sum"])
def test_without_gradients(name):
    check_case(BY_NAME[name], train=False)


@pytest.mark.parametrize("name", ["scale_on_query", "zero_strides", "output_modified_in_place"])
def test_with_inductors_own_code(name):
    check_case(BY_NAME[name], codegen=True)


@pytest.mark.skipif(DEVICE == "cpu", reason="it reserves several GiB")
@pytest.mark.parametrize("case", LARGE_CASES, ids=lambda case: case.name)
def test_large(case):
    check_case(case, backend="triton", dtype=torch.bfloat16)

"""The emulator is strict, and its results have the shapes that the vendor's package says."""

import pytest
import torch

from tests.npu.emulator import TRIANGLE, Forbidden

Q = torch.ones(2, 4, 6, 16)
OPEN = torch.zeros(6, 6, dtype=torch.bool)


@pytest.mark.parametrize(
    ("arguments", "rule"),
    [
        ({"atten_mask": OPEN[:1].expand(2, 1, 1, 6)}, "B1SS"),
        ({"atten_mask": OPEN, "next_tokens": 0}, "within its band"),
        ({"atten_mask": ~TRIANGLE, "sparse_mode": 2}, "compressed"),
        ({"atten_mask": TRIANGLE, "sparse_mode": 4, "pre_tokens": 1, "next_tokens": -2}, "overlap"),
        ({"sparse_mode": 3}, "a mask for"),
        ({"pse_type": 0}, "without a pse"),
        ({"pse": torch.ones(1, 4, 1, 6)}, "BN1S"),
        ({"pse": torch.ones(2, 4, 6, 6).half()}, "query's type"),
        ({"pse": torch.ones(4).half(), "pse_type": 2}, "float32 slopes"),
        ({"sink": torch.ones(1)}, "sink"),
        ({"keep_prob": 0.0}, "keep_prob"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_it_refuses(emulated, arguments, rule):
    with pytest.raises(Forbidden, match=rule):
        torch.ops.npu.npu_fusion_attention_v2(Q, Q, Q, 4, "BNSD", **arguments)


def test_the_real_schema_checks_the_names(emulated):
    with pytest.raises(RuntimeError, match="pre_tockens"):
        torch.ops.npu.npu_fusion_attention_v2(Q, Q, Q, 4, "BNSD", pre_tockens=1)


def test_shapes_agree_with_the_vendors_fake_kernel(emulated):
    def shapes(x):
        results = torch.ops.npu.npu_fusion_attention_v2(x, x, x, 4, "BNSD")
        return [(result.shape, result.dtype) for result in results[:3]]

    assert shapes(Q) == shapes(Q.to("meta"))

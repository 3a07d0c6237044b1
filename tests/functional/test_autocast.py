"""The functions compute in their operands' type, whatever type autocast has."""

import pytest
import torch

from compile_attn import functional
from tests.functional.plain import maker
from tests.harness import DEVICE


def rotary(make):
    q, k, v, *caches = make.many(5, 1, 4, 2, 16, grad=False)
    tables = make.many(2, 4, 3, grad=False)
    return functional.flash_attn_with_kvcache(q, *caches, k, v, *tables, cache_seqlens=0)


def packed_for_ascend(make):
    ends = {"actual_seq_qlen": [3, 8], "actual_seq_kvlen": [3, 8]}
    return functional.npu_fusion_attention(*make.many(3, 8, 2, 16), 2, "TND", **ends)[0]


def no_shared_keys(make):
    operands = make.randn(4, 1, 2, 16), make.randn(0, 1, 16)
    return functional.npu_sparse_attn_shared_kv(*operands, *[None] * 4, 1)


@pytest.mark.parametrize("call", [rotary, packed_for_ascend, no_shared_keys])
def test_float16_under_bfloat16(call):
    with torch.autocast(DEVICE, torch.bfloat16):
        got = call(maker(torch.float16))
    torch.testing.assert_close(got, call(maker(torch.float16)), atol=0, rtol=0)

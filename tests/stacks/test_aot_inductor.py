"""An AOTInductor package of a fused program gives eager's results."""

import pytest
import torch
from torch.export import Dim, export

import compile_attn
from tests.harness import DEVICE
from tests.programs.case import INF, Maker, causal, logits
from tests.stacks.test_export import ATTENTION, Wrapped, assert_same, targets


def three_sites(q, k, v, keep):
    """With no block mask, with one that reads no tensor, and with one that reads the mask."""
    q = logits(q, k).softmax(-1) @ v
    q = causal(logits(q, k)).softmax(-1) @ v
    return logits(q, k).masked_fill(~keep, -INF).softmax(-1) @ v


def inputs(n, grad=False):
    m = Maker(DEVICE, torch.float32)
    return *m.qkv(n, grad=grad), m.keep(2, 1, n, n)


@pytest.mark.parametrize("lengths", [(160,), (160, 37)], ids=["static", "dynamic"])
def test_a_package(lengths, tmp_path):
    n = Dim("n", min=2, max=1024)
    shapes = [({2: n}, {2: n}, {2: n}, {2: n, 3: n})] if len(lengths) > 1 else None
    with torch.no_grad():
        program = export(Wrapped(three_sites), inputs(lengths[0]), dynamic_shapes=shapes)
        fused = compile_attn.fuse_exported(program, strict=True)
        assert targets(fused).count(ATTENTION) == 3
        path = torch._inductor.aoti_compile_and_package(fused, package_path=str(tmp_path / "m.pt2"))
    packaged = torch._inductor.aoti_load_package(path)
    for length in lengths:
        for grad in (False, True):
            assert_same(packaged(*inputs(length, grad)), three_sites(*inputs(length)))

"""A dense tensor with unaligned rows is copied once, for the kernels that need aligned ones."""

import math
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import compile_attn
from compile_attn import lowerings
from compile_attn._integration import alignment
from compile_attn.lowerings import dispatch
from compile_attn.lowerings.triton import targets
from tests.harness import DEVICE, check, observe
from tests.lowerings.offline import CARDS, choosing_for
from tests.programs.case import Maker, logits

N = 131


@pytest.fixture(autouse=True)
def small_sites_count(monkeypatch):
    monkeypatch.setattr(alignment, "_LEAST_PAIRS", 0)
    with torch._inductor.config.patch(fx_graph_cache=False):  # Its key knows nothing of mocks.
        yield


@contextmanager
def dense_tensors():
    """Yields the dense tensors that forward and backward passes get."""
    found, run = [], dispatch.Pass.run

    def spy(self, tensors, sizes):
        if self._step != "block_mask":
            call = self._unpack(tensors, sizes)[0]
            found.extend(x for x in call.captured if x.ndim == 4 and min(x.shape[2:]) > 1)
        run(self, tensors, sizes)

    with mock.patch.object(dispatch.Pass, "run", spy):
        yield found


def shifted(q, k, v, places):
    b, h, n, _ = q.shape
    by_distance = F.pad(q @ places.mT, (1, 0)).view(b, h, 2 * n, n)[:, :, 1:]
    return (logits(q, k) + by_distance.view(b, h, n, 2 * n - 1)[..., :n]).softmax(-1) @ v


def two_layers(q, k, v, keep):
    for _ in range(2):
        q = logits(q, k).masked_fill(~keep, -math.inf).softmax(-1) @ v
    return q


def added(q, k, v, bias):
    return (logits(q, k) + bias).softmax(-1) @ v


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("program", "more"),
    [
        (shifted, lambda m: m.randn(3, 2 * N - 1, 64, std=0.1)),
        (two_layers, lambda m: m.keep(2, 1, N, N)),
    ],
    ids=["shifted", "two_layers"],
)
def test_results_are_the_same(monkeypatch, program, more, dynamic):
    options = {"backend": "triton", "dtype": torch.bfloat16}
    if not targets.target_of(torch.device(DEVICE)).is_hopper:
        monkeypatch.setattr(lowerings, "needs_alignment", lambda *_: True)
        options = {}
    with dense_tensors() as found:
        check(
            program, lambda m: (*m.qkv(N, d=64), more(m)), codegen=True, dynamic=dynamic, **options
        )
    assert {x.stride(2) for x in found} == {144}
    assert len({x.data_ptr() for x in found}) <= 2  # One for forward, and one for backward.


@pytest.mark.builds
@pytest.mark.parametrize(
    ("card", "dtype", "bias", "is_copied"),
    [
        ("sm_90", torch.float16, lambda m: m.randn(3, N, N), True),
        ("sm_90", torch.float16, lambda m: m.randn(3, N, 136)[..., :N], False),
        ("sm_90", torch.float32, lambda m: m.randn(3, N, N), False),
        ("sm_80", torch.float16, lambda m: m.randn(3, N, N), False),
    ],
)
def test_only_a_kernel_that_gains_gets_a_copy(card, dtype, bias, is_copied):
    m = Maker("cpu", dtype)
    inputs = (*m.qkv(N, d=64), bias(m))
    compile_attn.enable("triton")
    with observe(codegen=True), choosing_for(CARDS[card]) as chosen, dense_tensors() as found:
        torch.no_grad()(torch.compile(added))(*inputs)
    assert (found[0].data_ptr() != inputs[3].data_ptr()) == is_copied
    assert ("hopper_forward" in chosen) == (card == "sm_90" and dtype == torch.float16)


def test_a_skewed_product_is_read_in_rows_in_inference_too():
    observed = check(shifted, lambda m: (*m.qkv(N, d=64), m.randn(3, 2 * N - 1, 64)), train=False)
    [spec] = observed.specs
    assert "read" in spec.score.ops and not spec.score.ops & {"gather", "floor_div"}

"""What an older card, or an older release of CANN, lacks is done without the vendor."""

import pytest
import torch

import compile_attn
from compile_attn.functional import _site, flash_attn_func
from compile_attn.lowerings.npu import vendor
from tests.harness import check, observe
from tests.npu import emulator
from tests.npu.emulator import BACKWARD, FORWARD, operators
from tests.programs.case import Maker

OLD_CARDS = {"910A": 102, "310P": 202, "310B": 240}


def plain(q, k, v):
    return (q @ k.mT * 0.04).softmax(-1) @ v


def with_sink(q, k, v, sink):
    scores = q @ k.mT * 0.2
    return torch.cat([scores, sink.expand_as(scores[..., :1])], -1).softmax(-1)[..., :-1] @ v


@pytest.fixture(params=OLD_CARDS)
def on_an_old_card(request, emulated, monkeypatch):
    monkeypatch.setattr(emulator.card, "soc_version", OLD_CARDS[request.param])


@pytest.fixture
def with_cann(emulated, monkeypatch):
    def install(version):
        monkeypatch.setattr(emulator.card, "cann_version", version)
        vendor.has_cann_8_5.cache_clear()

    yield install
    vendor.has_cann_8_5.cache_clear()


def test_an_old_card_gets_the_program_as_written(on_an_old_card):
    assert check(plain, backend="npu").sites == 0
    [site] = compile_attn.explain(plain)(*Maker("cpu", torch.float32).qkv()).sites
    assert site.reason.code == "device"


def test_a_function_on_an_old_card_is_tiled_with_a_reason(on_an_old_card, monkeypatch):
    monkeypatch.setattr(_site, "BACKEND", "npu")
    with observe() as observed, pytest.warns(UserWarning, match="no fused attention"):
        flash_attn_func(*Maker("cpu", torch.float16).qkv(order="blhd"))
    assert observed.lowerings == {"tiled"}


@pytest.mark.parametrize("version", ["8.3.RC1", ""])
def test_a_wide_head_is_tiled_with_older_cann(with_cann, version):
    with_cann(version)
    with pytest.warns(UserWarning, match="1 to 512 features in a key"):
        check(plain, lambda m: m.qkv(8, d=576), backend="npu", lowering="tiled")


@pytest.mark.parametrize(("version", "head_dim"), [("8.3.RC1", 512), ("10.0.0", 768)])
def test_the_widest_head_is_not_padded(with_cann, calls, version, head_dim):
    with_cann(version)
    check(plain, lambda m: m.qkv(8, d=head_dim), backend="npu", dtype=torch.bfloat16)
    assert operators(calls) == [FORWARD, BACKWARD]


def test_older_cann_is_not_told_of_a_sink(with_cann, calls):
    with_cann("8.3.RC1")
    check(with_sink, lambda m: (*m.qkv(), m.randn(3, 1, 1)), backend="npu", dtype=torch.bfloat16)
    assert {x.sink for x in calls} == {None}

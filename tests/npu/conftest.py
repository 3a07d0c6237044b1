"""These tests need a card, or the environment that scripts/test-npu builds."""

import os
import sys
from types import ModuleType

import pytest

from compile_attn.lowerings.npu import vendor
from tests.harness import HAS_NPU, VENDORS_PASSES
from tests.npu import emulator, sparse_emulator

IS_EMULATED = "NPU_EMULATOR" in os.environ
collect_ignore_glob = [] if IS_EMULATED or HAS_NPU else ["test_*.py"]

if IS_EMULATED or HAS_NPU:
    from compile_attn._integration.npu import passes

    VENDORS_PASSES.append(passes.fit_to_the_vendor)

if IS_EMULATED:
    emulator.install()
    vendor.soc_version = lambda device: emulator.card.soc_version
    vendor.is_capturing = lambda device: emulator.card.is_capturing
    sys.modules["torch_npu.npu.utils"].get_cann_version = lambda: emulator.card.cann_version


class Unrecorded:
    """On a card a test compares its results, and is skipped when it turns to the calls."""

    def __getitem__(self, _):
        pytest.skip("the results agree, and only the emulator records calls")


@pytest.fixture
def calls():
    """The calls of the vendor's operators, with all arguments by name."""
    with emulator.recording() as recorded:
        yield recorded if IS_EMULATED else Unrecorded()


@pytest.fixture
def emulated():
    if not IS_EMULATED:
        pytest.skip("this needs the emulator")


@pytest.fixture
def on_a_950(emulated, monkeypatch):
    monkeypatch.setattr(emulator.card, "soc_version", 260)


@pytest.fixture
def capturing(emulated, monkeypatch):
    """A device graph is being recorded."""
    monkeypatch.setattr(emulator.card, "is_capturing", True)


@pytest.fixture
def sparse_package(monkeypatch):
    """The vendor's sparse attention is installed. On a card, that is up to its owner."""
    if IS_EMULATED:
        monkeypatch.setitem(sys.modules, "cann_ops_transformer", ModuleType("cann_ops_transformer"))
        monkeypatch.setitem(sys.modules, "cann_ops_transformer.ops", sparse_emulator)
    vendor.sparse_package.cache_clear()
    yield
    vendor.sparse_package.cache_clear()

"""These tests need a card, or the environment that scripts/test-npu builds."""

import os
import sys

import pytest

from compile_attn.lowerings.npu import vendor
from tests.harness import HAS_NPU
from tests.npu import emulator, sparse_emulator

IS_EMULATED = "NPU_EMULATOR" in os.environ
collect_ignore_glob = [] if IS_EMULATED or HAS_NPU else ["test_*.py"]

if IS_EMULATED:
    emulator.install()


@pytest.fixture
def calls():
    """The calls of the vendor's operators, with all arguments by name."""
    if not IS_EMULATED:
        pytest.skip("only the emulator records calls")
    with emulator.recording() as recorded:
        yield recorded


@pytest.fixture
def sparse_package(calls, monkeypatch):
    """The vendor's sparse attention is installed."""
    monkeypatch.setitem(sys.modules, "cann_ops_transformer", sparse_emulator)
    vendor.sparse_operators.cache_clear()
    yield
    vendor.sparse_operators.cache_clear()

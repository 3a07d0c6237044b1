"""What `backend="npu"` does where torch_npu is missing."""

import pytest
import torch

import compile_attn
from compile_attn import lowerings
from compile_attn._ir.call import Call
from compile_attn._ir.expr import const, node
from compile_attn._ir.spec import Spec


@pytest.fixture(autouse=True)
def without_torch_npu(monkeypatch):
    monkeypatch.setattr(lowerings, "is_installed", lambda _: False)


def test_the_error_says_what_to_install():
    with pytest.raises(ImportError, match="pip install torch_npu"):
        compile_attn.enable("npu")


def test_a_compiled_call_falls_back_with_the_reason():
    x = torch.ones(1, 1, 2, 4)
    call = Call.unpack(Spec(node("product", x.dtype), const(1, x.dtype)), [x, x, x], [])
    assert lowerings.choice("npu", call) == ("tiled", "torch_npu is not installed")

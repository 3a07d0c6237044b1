import gc
import os
from contextlib import nullcontext

import pytest
import torch
from hypothesis import HealthCheck, settings
from torch._inductor import config as inductor_config

import compile_attn
from compile_attn import _switch, lowerings
from compile_attn.lowerings import dispatch
from tests import overheads

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# Inductor's vectorised C++ takes several times as long to build, and here all tensors are small.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
inductor_config.cpp.vec_isa_ok = os.environ["TORCHINDUCTOR_VEC_ISA_OK"] == "1"

overheads.spare_dynamo()
if lowerings.is_installed("triton"):
    overheads.spare_the_interpreter()


def pytest_collection_finish():
    gc.freeze()  # Each collection would walk through all of PyTorch again.
    gc.set_threshold(100_000)


def pytest_unconfigure():
    gc.unfreeze()  # Else Triton reports leaks.


@pytest.fixture(autouse=True)
def garbage_waits_for_the_end():
    """Python 3.11.7's `ast.parse` fails if a collection interrupts it and a finalizer raises.

    PyTorch and Triton parse source, and pytest parses the finalizer's to print its traceback.
    """
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(autouse=True)
def no_internal_error_goes_unnoticed(caplog):
    """The pass logs its warning where warnings are errors, as they are here."""
    yield
    assert [x for x in caplog.get_records("call") if "hit an internal" in x.getMessage()] == []


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.manual_seed(0)
    yield
    compile_attn.disable()
    torch.compiler.reset()
    dispatch.forget()


@pytest.fixture(autouse=True)
def fusing_all(request):
    """The tests' sites are tiny, so the cost model would leave them to PyTorch."""
    with nullcontext() if request.node.get_closest_marker("competes") else _switch.fusing_all():
        yield

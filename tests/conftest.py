import pytest
import torch
from hypothesis import HealthCheck, settings

import compile_attn
from compile_attn import _repeats

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.manual_seed(0)
    yield
    compile_attn.disable()
    torch.compiler.reset()
    _repeats.forget()

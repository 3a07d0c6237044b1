"""COMPILE_ATTN_LOG"""

import os
import subprocess
import sys

from tests.harness import slow


@slow
def test_logs_are_silent_until_one_switch_prints_the_kernel_source():
    script = """
import torch, compile_attn
from tests.harness import check
check(lambda q, k, v: (q @ k.mT).tanh().softmax(-1) @ v, backend="triton", train=False)
"""
    silent, loud = (
        subprocess.run(
            [sys.executable, "-c", script],
            env=os.environ | {"COMPILE_ATTN_LOG": choice},
            capture_output=True,
            text=True,
            check=True,
        ).stderr
        for choice in ("", "kernels")
    )
    assert "compile_attn" not in silent
    assert "def score(" in loud and "tanh(" in loud

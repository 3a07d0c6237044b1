"""Attention on DTensors that are split along the length, with two to four processes on gloo."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import slow
from tests.stacks.long_ranks import CHECKS

pytestmark = pytest.mark.builds
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_the_ranks_equal_one_process(ranks, tmp_path):
    command = [sys.executable, "-m", "tests.stacks.long_ranks", str(ranks), tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    for rank in range(ranks):
        assert (tmp_path / str(rank)).read_text().splitlines() == list(CHECKS[ranks])


@slow
def test_the_example_runs_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [*torchrun, ROOT / "examples/context_parallel.py"]
    printed = subprocess.check_output(command, env=environment, text=True)
    assert "all-to-all; each sends" in printed and "agree with one process" in printed

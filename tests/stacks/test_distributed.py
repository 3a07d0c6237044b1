"""DDP, FSDP2 and DTensor, in two processes on gloo."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.stacks import ranks

pytestmark = pytest.mark.builds


def test_two_ranks_equal_one_eager_process_and_fuse_their_sites(tmp_path):
    command, root = [sys.executable, "-m", ranks.__name__], Path(__file__).parents[2]
    started = [subprocess.Popen([*command, str(n), tmp_path], cwd=root) for n in range(ranks.RANKS)]
    assert [process.wait() for process in started] == [0] * ranks.RANKS
    names = [f"{check.__name__}.{n}" for check in ranks.CHECKS for n in range(ranks.RANKS)]
    failures = [f"{x}: {text}" for x in names if (text := (tmp_path / x).read_text())]
    assert not failures, "\n".join(failures)

"""The wheel holds all that the package needs."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.builds
ROOT = Path(__file__).parents[2]
SOURCES = ["compile_attn", "patterns", "lowerings", "pyproject.toml", "README.md", "LICENSE"]


def test_an_example_runs_from_the_wheel_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT,
        source,
        symlinks=True,
        ignore=lambda folder, names: set(names) - set(SOURCES) if Path(folder) == ROOT else (),
    )
    build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", tmp_path, source]
    subprocess.run(build, check=True)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
        names = archive.namelist()
    assert {"py.typed", "LICENSE"} <= {Path(name).name for name in names}
    assert {name.partition("/")[0].partition("-")[0] for name in names} == {"compile_attn"}

    script = f"""
import runpy, sys
runpy.run_path({str(ROOT / "examples/plain_attention.py")!r}, run_name="__main__")
ours = [x.__file__ for name, x in sys.modules.items() if name.startswith("compile_attn")]
assert all(file.startswith({str(site)!r}) for file in ours), ours
"""
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "fused attention at" in done.stderr

"""Builds a folder from which the real torch_npu imports, on a machine with no card and no CANN.

    python -m tests.npu.environment COMMAND...

runs a command with that folder on its paths. It stays out of the virtual environment, since
PyTorch imports an installed torch_npu into every process.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
REQUIREMENTS = ROOT / "requirements-npu.txt"
FOLDER = Path(os.environ.get("NPU_ENVIRONMENT", ROOT / ".venv-npu"))
PACKAGES, LIBRARIES = FOLDER / "packages", FOLDER / "libraries"
EMPTY_LIBRARIES = [
    "hccl",
    "acl_op_compiler",
    "acl_tdt_channel",
    "ge_runner",
    "graph",
    "fmk_parser",
    "ascend_protobuf",
]
DRIVER_SYMBOL = re.compile(r"\bU ((?:acl|Hccl|Msprof|rt[A-Z])\w+)")
TEXTS = {"aclGetRecentErrMsg": "there is no Ascend card", "aclrtGetSocName": "Ascend910B1"}


def build():
    recipe, stamp = REQUIREMENTS.read_text() + Path(__file__).read_text(), FOLDER / "built"
    if stamp.exists() and stamp.read_text() == recipe:
        return
    shutil.rmtree(PACKAGES, ignore_errors=True)
    install = ["install", "--quiet", "--no-deps", "--no-compile", "--target", PACKAGES]
    subprocess.run([sys.executable, "-m", "pip", *install, "-r", REQUIREMENTS], check=True)
    LIBRARIES.mkdir(exist_ok=True)
    compile_library("ascendcl", driver_that_always_fails())
    for name in EMPTY_LIBRARIES:
        compile_library(name, "")
    stamp.write_text(recipe)


def driver_that_always_fails():
    binaries = list((PACKAGES / "torch_npu").rglob("*.so"))
    listing = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *binaries], text=True)
    failing = sorted(set(DRIVER_SYMBOL.findall(listing)) - TEXTS.keys())
    lines = [f"int {name}(void) {{ return 1; }}" for name in failing]
    lines += [f'const char *{name}(void) {{ return "{text}"; }}' for name, text in TEXTS.items()]
    return "\n".join(lines)


def compile_library(name, source):
    command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", LIBRARIES / f"lib{name}.so"]
    subprocess.run(command, input=source, text=True, check=True)


def variables():
    def ahead_of(name, folder):
        return os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))

    return os.environ | {
        "PYTHONPATH": ahead_of("PYTHONPATH", PACKAGES),
        "LD_LIBRARY_PATH": ahead_of("LD_LIBRARY_PATH", LIBRARIES),
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
        "NPU_EMULATOR": "1",
    }


if __name__ == "__main__":
    build()
    os.execvpe(sys.argv[1], sys.argv[1:], variables())

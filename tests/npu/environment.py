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
RELEASE = os.environ.get("TORCH")  # As in scripts/setup. torch_npu has the same numbers.
FOLDER = ROOT / (f".venv-npu-{RELEASE}" if RELEASE else ".venv-npu")
FOLDER = Path(os.environ.get("NPU_ENVIRONMENT", FOLDER))
PACKAGES, LIBRARIES = FOLDER / "packages", FOLDER / "libraries"
PRETENDING_DRIVER = FOLDER / "pretending"  # With it, fake tensors can be on the device "npu".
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
TEXTS = {
    "aclGetRecentErrMsg": 'const char *{}(void) {{ return "there is no Ascend card"; }}',
    "aclrtGetSocName": 'const char *{}(void) {{ return "Ascend910B1"; }}',
}
ONE_CARD = {
    "aclrtGetDevice": "int {}(int *number) {{ *number = 0; return 0; }}",
    "aclrtGetDeviceCount": "int {}(int *count) {{ *count = 1; return 0; }}",
}


def build():
    recipe, stamp = REQUIREMENTS.read_text() + Path(__file__).read_text(), FOLDER / "built"
    if stamp.exists() and stamp.read_text() == recipe:
        return
    shutil.rmtree(PACKAGES, ignore_errors=True)
    install = ["install", "--quiet", "--quiet", "--no-deps", "--no-compile", "--target", PACKAGES]
    wanted = [f"torch_npu=={RELEASE}"] if RELEASE else ["-r", REQUIREMENTS]
    subprocess.run([sys.executable, "-m", "pip", *install, *wanted], check=True)
    compile_library(LIBRARIES, "ascendcl", driver(status=1, special=TEXTS))
    compile_library(PRETENDING_DRIVER, "ascendcl", driver(status=0, special=TEXTS | ONE_CARD))
    for name in EMPTY_LIBRARIES:
        compile_library(LIBRARIES, name, "")
    stamp.write_text(recipe)


def driver(status, special):
    """C source for each function that torch_npu needs. All but the special ones do nothing."""
    binaries = list((PACKAGES / "torch_npu").rglob("*.so"))
    listing = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *binaries], text=True)
    forms = dict.fromkeys(DRIVER_SYMBOL.findall(listing), "int {}(void) {{ return {}; }}") | special
    return "\n".join(form.format(name, status) for name, form in forms.items())


def compile_library(folder, name, source):
    folder.mkdir(exist_ok=True)
    command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / f"lib{name}.so"]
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


def obstacle():
    if sys.platform != "linux":
        return "torch_npu exists only for Linux"
    import torch

    return "the tests would put their tensors on the GPU" if torch.cuda.is_available() else None


if __name__ == "__main__":
    if cause := obstacle():
        print(f"The Ascend tests do not run here: {cause}.")
        sys.exit()
    build()
    os.execvpe(sys.argv[1], sys.argv[1:], variables())

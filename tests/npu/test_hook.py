"""torch_npu wraps the same call of Inductor as we do, and installs passes of its own."""

import os
import subprocess
import sys

import torch

from tests.harness import check
from tests.npu.emulator import FORWARD, operators
from tests.npu.environment import PRETENDING_DRIVER

ENABLED_FIRST = """
import torch, compile_attn
compile_attn.enable("npu")
from tests.npu import emulator
emulator.install()
from tests.harness import check
for _ in range(2):
    observed = check(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, backend="npu")
    assert observed.ran == {("npu", "forward"): 1, ("npu", "backward"): 1}
    compile_attn.disable()
"""


def test_enable_before_the_import_of_torch_npu(emulated):
    subprocess.run([sys.executable, "-c", ENABLED_FIRST], check=True)


def test_auto_takes_tensors_on_a_card_to_the_vendor(emulated):
    paths = {"LD_LIBRARY_PATH": f"{PRETENDING_DRIVER}:{os.environ['LD_LIBRARY_PATH']}"}
    command = [sys.executable, "-m", "tests.npu.on_fake_card"]
    subprocess.run(command, env=os.environ | paths, check=True)


def test_with_inductors_own_code(calls):
    check(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, backend="npu", codegen=True, train=False)
    assert operators(calls) == [FORWARD]


def test_another_back_end_gets_the_fused_graph():
    seen = []

    def vendors(graph, inputs, options):
        seen.append(([node.target for node in graph.graph.nodes], options))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def program(x):
        return (x @ x.mT).softmax(-1) @ x

    x, options = torch.randn(2, 3, 8, 16), {"backend": vendors, "its own": 1}
    compiled = torch.compile(program, backend="compile_attn", options=options)
    torch.testing.assert_close(compiled(x), program(x))
    [(targets, passed_on)] = seen
    assert torch.ops.compile_attn.attention.default in targets
    assert passed_on == {"its own": 1}

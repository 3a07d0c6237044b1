"""The Hopper kernels compile as they were meant to, and give way where they cannot be trusted."""

import re
import subprocess
import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton

from compile_attn._ir.call import Outputs
from compile_attn.functional import _site
from compile_attn.lowerings import BuildError
from compile_attn.lowerings.triton import driver, hopper, passes, targets
from compile_attn.lowerings.triton.targets import PROVEN_RELEASES
from tests.lowerings import test_lookup
from tests.lowerings.offline import CARDS, compiling_for, training_step
from tests.lowerings.test_offline import everything, plain
from tests.programs.case import Maker, logits

N = 160


def compiled_kernels(program, inputs, **options):
    """Those made for Hopper, by name."""
    kernels, launch = {}, targets.launch

    def spy(kernel, programs, device, args, *rest, **settings):
        launched = launch(kernel, programs, device, args, *rest, **settings)
        kernels[kernel.__name__] = launched.compiled
        if triton.__version__.startswith(PROVEN_RELEASES):
            assert_packed_as_declared(launched.compiled, args)
        return launched

    with (
        compiling_for(CARDS["sm_90"], portable=False),
        mock.patch.object(targets, "launch", spy),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", "compile_attn")
        training_step(program, inputs, **options)
    return {name: x for name, x in kernels.items() if name.startswith("hopper")}


def assert_packed_as_declared(kernel, args):
    header = kernel.asm["ptx"].partition(".entry")[2].partition(")")[0]
    found = re.findall(r"\.param .*?\.[ubf](\d+) .*?(?:\[(\d+)\])?,?\n", header)
    sizes = {bytes: len, driver.TensorMap: lambda x: 128}
    packed = [sizes.get(type(x), lambda x: 8)(x) for x in driver.parameters(kernel, args)]
    assert packed == [int(bits) // 8 * int(count or 1) for bits, count in found]


def assert_sound(kernel):
    assert kernel.metadata.shared <= CARDS["sm_90"].shared_memory
    ptx, sass = kernel.asm["ptx"], kernel.asm["sass"]
    assert ptx.count("mbarrier.init") == ptx.count("mbarrier.inval")
    assert ("mbarrier.init" in ptx) == ("setmaxnreg" in ptx)
    # Where ptxas gives up on overlapping the products, it waits after each instruction.
    assert 0 < len(re.findall(r"HGMMA.*gsb0", sass)) < sass.count("HGMMA") / 3


def test_many_features_at_once():
    def program(q, k, v, gate, mask, sink):
        return everything(q, k, v, 0, gate, mask, sink)

    m = Maker("cpu", torch.bfloat16)
    more = (m.randn(2, 4, N), m.additive(m.keep(2, 1, N, N)), m.randn(4, 1, 1))
    kernels = compiled_kernels(program, (*m.qkv(N, h=4, hk=2, d=128), *more))
    assert kernels.keys() == {"hopper_forward", "hopper_backward"}
    for kernel in kernels.values():
        assert_sound(kernel)


def test_narrow_heads_with_no_mask():
    def program(q, k, v):
        return logits(q, k).softmax(-1) @ v

    kernels = compiled_kernels(program, Maker("cpu", torch.float16).qkv(N, b=1, h=1, d=40))
    assert kernels.keys() == {"hopper_forward", "hopper_backward"}
    for kernel in kernels.values():
        assert_sound(kernel)


def test_shared_keys(monkeypatch):
    m, slots = Maker("cpu", torch.bfloat16), torch.zeros(1, 1, 80, 70, dtype=torch.int32)
    near, far = m.randn(1, 1, 80, 512), m.randn(1, 1, 20, 512)
    inputs = (m.randn(1, 64, 80, 512), slots, slots + 1, m.randn(1, 64, 1, 1), near, near, far, far)
    monkeypatch.setattr(_site, "BACKEND", "triton")
    kernels = compiled_kernels(test_lookup.fused, inputs, disable=True)
    assert kernels.keys() == {"hopper_shared_keys", "hopper_shared_gradients"}
    for kernel in kernels.values():
        assert_sound(kernel)


@pytest.mark.parametrize(
    ("dtype", "queries", "width", "value_width"),
    [
        (torch.float32, N, 64, 64),
        (torch.float16, 64, 64, 64),
        (torch.float16, N, 60, 60),
        (torch.float16, N, 64, 128),
    ],
    ids=str,
)
def test_other_calls_take_the_portable_kernels(dtype, queries, width, value_width):
    with (
        compiling_for(CARDS["sm_90"], portable=False),
        mock.patch.object(targets, "launch") as launch,
    ):
        training_step(plain, Maker("cpu", dtype).qkv(queries, d=width, dv=value_width))
    started = {call.args[0].__name__ for call in launch.call_args_list}
    assert started == {
        "classify_patches",
        "forward",
        "backward_queries",
        "backward_keys",
    }


def test_the_interpreter_leaves_gluon_whole():
    script = """
import torch
import triton
from compile_attn._ir.expr import index
from compile_attn._ir.serial import dumps
from compile_attn._ir.spec import PlanSpec
import compile_attn._operators

spec = PlanSpec(index("i") < index("j"), index("j") <= index("i"))
torch.ops.compile_attn.tile_plan(dumps(spec), "triton", [], [], [1, 1, 8, 8], torch.device("cpu"))
import triton.language as tl
from triton.experimental.gluon import language as gl
assert gl.static_range is tl.static_range
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def run_thrice(monkeypatch, fast):
    """On an untried Triton. The portable pass returns ones."""
    monkeypatch.setattr(targets, "PROVEN_RELEASES", ())
    monkeypatch.setattr(hopper, "_verdicts", {})
    monkeypatch.setattr(hopper, "_offer", lambda *_: fast)
    portable = mock.Mock(return_value=torch.ones(4))
    step = hopper.Pass("forward", portable, lambda result: [result])
    call = SimpleNamespace(spec=None, q=torch.empty(1, 1, 1, 64))
    launcher = SimpleNamespace(tape=SimpleNamespace(), target=targets.Target("nvidia", 90))
    return [hopper.run(step, launcher, call) for _ in range(3)], portable.call_count


def test_a_kernel_that_agrees_is_compared_once(monkeypatch):
    results, portable_runs = run_thrice(monkeypatch, lambda *_: torch.full((4,), 1.001))
    assert portable_runs == 1
    assert [bool(x.eq(1).all()) for x in results] == [True, False, False]


@pytest.mark.parametrize(
    ("behaviour", "cause"),
    [
        ({"return_value": torch.full((4,), 1.1)}, "result differs"),
        ({"return_value": torch.tensor([1, 1, 1, torch.nan])}, "result differs"),
        ({"side_effect": BuildError("ptxas crashed")}, "ptxas crashed"),
        ({"side_effect": TypeError("a new argument")}, "a new argument"),
    ],
)
def test_a_kernel_that_fails_is_tried_once_and_changes_no_result(monkeypatch, behaviour, cause):
    fast = mock.Mock(**behaviour)
    with pytest.warns(UserWarning, match=cause) as caught:
        results, _ = run_thrice(monkeypatch, fast)
    assert all(x.eq(1).all() for x in results)
    assert fast.call_count == len(caught) == 1


def test_a_wrong_remainder_counts_as_a_difference():
    def evidence(remainder):
        outputs = Outputs((torch.ones(4),), torch.ones(4), torch.ones(4), remainder=remainder)
        return passes._FORWARD.evidence(None, None, outputs)

    wanted = evidence(torch.full((4,), 0.2))
    assert all(map(hopper._agree, evidence(torch.full((4,), -0.2)), wanted))
    assert not all(map(hopper._agree, evidence(torch.full((4,), 99.0)), wanted))

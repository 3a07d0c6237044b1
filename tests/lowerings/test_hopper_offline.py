"""The Hopper kernels compile as they were meant to, and give way where they do not build."""

import re
import subprocess
import sys
import warnings
from functools import partial
from itertools import product
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton

from compile_attn.functional import _site
from compile_attn.lowerings import BuildError
from compile_attn.lowerings.triton import driver, hopper, targets
from compile_attn.lowerings.triton.hopper import tiles
from compile_attn.lowerings.triton.launches import Launches
from tests.lowerings import test_lookup
from tests.lowerings.offline import CARDS, choosing_for, compiling_for, fused, training_step
from tests.lowerings.test_offline import everything, plain
from tests.programs.case import Maker, grid, logits

pytestmark = pytest.mark.builds
N = 272


def compiled_kernels(program, inputs, **options):
    """Those made for Hopper, by name."""
    kernels, build, launch = {}, targets.build, Launches.launch

    def note(kernel, *rest):
        kernels[kernel.__name__] = build(kernel, *rest)

    def spy(program, kernel, programs, args, *rest, **settings):
        launch(program, kernel, programs, args, *rest, **settings)
        assert driver.parameters_of(kernels[kernel.__name__], args), "it would start slowly"

    with (
        compiling_for(CARDS["sm_90"], portable=False),
        mock.patch.object(targets, "build", note),
        mock.patch.object(Launches, "launch", spy),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", "compile_attn")
        training_step(program, inputs, **options)
    return {name: x for name, x in kernels.items() if name.startswith("hopper")}


def assert_sound(kernel, least_in_group=3):
    assert kernel.metadata.shared <= CARDS["sm_90"].shared_memory
    ptx, sass = kernel.asm["ptx"], kernel.asm["sass"]
    assert ptx.count("mbarrier.init") == ptx.count("mbarrier.inval")
    assert ("mbarrier.init" in ptx) == ("setmaxnreg" in ptx)
    # Where ptxas gives up on overlapping the products, it waits after each instruction.
    assert 0 < len(re.findall(r"HGMMA.*gsb0", sass)) < sass.count("HGMMA") / least_in_group


def test_many_features_at_once():
    def program(q, k, v, gate, mask, sink):
        return everything(q, k, v, 0, gate, mask, sink)

    m = Maker("cpu", torch.bfloat16)
    more = (m.randn(2, 4, N), m.additive(m.keep(2, 1, N, N)), m.randn(4, 1, 1))
    kernels = compiled_kernels(program, (*m.qkv(N, h=4, hk=2, d=128), *more))
    assert kernels.keys() == {"hopper_forward", "hopper_backward"}
    for kernel in kernels.values():
        assert_sound(kernel)


def test_a_head_dim_in_pieces_with_no_mask():
    def program(q, k, v):
        return logits(q, k).softmax(-1) @ v

    kernels = compiled_kernels(program, Maker("cpu", torch.float16).qkv(N, b=1, h=1, d=72, dv=40))
    assert kernels.keys() == {"hopper_forward", "hopper_backward"}
    for kernel in kernels.values():
        assert_sound(kernel, least_in_group=2)  # A piece of 16 is one instruction.


def test_every_head_dim_has_its_pipelines():
    choose = partial(tiles.choose, staged=tiles.StagedBytes(0, 0, 0), may_add_delta=True)
    for dims in product(range(8, 257, 8), repeat=2):
        pieces = tiles.Pieces.of(*dims)
        assert pieces.key_dim >= dims[0] and pieces.value_dim >= dims[1]
        for sums in (tiles.Sums.OUT, tiles.Sums.D_Q, *tiles.in_rounds(pieces)):
            assert choose(sums, pieces), (dims, sums)
        if tiles.fits_one_pass(pieces):
            step = choose(tiles.Sums.ALL, pieces).step
            assert step * pieces.key_dim <= 2 * 64 * 64 and step >= 64, dims


def test_mla(monkeypatch):
    m, slots = Maker("cpu", torch.bfloat16), torch.zeros(1, 1, 80, 70, dtype=torch.int32)
    near, far = m.randn(1, 1, 80, 512), m.randn(1, 1, 20, 512)
    inputs = (m.randn(1, 64, 80, 512), slots, slots + 1, m.randn(1, 64, 1, 1), near, near, far, far)
    monkeypatch.setattr(_site, "BACKEND", "triton")
    kernels = compiled_kernels(test_lookup.fused, inputs, disable=True)
    assert kernels.keys() == {"hopper_mla_forward", "hopper_mla_backward"}
    for kernel in kernels.values():
        assert_sound(kernel)


@pytest.mark.parametrize(
    ("dtype", "queries", "head_dim", "head_dim_v"),
    [
        (torch.float32, N, 64, 64),
        (torch.float16, 64, 64, 64),
        (torch.float16, N, 60, 60),
    ],
    ids=str,
)
def test_other_calls_take_the_portable_kernels(dtype, queries, head_dim, head_dim_v):
    with choosing_for(CARDS["sm_90"]) as chosen:
        training_step(plain, Maker("cpu", dtype).qkv(queries, N, d=head_dim, dv=head_dim_v))
    assert set(chosen) - {"row_deltas", "preprocess"} == {
        "forward",
        "backward_queries",
        "backward_keys",
    }


@pytest.mark.parametrize(
    ("hides", "keys", "launches"),
    [
        (None, 512, 2),
        (None, 729, 1),
        (lambda i, j: j > i, 1024, 2),
        (lambda i, j: j > i, 1152, 1),
        (lambda i, j: (j > i) | (i - j >= 512), 2048, 2),
        (lambda i, j: (j > i) | (i - j >= 1024), 2048, 1),
    ],
)
def test_backward_is_one_pass_if_a_query_sees_many_keys(hides, keys, launches):
    def program(q, k, v):
        s = logits(q, k)
        return (s.masked_fill(hides(*grid(s)), -torch.inf) if hides else s).softmax(-1) @ v

    with choosing_for(CARDS["sm_90"]) as chosen:
        training_step(program, Maker("cpu", torch.bfloat16).qkv(keys, b=1, h=1, d=64))
    assert chosen.count("hopper_backward") == launches


@pytest.mark.parametrize(("head_dim_v", "is_at_risk"), [(28, True), (60, False)])
def test_no_wgmma_where_an_old_ptxas_would_lose_a_descriptor(head_dim_v, is_at_risk):
    """With no TMA, K and V pass through one buffer. A narrow V has another layout there."""
    with compiling_for(CARDS["sm_90"]) as started, torch.no_grad():
        operands = Maker("cpu", torch.bfloat16).qkv(N, d=60, dv=head_dim_v)
        torch.compile(plain, backend=fused)(*operands)
        [forward] = started
    if triton.__version__.startswith("3.6"):
        assert forward.num_warps == (2 if is_at_risk else 4)
    else:
        assert forward.num_warps == 4


def test_the_interpreter_leaves_gluon_whole():
    script = """
import torch
import triton
from compile_attn._ir.expr import index
from compile_attn._ir.serial import dumps
from compile_attn._ir.spec import BlockMaskSpec
import compile_attn._integration.operators

spec = BlockMaskSpec(index("i") < index("j"), index("j") <= index("i"))
torch.ops.compile_attn.tile_plan(dumps(spec), "triton", [], [], [1, 1, 8, 8], torch.device("cpu"))
import triton.language as tl
from triton.experimental.gluon import language as gl
assert gl.static_range is tl.static_range
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("error", [BuildError("ptxas crashed"), TypeError("a new argument")])
def test_a_kernel_that_fails_is_tried_once_and_leaves_no_step(monkeypatch, error):
    steps, hopper_card = ["earlier"], targets.Target("nvidia", 90)

    def fail(*_):
        steps.append("zero its sums")
        raise error

    fast = mock.Mock(side_effect=fail)
    monkeypatch.setattr(hopper, "_unbuildable", set())
    monkeypatch.setattr(hopper, "_offer", lambda *_: fast)
    step = hopper.Pass("forward", lambda *_: steps.append("portable"))
    call = SimpleNamespace(spec=None, q=torch.empty(1, 1, 1, 64))
    program = SimpleNamespace(steps=steps)
    launcher = SimpleNamespace(program=program, target=hopper_card, head_dims=(64, 64))
    with pytest.warns(UserWarning, match=str(error)) as caught:
        for _ in range(2):
            hopper.run(step, launcher, call)
    assert steps == ["earlier", "portable", "portable"]
    assert fast.call_count == len(caught) == 1


def test_no_call_is_planned_for_kernels_that_cannot_be_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, f"{hopper.__name__}.passes", None)
    assert not hopper.takes(SimpleNamespace(spec=SimpleNamespace(keeps_residual=False)))

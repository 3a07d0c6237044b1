"""Compile caches are hit where they may be, and never give a stale graph."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import clear_caches

import compile_attn
from compile_attn import lowerings
from compile_attn._integration.stock import patterns
from compile_attn._ir.expr import index
from compile_attn.lowerings import dispatch
from tests.harness import DEVICE, run
from tests.lowerings import test_block_mask
from tests.lowerings.offline import CARDS, compiling_for
from tests.programs.case import Maker, causal, logits


def masked(q, k, v):
    return causal(logits(q, k)).softmax(-1) @ v


def step(train=False):
    """Returns whether the cache was hit, and the back ends that ran."""
    torch.compiler.reset()
    clear_caches()
    counters.clear()
    dispatch.forget()
    with mock.patch.object(lowerings, "choose", wraps=lowerings.choose) as choose:
        got, wanted = (
            run(f, Maker(DEVICE, torch.float32).qkv(20), train)
            for f in (torch.compile(masked), masked)
        )
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)
    return not counters["inductor"]["fxgraph_cache_miss"], {
        x.args[0] for x in choose.call_args_list
    }


@pytest.mark.builds
def test_a_cache_that_two_processes_filled_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    script = (
        f"import compile_attn, {__name__} as t; compile_attn.enable('tiled'); t.step(train=True)"
    )
    root = Path(__file__).parents[2]
    writers = [subprocess.Popen([sys.executable, "-c", script], cwd=root) for _ in range(2)]
    assert [writer.wait() for writer in writers] == [0, 0]

    compile_attn.enable("tiled")
    assert step(train=True) == (True, {"tiled"})
    assert [step(), step()] == [(False, {"tiled"}), (True, {"tiled"})]
    with mock.patch.object(patterns, "_source_digest", lambda: "a new release"):
        assert step() == (False, {"tiled"})
    compile_attn.enable("auto")
    assert step() == (False, {"auto"})
    compile_attn.disable()
    assert step() == (False, set())

    compile_attn.enable("tiled")
    assert step() == (True, {"tiled"})
    cut_short(x for folder in ("aotautograd", "fxgraph") for x in (tmp_path / folder).rglob("*"))
    assert step() == (False, {"tiled"})


def cut_short(paths):
    files = [x for x in paths if x.is_file()]
    assert files
    for file in files:
        os.truncate(file, file.stat().st_size // 2)


@pytest.mark.parametrize("fault", ["unwritable", "cut short"])
def test_kernels_are_built_whatever_the_state_of_tritons_cache(fault, tmp_path, monkeypatch):
    from compile_attn.lowerings.triton.kernels.block_masks import classify_patches

    def build():
        classify_patches.device_caches.clear()
        with compiling_for(CARDS["sm_80"]) as started:
            test_block_mask.build("triton", index("j") < 7, [], 1, 1)
        return [kernel.name for kernel in started]

    monkeypatch.setenv("TRITON_CACHE_DIR", str(folder := tmp_path / "cache"))
    if fault == "unwritable":
        folder.touch()  # Permissions would not stop root.
    else:
        build()
        cut_short(folder.rglob("*"))
    assert build() == ["classify_patches"]

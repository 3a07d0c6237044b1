"""An AOTInductor package of a fused program gives eager's results, and needs no compile_attn."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch.export import Dim, export

import compile_attn
from compile_attn._integration.decomposition import decomposed
from compile_attn._ir.call import Call
from compile_attn._ir.serial import load_spec
from tests.harness import DEVICE, some
from tests.programs.case import INF, Maker, causal, logits
from tests.stacks.test_export import ATTENTION, Wrapped, assert_same, targets

pytestmark = pytest.mark.builds
on_a_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="it is about packages for a CPU")

ELSEWHERE = """
import resource, sys
sys.modules["compile_attn"] = None  # Importing it now fails.
import torch, torch._inductor.codecache
package, calls = torch._inductor.aoti_load_package("model.pt2"), torch.load("calls.pt")
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
results = [package(*x) for x in calls]
grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
torch.save((results, grown * 1024), "results.pt")
"""


@pytest.fixture(autouse=True)
def linkable_driver(tmp_path, monkeypatch):
    """AOTInductor needs CUDA's headers and a `libcuda.so`, which not every toolkit shows it."""
    if DEVICE != "cpu" and torch.version.cuda:
        from triton.backends.nvidia.driver import libcuda_dirs

        found = (Path(x, "libcuda.so.1") for x in libcuda_dirs())
        (tmp_path / "libcuda.so").symlink_to(next(filter(Path.exists, found)))
        monkeypatch.setenv("LIBRARY_PATH", str(tmp_path), prepend=":")
        monkeypatch.setenv("CPLUS_INCLUDE_PATH", "/usr/local/cuda/include", prepend=":")


@pytest.fixture(autouse=True)
def own_metadata():
    """AOTInductor writes into this setting, and so into the cache keys of all later tests."""
    with torch._inductor.config.patch({"aot_inductor.metadata": {}}):
        yield


def package(program, given, shapes, folder, sites, grad=False):
    with torch.set_grad_enabled(grad):
        exported = export(Wrapped(program), given, dynamic_shapes=shapes and [shapes])
        fused = compile_attn.fuse_exported(exported, backend="triton", strict=True)
    assert targets(fused).count(ATTENTION) == sites
    with torch.no_grad():
        path = str(folder / "model.pt2")
        return torch._inductor.aoti_compile_and_package(fused, package_path=path)


def run_elsewhere(calls, folder):
    """The results, and the bytes by which the process grew."""
    torch.save(calls, folder / "calls.pt")
    subprocess.run([sys.executable, "-c", ELSEWHERE], cwd=folder, check=True)
    return torch.load(folder / "results.pt")


def count_in_source(path, text):
    with zipfile.ZipFile(path) as archive:
        sources = (archive.read(x) for x in archive.namelist() if x.endswith("wrapper.cpp"))
        return sum(x.count(text.encode()) for x in sources)


def three_sites(q, k, v, keep):
    """With no block mask, with one that reads a tensor, and decoding under a causal one."""
    capped = logits(q, k).tanh().softmax(-1) @ v
    masked = logits(capped, k).masked_fill(~keep, -INF).softmax(-1) @ v
    scores = logits(q[:, :, -1:], k).masked_fill(
        torch.arange(k.shape[2], device=q.device) % 7 == 1, -INF
    )
    return masked, scores.softmax(-1) @ v


def inputs(n, dtype=torch.float32, batch=2):
    m = Maker(DEVICE, dtype)
    return *m.qkv(n, b=batch, h=2, grad=False), m.keep(batch, 1, n, n)


def dynamic_shapes():
    b, n = Dim.DYNAMIC, Dim.DYNAMIC
    return *[{0: b, 2: n}] * 3, {0: b, 2: n, 3: n}


@pytest.mark.parametrize("sizes", some(["dynamic", "static"]))
def test_a_package_runs_without_the_library(sizes, tmp_path):
    dtype, shapes = torch.float32 if DEVICE == "cpu" else torch.float16, None
    calls = [inputs(160, dtype)]
    if sizes == "dynamic":
        calls += [inputs(37, dtype, batch=3), inputs(1100, dtype)]
        shapes = dynamic_shapes()
    path = package(three_sites, calls[0], shapes, tmp_path, sites=3)
    assert count_in_source(path, "compile_attn::attention_") == (0 if DEVICE == "cpu" else 3)
    tolerance = 1e-4 if DEVICE == "cpu" else 5e-3
    for (*qkv, keep), got in zip(calls, run_elsewhere(calls, tmp_path)[0], strict=True):
        wanted = three_sites(*(x.float() for x in qkv), keep)
        torch.testing.assert_close([x.float() for x in got], wanted, atol=tolerance, rtol=tolerance)


def padded(q, k, v, keep):
    return causal(logits(q, k).masked_fill(~keep[:, None, None], -1e9)).softmax(-1) @ v


def padded_inputs(n, dtype=torch.float32):
    m = Maker(DEVICE, dtype)
    qkv = (x.transpose(1, 2) for x in m.qkv(n, h=2, d=16, order="blhd", grad=False))
    return *qkv, m.first([n, n - 9], n)


@pytest.mark.skipif(DEVICE == "cpu", reason="a CPU has no kernels to refuse it")
def test_a_site_that_the_kernels_refuse_is_packaged_as_plain_pytorch(tmp_path):
    given = padded_inputs(40, torch.float64)
    with pytest.warns(UserWarning, match="float64"):
        package(padded, given, None, tmp_path, sites=1)
    assert_same(run_elsewhere([given], tmp_path)[0][0], padded(*given))


@on_a_cpu
def test_a_causal_and_padded_site_stores_no_scores_unless_it_must(tmp_path):
    n = Dim.DYNAMIC
    path = package(padded, padded_inputs(40), (*[{2: n}] * 3, {1: n}), tmp_path, sites=1)
    assert run_elsewhere([padded_inputs(8192)], tmp_path)[1] < 8192**2
    packaged, (q, k, v, keep) = torch._inductor.aoti_load_package(path), padded_inputs(50)
    with_nan = k.clone().masked_fill_(~keep[:, None, :, None], torch.nan)
    for given in ((q, k, v, keep), (q, with_nan, v, keep), (q, k, v, keep.flip(1))):
        assert_same(packaged(*given), padded(*given))
    with pytest.raises(RuntimeError):  # PyTorch's kernel would end the process.
        packaged(*padded_inputs(0))


LOWEST = torch.finfo(torch.float32).min
SCORES = {
    "fill": lambda s, keep: s.masked_fill(~keep, -INF),
    "lowest fill": lambda s, keep: s.masked_fill(~keep, LOWEST),
    "fill over a causal mask": lambda s, keep: causal(s).masked_fill(~keep, LOWEST),
    "mild fill, then a scale": lambda s, keep: s.masked_fill(~keep, -1e4) / 5000,
    "mild fill of low scores": lambda s, keep: (s * 3e4).masked_fill(~keep, -1e3),
    "added mask": lambda s, keep: s + torch.where(keep, 0, -1e9),
    "subtracted bias": lambda s, keep: causal(s - keep * 2.0) * 0.5,
}


@on_a_cpu
@pytest.mark.parametrize("name", SCORES)
def test_the_decomposition_keeps_the_meaning_of_masks(name):
    def program(q, k, v, keep):
        return SCORES[name](logits(q, k), keep).softmax(-1) @ v

    def in_place_of_the_operator(spec, backend, tensors, sizes):
        return decomposed(Call.unpack(load_spec(spec), tensors, sizes)).listed()

    m = Maker(DEVICE, torch.float32)
    q, k, v = m.qkv(20, grad=False)
    keep, with_empty_row = m.keep(20, 20), m.keep(20, 20, empty=(3,))
    with torch.no_grad():
        exported = export(Wrapped(program), (q, k, v, keep))
        fused = compile_attn.fuse_exported(exported, backend="tiled", strict=True).module()
        [site] = fused.graph.find_nodes(op="call_function", target=ATTENTION)
        site.target = in_place_of_the_operator
        with_nan = k.index_fill(2, m.ints([7]), torch.nan)
        for given in ((q, k, v, keep), (q, k, v, with_empty_row), (q, with_nan, v, keep)):
            got = torch.fx.Interpreter(fused).run(*given)
            torch.testing.assert_close(got, program(*given), atol=1e-4, rtol=1e-4, equal_nan=True)


@on_a_cpu
def test_a_package_launches_its_kernels_at_any_size(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    from tests.stacks.fake_driver import fake_driver

    def program(q, k, v, keep):
        return three_sites(q, k[..., 1:], v, keep)

    def given(n, batch):
        q, k, v, keep = inputs(n, batch=batch)
        return q, torch.nn.functional.pad(k, (1, 0)), v, keep

    with fake_driver(tmp_path, monkeypatch) as (building, launched):
        with building():
            path = package(program, given(160, 2), dynamic_shapes(), tmp_path, sites=3, grad=True)
        assert count_in_source(path, "compile_attn::attention_") == 3
        packaged = torch._inductor.aoti_load_package(path)
        for size in ((5, 3), (260, 1)):
            assert_same(packaged(*given(*size)), program(*given(*size)))
    assert {"forward", "classify_tiles", "list_runs", "packed_gqa_forward"} <= set(launched)

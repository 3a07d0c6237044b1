"""The excerpts in docs/architecture.md are what its example really compiles to."""

import logging
import re
from pathlib import Path

import torch
from torch._inductor.utils import run_and_get_code

import compile_attn
from compile_attn.lowerings.triton.hopper.formulas import staged_formulas
from tests.lowerings.offline import CARDS, choosing_for

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "compile_attn"
PAGE = (ROOT / "docs/architecture.md").read_text()


def excerpt(name):
    """The block of code that follows the comment `<!-- name -->`."""
    return re.search(rf"<!-- {name} -->\n```\w*\n(.*?)```", PAGE, re.DOTALL)[1]


def assert_shows(name, text):
    """Each line of the excerpt is in `text`, in order. `...` stands for anything."""
    lines = (" ".join(line.split()) for line in excerpt(name).splitlines())
    rest = " ".join(text.split())
    for piece in (x.strip() for line in lines for x in line.split("...")):
        assert piece in rest, f"the excerpt {name!r} has {piece!r}, which is not in:\n{text}"
        rest = rest.partition(piece)[2] if piece else rest


def example():
    scope = {"torch": torch}
    exec(excerpt("program"), scope)
    qkv = [torch.randn(1, 2, 640, 64, dtype=torch.bfloat16, requires_grad=True) for _ in "qkv"]
    return scope["attention"], qkv


def test_the_report_and_the_block_mask():
    attention, qkv = example()
    report = compile_attn.explain(attention)(*qkv)
    assert_shows("report", str(report))
    assert_shows("block mask", "\n".join(" ".join(row) for row in report.sites[0].mask.tiles))


def test_the_kernels_and_the_generated_code(caplog):
    attention, qkv = example()
    compile_attn.enable(backend="triton")
    staged_formulas.cache_clear()  # They are logged only when they are first printed.
    with choosing_for(CARDS["sm_90"]), caplog.at_level(logging.DEBUG, "compile_attn.kernels"):
        out, [code, *_] = run_and_get_code(torch.compile(attention), *qkv)
        out.backward(torch.ones_like(out))
    assert_shows("kernels", " ".join(re.findall(r"built the kernel (\w+)", caplog.text)))
    assert_shows("score", caplog.text)
    assert_shows("gradients", caplog.text)
    assert_shows("inductor", code)


def test_the_paths_exist():
    text = PAGE + (ROOT / "CONTRIBUTING.md").read_text()
    paths = re.findall(r"`((?:compile_attn|_ir|patterns|lowerings|tests)/[\w/.]*)`", text)
    assert [x for x in paths if not any((top / x).exists() for top in (ROOT, PACKAGE))] == []

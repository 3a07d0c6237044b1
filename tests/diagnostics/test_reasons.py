"""Runs the examples of docs/reasons.md."""

import re
import runpy
from pathlib import Path
from unittest import mock

import pytest

import compile_attn
from compile_attn.patterns.refusal import Reason

PAGE = (Path(__file__).parents[2] / "docs" / "reasons.md").read_text()
SETUP, *SECTIONS = PAGE.split("\n## ")
EXAMPLES = {section.split()[0]: section for section in SECTIONS}
APART = ("internal-error", "faster-as-written")


def load(code, folder):
    blocks = re.findall(r"```python\n(.*?)```", SETUP + EXAMPLES[code], re.DOTALL)
    (script := folder / "example.py").write_text("\n".join(blocks))
    scope = runpy.run_path(str(script))
    return scope, [scope[name] for name in "qkv"]


def test_the_page_lists_every_code():
    assert sorted(EXAMPLES) == sorted(reason.code for reason in Reason)


@pytest.mark.parametrize("code", [code for code in EXAMPLES if code not in APART])
def test_example_and_fix(code, tmp_path):
    scope, inputs = load(code, tmp_path)
    [site] = compile_attn.explain(scope["before"])(*inputs).sites
    assert (site.fused, site.reason.code) == (False, code)
    assert {site.location.file, site.reason.location.file} == {str(tmp_path / "example.py")}
    assert site.reason.source and site.reason.remedy
    assert [site.fused for site in compile_attn.explain(scope["after"])(*inputs).sites] == [True]


@pytest.mark.competes
def test_faster_as_written(tmp_path):
    scope, inputs = load("faster-as-written", tmp_path)
    [site] = compile_attn.explain(scope["before"])(*inputs).sites
    assert (site.fused, site.missed, site.reason.code) == (False, False, "faster-as-written")


def test_internal_error(tmp_path):
    scope, inputs = load("internal-error", tmp_path)
    with (
        mock.patch("compile_attn.patterns.emit", side_effect=KeyError("bug")),
        pytest.warns(RuntimeWarning, match="internal error"),
    ):
        [site] = compile_attn.explain(scope["after"])(*inputs).sites
    assert site.missed and "KeyError('bug')" in site.reason.message

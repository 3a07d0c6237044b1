"""Every example runs. `stacks/test_package.py` runs the plain one, from a wheel."""

import logging
import os
import re
import runpy
import subprocess
import sys
import textwrap
from collections import Counter
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
import torch

from tests import quickly
from tests.harness import observe, slow

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"


def run_example(name, *args):
    """In this process, where `observe` spares it the building of Inductor's C++."""
    with mock.patch.object(sys, "argv", [name, *args]):
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


@pytest.mark.parametrize("name", sorted(x.name for x in (EXAMPLES / "variants").glob("*.py")))
def test_a_variant_is_fused_and_prints_what_its_docstring_shows(name, capsys):
    """The example compares its result with eager's."""
    with quickly.observe() as observed:
        shown = run_example(f"variants/{name}")["__doc__"].rpartition("\n\n")[2]
    assert observed.sites == 1
    assert capsys.readouterr().out == textwrap.dedent(shown)


@pytest.mark.competes
def test_the_readme_shows_what_explain_prints(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.chdir(ROOT)
    run_example("explain.py")
    printed, shown = capsys.readouterr().out, (ROOT / "README.md").read_text()
    # Dynamo words the reason for a break, and does so anew in each release.
    assert printed.splitlines()[0] in shown
    assert printed[printed.index("Not fused") :].split("  gain")[0] in shown


@pytest.fixture
def distilgpt2():
    try:
        huggingface_hub.hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")


@pytest.mark.builds
def test_the_pretrained_model(distilgpt2, monkeypatch, capsys, caplog):
    monkeypatch.setattr(logging.getLogger("compile_attn"), "handlers", [])
    # These put back what the example sets for its process.
    with observe(), torch.enable_grad(), caplog.at_level(logging.INFO, "compile_attn"):
        run_example("pretrained_model.py", "--length=32")
    assert "sites fused: 6" in capsys.readouterr().out


@slow
def test_the_pretrained_model_falls_back_to_random_weights_offline(tmp_path):
    command = [sys.executable, EXAMPLES / "pretrained_model.py", "--length=1024"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    done = subprocess.run(command, env=offline, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "its weights are random" in done.stdout
    assert "sites fused: 6" in done.stdout
    assert float(re.search(r"difference from eager: (\S+),", done.stdout)[1]) < 1e-5


def test_generation(capsys, caplog):
    with observe() as observed, caplog.at_level(logging.INFO, "compile_attn"):
        run_example("generation.py", "--layers=1")
    assert observed.sites == 2  # For the prompt, and for each step.
    assert "the tokens that eager generates" in capsys.readouterr().out


def test_paged_cache(capsys):
    with observe() as observed:
        run_example("paged_cache.py")
    assert observed.sites == 1
    assert "indexed keys" in capsys.readouterr().out


def test_quantised_cache(capsys):
    with observe():
        run_example("quantised_cache.py")
    assert "float8_e4m3fn cache" in capsys.readouterr().out


def test_deepseek_v4():
    pytest.importorskip("transformers", minversion="5")
    with quickly.observe() as observed:
        run_example("deepseek_v4.py", "--layers=1", "--steps=2")
    assert [spec.lookup.is_by_query for spec in observed.specs] == [True]


@pytest.mark.builds
def test_trainer(distilgpt2):
    """The example compares each loss with eager's."""
    with observe() as observed:
        run_example("trainer.py", "--length=16")
    passes = Counter(name for _, name in observed.ran.elements())
    assert passes == {"forward": 2 * 6 * 20, "backward": 6 * 20}

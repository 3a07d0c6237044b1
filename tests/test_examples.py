"""Every example runs. `stacks/test_package.py` runs the plain one, from a wheel."""

import logging
import os
import re
import runpy
import subprocess
import sys
from collections import Counter
from pathlib import Path

import huggingface_hub
import pytest
import torch

from tests import quickly
from tests.harness import observe, slow

EXAMPLES = Path(__file__).parent.parent / "examples"


def run_example(name, *args, **environment):
    command = [sys.executable, EXAMPLES / name, *args]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_the_readme_shows_what_explain_prints():
    done = run_example("explain.py", COLUMNS="80")
    assert done.returncode == 0, done.stderr
    shown = (EXAMPLES.parent / "README.md").read_text()
    # Dynamo words the reason for a break, and does so anew in each release.
    assert done.stdout.splitlines()[0] in shown
    assert done.stdout[done.stdout.index("Not fused") :].split("  backend")[0] in shown


@pytest.fixture
def distilgpt2():
    try:
        huggingface_hub.hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")


def test_the_pretrained_model(distilgpt2, monkeypatch, capsys, caplog):
    monkeypatch.setattr(sys, "argv", ["pretrained_model.py", "--length=32"])
    monkeypatch.setattr(logging.getLogger("compile_attn"), "handlers", [])
    # These put back what the example sets for its process.
    with observe(), torch.enable_grad(), caplog.at_level(logging.INFO, "compile_attn"):
        runpy.run_path(str(EXAMPLES / "pretrained_model.py"), run_name="__main__")
    assert "sites fused: 6" in capsys.readouterr().out


@slow
def test_the_pretrained_model_falls_back_to_random_weights_offline(tmp_path):
    done = run_example(
        "pretrained_model.py", "--length=160", HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path)
    )
    assert done.returncode == 0, done.stderr
    assert "its weights are random" in done.stdout
    assert "sites fused: 6" in done.stdout
    assert float(re.search(r"difference from eager: (\S+),", done.stdout)[1]) < 1e-5


def test_generation(monkeypatch, capsys, caplog):
    """In this process, which spares it the building of Inductor's C++."""
    monkeypatch.setattr(sys, "argv", ["generation.py", "--layers=1"])
    with observe() as observed, caplog.at_level(logging.INFO, "compile_attn"):
        runpy.run_path(str(EXAMPLES / "generation.py"), run_name="__main__")
    assert observed.sites == 2  # For the prompt, and for each step.
    assert "the tokens that eager generates" in capsys.readouterr().out


def test_paged_cache(capsys):
    with observe() as observed:
        runpy.run_path(str(EXAMPLES / "paged_cache.py"), run_name="__main__")
    assert observed.sites == 1
    assert "indexed keys" in capsys.readouterr().out


def test_deepseek_v4(monkeypatch):
    pytest.importorskip("transformers", minversion="5")
    monkeypatch.setattr(sys, "argv", ["deepseek_v4.py", "--layers=1", "--steps=2"])
    with quickly.observe() as observed:
        runpy.run_path(str(EXAMPLES / "deepseek_v4.py"), run_name="__main__")
    assert [spec.lookup.is_by_query for spec in observed.specs] == [True]


def test_trainer(distilgpt2, monkeypatch):
    """The example compares each loss with eager's."""
    monkeypatch.setattr(sys, "argv", ["trainer.py", "--length=16"])
    with observe() as observed:
        runpy.run_path(str(EXAMPLES / "trainer.py"), run_name="__main__")
    passes = Counter(name for _, name in observed.ran.elements())
    assert passes == {"forward": 2 * 6 * 20, "backward": 6 * 20}

import os
import re
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"


def run_example(name, *args, **environment):
    command = [sys.executable, EXAMPLES / name, *args]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_plain_attention():
    done = run_example("plain_attention.py")
    assert done.returncode == 0, done.stderr
    assert "fused attention at" in done.stderr


def test_the_readme_shows_what_explain_prints():
    done = run_example("explain.py", COLUMNS="80")
    assert done.returncode == 0, done.stderr
    shown = (EXAMPLES.parent / "README.md").read_text()
    # Dynamo words the reason for a break, and does so anew in each release.
    assert done.stdout.splitlines()[0] in shown
    assert done.stdout[done.stdout.index("Not fused") :].split("  backend")[0] in shown


def test_the_pretrained_model_falls_back_to_random_weights_offline(tmp_path):
    done = run_example(
        "pretrained_model.py", "--length=160", HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path)
    )
    assert done.returncode == 0, done.stderr
    assert "its weights are random" in done.stdout
    assert "sites fused: 6" in done.stdout
    assert float(re.search(r"difference from eager: (\S+),", done.stdout)[1]) < 1e-5

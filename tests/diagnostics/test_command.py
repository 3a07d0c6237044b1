"""The command `compile-attn`."""

import json
import subprocess
import sys
from unittest import mock

import pytest
import torch
import transformers

from compile_attn import Report
from compile_attn._cli import main
from compile_attn.lowerings import cpu_library
from tests import zoo
from tests.harness import observe, slow

TINY = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
SCRIPT = """
import sys, torch

class Model(torch.nn.Module):
    def forward(self, x):
        return (x @ x.mT).softmax(int(sys.argv[2])) @ x

    def generate(self, x):
        return self(x)

model = torch.compile(Model())
print(getattr(model, sys.argv[1].lstrip("-"))(torch.randn(2, 9, 8)).shape)
"""


@pytest.fixture
def command(capsys):
    def run(*words):
        status = main([str(word) for word in words])
        return status, *capsys.readouterr()

    return run


def small(kind, **settings):
    return json.dumps({"model_type": kind, **TINY, **settings})


def folder_of(path, kind, **settings):
    transformers.AutoConfig.for_model(kind, **settings).save_pretrained(path)
    return path


@zoo.needs_release_5
@pytest.mark.skipif(torch.__version__ < "2.11", reason="Dynamo breaks the graph at the experts")
def test_a_huge_model_needs_only_its_config(command, tmp_path):
    """Each of its layers has 51 billion weights."""
    sizes = dict(hidden_size=8192, intermediate_size=8192, num_local_experts=256, head_dim=128)
    folder = folder_of(tmp_path, "mixtral", sliding_window=4096, **sizes)
    page = tmp_path / "report.html"
    status, out, _ = command(
        "explain", folder, "--layers=2", "--json", "--html", page, "--device=cpu"
    )
    sites = [site for site in Report.from_json(out).sites if site.fused]
    assert (status, [site.module for site in sites]) == (0, [f"layers.{n}.self_attn" for n in "01"])
    assert sites[0].features == "causal, window 4096, key padding, 4 query heads for each key"
    assert "<svg" in page.read_text()


@pytest.mark.parametrize(
    ("kind", "settings", "sites"),
    [
        ("t5", dict(d_model=32, d_ff=32, num_layers=1, num_heads=2), 3),
        ("gpt2", dict(vocab_size=3, **TINY), 1),
        ("llama", dict(max_position_embeddings=16, **TINY), 1),  # Rotary positions have no end.
        ("vit", dict(image_size=32, **TINY), 1),
        ("clip", dict(text_config=TINY, vision_config=TINY | {"image_size": 64}), 1),  # And SDPA.
    ],
)
def test_inputs_are_made_up_for_each_kind_of_model(command, tmp_path, kind, settings, sites):
    status, out, _ = command("explain", folder_of(tmp_path, kind, **settings), "--length=20")
    assert (status, out.split()[0]) == (0, str(sites)), out  # Status 0 says that none is missed.


@pytest.mark.parametrize(
    ("arguments", "status", "fused", "warnings"),
    [
        (["forward", -1], 0, [True], 0),
        (["--forward", -2], 1, [False], 0),
        (["generate", -1], 1, [], 1),
    ],
)
def test_a_script_with_its_arguments(command, tmp_path, arguments, status, fused, warnings):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    got, out, err = command("explain", "--json", script, *arguments)
    report = Report.from_json(out)
    assert (got, [x.fused for x in report.sites], len(report.warnings)) == (status, fused, warnings)
    assert "torch.Size([2, 9, 8])" in err


@pytest.mark.competes
def test_verify_passes_and_notices_a_wrong_gradient(command, tmp_path):
    folder = folder_of(tmp_path, "llama", vocab_size=50, **TINY)
    words = ("verify", folder, "--length=20", "--json", "--device=cpu")
    with observe():
        status, out, progress = command(*words)
    result = json.loads(out)
    assert (status, result["agrees"], result["sites_fused"]) == (0, True, 1)
    assert "Compiling" in progress

    def wrong_backward(call, cotangents, gradients, right=cpu_library.backward):
        right(call, cotangents, gradients)
        gradients.v.mul_(1.01)

    with mock.patch.object(cpu_library, "backward", wrong_backward), observe():
        status, out, _ = command(*words)
    wrong = [x["name"] for x in json.loads(out)["tensors"] if x["ours"] > x["allowed"]]
    assert status == 1 and "gradient of layers.0.self_attn.v_proj.weight" in wrong


@slow
def test_bench_shows_the_memory_that_is_saved(command, tmp_path):
    transformers.AutoModel.from_config(
        transformers.LlamaConfig(vocab_size=50, **TINY)
    ).save_pretrained(tmp_path)
    with observe():
        status, out, _ = command("bench", tmp_path, "--attn=eager", "--length=1024", "--json")
    result = json.loads(out)
    assert (result["version"], result["weights"]) == (1, "pretrained")
    assert status == (min(result["speedup"].values()) < 0.95)
    stock, ours = (result[x]["training"]["peak_bytes"] for x in ("stock", "compile_attn"))
    assert 0 < ours < stock / 2


@pytest.mark.parametrize(
    ("config", "words", "cause"),
    [
        (None, [], "has no config.json"),
        ("{ not json", [], "cannot read the config"),
        ('{"model_type": "no_such_kind"}', [], "no_such_kind"),
        ('{"model_type": "bert", "num_attention_heads": 7}', [], "heads"),
        ('{"model_type": "bert"}', ["--layers=1", "--length=600", "--device=cpu"], "512 positions"),
        (small("gpt2", n_positions=32), ["--length=99", "--device=cpu"], "try --length 30"),
        (small("roberta"), ["--length=511", "--device=cpu"], "with --length 511"),
        (small("gpt2"), [f"--batch={2**45}"], "lower --batch"),
        (small("gpt2"), ["--device=meta"], "error: cannot use the device 'meta'"),
        ('{"model_type": "bert"}', ["--device=abacus"], "error: cannot use the device"),
        ('{"model_type": "bert"}', ["--html=nowhere/x.html"], "no folder nowhere"),
    ],
)
def test_an_error_is_one_line(command, tmp_path, config, words, cause):
    if config:
        (tmp_path / "config.json").write_text(config)
    status, out, err = command("explain", tmp_path, *words)
    [line] = [line for line in err.splitlines() if not line.endswith("...")]
    assert (status, out) == (2, "") and line.startswith("compile-attn: error: ") and cause in line


def test_a_model_that_needs_float32_gets_it_or_asks_for_it(command, tmp_path, monkeypatch):
    mlp = transformers.models.gpt2.modeling_gpt2.GPT2MLP
    monkeypatch.setattr(mlp, "forward", lambda self, x: x @ torch.eye(32, device=x.device))
    words = ("explain", folder_of(tmp_path, "gpt2", **TINY), "--length=20", "--device=cpu")
    status, out, _ = command(*words)
    assert status == 0 and "float32" in out
    status, _, err = command(*words, "--dtype=bfloat16")
    assert status == 2 and "try --dtype float32" in err


def test_a_script_that_fails(command, tmp_path):
    (script := tmp_path / "train.py").write_text("x = 1\nx / 0\n")
    assert command("explain", script) == (
        2,
        "",
        f"compile-attn: error: {script}:2 failed: ZeroDivisionError: division by zero\n",
    )


def test_without_transformers(command, tmp_path):
    with mock.patch.dict(sys.modules, transformers=None):
        status, _, err = command("verify", tmp_path)
    assert status == 2 and "pip install" in err


@pytest.mark.builds
def test_it_runs_as_a_module():
    words = [sys.executable, "-m", "compile_attn", "bench", "./no_such_folder"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (
        2,
        "compile-attn: error: there is no folder ./no_such_folder\n",
    )

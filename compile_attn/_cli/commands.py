"""What `explain`, `verify` and `bench` do."""

from __future__ import annotations

import argparse
import copy
import json
import math
import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import compile_attn
from compile_attn._cli import measure, models
from compile_attn._cli.hollow import Hollow
from compile_attn._cli.output import CommandError, Result, first_line, progress
from compile_attn._diagnostics.observer import GENERATE_WARNING, Observer
from compile_attn._diagnostics.report import Report, check_destination
from compile_attn._diagnostics.summary import headline

VERSION = 1  # Of the JSON of `verify` and `bench`.


def is_script(name: str) -> bool:
    return name.endswith(".py")


def explain(args: argparse.Namespace) -> Result:
    if args.html and check_destination(args.html).suffix.lower() == ".json":
        raise CommandError(f"--html takes the name of an .html file, not {args.html}")
    report = _explain_script(args) if is_script(args.model) else _explain_config(args)
    if args.html:
        report.save(args.html)
    fused = any(site.fused for site in report.sites)
    passed = fused and not any(site.missed for site in report.sites)
    return Result(str(report), json.loads(report.to_json()), passed)


def verify(args: argparse.Namespace) -> Result:
    dtype = getattr(torch, args.dtype or "float32")
    eager, facts = _load(args, dtype)
    with progress("Running eagerly"), _without_tf32():
        exact = want = eager.train()
        if dtype != torch.float32:
            wide = copy.deepcopy(eager.model).float()
            inputs = {name: _widened(x) for name, x in eager.inputs.items()}
            exact = measure.Step(wide, wide, inputs).train()
    with progress("Compiling with compile_attn"), _without_tf32(), _enabled():
        got = replace(eager, call=torch.compile(eager.model)).train()
    found = measure.differences(got, want, exact, dtype)
    passed = all(x.agrees for x in found)
    found.sort(key=lambda x: (x.agrees, -x.ours / x.allowed))
    lines = [f"{'error':>8} {'allowed':>8}  the furthest off, relative to eager in float32"]
    lines += [f"{x.ours:8.1e} {x.allowed:8.1e}  {x.name[-60:]}" for x in found[:5]]
    wrong = sum(not x.agrees for x in found)
    lines.append(
        f"{wrong or 'All'} of {len(found)} outputs and gradients {'differ' if wrong else 'agree'}."
    )
    rows = [{**asdict(x), "ours": x.ours if math.isfinite(x.ours) else None} for x in found]
    return _result(facts, lines, {"agrees": passed, "tensors": rows}, passed)


def bench(args: argparse.Namespace) -> Result:
    device = models.device_of(args)
    default = "float32" if device.type == "cpu" else "bfloat16"
    eager, facts = _load(args, getattr(torch, args.dtype or default))

    def figures(label: str) -> dict[str, dict[str, float]]:
        step, found = replace(eager, call=torch.compile(eager.model)), {}
        for name, call in (("forward", step.forward), ("training", step.train)):
            with progress(f"Compiling and timing: {label}, {name}"):
                call()
                call()
                found[name] = {
                    "milliseconds": measure.milliseconds(call, device),
                    "peak_bytes": measure.peak_bytes(call, device),
                }
        return found

    stock = figures("stock")
    with _enabled():
        ours = figures("compile_attn")
    speedups = {x: stock[x]["milliseconds"] / ours[x]["milliseconds"] for x in stock}
    lines = [f"{'':9}{'stock torch.compile':>26}{'compile_attn':>26}{'speed':>8}"]
    for name, speedup in speedups.items():
        cells = (
            f"{x['milliseconds']:12.2f} ms {x['peak_bytes'] / 2**20:6.0f} MiB"
            for x in (stock[name], ours[name])
        )
        lines.append(f"{name:9}{''.join(cells)}{speedup:7.2f}x")
    document = {"stock": stock, "compile_attn": ours, "speedup": speedups}
    return _result(facts, lines, document, min(speedups.values()) >= 0.95)


def _explain_script(args: argparse.Namespace) -> Report:
    if not Path(args.model).is_file():
        raise CommandError(f"there is no script {args.model}")
    observer, folder = Observer(), str(Path(args.model).resolve().parent)
    with (
        mock.patch.object(sys, "argv", [args.model, *args.script_arguments]),
        mock.patch.object(sys, "path", [folder, *sys.path]),
        observer.watching(),
    ):
        try:
            runpy.run_path(args.model, run_name="__main__")
        except SystemExit as stop:
            if stop.code:
                raise CommandError(f"{args.model} exited with {stop.code!r}") from stop
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            line = "".join([f":{x.lineno}" for x in frames if x.filename == args.model][-1:])
            raise CommandError(f"{args.model}{line} failed: {first_line(error)}") from error
    return observer.report()


def _explain_config(args: argparse.Namespace) -> Report:
    config = models.read_config(args)
    try:
        report = _explain_hollow(config, args, args.dtype or "bfloat16")
    except CommandError:  # Some models run only in float32, and experts compile only in bfloat16.
        if args.dtype:
            raise
        report = _explain_hollow(config, args, "float32")
    transformers = models.import_transformers()
    kinds = (getattr(transformers, name, None) for name in config.architectures or ())
    if any(hasattr(kind, "generate") for kind in kinds):
        return replace(report, warnings=(*report.warnings, GENERATE_WARNING))
    return report


def _explain_hollow(config: Any, args: argparse.Namespace, dtype: str) -> Report:
    hollow = Hollow()
    with progress(f"Building {args.model} from its config, in {dtype}"), hollow:
        model = models.from_config(config, args, getattr(torch, dtype))
    hollow.is_building = False
    with progress("Tracing it"), hollow:
        return compile_attn.explain(model)(**models.inputs_for(model, args))


def _load(args: argparse.Namespace, dtype: torch.dtype) -> tuple[measure.Step, dict[str, Any]]:
    if is_script(args.model):
        raise CommandError("only explain takes a script; give a HuggingFace name or folder")
    config = models.read_config(args)
    with progress(f"Loading {args.model}"):
        model, is_pretrained = models.with_weights(config, args, dtype)
        inputs = models.inputs_for(model, args)
    with progress("Tracing it"):
        report = compile_attn.explain(model)(**inputs)
    facts = {
        "model": args.model,
        "weights": "pretrained" if is_pretrained else "random",
        "device": str(models.device_of(args)),
        "dtype": str(dtype).removeprefix("torch."),
        "inputs": {name: list(x.shape) for name, x in inputs.items() if torch.is_tensor(x)},
        "sites_fused": sum(site.fused for site in report.sites),
        "sites_missed": sum(site.missed for site in report.sites),
        "summary": headline(report),
    }
    return measure.Step(model, model, inputs), facts


def _result(facts: dict[str, Any], lines: list[str], found: dict[str, Any], passed: bool) -> Result:
    name, shape = next(iter(facts["inputs"].items()))
    setting = "{model}: {weights} weights, {dtype} on {device}".format(**facts)
    heading = [f"{setting}, {name} {'x'.join(map(str, shape))}", facts["summary"], ""]
    return Result("\n".join([*heading, *lines]), {"version": VERSION, **facts, **found}, passed)


def _widened(x: Any) -> Any:
    return x.float() if torch.is_tensor(x) and x.is_floating_point() else x


@contextmanager
def _enabled() -> Iterator[None]:
    compile_attn.enable()
    try:
        yield
    finally:
        compile_attn.disable()


def _without_tf32() -> Any:
    """Convolutions use it by default, and would hide a difference."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)

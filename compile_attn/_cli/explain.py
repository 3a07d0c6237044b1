"""`compile-attn explain`: the report of a script, or of a model from its config alone."""

from __future__ import annotations

import argparse
import json
import runpy
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import compile_attn
from compile_attn._cli import models
from compile_attn._cli.hollow import Hollow
from compile_attn._cli.output import CommandError, Result, first_line, progress
from compile_attn._diagnostics.observer import GENERATE_WARNING, Observer
from compile_attn._diagnostics.report import Report, check_destination
from compile_attn._torch.patching import replaced


def run(args: argparse.Namespace) -> Result:
    if args.html and check_destination(args.html).suffix.lower() == ".json":
        raise CommandError(f"--html takes the name of an .html file, not {args.html}")
    report = _of_script(args) if models.is_script(args.model) else _of_config(args)
    if args.html:
        report.save(args.html)
    is_found = any(site.backend for site in report.sites)
    passed = is_found and not any(site.missed for site in report.sites)
    return Result(str(report), json.loads(report.to_json()), passed)


def _of_script(args: argparse.Namespace) -> Report:
    if not Path(args.model).is_file():
        raise CommandError(f"there is no script {args.model}")
    observer, folder = Observer(), str(Path(args.model).resolve().parent)
    with (
        replaced(sys, "argv", [args.model, *args.script_arguments]),
        replaced(sys, "path", [folder, *sys.path]),
        observer.watching(),
    ):
        try:
            runpy.run_path(args.model, run_name="__main__")
        except SystemExit as stop:
            if stop.code:
                raise CommandError(f"{args.model} exited with {stop.code!r}") from stop
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            line = next((f":{x.lineno}" for x in frames[::-1] if x.filename == args.model), "")
            raise CommandError(f"{args.model}{line} failed: {first_line(error)}") from error
    return observer.report()


def _of_config(args: argparse.Namespace) -> Report:
    config = models.read_config(args)
    try:
        report = _of_hollow_model(config, args, args.dtype or "bfloat16")
    except CommandError as error:  # Some models need float32, and experts need bfloat16.
        if args.dtype or "device-side assert" in str(error):  # That leaves the device unusable.
            raise
        report = _of_hollow_model(config, args, "float32")
    transformers = models.import_transformers()
    kinds = (getattr(transformers, name, None) for name in config.architectures or ())
    if any(hasattr(kind, "generate") for kind in kinds):
        return replace(report, warnings=(*report.warnings, GENERATE_WARNING))
    return report


def _of_hollow_model(config: Any, args: argparse.Namespace, dtype: str) -> Report:
    hollow = Hollow()
    with progress(f"Building {args.model} from its config, in {dtype}"), hollow:
        model = models.from_config(config, args, getattr(torch, dtype))
    hollow.is_building = False
    with progress("Tracing it"), hollow:
        return compile_attn.explain(model)(**models.inputs_for(model, args))

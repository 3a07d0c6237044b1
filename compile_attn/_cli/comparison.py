"""What `verify` and `bench` share: a model with weights and inputs, and the frame of a result."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

import compile_attn
from compile_attn._cli import models
from compile_attn._cli.output import CommandError, Result, progress
from compile_attn._diagnostics.summary import headline

VERSION = 1  # Of the JSON.


@dataclass(frozen=True)
class Step:
    """A model with its inputs, to be run forward or as a training step."""

    model: nn.Module
    call: Callable[..., Any]  # The model itself, or its compiled form.
    inputs: dict[str, Any]

    def compiled(self) -> Step:
        return replace(self, call=torch.compile(self.model))

    def outputs(self) -> dict[str, Tensor]:
        named = self.call(**self.inputs).items()
        return {name: x for name, x in named if isinstance(x, Tensor) and x.is_floating_point()}

    @torch.no_grad()
    def forward(self) -> dict[str, Tensor]:
        return self.outputs()

    def train(self) -> dict[str, Tensor]:
        """Outputs, and gradients for a cotangent that is the same in every run and type."""
        outputs = self.outputs()
        roots = [x for x in outputs.values() if x.requires_grad]
        waves = (
            torch.arange(x.numel(), device=x.device).view(x.shape).float().sin() for x in roots
        )
        seeds = [wave.half().bfloat16().to(x.dtype) for wave, x in zip(waves, roots, strict=True)]
        weights = {
            f"gradient of {n}": x for n, x in self.model.named_parameters() if x.requires_grad
        }
        gradients = torch.autograd.grad(roots, list(weights.values()), seeds, allow_unused=True)
        found = outputs | dict(zip(weights, gradients, strict=True))
        return {name: x.detach() for name, x in found.items() if x is not None}


@dataclass(frozen=True)
class Facts:
    """What was compared. The names are those of the JSON."""

    model: str
    weights: str
    device: str
    dtype: str
    inputs: dict[str, list[int]]
    sites_fused: int
    sites_missed: int
    summary: str


def load(args: argparse.Namespace, dtype: torch.dtype) -> tuple[Step, Facts]:
    """Load the model that the arguments name, make up its inputs, and count its sites."""
    if models.is_script(args.model):
        raise CommandError("only explain takes a script; give a HuggingFace name or folder")
    config = models.read_config(args)
    with progress(f"Loading {args.model}"):
        model, is_pretrained = models.with_weights(config, args, dtype)
        inputs = models.inputs_for(model, args)
    with progress("Tracing it"):
        report = compile_attn.explain(model)(**inputs)
    facts = Facts(
        model=args.model,
        weights="pretrained" if is_pretrained else "random",
        device=str(models.device_of(args)),
        dtype=str(dtype).removeprefix("torch."),
        inputs={name: list(x.shape) for name, x in inputs.items() if torch.is_tensor(x)},
        sites_fused=sum(site.fused for site in report.sites),
        sites_missed=sum(site.missed for site in report.sites),
        summary=headline(report),
    )
    return Step(model, model, inputs), facts


def result(facts: Facts, lines: list[str], findings: dict[str, Any], passed: bool) -> Result:
    """A command's result, from its findings as `lines` of text and as JSON fields."""
    name, shape = next(iter(facts.inputs.items()))
    setting = f"{facts.model}: {facts.weights} weights, {facts.dtype} on {facts.device}"
    heading = [f"{setting}, {name} {'x'.join(map(str, shape))}", facts.summary, ""]
    document = {"version": VERSION, **asdict(facts), **findings}
    return Result("\n".join([*heading, *lines]), document, passed)


@contextmanager
def enabled() -> Iterator[None]:
    compile_attn.enable()
    try:
        yield
    finally:
        compile_attn.disable()

"""`compile_attn.explain`: one run of a model under an observer, which leaves nothing behind."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from compile_attn._diagnostics.observer import GENERATE_WARNING, Observer
from compile_attn._diagnostics.report import Report
from compile_attn._diagnostics.untouched import stand_ins, untouched
from compile_attn._torch.releases import FOR_WATCHING, require_names
from compile_attn._torch.watching import has_compiled_parts, is_compiled, original_of


def explain(model: Callable[..., Any]) -> Callable[..., Report]:
    """Find out which attention `torch.compile(model)` fuses, which not, and why.

        print(compile_attn.explain(model)(*args, **kwargs))

    It needs no `enable()`. The model runs once, with eager's time and memory, and no kernel is
    built. Settings, caches, random state, buffers and inputs are then as they were.
    """
    if not callable(model):
        raise TypeError(f"compile_attn.explain takes a module or a function, not {type(model)}")
    require_names(*FOR_WATCHING)

    def run(*args: Any, **kwargs: Any) -> Report:
        observer = Observer()
        owner = original_of(getattr(model, "__self__", model))
        if isinstance(owner, nn.Module):
            observer.places.learn(owner)
        with untouched(model, args, kwargs), observer.watching():
            given, named = stand_ins(args, kwargs)
            _as_compiled(model, owner, observer)(*given, **named)
        return observer.report()

    return run


def _as_compiled(model: Callable[..., Any], owner: Any, observer: Observer) -> Callable[..., Any]:
    """`model` under torch.compile, unless it is compiled already or is a `generate`."""
    can_generate = isinstance(owner, nn.Module) and hasattr(owner, "generate")
    is_generate = can_generate and model == owner.generate
    if is_generate and not has_compiled_parts(owner):
        observer.warnings.append(GENERATE_WARNING)
        owner.compile(backend=observer.compile)  # As in the remedy. `untouched` takes it back.
    if is_generate or is_compiled(model):
        return model
    return torch.compile(model, backend=observer.compile)

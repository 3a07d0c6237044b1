"""The hook into `torch.compile`, and Inductor's passes."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import CellType, FunctionType
from typing import Any

import torch
import torch._dynamo
from torch import fx
from torch._inductor.custom_graph_pass import CustomGraphPass

InductorBackend: Any = torch._TorchCompileInductorWrapper
lookup_backend: Any = torch._dynamo.lookup_backend
reset_compiled_code = torch._dynamo.reset


def with_joint_pass(backend: Any, wrap: Callable[[Sequence[Any]], CustomGraphPass]) -> Any:
    """A copy of an Inductor back end, with its passes over the joint graph replaced by one."""
    from torch._inductor import config

    given = backend.config.get("joint_custom_pre_pass", config.joint_custom_pre_pass)
    passes = given if isinstance(given, list | tuple) else [] if given is None else [given]
    backend = copy.copy(backend)
    backend.config = backend.config | {"joint_custom_pre_pass": wrap(passes)}
    return backend


def current_joint_pass() -> object:
    from torch._inductor import config

    return config.joint_custom_pre_pass


def inductor_attention_patterns() -> Iterator[Any]:
    """The entries by which Inductor fuses attention, if their `extra_check` is still its own."""
    from torch._inductor.fx_passes.joint_graph import patterns

    def name_of_search(check: Any) -> str:  # Entries have no names in torch 2.11.
        cells = getattr(check, "__closure__", None) or ()
        names = (getattr(cell.cell_contents, "__name__", "") for cell in cells)
        return next((name for name in names if name.startswith("_sfdp")), "")

    for entries in patterns.patterns.values():
        yield from (entry for entry in entries if name_of_search(entry.extra_check))


def with_replacement_traced_in(
    check: Any, context: Callable[[dict[str, Any]], AbstractContextManager[Any]]
) -> Callable[[Any], bool]:
    """A copy of a pattern's `extra_check`. `context` gets the replacement's arguments by name."""
    cells = dict(zip(check.__code__.co_freevars, check.__closure__, strict=True))
    original = cells["replace_fn"].cell_contents
    names = list(inspect.signature(original).parameters)

    def replacement(*args: Any) -> Any:
        with context(dict(zip(names, args, strict=True))):
            return original(*args)

    cells["replace_fn"] = CellType(replacement)
    return FunctionType(check.__code__, check.__globals__, closure=tuple(cells.values()))


def rename(node: fx.Node, name: str) -> None:
    node._rename(name)
    if module := node.graph.owning_module:
        module.recompile()

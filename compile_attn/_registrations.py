"""Makes our operators and our back end known to each part of PyTorch, once that is imported."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch

import compile_attn._integration.operators  # noqa: F401  # It defines them.
from compile_attn._integration import flops, vendors
from compile_attn._torch import operators, post_grad


@dataclass(frozen=True, eq=False)
class _Waiting:
    """A finder of one module, which it passes on as soon as that has run."""

    name: str
    then: Callable[[Any], None]

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        spec: ModuleSpec | None = PathFinder.find_spec(name, path) if name == self.name else None
        if spec is not None:
            loader: Any = spec.loader
            run = loader.exec_module

            def run_and_pass_on(module: ModuleType) -> None:
                run(module)
                if self in sys.meta_path:
                    sys.meta_path.remove(self)
                    self.then(module)

            loader.exec_module = run_and_pass_on
        return spec


def _once_imported(name: str, then: Callable[[Any], None]) -> None:
    if name in sys.modules:
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Waiting(name, then))


def _backend(graph: Any, inputs: Sequence[Any], **settings: Any) -> Any:
    """The Dynamo back end "compile_attn". It imports Inductor only when it is first used."""
    from compile_attn._switch import dynamo_backend

    return dynamo_backend(graph, inputs, **settings)


def _register_flops(counter: Any) -> None:
    ops = torch.ops.compile_attn
    counter.register_flop_formula(ops.attention, get_raw=True)(flops.of_forward)
    counter.register_flop_formula(ops.attention_backward, get_raw=True)(flops.of_backward)


def _register_lowerings(_: Any) -> None:
    from compile_attn._integration import aoti, inductor

    inductor.register()
    aoti.register()


_once_imported(operators.BACKEND_REGISTRY, lambda x: x.register_backend(_backend, "compile_attn"))
_once_imported(operators.LOWERINGS, _register_lowerings)
_once_imported("torch.utils.flop_counter", _register_flops)
for _vendor in vendors.installed():
    _once_imported(post_grad.POST_GRAD_PASSES, _vendor.register)

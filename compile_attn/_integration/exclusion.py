"""Keeps a region or a module unfused.

A region is a torch function mode that does nothing. Dynamo guards on it in every frame, carries it
across graph breaks, and inlines it, which leaves its frame in the stack trace of each node.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import fx, nn
from torch.overrides import TorchFunctionMode

from compile_attn._torch.nodes import frames_of
from compile_attn._torch.watching import original_of


def exclude(*modules: nn.Module) -> AbstractContextManager[Any]:
    """Leave attention as it is written, to find the site that causes a numerical difference.

    with compile_attn.exclude():  # All in this block, inside a model or around it.
    with compile_attn.exclude(model.layers[3]):  # That module, for calls in this block.
    """
    for module in modules:
        if not isinstance(module, nn.Module):
            raise TypeError(f"compile_attn.exclude takes modules, not {type(module).__name__}")
    return _excluding([original_of(x) for x in modules]) if modules else _Region()


def is_excluded(node: fx.Node) -> bool:
    return any(frame.filename == __file__ for frame in frames_of(node))


class _Region(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return func(*args, **(kwargs or {}))


@contextmanager
def _excluding(modules: list[nn.Module]) -> Iterator[None]:
    covered = {x: vars(x).get("forward") for module in modules for x in _called_in(module)}
    try:
        for module in covered:
            module.forward = _in_region(module.forward)
        yield
    finally:
        for module, forward in covered.items():
            del module.forward
            if forward is not None:
                module.forward = forward


def _called_in(module: nn.Module) -> list[nn.Module]:
    """The module, or the children of a container such as ModuleList, which is never called."""
    if type(module).forward is not nn.Module.forward:
        return [module]
    return [x for child in module.children() for x in _called_in(child)]


def _in_region(forward: Callable[..., Any]) -> Callable[..., Any]:
    def excluded_forward(*args: Any, **kwargs: Any) -> Any:
        with _Region():
            return forward(*args, **kwargs)

    return excluded_forward

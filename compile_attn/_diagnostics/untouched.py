"""Lets a model run, and then undoes what that changed."""

from __future__ import annotations

import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from compile_attn._torch.fakes import restoring_modes
from compile_attn._torch.operators import (
    Operator,
    arguments_of,
    is_functorch_wrapper,
    tree_leaves,
    written_arguments,
)
from compile_attn._torch.watching import Bystander, is_compiled, is_wrapper, set_version, version_of

_CONTAINERS = (list, tuple, set, deque)
_UNDECLARED_WRITES = ("running_mean", "running_var")  # The schemas of batch norm hide them.


@contextmanager
def untouched(*roots: object) -> Iterator[None]:
    """Restores tensors, random state, modes, and the Python objects that `roots` lead to."""
    with ExitStack() as undo:
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
        undo.enter_context(torch.random.fork_rng(gpus))
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            undo.callback(numpy.random.set_state, numpy.random.get_state())
        undo.enter_context(restoring_modes())
        for restore in filter(None, map(_restorer, _reachable(roots))):
            undo.callback(restore)
        journal = _Journal()
        undo.callback(journal.roll_back)
        with journal:
            yield


def stand_ins(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Aliases of the arguments, so that the caller's tensors keep their shapes and histories."""
    given = (x for x in (*args, *kwargs.values()) if type(x) is Tensor and x.is_leaf)
    aliases = {id(x): x.detach().requires_grad_(x.requires_grad) for x in given if not vars(x)}
    named = {name: aliases.get(id(x), x) for name, x in kwargs.items()}
    return [aliases.get(id(x), x) for x in args], named


def memory_of(x: object) -> torch.UntypedStorage | None:
    """The storage of a plain strided tensor. None for anything else."""
    if not isinstance(x, Tensor) or is_wrapper(x) or is_functorch_wrapper(x):
        return None
    return x.untyped_storage() if x.layout == torch.strided else None


class _Journal(Bystander):
    """A dispatch mode that copies older memory before its first write, to restore it later."""

    sees_inside_subclasses = True

    def __init__(self) -> None:
        super().__init__()
        self._needs_no_copy = WeakIdKeyDictionary()
        self._undo: list[tuple[Tensor, int | None, Callable[[], object]]] = []

    def run(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        written = written_arguments(op)
        if written or "norm" in op.__name__:
            given = arguments_of(op, args, kwargs)
            for x in tree_leaves([given.get(n) for n in (*written, *_UNDECLARED_WRITES)]):
                if isinstance(x, Tensor):
                    self._copy(x)
        result = op(*args, **kwargs)
        if not (written or op.is_view):
            read = {id(memory_of(x)) for x in tree_leaves((args, kwargs))}
            for memory in map(memory_of, tree_leaves(result)):
                if memory is not None and id(memory) not in read:
                    self._needs_no_copy[memory] = True
        return result

    def _copy(self, x: Tensor) -> None:
        memory = memory_of(x)
        if (owner := x if memory is None else memory) not in self._needs_no_copy:
            self._needs_no_copy[owner] = True
            restore = _restore_tensor if memory is None else _restore_memory
            self._undo.append((x, version_of(x), partial(restore, owner, owner.clone())))

    def roll_back(self) -> None:
        for tensor, version, restore in reversed(self._undo):
            restore()
            if version is not None:  # A backward pass that is still to come relies on it.
                set_version(tensor, version)


def _restore_memory(memory: Any, copy: Any) -> None:
    memory[: len(copy)].copy_(copy)


def _restore_tensor(x: Any, copy: Any) -> None:
    """Restore a sparse or MKLDNN tensor, which exposes no storage."""
    with torch.inference_mode(x.is_inference()), torch.no_grad():
        if not (x.is_sparse or x.is_mkldnn):  # A compressed layout must have as many entries.
            x.resize_as_sparse_(copy)
        x.copy_(copy)


def _reachable(roots: Sequence[object]) -> list[object]:
    """All the objects that `roots` lead to."""
    found, seen = list(roots), set(map(id, roots))
    for x in found:
        for part in _parts_of(x):
            if id(part) not in seen:
                seen.add(id(part))
                found.append(part)
    return found


def _parts_of(x: object) -> list[object]:
    if isinstance(x, MethodType):
        return [x.__self__]
    if isinstance(x, partial):
        return [x.func, x.args, x.keywords]
    if isinstance(x, FunctionType):
        return _named_by(x)
    items = list(x.values() if isinstance(x, dict) else x if isinstance(x, _CONTAINERS) else ())
    # The standard library's objects, such as queues and loggers, are other threads' as well.
    is_stock = type(x).__module__.partition(".")[0] in sys.stdlib_module_names
    is_shared = isinstance(x, type | ModuleType) or (is_stock and type(x) is not SimpleNamespace)
    return items if is_shared or not hasattr(x, "__dict__") else [*items, vars(x)]


def _named_by(function: FunctionType) -> list[object]:
    """The globals and closure cells that a function uses."""
    if (function.__module__ or "").partition(".")[0] == "torch":
        return [getattr(function, "__wrapped__", None)]
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It is still empty.
            named.append(cell.cell_contents)
    return [x for x in named if not isinstance(x, FunctionType) or is_compiled(x)]


def _restorer(x: object) -> Callable[[], object] | None:
    """A function that gives `x` its present state back. None if it has none to restore."""
    if isinstance(x, torch.Generator):
        return partial(x.set_state, x.get_state())
    if isinstance(x, Tensor):
        return partial(setattr, x, "grad", x.grad) if x.is_leaf and x.requires_grad else None
    return partial(_refill, x, _contents(x)) if isinstance(x, dict | list | set | deque) else None


def _contents(x: Any) -> list[object]:
    return [part for item in x.items() for part in item] if isinstance(x, dict) else list(x)


def _refill(x: Any, contents: list[object]) -> None:
    """Put `contents` back into a container, if they have changed."""
    if list(map(id, _contents(x))) == list(map(id, contents)):
        return
    x.clear()
    if isinstance(x, dict):
        x.update(zip(contents[::2], contents[1::2], strict=True))
    else:
        (x.update if isinstance(x, set) else x.extend)(contents)

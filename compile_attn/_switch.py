"""The hook into `torch.compile`: the global switch, and the Dynamo back end."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

from torch import fx

from compile_attn import lowerings
from compile_attn._integration.fuse import Selection, fuse_attention
from compile_attn._integration.stock.patterns import CheckedStockPatterns
from compile_attn._integration.strict import UnfusedAttentionError, complaint_about
from compile_attn._torch.compiler import (
    InductorBackend,
    lookup_backend,
    reset_compiled_code,
    with_joint_pass,
)
from compile_attn._torch.releases import FOR_INDUCTOR, require_names

_lock = threading.Lock()
_backend: str | None = None  # None while disabled.
_is_strict = False
_selection = Selection.BEST
_is_hooked = False
_run_inductor = InductorBackend.__call__


def enable(backend: str = "auto", strict: bool = False) -> None:
    """Fuse attention in everything that `torch.compile` builds with its default back end.

    This reaches all threads. Functions that were already compiled are compiled again.

    Args:
        backend: What runs a fused site. "auto" picks by the device of the tensors. "triton" is
            our generated kernels, which on a CPU run in Triton's interpreter; it warns when it has
            to fall back. "tiled" is plain PyTorch, in memory that is linear in the length. "npu"
            is Ascend's fused operators, and warns likewise.
        strict: Raise `UnfusedAttentionError` from a graph with attention that stays unfused.
    """
    lowerings.require(backend)
    if not isinstance(strict, bool):
        raise TypeError(f"compile_attn's strict must be True or False, not {strict!r}")
    require_names(*FOR_INDUCTOR)
    _switch(backend, strict)


def disable() -> None:
    """Undo `enable`. Functions that were already compiled are compiled again, without us."""
    _switch(None)


def current_backend() -> str:
    return _backend or "auto"


def competes() -> bool:
    return _selection is Selection.BEST


@contextmanager
def fusing_all() -> Iterator[None]:
    """Turn the cost model off for what is compiled in the block, to check or time our kernels."""
    global _selection
    before, _selection = _selection, Selection.ALL
    try:
        yield
    finally:
        _selection = before


def _switch(backend: str | None, strict: bool = False) -> None:
    global _backend, _is_strict, _is_hooked, _run_inductor
    with _lock:
        if (backend, strict) == (_backend, _is_strict):
            return
        inductor = InductorBackend
        if not _is_hooked:
            _run_inductor, inductor.__call__, _is_hooked = inductor.__call__, _hook, True
        elif backend is None and inductor.__call__ is _hook:  # Else someone has wrapped it since.
            inductor.__call__, _is_hooked = _run_inductor, False
        _backend, _is_strict = backend, strict
        reset_compiled_code()


def _hook(inductor: Any, graph: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
    if _backend is None:
        return _run_inductor(inductor, graph, inputs, **options)
    return _compile(_backend, inductor, graph, inputs, **options)


def _compile(
    backend: str, inductor: Any, graph: fx.GraphModule, inputs: Sequence[Any], **options: Any
) -> Any:
    # Inductor's caches see the rewritten graph, so no setting of ours can find a stale entry.
    outcomes = fuse_attention(graph, backend, _selection)
    if _is_strict and (complaint := complaint_about(outcomes)):
        return _raising(complaint)
    inductor = with_joint_pass(inductor, partial(CheckedStockPatterns, graph))
    run = _run_inductor if _is_hooked else InductorBackend.__call__
    return run(inductor, graph, inputs, **options)


def _raising(complaint: str) -> Callable[..., NoReturn]:
    """A stand-in for the graph that raises when called. Dynamo would wrap an earlier error."""

    def run(*inputs: Any) -> NoReturn:
        raise UnfusedAttentionError(complaint)

    return run


def dynamo_backend(
    graph: fx.GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    """`torch.compile(model, backend="compile_attn")`: the same rewrite, with no global state.

    The option "backend" names a back end that gets the rewritten graph in place of Inductor.
    """
    options = dict(options or {})
    if (name := options.pop("backend", "inductor")) != "inductor":
        fuse_attention(graph, "auto")
        given = {key: x for key, x in (("mode", mode), ("options", options)) if x}
        return lookup_backend(name)(graph, list(inputs), **given)
    return _compile("auto", InductorBackend(mode, options, None), graph, inputs)

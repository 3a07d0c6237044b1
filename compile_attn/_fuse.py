"""The pass over a Dynamo graph. Whatever goes wrong in it, the program still compiles."""

from __future__ import annotations

import logging
import warnings

from torch import fx

import compile_attn._operators  # noqa: F401  (The rewritten graph calls them.)
from compile_attn import lowerings, patterns

_log = logging.getLogger("compile_attn")
_warned: set[tuple[type, str]] = set()


def fuse_attention(graph: fx.GraphModule, backend: str) -> None:
    for outcome in patterns.rewrite(
        graph, backend, lambda device: lowerings.serves(backend, device)
    ):
        if outcome.error is not None:
            _warn_once(outcome.error, outcome.location)
        elif outcome.refusal is not None:
            _log.info("left attention unfused at %s: %s", outcome.location, outcome.refusal)
        else:
            _log.info("fused attention at %s", outcome.location)


def _warn_once(error: Exception, location: str) -> None:
    _log.debug("internal error at %s", location, exc_info=error)
    if (key := (type(error), location)) in _warned:
        return
    _warned.add(key)
    message = f"compile_attn hit an internal error, and left {location} as it was: {error!r}"
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    except RuntimeWarning:  # Under `-W error` too, the model must compile.
        _log.warning(message)

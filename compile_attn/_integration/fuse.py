"""The pass over a Dynamo graph. Whatever goes wrong in it, the program still compiles."""

from __future__ import annotations

import logging
import warnings
from functools import partial

from torch import fx

from compile_attn import lowerings, patterns
from compile_attn._integration import checkpoint_policy
from compile_attn._integration.exclusion import is_excluded
from compile_attn._integration.npu import dropout
from compile_attn._integration.stock.patterns import mark_excluded
from compile_attn.patterns.refusal import Reason

_log = logging.getLogger("compile_attn")
_warned: set[tuple[type, str]] = set()


def fuse_attention(graph: fx.GraphModule, backend: str) -> list[patterns.Outcome]:
    policy = patterns.Policy(
        backend,
        serves=partial(lowerings.serves, backend),
        wants_residual=partial(lowerings.wants_residual, backend),
        excludes=is_excluded,
    )
    outcomes = list(patterns.rewrite(graph, policy))
    dropout.keep_off_the_vendors_stream(graph, backend)
    checkpoint_policy.extend_to_fused_calls(outcomes)
    mark_excluded(x.node for x in outcomes)
    for outcome in outcomes:
        location, refusal = outcome.location, outcome.refusal
        if outcome.call is not None:
            _log.info("fused attention at %s", location)
        elif refusal is None:
            _log.info("kept PyTorch's attention kernel at %s", location)
        elif refusal.reason is Reason.INTERNAL_ERROR:
            _warn_once(refusal.__cause__, location)
        else:
            _log.info("left attention unfused at %s: %s", location, refusal)
    return outcomes


def _warn_once(error: BaseException | None, location: str) -> None:
    _log.debug("internal error at %s", location, exc_info=error)
    if (key := (type(error), location)) in _warned:
        return
    _warned.add(key)
    message = f"compile_attn hit an internal error, and left {location} as it was: {error!r}"
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    except RuntimeWarning:  # Under `-W error` too, the model must compile.
        _log.warning(message)

"""The pass over a Dynamo graph. Whatever goes wrong in it, the program still compiles."""

from __future__ import annotations

import logging
import warnings
from enum import Enum
from functools import partial

import torch
from torch import fx

from compile_attn import lowerings, patterns
from compile_attn._integration import checkpoint_policy, competition, vendors
from compile_attn._integration.exclusion import is_excluded
from compile_attn._integration.stock.patterns import mark_excluded
from compile_attn._torch.dtensors import guard_on_global_sizes
from compile_attn.patterns import meshes
from compile_attn.patterns.refusal import Reason

_log = logging.getLogger("compile_attn")
_warned: set[tuple[type, str]] = set()


class Selection(Enum):
    """Which sites "auto" fuses. A named back end fuses all that it can."""

    ALL = "for graphs that Inductor may never see, whose original the cost model does not know"
    BEST = "those that the cost model favours"
    ALL_WITH_ESTIMATES = "for a report, which describes a site by its fused call"


def fuse_attention(
    graph: fx.GraphModule, backend: str, selection: Selection = Selection.ALL
) -> list[patterns.Outcome]:
    competes = backend == "auto" and selection is not Selection.ALL
    policy = patterns.Policy(
        backend,
        serves=partial(lowerings.serves, backend),
        wants_residual=partial(lowerings.wants_residual, backend),
        wants_block_mask=partial(lowerings.wants_block_mask, backend),
        bounds_scores=lambda device: lowerings.preferred(backend, device).takes_any_score,
        reads_caches=lambda device: lowerings.preferred(backend, device).reads_caches,
        excludes=is_excluded,
        vendor_casts={name for vendor in vendors.installed() for name in vendor.CASTS},
        takes_unmasked_sdpa=partial(_takes_unmasked_sdpa, backend, competes),
        takes_flex=lowerings.rivals_sdpa if competes else lambda _: True,
        estimate=competition.estimate if competes else lambda *_: None,
        only_if_worth_it=selection is Selection.BEST,
    )
    outcomes = list(patterns.rewrite(graph, policy))
    for vendor in vendors.installed():
        vendor.after_fusion(graph, backend)
    checkpoint_policy.extend_to_fused_calls(outcomes)
    if any(x.call and x.call.target is meshes.attend for x in outcomes):
        guard_on_global_sizes(graph.graph)
    mark_excluded(x.node for x in outcomes)
    for outcome in outcomes:
        location, refusal = outcome.location, outcome.refusal
        if outcome.estimate:
            _log.debug("the cost model at %s: %s", location, outcome.estimate)
        if outcome.call is not None:
            _log.info("fused attention at %s", location)
        elif refusal is None:
            _log.info("kept PyTorch's attention kernel at %s", location)
        elif refusal.reason is Reason.INTERNAL_ERROR:
            _warn_once(refusal.__cause__, location)
        else:
            _log.info("left attention unfused at %s: %s", location, refusal)
    return outcomes


def _takes_unmasked_sdpa(backend: str, competes: bool, device: torch.device) -> bool:
    return lowerings.rivals_sdpa(device) if competes else backend == "triton"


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

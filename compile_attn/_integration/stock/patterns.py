"""Lets Inductor's own SDPA patterns rewrite the sites that we leave, where the result stays."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from compile_attn._integration.exclusion import is_excluded
from compile_attn._integration.shared_block_masks import share_block_masks, store_once
from compile_attn._integration.stock.match import MatchedSite, Mismatch, read_match
from compile_attn._integration.stock.sdpa import CorrectedSdpa, keep_layouts
from compile_attn._torch.compiler import (
    CustomGraphPass,
    current_joint_pass,
    inductor_attention_patterns,
    rename,
    with_replacement_traced_in,
)
from compile_attn._torch.operators import Operator
from compile_attn.lowerings import dispatch

_log = logging.getLogger("compile_attn")

_SHORT = 32  # Keys.


class CheckedStockPatterns(CustomGraphPass):
    """Runs our pass and the user's over the joint graph. While it is set, each match is checked."""

    def __init__(self, root: fx.GraphModule, passes: Sequence[Callable[[fx.Graph], None]]) -> None:
        self._passes = passes
        self.has_regions = any(isinstance(x, fx.GraphModule) for x in root.children())

    def __call__(self, graph: fx.Graph) -> None:
        # Inductor registers its patterns lazily, just before this pass.
        for pattern in inductor_attention_patterns():
            pattern.extra_check = _Checked(pattern.extra_check)
        share_block_masks(graph)
        store_once(graph)
        for custom_pass in self._passes:
            custom_pass(graph)

    def uuid(self) -> Any:
        """Part of Inductor's cache key. None turns the cache off, as the user's pass would."""
        theirs = [x.uuid() if isinstance(x, CustomGraphPass) else None for x in self._passes]
        return (_source_digest(), *theirs) if all(theirs) else None


def mark_excluded(sites: Iterable[fx.Node]) -> None:
    """Names excluded sites as such. AOTAutograd's cache key has names, but no stack traces."""
    for node in filter(is_excluded, sites):
        rename(node, f"excluded_{node.name}")


@dataclass(frozen=True)
class _Checked:
    """A pattern's `extra_check`, which also traces its replacement."""

    check: Callable[[Any], bool]

    def __call__(self, match: Any) -> bool:
        if not isinstance(joint_pass := current_joint_pass(), CheckedStockPatterns):
            return self.check(match)
        result = match.output_nodes()[0]
        if is_excluded(result):
            return False
        try:
            return self._rewrite(match, read_match(result, match.kwargs), joint_pass.has_regions)
        except Exception as error:  # A replacement raises on shapes that it did not expect.
            unexpected = None if isinstance(error, Mismatch) else error
            _log.debug("held back Inductor's SDPA rewrite: %s", error, exc_info=unexpected)
            return False

    def _rewrite(self, match: Any, site: MatchedSite, has_regions: bool) -> bool:
        if _is_faster_as_written(site, *match.output_nodes()):
            return False
        if not with_replacement_traced_in(self.check, partial(CorrectedSdpa, site))(match):
            return False
        replacement = match.replacement_graph.graph
        keep_layouts(replacement, match.output_nodes(), has_regions)
        # Where SDPA has no kernel, the mask's correction would cost time for nothing.
        targets = (str(node.target) for node in replacement.nodes)
        return not site.is_masked or any("scaled_dot_product" in name for name in targets)


def _is_faster_as_written(site: MatchedSite, result: fx.Node, *gradients: fx.Node | None) -> bool:
    """Whether a CPU trains a short site faster than by SDPA and the copy of `keep_layouts`.

    The weights that it then keeps are smaller than that copy.
    """
    out = result.meta["val"]
    if not gradients or (out.device.type, out.dtype) != ("cpu", torch.float32):
        return False
    is_short = statically_known_true(site.keys <= torch.sym_min(_SHORT, out.shape[-1] // 2))
    return is_short and _is_returned(result)


def _is_returned(node: fx.Node) -> bool:
    views = (x for x in node.users if isinstance(x.target, Operator) and x.target.is_view)
    return any(x.op == "output" for x in node.users) or any(map(_is_returned, views))


@cache
def _source_digest() -> str:
    """A hash of our source for the cache key: cached graphs hold what it said at the time."""
    package = Path(__file__).parents[2]
    files = sorted(
        x for name in ("_integration", "_ir", "_torch") for x in (package / name).rglob("*.py")
    )
    files.append(Path(dispatch.__file__))  # Their code calls it.
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()

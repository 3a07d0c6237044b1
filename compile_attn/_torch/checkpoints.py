"""The policy of a selective checkpoint, as Dynamo stores it and AOTAutograd applies it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.traceback import get_current_meta
from torch.utils.checkpoint import CheckpointPolicy

_CONTEXT_FN = "_checkpoint_context_fn"


def has_policy(body: fx.GraphModule) -> bool:
    return _CONTEXT_FN in body.meta


def wrap_policy(body: fx.Graph, wrap: Callable[[Any], Any]) -> bool:
    """Wraps the policy anew for each run of a checkpoint's body. False if it has no policy."""
    meta: dict[str, Any] = getattr(body.owning_module, "meta", {})
    if _CONTEXT_FN in meta:
        meta[_CONTEXT_FN] = _ContextFn(meta[_CONTEXT_FN], wrap)
    return _CONTEXT_FN in meta


@dataclass(frozen=True)
class _ContextFn:
    """A `context_fn` with its policy wrapped. AOTAutograd pickles it for the cache key."""

    original: Any
    wrap: Callable[[Any], Any]

    def __call__(self) -> Any:
        forward, recompute = self.original()
        if hasattr(forward, "policy_fn"):
            forward.policy_fn = self.wrap(forward.policy_fn)
        return forward, recompute

    @property
    def cache_hash(self) -> Any:
        """The user's name for the policy. Without one, AOTAutograd caches nothing."""
        return getattr(self.original, "cache_hash", None)


def annotate(node: fx.Node, key: str, value: str) -> None:
    """Annotate `node`, and with it the ATen nodes that are traced from it."""
    node.meta["custom"] = {**node.meta.get("custom", {}), key: value}


def current_annotation(key: str) -> str | None:
    """The annotation of the node that is being traced."""
    return get_current_meta().get("custom", {}).get(key)


def nodes_traced_with(key: str, value: str) -> Iterator[fx.Node]:
    """The nodes with this annotation that the running checkpoint has traced so far."""
    mode, checkpoint = get_proxy_mode(), get_current_meta().get("ac_graph_id")
    for node in reversed(mode.tracer.graph.nodes) if mode else ():
        is_annotated = node.meta.get("custom", {}).get(key) == value
        if is_annotated and node.meta.get("ac_graph_id") == checkpoint:
            yield node


def set_policy(node: fx.Node, policy: CheckpointPolicy | bool) -> None:
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE if policy is True else policy

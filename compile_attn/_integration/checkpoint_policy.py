"""Selective checkpointing: a fused call is saved if the policy saves the operator that it replaces.

The replaced nodes are still traced before AOTAutograd drops them. So the policy is asked about the
SDPA kernel or the `bmm` as in eager, once and with its real arguments, and we only note the answer.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

from compile_attn._integration import vendors
from compile_attn._torch.checkpoints import (
    annotate,
    current_annotation,
    nodes_traced_with,
    set_policy,
    wrap_policy,
)
from compile_attn._torch.operators import Operator, name_of
from compile_attn.patterns import Outcome

_SITE = "compile_attn_site"  # An annotation that a fused call shares with the node it replaces.
_PRODUCTS = ("bmm", "baddbmm", "_scaled_dot_product")  # Prefixes.


def extend_to_fused_calls(outcomes: Iterable[Outcome]) -> None:
    fused = [(x.node, x.call) for x in outcomes if x.call is not None]
    for body in dict.fromkeys(call.graph for _, call in fused):
        if wrap_policy(body, _Policy):
            for replaced, call in fused:
                for node in (replaced, call) if call.graph is body else ():
                    annotate(node, _SITE, replaced.name)


class _Policy:
    """The user's policy, for one run of a checkpoint."""

    def __init__(self, policy: Callable[..., Any]) -> None:
        self._policy = policy
        self._saved: dict[str, Any] = {}  # Its answer, by site.

    def __call__(self, context: Any, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        answer, site = self._policy(context, op, *args, **kwargs), current_annotation(_SITE)
        if site is None or not isinstance(op, Operator):
            return answer
        if op is torch.ops.compile_attn.attention.default:
            return self._saved.get(site, answer)
        if _is_product(op) and _saves(answer):
            self._saved[site] = answer
            for node in filter(_is_fused_call, nodes_traced_with(_SITE, site)):
                set_policy(node, answer)  # The call usually stands before the node it replaces.
        return answer


def _is_product(op: Operator) -> bool:
    kernels = (name for vendor in vendors.installed() for name in vendor.SDPA_KERNELS)
    return name_of(op).startswith((*_PRODUCTS, *kernels))


def _saves(answer: Any) -> bool:
    """Whether a policy's answer, a `CheckpointPolicy` or a bool, means to save."""
    return answer if isinstance(answer, bool) else not answer.name.endswith("RECOMPUTE")


def _is_fused_call(node: fx.Node) -> bool:
    """Whether `node` is a fused call, or one of its results."""
    call = node.all_input_nodes[0] if node.target is operator.getitem else node
    return call.target is torch.ops.compile_attn.attention.default

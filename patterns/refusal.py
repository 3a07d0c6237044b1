"""Why a site was left as it was, and what its author can do about it."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from compile_attn._ir.expr import Expr
    from compile_attn.patterns.axes import At
    from compile_attn.patterns.values import Value

_log = logging.getLogger("compile_attn")


class Reason(Enum):
    """Why a site is not fused. Reports hold the names as codes, so those never change.

    docs/reasons.md lists them.
    """

    GRAPH_BREAK = "a graph break stands between the two matrix products"
    NOT_COMPILED = "it runs outside all graphs that torch.compile captured"
    OPAQUE_CODE = "it is inside, or passes through, code that we cannot see into"
    UNKNOWN_STEP = (
        "a step between the two matrix products mixes pairs, or is one that we have no rule for"
    )
    NOT_A_SOFTMAX = "the weights are not a softmax over the keys that the second product sums"
    NOT_A_PRODUCT = "the scores, or the result, do not come from one plain matrix product"
    WEIGHTS_USED = "the weights are used elsewhere, in a form that the fused call does not give"
    OVERWRITTEN = "an input is overwritten, or out of reach, where the fused call would stand"
    DERIVATIVE = "the graph takes derivatives itself, by autograd or of the second order"
    TRANSFORMED = "it runs under a transform, or on a tensor subclass, that we cannot follow"
    SIZE = "a size is zero, unknown, or past our limits"
    DTYPE = "the tensors are not all float16, bfloat16, float32 or float64"
    DEVICE = "we have no kernel for the device"
    INTERNAL_ERROR = "compile_attn hit an error of its own"
    EXCLUDED = "compile_attn.exclude() covers it"
    FASTER_AS_WRITTEN = "it could be fused, but at these sizes PyTorch's own code is as fast here"
    ONE_KEY = "there is one key, so there is nothing to gain"
    NOT_ATTENTION = "this softmax is no attention, but a router, a gate or a pooling"

    @property
    def code(self) -> str:
        return self.name.lower().replace("_", "-")

    @property
    def remedy(self) -> str:
        return _REMEDIES[self]

    @property
    def is_miss(self) -> bool:
        """Whether attention that should have been fused was not."""
        harmless = (Reason.EXCLUDED, Reason.FASTER_AS_WRITTEN, Reason.ONE_KEY, Reason.NOT_ATTENTION)
        return self not in harmless


_REMEDIES = {
    Reason.GRAPH_BREAK: "Remove the break, or move it before the first product or after the second."
    " torch.where can stand in for a branch on a tensor.",
    Reason.NOT_COMPILED: "Remove torch.compiler.disable, or whatever makes Dynamo skip this"
    " function, such as too many recompilations.",
    Reason.OPAQUE_CODE: "Write it with plain operators, outside custom autograd functions and"
    " tensor hooks. Keep both products in the same checkpoint, torch.cond, loop or region.",
    Reason.UNKNOWN_STEP: "Between the products, use only the softmax and the pointwise operators"
    " of docs/fusion.md. Compute anything else from the queries and keys beforehand.",
    Reason.NOT_A_SOFTMAX: "Normalise over the keys, and after that only scale, drop or zero the"
    " weights.",
    Reason.NOT_A_PRODUCT: "Compute the scores with one matmul or einsum of queries and keys, or a"
    " sum of such.",
    Reason.WEIGHTS_USED: "Use or return the weights just as they meet the values, or not at all.",
    Reason.OVERWRITTEN: "Edit a copy, or edit after the second product.",
    Reason.DERIVATIVE: "Use torch.func in place of torch.autograd, and detach a tangent or a"
    " gradient within the compiled function unless it is to be differentiated again.",
    Reason.TRANSFORMED: "Use a batch dimension in place of vmap. Pass plain tensors, or DTensors"
    " that are split by batch, by whole GQA groups or by length.",
    Reason.SIZE: "Use a head_dim up to 1,024, fewer steps between the products, and a mask in"
    " place of a selection whose length depends on data.",
    Reason.DTYPE: "Keep the scores, the weights and the values in floating point.",
    Reason.DEVICE: 'Move the model to a CPU or a GPU, or call enable(backend="tiled").',
    Reason.INTERNAL_ERROR: "Please report it, with the output under COMPILE_ATTN_LOG=debug.",
    Reason.EXCLUDED: "Take it out of the exclusion.",
    Reason.FASTER_AS_WRITTEN: "Nothing needs to change. A named back end fuses it all the same.",
    Reason.ONE_KEY: "Nothing needs to change.",
    Reason.NOT_ATTENTION: "Nothing needs to change.",
}


class Refusal(Exception):
    def __init__(
        self, reason: Reason, detail: str = "", location: str | None = None, remedy: str = ""
    ) -> None:
        super().__init__(f"{reason.value} ({detail})" if detail else reason.value)
        self.reason = reason
        self.location = location  # Of the step that is in the way, if one is.
        self.remedy = remedy or reason.remedy
        # What was being read, innermost first. `culprits` finds the step in the way from these.
        self.elements: list[tuple[Value, At]] = []
        self.formulas: list[Expr] = []


@contextmanager
def falling_back(faster_way: str) -> Iterator[None]:
    """Try a faster way to fuse a site. A refusal in the block only ends that attempt."""
    try:
        yield
    except Refusal as refusal:
        _log.debug("cannot %s: %s", faster_way, refusal)

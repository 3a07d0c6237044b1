"""Why a site was left as it was."""

from __future__ import annotations

from enum import Enum


class Reason(Enum):
    UNKNOWN_STEP = "a step between the two matrix products cannot be computed for each pair alone"
    NOT_A_SOFTMAX = "the weights are not a softmax over the keys that the second product sums"
    NOT_A_PRODUCT = "the scores do not come from one product of queries and keys"
    CUT = "a graph break, or code that we cannot see into, stands between the two matrix products"
    WEIGHTS_USED = "the weights are used elsewhere, in a form that the fused call does not give"
    OVERWRITTEN = "an input is overwritten, or out of reach, where the fused call would stand"
    DERIVATIVE = "the graph takes derivatives itself, and the fused call has no second derivative"
    TRANSFORMED = "it runs under vmap, or on a tensor subclass"
    SIZE = "a size is zero, depends on data, or is past our limits"
    DTYPE = "the tensors are not float16, bfloat16, float32 or float64"
    DEVICE = "we have no kernel for the device"


class Refusal(Exception):
    def __init__(self, reason: Reason, detail: str = "") -> None:
        super().__init__(f"{reason.value} ({detail})" if detail else reason.value)
        self.reason = reason

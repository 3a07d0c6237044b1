"""Makes both passes of fusion attention drop the same pairs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from compile_attn._ir.expr import const
from compile_attn.lowerings.npu import vendor
from compile_attn.lowerings.npu.request import Request


def backward_arguments(request: Request) -> dict[str, Any]:
    """The rate and the seed, which is the graph's, so that a checkpoint replays it.

    Reading a seed that lies on the device synchronises.
    """
    if (dropout := request.variant.dropout) is None:
        return {}
    seed = int(request.call.captured[dropout.seed_slot]) or 1  # Zero would ask for the default.
    return {"keep_prob": dropout.keep_prob, "seed": seed}


def forward_arguments(request: Request, q: Tensor) -> dict[str, Any]:
    """The same, and the bits that backward will draw: before the 950, forward ignores the seed."""
    arguments = backward_arguments(request)
    if arguments and not vendor.is_950_or_later(q.device):
        rate = (1 - const(arguments["keep_prob"], torch.float32)).value  # As backward rounds it.
        arguments["dropout_mask"] = vendor.operators()._npu_dropout_gen_mask(
            q, [request.pairs], rate, arguments["seed"], 0, parallel=False
        )
    return arguments

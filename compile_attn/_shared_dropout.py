"""Calls that share one dropout must drop the same pairs."""

from __future__ import annotations

import torch
from torch import fx

from compile_attn import lowerings
from compile_attn._operators import BACKEND_ARGUMENT


def keep_off_the_vendors_stream(root: fx.GraphModule, backend: str) -> None:
    """Ascend draws by the shape of each call, and not as our lowerings do, so these are tiled."""
    attention, draw = torch.ops.compile_attn.attention.default, torch.ops.aten.randint.default
    for module in (x for x in root.modules() if isinstance(x, fx.GraphModule)):
        for seed in module.graph.find_nodes(op="call_function", target=draw):
            calls = [user for user in seed.users if user.target is attention]
            if len(calls) > 1 and lowerings.wants_npu(backend, _device_of(seed)):
                for call in calls:
                    call.update_arg(BACKEND_ARGUMENT, "tiled")
                module.recompile()


def _device_of(seed: fx.Node) -> torch.device:
    return torch.device(str(seed.kwargs["device"]))

"""Fits dropout to Ascend's operators, which draw their own bits from a seed on the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import fx

from compile_attn import lowerings
from compile_attn._integration.operators import BACKEND_ARGUMENT
from compile_attn._ir.call import Call
from compile_attn._ir.serial import load_spec

_DRAW = torch.ops.aten.randint.default


def keep_off_the_vendors_stream(root: fx.GraphModule, backend: str) -> None:
    """Tiles the calls that share one dropout, and draws the seeds of the others on the host.

    Calls that share one must drop the same pairs, and the vendor draws by the shape of each call.
    """
    attention = torch.ops.compile_attn.attention.default
    for module in (x for x in root.modules() if isinstance(x, fx.GraphModule)):
        for seed in module.graph.find_nodes(op="call_function", target=_DRAW):
            calls = [user for user in seed.users if user.target is attention]
            if not calls or not _is_for_ascend(seed, backend):
                continue
            if len(calls) > 1:
                for call in calls:
                    call.update_arg(BACKEND_ARGUMENT, "tiled")
            elif len(seed.users) == 1 and _is_seed_for_the_vendor(seed, calls[0]):
                _draw_on_the_host(seed)
            module.recompile()


def leaves_to_tiled(calls: Sequence[fx.Node]) -> bool:
    """Whether some of these calls share one dropout on a card."""
    seeds = [x for call in calls for x in call.all_input_nodes if x.target is _DRAW]
    return len(seeds) > len(set(seeds)) and _is_for_ascend(seeds[0], "auto")


def _is_for_ascend(seed: fx.Node, backend: str) -> bool:
    device = torch.device(str(seed.kwargs.get("device", "cpu")))
    return lowerings.preferred(backend, device).name == "npu"


def _is_seed_for_the_vendor(seed: fx.Node, call: fx.Node) -> bool:
    """Whether `seed` is that of the call's dropout. A program may draw others, for a mask."""
    from compile_attn.lowerings import npu

    text, _, tensors, sizes = cast(Any, call.args)
    spec = load_spec(text)
    slot, first = npu.seed_slot(spec), Call.unpack(spec, tensors, sizes).first_captured
    return slot is not None and tensors[first + slot] is seed


def _draw_on_the_host(seed: fx.Node) -> None:
    """Move the draw to the CPU, where reading it needs no sync. A scalar mixes with any device."""
    host, example = torch.device("cpu"), seed.meta["example_value"]
    seed.update_arg(1, [])
    seed.update_kwarg("device", host)
    seed.meta["example_value"] = example.new_empty((), device=host)

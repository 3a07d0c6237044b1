"""Makes our operators and our back end known to PyTorch, without loading its compiler."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.metadata import entry_points
from typing import Any

import torch

import compile_attn._integration.operators  # noqa: F401  # It defines them.
from compile_attn._integration import flops, vendors
from compile_attn._torch import operators
from compile_attn._torch.releases import blaming_the_release

_VENDORS = vendors.installed()  # They define operators too.


def backend(graph: Any, inputs: Sequence[Any], **settings: Any) -> Any:
    """The Dynamo back end "compile_attn". It imports Inductor only when it is first used."""
    from compile_attn._switch import dynamo_backend

    return dynamo_backend(graph, inputs, **settings)


@blaming_the_release()
def _register_with_the_compiler() -> None:
    from compile_attn._integration import alignment, aoti, inductor

    ops = torch.ops.compile_attn
    operators.count_flops(ops.attention, flops.of_forward)
    operators.count_flops(ops.attention_backward, flops.of_backward)
    inductor.register()
    alignment.register()
    aoti.register()
    for vendor in _VENDORS:
        vendor.register()


# That takes seconds. No call or graph can hold an operator, not even a loaded one, before then.
operators.before_first_lookup("compile_attn", _register_with_the_compiler)
# Dynamo finds the back end by itself, unless this is a checkout that was never installed.
if not entry_points(group="torch_dynamo_backends", name="compile_attn"):
    operators.register_backend("compile_attn", backend)

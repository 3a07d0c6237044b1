"""What the nodes of a captured graph do, and where they come from."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable
from itertools import takewhile
from traceback import FrameSummary, walk_stack
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverloadPacket
from torch.utils.checkpoint import CheckpointPolicy

import compile_attn
from compile_attn._torch.operators import Operator


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


REALIZED = "inductor_realize_to_strides"  # In a node's meta: Inductor stores its result.
OVERWRITTEN_AFTERWARDS = "is_overwritten_afterwards"  # A key in the `meta` of an input.

_HOOKS = ("register_hook", "retain_grad")
_AUTOGRAD_EDITS = (*_HOOKS, "detach_", "requires_grad_")
_PLAIN_LIBRARIES = ("torch", "_operator", "operator", "builtins", "math", "einops")


def is_transparent(node: fx.Node) -> bool:
    """Whether the ATen operators that a node runs tell all that it does, its gradient included."""
    if node.op == "call_method":
        return node.target not in _AUTOGRAD_EDITS and hasattr(torch.Tensor, str(node.target))
    target = node.target
    if getattr(target, "__name__", "").partition(".")[0] in _AUTOGRAD_EDITS:
        return False
    if node.op != "call_function" or isinstance(target, HigherOrderOperator):
        return False
    if isinstance(target, Operator | OpOverloadPacket):
        return str(target).startswith(("aten.", "prims."))
    module = getattr(target, "__module__", None) or "torch"
    is_library = module.partition(".")[0] in _PLAIN_LIBRARIES
    return is_library and not module.startswith(("torch._dynamo", "torch.distributed"))


def adds_hook(node: fx.Node) -> bool:
    return node.op.startswith("call_") and _name_of(node) in _HOOKS


def calls_sdpa(node: fx.Node) -> bool:
    return _name_of(node).startswith("scaled_dot_product_attention")


def calls_linear(node: fx.Node) -> bool:
    return _name_of(node).partition(".")[0] == "linear"


def can_be_saved(placeholder: fx.Node) -> bool:
    """Whether backward may save this input. Dynamo's example does not show inference mode."""
    given = getattr(placeholder.meta.get("grapharg"), "example", None)
    is_inference = isinstance(given, torch.Tensor) and given.is_inference()
    return not (is_inference or placeholder.meta.get(OVERWRITTEN_AFTERWARDS))


def recompute_in_backward(node: fx.Node) -> None:
    """Has AOTAutograd save the node's inputs in place of its result, as within a checkpoint."""
    node.meta |= {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0}


def makes_dual_of_view(node: fx.Node) -> bool:
    """Whether it gives a tangent to a view of another tensor."""
    return _name_of(node) == "_make_dual" and example_of(node.all_input_nodes[0])._is_view()


def makes_new_symbols(node: fx.Node) -> bool:
    return bool(node.meta.get("unbacked_bindings"))


def is_erased(node: fx.Node) -> bool:
    return node._erased


def is_snapshot(node: fx.Node) -> bool:
    return str(node.target) == "compile_attn.snapshot.default"


def calls_in_custom_function(node: fx.Node) -> list[str]:
    """The names of what a custom autograd function calls in forward. Empty for other nodes."""
    if getattr(node.target, "__name__", "") != "autograd_function_apply":
        return []
    forward = node.args[0]
    assert isinstance(forward, fx.Node)
    nodes = getattr(node.graph.owning_module, str(forward.target)).graph.nodes
    return [str(x.target) for x in nodes if x.op.startswith("call_")]


def _name_of(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def frames_of(node: fx.Node) -> list[FrameSummary]:
    """The Python stack that made a node, outermost first."""
    found = re.findall(r'File "(.*?)", line (\d+), in (\S+)', node.meta.get("stack_trace") or "")
    return [FrameSummary(file, int(line), name, lookup_line=False) for file, line, name in found]


def users_frame(frames: Iterable[FrameSummary]) -> FrameSummary | None:
    """The innermost frame that is neither PyTorch's nor ours, if there is one."""
    pytorch, ours = (x.__path__[0] + os.sep for x in (torch, compile_attn))
    frames = [x for x in frames if not x.filename.startswith(ours)]
    outside = [x for x in frames if not x.filename.startswith(pytorch)]
    return next(reversed(outside or frames), None)


def frames_in_pytorch(frames: list[FrameSummary]) -> list[FrameSummary]:
    """Those of PyTorch's layers that the user's innermost frame has called."""
    libraries = tuple(x.__path__[0] + os.sep for x in (torch, compile_attn))
    inner = takewhile(lambda x: x.filename.startswith(libraries), reversed(frames))
    return [x for x in inner if x.name == "forward"]


def probes_for_a_causal_mask(frames: Iterable[FrameSummary]) -> bool:
    """Whether nn.Transformer, or a stack of its layers, is reading its mask on the host."""
    return any(x.name == "_detect_is_causal_mask" for x in frames)


def location_in(frames: Iterable[FrameSummary]) -> str:
    """The user's line. Dynamo keeps no frame of a PyTorch module that is compiled by itself."""
    frame = users_frame(frames)
    return f"{frame.filename}:{frame.lineno}" if frame else _running_line()


def _running_line() -> str:
    """The line of the call, from outside PyTorch and this package, that has led here."""
    libraries = {"torch", "compile_attn", *sys.stdlib_module_names}
    for frame, line in walk_stack(None):
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in libraries:
            return f"{frame.f_code.co_filename}:{line}"
    return "<unknown>:0"


def location_of(node: fx.Node) -> str:
    return location_in(frames_of(node))


def break_after(module: fx.GraphModule) -> str | None:
    """The location of the graph break that ends a graph."""
    reason = getattr(module, "compile_subgraph_reason", None)
    return location_in(reason.user_stack) if reason and reason.graph_break else None

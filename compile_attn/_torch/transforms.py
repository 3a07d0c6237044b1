"""`torch.func`: the transforms that are running, the tensors that they wrap, and their nodes."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._guards import TracingContext
from torch.autograd import forward_ad

_PARTS_OF_TRANSFORMS = frozenset(
    {"add_batch_dim", "remove_batch_dim", "wrap_for_grad", "unwrap_for_grad", "autograd_grad"}
    | {"make_dual", "unpack_dual", "set_fwd_grad_enabled", "set_tensor_requires_grad"}
    | {"set_inplace_requires_grad_allowed", "saved_tensors_hooks_disable"}
    | {"saved_tensors_hooks_enable", "push_dynamic_layer_stack", "pop_dynamic_layer_stack"}
)

_traced_a_level = threading.Event()


def precede_transforms(library: Any, name: str, kernel: Callable[..., Any]) -> None:
    """Register a kernel that gets each call under a transform, before any transform sees it."""
    library.impl(name, kernel, "FuncTorchDynamicLayerFrontMode")


def running_transforms() -> list[str]:
    """Their kinds, outermost first: "Vmap", "Grad", "Jvp" or "Functionalize"."""
    return [x.key().name for x in _functorch.get_interpreter_stack() or ()]


def in_forward_mode() -> bool:
    """Whether a dual level is open. A captured graph opens one behind the back of `forward_ad`.

    To test for that takes time, so calls do it only once a level has been seen in tracing.
    """
    if forward_ad._current_level >= 0:
        if TracingContext.try_get():
            _traced_a_level.set()
        return True
    if not _traced_a_level.is_set() and TracingContext.try_get() is None:
        return False
    try:
        torch._C._exit_dual_level(level=torch._C._enter_dual_level())
    except RuntimeError:  # Levels do not nest, and nothing else tells of one.
        return True
    return False


def announce_dual_levels(graph: fx.Graph) -> None:
    """Open them through `forward_ad`, so that `in_forward_mode` holds while the graph runs."""
    for node in graph.nodes:
        if _name_of(node) in ("enter_dual_level", "exit_dual_level"):
            node.target, node.args, node.kwargs = getattr(forward_ad, _name_of(node)), (), {}


def has_tangent(x: Tensor) -> bool:
    return forward_ad.unpack_dual(x, level=0).tangent is not None


@contextmanager
def outside_transforms() -> Iterator[int]:
    """Suspend all transforms. It yields how many samples their `vmap`s have together."""
    stack = _functorch.get_interpreter_stack() or ()
    vmaps = (_functorch.CVmapInterpreterPtr(x) for x in stack if x.key().name == "Vmap")
    samples = math.prod(x.batchSize() for x in vmaps)
    with temporarily_clear_interpreter_stack():
        yield samples


def is_wrapped(x: Tensor) -> bool:
    """Whether a transform has wrapped it."""
    return _functorch.is_functorch_wrapped_tensor(x)


def layers_of(x: Tensor) -> Iterator[Tensor]:
    """`x`, the tensor that it wraps, and so on. A batched layer hides what needs a gradient."""
    yield x
    if is_wrapped(x):
        yield from layers_of(_functorch.get_unwrapped(x))


def needs_gradient(x: Tensor) -> bool:
    return any(layer.requires_grad for layer in layers_of(x))


def count_vmaps(x: Tensor) -> int:
    """How many of them map it."""
    return sum(map(_functorch.is_batchedtensor, layers_of(x)))


def one_sample_of(x: Tensor) -> Tensor:
    """A tensor with the shape and the memory of `x`, and with no transform."""
    if not is_wrapped(x):
        return x
    inner = one_sample_of(_functorch.get_unwrapped(x))
    return (
        inner.select(_functorch.maybe_get_bdim(x), 0) if _functorch.is_batchedtensor(x) else inner
    )


def is_legacy_batched(x: Tensor) -> bool:
    """Whether `is_grads_batched` has batched it."""
    return _functorch.is_legacy_batchedtensor(x)


def transform_entered_by(node: fx.Node) -> str | None:
    """One of "vmap", "grad" and "jvp", or "dual" for a level of forward-mode AD."""
    name = _name_of(node)
    if name == "enter_dual_level":
        return "dual"
    return name.removesuffix("_increment_nesting") if name.endswith("_increment_nesting") else None


def leaves_transform(node: fx.Node) -> bool:
    return _name_of(node).endswith(("_decrement_nesting", "exit_dual_level"))


def samples_of(vmap: fx.Node) -> Any:
    """The batch size of the node that enters a `vmap`: a number, or the node that has it."""
    return vmap.args[0]


def belongs_to_a_transform(node: fx.Node) -> bool:
    """Whether it starts or ends one, or wraps, unwraps or differentiates tensors for one."""
    is_edge = transform_entered_by(node) is not None or leaves_transform(node)
    return is_edge or _name_of(node) in _PARTS_OF_TRANSFORMS


def gives_gradients(node: fx.Node) -> bool:
    return _name_of(node) == "autograd_grad"


def gives_tangent(node: fx.Node) -> bool:
    """Whether its second result is one."""
    return _name_of(node) == "unpack_dual"


def calls_autograd(node: fx.Node) -> bool:
    """Whether it takes gradients by autograd itself, and not through a transform."""
    return node.target == "backward" or _name_of(node) in ("grad", "backward")


def _name_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "").lstrip("_") if node.op == "call_function" else ""

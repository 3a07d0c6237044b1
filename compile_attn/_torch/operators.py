"""ATen's operators, their schemas, and the dispatcher. Importing this loads no compiler."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, reduce
from operator import or_
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map

from compile_attn._torch.transforms import has_tangent, in_forward_mode, is_legacy_batched

Operator: TypeAlias = torch._ops.OpOverload

# PyTorch's `context_parallel` puts another function in `torch.nn.functional`, while it is active.
sdpa = torch._C._nn.scaled_dot_product_attention
# What nn.MultiheadAttention and nn.TransformerEncoderLayer call for inference.
native_attention = torch._native_multi_head_attention
native_encoder_layer = torch._transformer_encoder_layer_fwd


def safe_softmax(x: Tensor) -> Tensor:
    """A softmax over the last axis that gives zeros for a row of -inf."""
    return torch.ops.aten._safe_softmax(x, -1)


def assert_async(condition: Tensor, message: str) -> None:
    """Raises `RuntimeError` on a CPU. Another device asserts, so that the host does not wait."""
    torch.ops.aten._assert_async.msg(condition, message)


def has_hint(number: torch.SymFloat) -> bool:
    """Whether its value in the call that is being traced is known."""
    return number.node.hint is not None


def share_memory(a: Tensor, b: Tensor) -> bool:
    return bool(torch._C._is_alias_of(a, b))  # type: ignore[attr-defined]


def arguments_of(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, in the order of the schema, with the defaults filled in."""
    return {
        a.name: args[n] if n < len(args) else kwargs.get(a.name, a.default_value)
        for n, a in enumerate(op._schema.arguments)
    }


def in_schema_order(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """All arguments of a `torch` function that is one ATen operator."""
    op = getattr(torch.ops.aten, function.__name__).default
    return list(arguments_of(op, args, kwargs).values())


def as_call(op: Operator, arguments: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The inverse of `arguments_of`."""
    by_keyword = {a.name: arguments[a.name] for a in op._schema.arguments if a.kwarg_only}
    return [x for name, x in arguments.items() if name not in by_keyword], by_keyword


def written_arguments(op: Operator) -> list[str]:
    if not op._schema.is_mutable:
        return []
    return [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]


def name_of(op: Operator) -> str:
    """An operator's name, as "add_" for aten.add_.Tensor. Other libraries' keep their namespace."""
    return str(op._schema.name).removeprefix("aten::")


def is_composite(op: Operator) -> bool:
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return op.namespace == "aten" and op.has_kernel_for_dispatch_key(key)


def before_first_lookup(namespace: str, prepare: Callable[[], None]) -> None:
    """Call `prepare` once, when anyone next asks `torch.ops.<namespace>` for an operator.

    A namespace is a module that caches its operators. Without those, it asks its `__getattr__`.
    """
    module = getattr(torch.ops, namespace)
    cached = {name: vars(module).pop(name) for name in module}
    module._dir.clear()  # Inductor looks up all that are listed, halfway through its own import.

    def look_up(name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        vars(module).update(cached)
        if vars(module).pop("__getattr__", None):
            module._dir.extend(cached)
            prepare()
        return getattr(module, name)

    vars(module)["__getattr__"] = look_up


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    """Name a back end for `torch.compile`. This loads Dynamo."""
    torch._dynamo.register_backend(backend, name)


def count_flops(packet: Any, formula: Callable[..., int]) -> None:
    """Give `FlopCounterMode` a formula, also if it is running, with its own copy of the table."""
    from torch.utils import flop_counter

    flop_counter.register_flop_formula(packet, get_raw=True)(formula)
    for mode in torch.utils._python_dispatch._get_current_dispatch_mode_stack():
        if isinstance(mode, flop_counter._FlopCounterMode):
            mode.counter.flop_registry.setdefault(packet, formula)


def precede_autograd(
    library: Any,
    name: str,
    compute: Callable[..., Any],
    transformed: Callable[..., Any] | None,
) -> None:
    """Register a kernel that routes a call before autograd sees it.

    Plain tensors with no gradient go straight to `compute`, which saves a second dispatch.
    PyTorch's autograd would silently drop tangents, so dual tensors go to `transformed`.
    """
    op, keys = getattr(getattr(torch.ops, library.ns), name).default, torch._C.DispatchKey

    def register(device: str) -> None:
        general = torch.library.get_kernel(op, f"Autograd{device}")
        backend = torch._C.DispatchKeySet(getattr(keys, device))
        plain = backend.add(getattr(keys, f"Autograd{device}")).raw_repr()

        def kernel(keyset: Any, *args: Any) -> Any:
            has_gradient = torch.is_grad_enabled() and torch._C._any_requires_grad(*args)
            is_idle = not has_gradient and keyset.raw_repr() == plain
            if is_idle and not in_forward_mode():
                return compute(*args)
            if not is_transformed([x for x in tree_leaves(args) if isinstance(x, Tensor)]):
                return general.call_boxed(keyset, *args)
            if transformed:
                return transformed(*args)
            raise NotImplementedError(f"{library.ns}::{name} has no derivative of its own")

        library.impl(name, kernel, f"Autograd{device}", with_keyset=True)

    for device in ("CPU", "CUDA", "PrivateUse1"):
        register(device)


def is_transformed(tensors: Sequence[Tensor]) -> bool:
    """Whether any has a tangent, is batched, or is being differentiated by `torch.func`."""
    tests = [is_functorch_wrapper] + [has_tangent] * in_forward_mode()
    return any(test(x) for test in tests for x in tensors)


def is_functorch_wrapper(x: Tensor) -> bool:
    """Whether it is batched, or is being differentiated by `torch.func`. It then has no storage."""
    return torch._C._functorch.is_functorch_wrapped_tensor(x) or is_legacy_batched(x)


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether no subclass, mode, transform or tracer would step in on a call with these tensors."""
    if torch.overrides.has_torch_function(tensors):
        return False
    keys = torch._C._dispatch_tls_local_include_set().raw_repr()
    for x in tensors:
        keys |= torch._C._dispatch_keys(x).raw_repr()
    return not keys & ~_plain_keys()


def are_idle(tensors: Sequence[Tensor]) -> bool:
    """Whether they are plain, and neither mode of autograd would record a call."""
    has_gradient = torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)
    return not (has_gradient or in_forward_mode()) and are_plain(tensors)


@cache
def _plain_keys() -> int:
    names = ["BackendSelect", "ADInplaceOrView"]
    names += [
        f"{kind}{device}" for kind in ("", "Autograd", "Autocast") for device in ("CPU", "CUDA")
    ]
    keys = (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)) for name in names)
    return reduce(or_, keys).raw_repr()


def offer_direct_call(
    op: Operator, compute: Callable[..., Any], tracked: Callable[..., Any] | None
) -> None:
    """Offer a way past the dispatcher, for plain tensors. It yields to whatever is watching.

    `tracked` stands in for `compute` while gradients are on.
    """

    def directly(*args: Any, **kwargs: Any) -> Any:
        is_watched = torch._C._len_torch_dispatch_stack() or torch.autograd._profiler_enabled()
        if is_watched or in_forward_mode():
            return op(*args, **kwargs)
        return ((tracked or op) if torch.is_grad_enabled() else compute)(*args, **kwargs)

    vars(op)["directly"] = directly


def direct_call(op: Operator) -> Callable[..., Any]:
    return vars(op)["directly"]

"""Fake tensors and symbolic sizes."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import (
    DataDependentOutputException as DataDependentOutputException,
)
from torch._subclasses.fake_tensor import (
    FakeTensor,
    FakeTensorMode,
)
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode as GuardOnDataDependentSymNode,
)
from torch.fx.experimental.symbolic_shapes import (
    StrictMinMaxConstraint,
    statically_known_true,
)

from compile_attn._torch.transforms import layers_of
from compile_attn._torch.unbacked import guess_at


def is_plain_fake(x: object) -> bool:
    """Whether `x` is a fake tensor that is dense, untransformed, and of no subclass but DTensor."""
    x = local_part(x)
    return type(x) is FakeTensor and x.layout == torch.strided and not x.is_nested


def is_distributed(x: object) -> bool:
    """Whether `x` is a DTensor. If nobody has imported that class, it is none."""
    return type(x) is getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def local_part(x: Any) -> Any:
    return x._local_tensor if is_distributed(x) else x


def fake_mode_of(examples: Sequence[object]) -> FakeTensorMode | None:
    return next((x.fake_mode for x in map(local_part, examples) if isinstance(x, FakeTensor)), None)


def fake_alias(mode: FakeTensorMode, example: Tensor) -> Tensor:
    """Another tensor on the same memory. The example of a constant may be a real tensor."""
    is_real = type(example) in (Tensor, torch.nn.Parameter) and not is_under_transform()
    return (mode.from_tensor(example, static_shapes=True) if is_real else example).detach()


def known_number(x: Tensor) -> Any:
    """The value of a one-element tensor that is a literal of the program, else None."""
    literal = x.constant if isinstance(x, FakeTensor) else x
    if literal is None or literal.numel() != 1:
        return None
    with real_execution():
        return literal.item()


def storage_id(x: Tensor) -> int:
    *_, innermost = layers_of(x)
    return int(local_part(innermost).untyped_storage()._cdata)


@contextmanager
def fake_execution(mode: FakeTensorMode) -> Iterator[None]:
    """Run operators as Dynamo did, and undo what they change of the thread's state."""
    with ExitStack() as stack:
        # A back end is given a mode of its own. DTensor may look there, and expects to find ours.
        if context := TracingContext.try_get():
            stack.callback(setattr, context, "fake_mode", context.fake_mode)
            context.fake_mode = mode
        stack.enter_context(mode)
        stack.enter_context(enable_python_dispatcher())
        if mode.shape_env is not None:
            stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        yield


def real_execution() -> AbstractContextManager[Any]:
    """Suspends the fake mode, and any other dispatch mode."""
    return torch.utils._python_dispatch._disable_current_modes()


def without_guards(mode: FakeTensorMode | None) -> AbstractContextManager[Any]:
    """A context that adds no guard, for a graph whose guards are final."""
    return mode.shape_env.suppress_guards() if mode and mode.shape_env else nullcontext()


def guard_on(condition: bool | torch.SymBool) -> bool:
    """Whether the condition holds in all calls, if need be because a guard now sees to that."""
    if isinstance(condition, bool) or statically_known_true(condition):
        return bool(condition)
    env, symbols = _shape_env(condition), condition.node.expr.free_symbols
    if condition.node.hint is None or env._suppress_guards_tls():  # None: it depends on data.
        return False
    return not (len(symbols) == 1 and symbols <= _pinned(env)) and bool(condition)


def guard_on_range(condition: bool | torch.SymBool) -> bool:
    """Like `guard_on`, for a condition that narrows sizes. False adds no guard."""
    if isinstance(condition, bool) or statically_known_true(condition):
        return bool(condition)
    return bool(condition.node.hint) and not _pinned(_shape_env(condition)) and guard_on(condition)


def may_be_zero(size: Any) -> bool:
    """Whether a size is zero, or could be in a later call. It guards against that if it can."""
    if isinstance(size, torch.SymInt) and (env := _shape_env(size))._suppress_guards_tls():
        # Export takes each size to be 2 or more, and its programs still accept less.
        loose = (x for x in size.node.expr.free_symbols if env.var_to_range[x].lower <= 2)
        if size.node.expr.subs(dict.fromkeys(loose, 0)).is_nonpositive:
            return True
    return not guard_on_range(size >= 1)


def _pinned(env: Any) -> set[Any]:
    """The sizes that got a range from `mark_dynamic`. Dynamo raises if a guard narrows one."""
    return {
        symbol_of(x.fake.shape[dim])
        for x in env.tracked_fakes or ()
        for dim, limit in enumerate(getattr(x.symbolic_context, "constraint_sizes", None) or ())
        if isinstance(limit, StrictMinMaxConstraint)
    }


def _shape_env(condition: torch.SymBool | torch.SymInt) -> Any:
    return condition.node.shape_env


def sdpa_kernel_for(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    """The ATen kernel that SDPA picks for these fake tensors. None if it has none for them."""
    names: list[str] = []

    class Spy(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            names.append(op._opname)
            return op(*args, **(kwargs or {}))

    mode = fake_mode_of([q])
    assert mode is not None
    # SDPA cannot choose for sizes that depend on data.
    with fake_execution(mode), without_guards(mode), Spy(), suppress(GuardOnDataDependentSymNode):
        torch.ops.aten.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    return next((x for x in names if x.startswith("_scaled_dot_product")), None)


def autocast_devices() -> tuple[str, ...]:
    """The device types that have autocast. The last is named by a vendor's package."""
    return "cpu", "cuda", torch._C._get_privateuse1_backend_name()


@contextmanager
def restoring_modes() -> Iterator[None]:
    """Restore the thread's modes: a graph may end, or fail, in `no_grad`, `autocast` or `vmap`."""
    depth = torch._C._functorch.get_dynamic_layer_stack_depth()
    with ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
        stack.enter_context(torch._C._PreserveDispatchKeyGuard())
        stack.callback(torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth, depth)
        for device in autocast_devices():
            stack.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
            stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
        yield


def is_under_transform() -> bool:
    return torch._C._functorch.peek_interpreter_stack() is not None


def symbol_of(x: Any) -> Any:
    """The sympy expression of a symbolic number. A plain number is returned as it is."""
    return x.node.expr if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool) else x


def size_from(symbol: Any, fake: Any) -> Any:
    """The inverse of `symbol_of`, among the sizes of the graph that has this tensor."""
    if isinstance(symbol, int):
        return symbol
    return fake.fake_mode.shape_env.create_symintnode(symbol, hint=None)


def hint_of(size: Any) -> int | None:
    """What a size was in the call that is being compiled. None if it depends on data."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return None if hint is None else int(hint)


def typical_of(size: Any) -> int:
    """`hint_of`, or a guess at a size that depends on data."""
    return guess_at(size) if (hint := hint_of(size)) is None else hint

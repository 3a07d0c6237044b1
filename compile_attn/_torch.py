"""Every private PyTorch name that we rely on, so that a new release is met in one place."""

from __future__ import annotations

import copy
import logging
import os
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from traceback import FrameSummary
from types import FrameType
from typing import Any, TypeAlias
from unittest import mock

import torch
import torch._dynamo
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._ops import HigherOrderOperator, OpOverloadPacket
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

__all__ = [
    "CustomGraphPass",
    "DataDependentOutputException",
    "FakeTensorMode",
    "TorchDispatchMode",
    "tree_leaves",
    "tree_map",
]

Operator: TypeAlias = torch._ops.OpOverload

# The hook into torch.compile

InductorBackend: Any = torch._TorchCompileInductorWrapper
register_backend = torch._dynamo.register_backend
lookup_backend: Any = torch._dynamo.lookup_backend
reset_compiled_code = torch._dynamo.reset


def with_joint_pass(backend: Any, wrap: Callable[[Sequence[Any]], CustomGraphPass]) -> Any:
    """A copy of an Inductor back end, with its passes over the joint graph replaced by one."""
    from torch._inductor import config

    given = backend.config.get("joint_custom_pre_pass", config.joint_custom_pre_pass)
    passes = given if isinstance(given, list | tuple) else [] if given is None else [given]
    backend = copy.copy(backend)
    backend.config = backend.config | {"joint_custom_pre_pass": wrap(passes)}
    return backend


def current_joint_pass() -> object:
    from torch._inductor import config

    return config.joint_custom_pre_pass


def inductor_attention_patterns() -> Iterator[Any]:
    """The entries by which Inductor fuses attention, if their `extra_check` is still its own."""
    from torch._inductor.fx_passes.joint_graph import patterns

    def name_of_search(check: Any) -> str:  # Entries have no names in torch 2.11.
        cells = getattr(check, "__closure__", None) or ()
        names = (getattr(cell.cell_contents, "__name__", "") for cell in cells)
        return next((name for name in names if name.startswith("_sfdp")), "")

    for entries in patterns.patterns.values():
        yield from (entry for entry in entries if name_of_search(entry.extra_check))


# Fake tensors and symbolic sizes


def is_plain_fake(x: object) -> bool:
    """Not a subclass such as DTensor, not sparse, and not wrapped by a function transform."""
    return type(x) is FakeTensor and x.layout == torch.strided and not x.is_nested


def fake_mode_of(examples: Sequence[object]) -> FakeTensorMode | None:
    return next((x.fake_mode for x in examples if isinstance(x, FakeTensor)), None)


def fake_alias(mode: FakeTensorMode, example: Tensor) -> Tensor:
    """Another tensor on the same memory. The example of a constant may be a real tensor."""
    is_real = type(example) in (Tensor, torch.nn.Parameter) and not is_under_transform()
    return (mode.from_tensor(example, static_shapes=True) if is_real else example).detach()


def known_number(x: Tensor) -> Any:
    """The value of a one-element tensor that is a literal of the program, else None."""
    literal = x.constant if isinstance(x, FakeTensor) else x
    if literal is None or literal.numel() != 1:
        return None
    with torch.utils._python_dispatch._disable_current_modes():
        return literal.item()


def storage_id(x: Tensor) -> int:
    return int(x.untyped_storage()._cdata)


@contextmanager
def fake_execution(mode: FakeTensorMode) -> Iterator[None]:
    """Run operators as Dynamo did, and undo what they change of the thread's state."""
    with ExitStack() as stack:
        stack.enter_context(mode)
        stack.enter_context(enable_python_dispatcher())
        if mode.shape_env is not None:
            stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        yield


def autocast_devices() -> tuple[str, ...]:
    """The last is "npu" once torch_npu is imported."""
    return "cpu", "cuda", torch._C._get_privateuse1_backend_name()


@contextmanager
def restoring_modes() -> Iterator[None]:
    """A graph may end, or fail, inside `no_grad`, `autocast` or `vmap`."""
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


def hint_of(size: Any) -> int | None:
    """What a size was in the call that is being compiled. None if it depends on data."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return None if hint is None else int(hint)


# Operators and Dynamo's graphs


def arguments_of(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """By name, in the order of the schema, with the defaults filled in."""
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
    """As "add_" for aten.add_.Tensor. Operators of other libraries keep their namespace."""
    return str(op._schema.name).removeprefix("aten::")


def is_composite(op: Operator) -> bool:
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return op.namespace == "aten" and op.has_kernel_for_dispatch_key(key)


def bypass_autograd_when_idle(library: Any, name: str, compute: Callable[..., Any]) -> None:
    """Plain tensors with no gradient go straight to `compute`, which saves a second dispatch."""
    op, keys = getattr(getattr(torch.ops, library.ns), name).default, torch._C.DispatchKey

    def register(device: str) -> None:
        general = torch.library.get_kernel(op, f"Autograd{device}")
        backend = torch._C.DispatchKeySet(getattr(keys, device))
        plain = backend.add(getattr(keys, f"Autograd{device}")).raw_repr()

        def kernel(keyset: Any, *args: Any) -> Any:
            has_gradient = torch.is_grad_enabled() and torch._C._any_requires_grad(*args)
            if has_gradient or keyset.raw_repr() != plain:
                return general.call_boxed(keyset, *args)
            return compute(*args)

        library.impl(name, kernel, f"Autograd{device}", with_keyset=True)

    for device in ("CPU", "CUDA"):
        register(device)


def bypass_dispatcher_in_inductor(op: Operator, compute: Callable[..., Any]) -> None:
    """Inductor's code has plain tensors, so it calls `compute` unless something is watching."""
    from torch._inductor.codegen import custom_extern_kernel_codegen as custom

    def directly(*args: Any, **kwargs: Any) -> Any:
        is_watched = torch._C._len_torch_dispatch_stack() or torch.autograd._profiler_enabled()
        return (op if is_watched or torch.is_grad_enabled() else compute)(*args, **kwargs)

    def write_call(node: Any, writeline: Any) -> None:
        from torch._inductor.virtualized import V

        node.python_kernel_name += ".directly"
        V.graph.wrapper_code.generate_fallback_kernel(node)

    vars(op)["directly"] = directly
    custom.CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{op}"] = custom.CustomCodegen(write_call)


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


_AUTOGRAD_EDITS = ("register_hook", "retain_grad", "detach_", "requires_grad_")
_PLAIN_LIBRARIES = ("torch", "_operator", "operator", "builtins", "math", "einops")


def is_transparent(node: fx.Node) -> bool:
    """Whether the ATen operators that a node runs tell all that it does, its gradient included."""
    if node.op == "call_method":
        return node.target not in _AUTOGRAD_EDITS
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


def makes_new_symbols(node: fx.Node) -> bool:
    return bool(node.meta.get("unbacked_bindings"))


def checkpointed_body(node: fx.Node) -> fx.GraphModule | None:
    if getattr(node.target, "__name__", "") != "tag_activation_checkpoint":
        return None
    body = node.args[0]
    assert isinstance(body, fx.Node)
    return getattr(node.graph.owning_module, str(body.target))


def calls_in_custom_function(node: fx.Node) -> list[str]:
    """The names of what a custom autograd function calls in forward. Empty for other nodes."""
    if getattr(node.target, "__name__", "") != "autograd_function_apply":
        return []
    forward = node.args[0]
    assert isinstance(forward, fx.Node)
    nodes = getattr(node.graph.owning_module, str(forward.target)).graph.nodes
    return [str(x.target) for x in nodes if x.op.startswith("call_")]


def hidden_bodies(node: fx.Node) -> list[fx.GraphModule]:
    """The graphs that a node such as `cond` runs. Of a custom function, only its forward."""
    if not isinstance(node.target, HigherOrderOperator) or checkpointed_body(node):
        return []
    names = [str(x.target) for x in node.all_input_nodes if x.op == "get_attr"]
    found = [getattr(node.graph.owning_module, name, None) for name in names]
    bodies = [x for x in found if isinstance(x, fx.GraphModule)]
    return bodies[:1] if node.target.__name__ == "autograd_function_apply" else bodies


def takes_derivatives(node: fx.Node) -> bool:
    """Whether the graph differentiates itself here. Our operator has no second derivative."""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    is_call = node.op.startswith("call_")
    return is_call and name.lstrip("_") in {
        "grad",
        "backward",
        "autograd_grad",
        "grad_increment_nesting",
        "jvp_increment_nesting",
        "enter_dual_level",
    }


def frames_of(node: fx.Node) -> list[FrameSummary]:
    """The Python stack that made a node, outermost first."""
    found = re.findall(r'File "(.*?)", line (\d+), in (\S+)', node.meta.get("stack_trace") or "")
    return [FrameSummary(file, int(line), name, lookup_line=False) for file, line, name in found]


def users_frame(frames: Iterable[FrameSummary]) -> FrameSummary | None:
    """The innermost that is not PyTorch's or ours, if there is such a one."""
    pytorch, ours = (os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))
    frames = [x for x in frames if not x.filename.startswith(ours)]
    outside = [x for x in frames if not x.filename.startswith(pytorch)]
    return next(reversed(outside or frames), None)


def location_in(frames: Iterable[FrameSummary]) -> str:
    frame = users_frame(frames)
    return f"{frame.filename}:{frame.lineno}" if frame else "<unknown>:0"


def location_of(node: fx.Node) -> str:
    return location_in(frames_of(node))


def break_after(module: fx.GraphModule) -> str | None:
    """The location of the graph break that ends a graph."""
    reason = getattr(module, "compile_subgraph_reason", None)
    return location_in(reason.user_stack) if reason and reason.graph_break else None


# What nn.MultiheadAttention and nn.TransformerEncoderLayer call for inference.
native_attention = torch._native_multi_head_attention
native_encoder_layer = torch._transformer_encoder_layer_fwd


def safe_softmax(x: Tensor) -> Tensor:
    """A softmax over the last axis that gives zeros for a row of -inf."""
    return torch.ops.aten._safe_softmax(x, -1)


# Watching Dynamo

CompiledModule = torch._dynamo.OptimizedModule


def is_compiled(function: Any) -> bool:
    is_wrapped = isinstance(function, CompiledModule) or "_torchdynamo_orig_callable" in getattr(
        function, "__dict__", ()
    )
    return is_wrapped or getattr(function, "_compiled_call_impl", None) is not None


def original_of(module: Any) -> Any:
    return module._orig_mod if isinstance(module, CompiledModule) else module


def is_entry_to_compiled_code(frame: FrameType) -> bool:
    return frame.f_code.co_name == "compile_wrapper"


def module_called_in(frame: FrameType) -> torch.nn.Module | None:
    is_call = frame.f_code.co_name in ("_call_impl", "_wrapped_call_impl")
    called = original_of(frame.f_locals.get("self")) if is_call else None
    return called if isinstance(called, torch.nn.Module) else None


def modules_of(node: fx.Node) -> list[tuple[str, str]]:
    """The id, as text, and the source expression of each module that was called to make a node."""
    stack = node.meta.get("nn_module_stack") or {}
    return [(key.partition("@")[0], source) for key, (source, _) in stack.items()]


@contextmanager
def listening_for_breaks(listen: Callable[[str, list[FrameSummary]], None]) -> Iterator[None]:
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Translator

    log = Translator.log_graph_break

    def log_and_tell(self: Any, code_options: Any, reason: str, exc: Any) -> None:
        if not exc.logged:
            listen(str(getattr(exc, "msg", exc)), list(getattr(exc, "real_stack", None) or []))
        log(self, code_options, reason, exc)

    logger = logging.getLogger("torch._dynamo")  # It would warn of some breaks at length.
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(Translator, "log_graph_break", log_and_tell))
        if logger.getEffectiveLevel() == logging.WARNING:
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def backward_uncompiled() -> Any:
    """Else Dynamo would trace the Python in a backward pass that a compiled function starts."""
    engine = torch.compiler.disable(torch.autograd._engine_run_backward)
    return mock.patch.object(torch.autograd, "_engine_run_backward", engine)


@contextmanager
def leaving_no_compiled_code() -> Iterator[None]:
    """What Dynamo compiles and learns here is forgotten, and what it had before stays."""
    from torch._dynamo import config, convert_frame, pgo, utils
    from torch._dynamo.guards import DeletedGuardManagerWrapper

    frames = torch._C._dynamo.eval_frame

    def entries() -> list[tuple[Any, list[Any]]]:
        codes = filter(None, (reference() for reference in convert_frame.input_codes.seen))
        return [(code, frames._debug_get_cache_entry_list(code)) for code in codes]

    before = entries()
    kept = {id(x.code): x.code for _, listed in before for x in listed}
    room = config.recompile_limit + max((len(listed) for _, listed in before), default=0)
    for code in (code for code, listed in before if not listed):
        frames.reset_code(code)  # A frame that was skipped must tell us why again.
    counters = copy.deepcopy(utils.counters)
    try:
        with mock.patch.object(pgo, "_CODE_STATE", None), config.patch(recompile_limit=room):
            yield
    finally:
        utils.counters.clear()
        utils.counters.update(counters)
        for code, listed in entries():
            added = [x for x in listed if id(x.code) not in kept]
            if len(added) == len(listed):
                frames.reset_code(code)
                continue
            for entry in added:  # It cannot be removed, but it need not count as a recompilation.
                retired = DeletedGuardManagerWrapper("compile_attn.explain has ended")
                retired.id_matched_objs = {"": weakref.ref(torch)}
                if (state := entry.guard_manager.extra_state) is not None:
                    state.invalidate(entry, retired)


class Bystander(TorchDispatchMode):
    """A dispatch mode that sees compiled code run, and does not stop Dynamo from compiling it."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, Operator) or op.namespace == "prim":
            return op(*args, **kwargs)
        if is_composite(op):  # As under inference_mode.
            with self:
                return op.decompose(*args, **kwargs)
        return self.run(op, args, kwargs)

    def run(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def version_of(x: Tensor) -> int | None:
    return None if x.is_inference() else int(x._version)


def set_version(x: Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((x,), (version,))

"""Watching Dynamo and the compiled code at work, for the diagnostics."""

from __future__ import annotations

import copy
import inspect
import logging
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from traceback import FrameSummary
from types import FrameType
from typing import Any, cast

import torch
import torch._dynamo
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch.utils._python_dispatch import TorchDispatchMode

from compile_attn._torch.operators import Operator, is_composite, tree_leaves
from compile_attn._torch.patching import replaced

CompiledModule = torch._dynamo.OptimizedModule


def is_compiled(function: Any) -> bool:
    is_wrapped = isinstance(function, CompiledModule) or "_torchdynamo_orig_callable" in getattr(
        function, "__dict__", ()
    )
    return is_wrapped or getattr(function, "_compiled_call_impl", None) is not None


def has_compiled_parts(module: torch.nn.Module) -> bool:
    """Whether calling `module` runs compiled code: its own, its `forward`'s or a submodule's."""
    return any(is_compiled(x) or is_compiled(x.forward) for x in module.modules())


def original_of(module: Any) -> Any:
    return module._orig_mod if isinstance(module, CompiledModule) else module


def is_entry_to_compiled_code(frame: FrameType) -> bool:
    return frame.f_code.co_name == "compile_wrapper"


def is_plumbing(frame: FrameType) -> bool:
    """Whether the frame is of PyTorch's private modules, such as those that call a mode."""
    return str(frame.f_globals.get("__name__")).startswith("torch._")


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

    def log_and_tell_in_2_10(self: Any, options: Any, reason: str, user_stack: Any = None) -> None:
        message = re.search(r".*\n  Explanation: (?s:.*)", reason)  # It may follow a preamble.
        frames = user_stack or torch._guards.TracingContext.extract_stack()
        listen(message[0] if message else reason, list(frames))
        cast(Any, log)(self, options, reason, user_stack)

    logs = log_and_tell if "exc" in inspect.signature(log).parameters else log_and_tell_in_2_10
    logger = logging.getLogger("torch._dynamo")  # It would warn of some breaks at length.
    with ExitStack() as stack:
        stack.enter_context(replaced(Translator, "log_graph_break", logs))
        if logger.getEffectiveLevel() == logging.WARNING:
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


@contextmanager
def listening_for_backends(listen: Callable[[Any], None]) -> Iterator[None]:
    """Tells the back end that each compiled call was given, unless it is the default one.

    A forced back end hides it from everyone else.
    """
    from torch._dynamo.eval_frame import _callback_from_stance

    def tell_and_choose(callback: Any) -> Any:
        backend = callback
        while hasattr(backend, "_torchdynamo_orig_backend"):
            backend = backend._torchdynamo_orig_backend
        if callback and not isinstance(backend, torch._TorchCompileInductorWrapper):
            listen(getattr(backend, "compiler_fn", backend))
        return _callback_from_stance(callback)

    with replaced(torch._dynamo.eval_frame, "_callback_from_stance", tell_and_choose):
        yield


@contextmanager
def capturing_as_under_fullgraph(listen: Callable[[], None]) -> Iterator[None]:
    """Tells of each call with `fullgraph=True`, and has it capture `.item()` and `nonzero`.

    A forced back end drops that option, and would break the graph there.
    """
    from torch._dynamo import config
    from torch._dynamo.eval_frame import _callback_from_stance

    names = ("capture_scalar_outputs", "capture_dynamic_output_shape_ops")
    with ExitStack() as patches:

        def choose(callback: Any) -> Any:
            if callback:
                patches.close()
            if getattr(getattr(callback, "_torchdynamo_orig_backend", None), "_one_graph", False):
                patches.enter_context(config.patch(dict.fromkeys(names, True)))
                listen()
            return _callback_from_stance(callback)

        with replaced(torch._dynamo.eval_frame, "_callback_from_stance", choose):
            yield


def backward_uncompiled() -> Any:
    """Keep Dynamo from tracing the Python of a backward pass that compiled code starts."""
    engine = torch.compiler.disable(torch.autograd._engine_run_backward)
    return replaced(torch.autograd, "_engine_run_backward", engine)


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
        with replaced(pgo, "_CODE_STATE", None), config.patch(recompile_limit=room):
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
                _invalidate(entry, retired)


def _invalidate(entry: Any, replacement: Any) -> None:
    if invalidate := getattr(torch._dynamo.guards, "_invalidate_cache_entry", None):  # From 2.16.
        invalidate(entry.guard_manager, replacement)
    elif (state := entry.guard_manager.extra_state) is not None:
        state.invalidate(entry, replacement)


class Bystander(TorchDispatchMode):
    """A dispatch mode that sees compiled code run, and does not stop Dynamo from compiling it."""

    supports_higher_order_operators = True
    sees_inside_subclasses = False  # Whether it gets the operators on a wrapper's inner tensors.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @torch._disable_dynamo  # From torch 2.11 on, every mode gets this.
    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, Operator) or op.namespace == "prim":
            return op(*args, **kwargs)
        if FakeTensor in types:  # As when DTensor works out a result's shape.
            return op(*args, **kwargs)
        if types and self.sees_inside_subclasses:
            return NotImplemented
        # As under inference_mode. Other tensors may have their own kernel, even for `dim`.
        if all(map(_is_ordinary, tree_leaves((args, kwargs)))) and is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        return self.run(op, args, kwargs)

    def run(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def is_wrapper(x: Tensor) -> bool:
    """Whether `x` is of a subclass that handles operators itself, as jagged tensors do."""
    return torch._C._dispatch_keys(x).has(torch._C.DispatchKey.Python)


def is_traced(x: Tensor) -> bool:
    """Whether `x` only stands for a tensor, as when autograd looks into the body of a region."""
    return is_fake(x)


def _is_ordinary(x: object) -> bool:
    if not isinstance(x, Tensor):
        return True
    return not (is_wrapper(x) or x.is_nested or x.is_quantized) and x.layout == torch.strided


def version_of(x: Tensor) -> int | None:
    return None if x.is_inference() else int(x._version)


def set_version(x: Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((x,), (version,))

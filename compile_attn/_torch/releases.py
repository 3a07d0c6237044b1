"""Says so clearly when a release of PyTorch has moved a private name."""

from __future__ import annotations

import pkgutil
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

TESTED = "2.10, 2.11, 2.13 and 2.16"
# The private names that are looked up late. Others are missed as our modules are imported.
_FOR_FUSION = (
    "torch._C.DispatchKey.CompositeImplicitAutograd",
    "torch._C._PreserveDispatchKeyGuard",
    "torch._C._any_requires_grad",
    "torch._C._dispatch_keys",
    "torch._C._dispatch_tls_local_include_set",
    "torch._C._enter_dual_level",
    "torch._C._exit_dual_level",
    "torch._C._functorch.CVmapInterpreterPtr",
    "torch._C._functorch.get_dynamic_layer_stack_depth",
    "torch._C._functorch.get_interpreter_stack",
    "torch._C._functorch.get_unwrapped",
    "torch._C._functorch.is_batchedtensor",
    "torch._C._functorch.is_functorch_wrapped_tensor",
    "torch._C._functorch.is_legacy_batchedtensor",
    "torch._C._functorch.maybe_get_bdim",
    "torch._C._functorch.peek_interpreter_stack",
    "torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth",
    "torch._C._get_privateuse1_backend_name",
    "torch._C._is_alias_of",
    "torch._C._len_torch_dispatch_stack",
    "torch.autograd._profiler_enabled",
    "torch.autograd.forward_ad._current_level",
    "torch.ops.aten._assert_async.msg",
    "torch.ops.aten._safe_softmax",
    "torch.utils._python_dispatch._disable_current_modes",
)
FOR_INDUCTOR = (
    "torch._inductor.config",
    "torch._inductor.fx_passes.joint_graph.patterns",
    "torch._inductor.virtualized.V",
)
FOR_WATCHING = (
    "torch._C._autograd._unsafe_set_version_counter",
    "torch._C._dynamo.eval_frame._debug_get_cache_entry_list",
    "torch._dynamo.convert_frame.input_codes",
    "torch._dynamo.eval_frame._callback_from_stance",
    "torch._dynamo.guards.DeletedGuardManagerWrapper",
    "torch._dynamo.pgo._CODE_STATE",
    "torch._dynamo.symbolic_convert.InstructionTranslatorBase.log_graph_break",
    "torch._dynamo.utils.counters",
    "torch._guards.TracingContext.extract_stack",
    "torch.autograd._engine_run_backward",
)


class UnknownRelease(ImportError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"compile_attn does not work with torch {torch.__version__}: {cause}. It is tested with"
            f" torch {TESTED}. Install one of those, or a newer compile_attn."
        )


@contextmanager
def blaming_the_release() -> Iterator[None]:
    """Turn a name that is missing while our modules import into an error about the release."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        if isinstance(error, UnknownRelease) or not re.search(r"'torch[.']", str(error)):
            raise
        raise UnknownRelease(str(error)) from error


def require_names(*further: str) -> None:
    """Check the names for fusion and any `further` ones, before a compilation would miss them."""
    if missing := [name for name in (*_FOR_FUSION, *further) if not _exists(name)]:
        raise UnknownRelease(f"it has no {', '.join(missing)}")


def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True

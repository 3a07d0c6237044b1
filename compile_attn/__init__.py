"""Write attention as plain PyTorch, and let `torch.compile` turn it into one fused kernel.

    compile_attn.enable()
    model = torch.compile(model)

A Dynamo graph goes in, and comes out with one operator for each attention site. To read the source,
start with `_ir`, then `patterns`, `lowerings` and `_integration`, which ties them to PyTorch.
`functional`, `_diagnostics` and `_cli` stand on top. docs/architecture.md follows one site through
all of it.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

from compile_attn import _logging
from compile_attn._torch import releases as _releases

if TYPE_CHECKING:
    from compile_attn import functional
    from compile_attn._diagnostics.explain import explain
    from compile_attn._diagnostics.report import Report
    from compile_attn._export import fuse_exported
    from compile_attn._integration.exclusion import exclude
    from compile_attn._integration.strict import UnfusedAttentionError
    from compile_attn._switch import disable, enable

__all__ = [
    "Report",
    "UnfusedAttentionError",
    "disable",
    "enable",
    "exclude",
    "explain",
    "functional",
    "fuse_exported",
]
__version__ = "0.1.0"

# These load PyTorch's compiler, which takes seconds, so each waits for its first use.
_MODULES = {
    "Report": "_diagnostics.report",
    "UnfusedAttentionError": "_integration.strict",
    "disable": "_switch",
    "enable": "_switch",
    "exclude": "_integration.exclusion",
    "explain": "_diagnostics.explain",
    "functional": "functional",
    "fuse_exported": "_export",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with _releases.blaming_the_release():
        module = _import_module(f"{__name__}.{_MODULES[name]}")
    return globals().setdefault(name, module if name == _MODULES[name] else getattr(module, name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_logging.configure_from_environment()
with _releases.blaming_the_release():
    _import_module(f"{__name__}._registrations")

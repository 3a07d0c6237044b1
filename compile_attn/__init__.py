"""Write attention as plain PyTorch, and let `torch.compile` turn it into one fused kernel.

compile_attn.enable()
model = torch.compile(model)
"""

from compile_attn import functional
from compile_attn._diagnostics.explain import explain
from compile_attn._diagnostics.report import Report
from compile_attn._exclusion import exclude
from compile_attn._logging import configure_from_environment as _configure_logging
from compile_attn._strict import UnfusedAttentionError
from compile_attn._switch import disable, enable

__all__ = [
    "Report",
    "UnfusedAttentionError",
    "disable",
    "enable",
    "exclude",
    "explain",
    "functional",
]
__version__ = "0.1.0"

_configure_logging()

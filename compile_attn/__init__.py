"""Write attention as plain PyTorch, and let `torch.compile` turn it into one fused kernel.

compile_attn.enable()
model = torch.compile(model)
"""

from compile_attn._switch import disable, enable

__all__ = ["disable", "enable"]
__version__ = "0.1.0"

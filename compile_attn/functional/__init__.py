"""The functions of kernel libraries, by their own names and arguments, on every device.

They need no `enable()`, and work with and without `torch.compile`.
"""

from compile_attn.functional._ascend import npu_fusion_attention, npu_fusion_attention_grad

__all__ = ["npu_fusion_attention", "npu_fusion_attention_grad"]

"""What only Ascend needs of the integration; see `vendors.Vendor`.

dropout        moves seeds to the host, before autograd
passes         runs these two after autograd:
shared_masks   has a graph build the vendor's masks once
uncaptured     keeps calls that need the host out of device graphs
"""

from compile_attn._integration.npu.dropout import keep_off_the_vendors_stream as after_fusion
from compile_attn._integration.npu.dropout import leaves_to_tiled
from compile_attn._integration.npu.passes import register

__all__ = ["CASTS", "SDPA_KERNELS", "after_fusion", "leaves_to_tiled", "register"]

CASTS = ("npu::_npu_dtype_cast", "npu::npu_dtype_cast")  # As in `softmax(dtype=...)`.
SDPA_KERNELS = ("npu::npu_fusion_attention",)

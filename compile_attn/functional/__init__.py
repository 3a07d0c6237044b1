"""The functions of kernel libraries, by their own names and arguments, on every device.

They need no `enable()`, and work with and without `torch.compile`. A library's arguments go in, a
Spec is built from them, and the operator's results come out in the library's form. Read in this
order:

    _flash, _flash_qkvpacked, _rocm, _gated   the public functions, with `_checks` and `_rotary`
    _cache, _packed                           KV caches, and varlen sequences
    _attend, _formulas                        their common options, and the Spec for those
    _site                                     calls the operator
    _ascend, _ascend_shared_kv                the npu_* functions, which build their own Specs
"""

from compile_attn.functional._ascend import npu_fusion_attention, npu_fusion_attention_grad
from compile_attn.functional._ascend_shared_kv import npu_sparse_attn_shared_kv
from compile_attn.functional._flash import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)
from compile_attn.functional._flash_qkvpacked import (
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from compile_attn.functional._gated import attn_decoding_one_step
from compile_attn.functional._rocm import attention_decode, attention_prefill
from compile_attn.functional._rocm_metadata import MetaData

__all__ = [
    "MetaData",
    "attention_decode",
    "attention_prefill",
    "attn_decoding_one_step",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "npu_fusion_attention",
    "npu_fusion_attention_grad",
    "npu_sparse_attn_shared_kv",
]

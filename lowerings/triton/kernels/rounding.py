"""What a result of 16 bits lost to rounding; see `Outputs.remainder`.

It is rounded at the end. Before that its weights were, while their sum was not, so the values'
common part comes out too large or too small. A row's `drift` says by what share.
"""

import triton
import triton.language as tl

from compile_attn._ir.call import REMAINDER_GAIN

_GAIN = tl.constexpr(REMAINDER_GAIN)
_UNPACK = tl.constexpr("shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;")


@triton.jit
def add_excess(
    excess: tl.tensor, weights: tl.tensor, dtype: tl.constexpr, F: tl.constexpr
) -> tl.tensor:
    """What rounding adds to each row's weights. Their factor, mostly 0 or 1, comes later."""
    if F.tracks_drift:
        excess += tl.sum(rounded(weights, dtype, F) - weights, 1)
    return excess


@triton.jit
def drift_of(excess: tl.tensor, total: tl.tensor) -> tl.tensor:
    return excess / tl.where(total == 0, 1.0, total)


@triton.jit
def remainder_of(
    result: tl.tensor, drift: tl.tensor, dtype: tl.constexpr, F: tl.constexpr
) -> tl.tensor:
    return ((tl.fma(result, -drift, result) - rounded(result, dtype, F)) * _GAIN).to(dtype)


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr, F: tl.constexpr) -> tl.tensor:
    """In pairs, since NVIDIA rounds a single bfloat16 on the unit that exponentials keep busy."""
    narrow = x.to(dtype)
    if F.may_use_ptx and dtype == tl.bfloat16:
        x = tl.inline_asm_elementwise(_UNPACK, "=r,=r,r", [narrow], x.dtype, is_pure=True, pack=2)
    else:
        x = narrow.to(tl.float32)
    return x

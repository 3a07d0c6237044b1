"""Computes the residual: what a 16-bit result lost to rounding; see `Outputs.residual`.

The result is rounded at the end. Before that its weights were, while their sum was not, so the
values' common part comes out too large or too small. A row's `drift` says by what share.
"""

import triton
import triton.language as tl

from compile_attn._ir.call import RESIDUAL_GAIN

_GAIN = tl.constexpr(RESIDUAL_GAIN)
_LARGEST_DRIFT = tl.constexpr(2.0**-7)  # Twice what bfloat16 can add to weights of one sign.
_UNPACK = tl.constexpr("shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;")


@triton.jit
def no_drift(like: tl.tensor) -> tl.tuple:
    """Two sums for each row: what rounding has added to its weights, and those weights."""
    return tl.zeros_like(like), tl.zeros_like(like)


@triton.jit
def rescale_drift(sums: tl.tuple, rescale: tl.tensor) -> tl.tuple:
    return sums[0] * rescale, sums[1] * rescale


@triton.jit
def track_drift(
    sums: tl.tuple, weights: tl.tensor, dtype: tl.constexpr, F: tl.constexpr
) -> tl.tuple:
    """Add a tile to the two sums. `weights` are P after any dropout or other factor."""
    excess, mass = sums
    if F.keeps_residual:
        excess += tl.sum(rounded(weights, dtype, F) - weights, 1)
        if F.is_weighted:  # Else the softmax has this sum.
            mass += tl.sum(weights, 1)
    return excess, mass


@triton.jit
def drift_of(sums: tl.tuple, row_sum: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Each row's drift. Zero where weights of both signs cancel, and leave no common part."""
    mass = sums[1] if F.is_weighted else row_sum
    return tl.where(tl.abs(sums[0]) < tl.abs(mass) * _LARGEST_DRIFT, sums[0] / mass, 0.0)


@triton.jit
def residual_of(
    result: tl.tensor, drift: tl.tensor, dtype: tl.constexpr, F: tl.constexpr
) -> tl.tensor:
    """What the exact result exceeds its rounded form by, times `RESIDUAL_GAIN`."""
    return ((tl.fma(result, -drift, result) - rounded(result, dtype, F)) * _GAIN).to(dtype)


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr, F: tl.constexpr) -> tl.tensor:
    """`x` rounded to `dtype`, in float32.

    On NVIDIA bfloat16 goes in pairs: a single one takes the unit that exponentials keep busy.
    """
    narrow = x.to(dtype)
    if F.may_use_ptx and dtype == tl.bfloat16:
        x = tl.inline_asm_elementwise(_UNPACK, "=r,=r,r", [narrow], x.dtype, is_pure=True, pack=2)
    else:
        x = narrow.to(tl.float32)
    return x

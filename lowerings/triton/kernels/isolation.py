"""Keeps a NaN or infinity from crossing a masked pair; see `Spec.isolates`.

A matrix product spreads one, since zero times NaN is NaN. Guarding every product would slow all
calls down, so the kernels run unguarded, and a tile whose result is not finite is recomputed.
"""

import triton
import triton.language as tl

from compile_attn.lowerings.triton.kernels.memory import addresses

# A NaN spreads to all rows of a tile, and no tile has fewer. So one row in this many will show it.
SAMPLED = tl.constexpr(16)


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x.to(tl.float32)) < float("inf")


@triton.jit
def has_nonfinite(x: tl.tensor) -> tl.tensor:
    return tl.min(is_finite(x).to(tl.int32)) == 0


@triton.jit
def is_tainted(
    x: tl.tuple,
    own: tl.tuple,
    length: tl.tensor,
    ROWS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    """Whether a NaN may have spread to x[b, h, start : start + ROWS], for `own` = (b, h, start)."""
    b, h, start = own
    rows = start + SAMPLED * tl.arange(0, ROWS // SAMPLED)[:, None]
    columns = tl.arange(0, PADDED)[None, :]
    sample = tl.load(addresses(x, b, h, rows, columns), (rows < length) & (columns < HEAD_DIM), 0.0)
    return has_nonfinite(sample)


@triton.jit
def weigh(
    factors: tl.tensor,
    rows: tl.tensor,
    acc: tl.tensor,
    ISOLATES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """acc + factors @ rows. If it ISOLATES, a factor of zero stops a row that is not finite."""
    if ISOLATES:
        is_sound = tl.min(is_finite(rows).to(tl.int32), 1) == 1
        factors = tl.where(is_sound[None, :] | (factors == 0), factors, float("nan"))
        rows = tl.where(is_finite(rows), rows, tl.zeros_like(rows))
    return tl.dot(factors.to(rows.dtype), rows, acc, input_precision=PRECISION)

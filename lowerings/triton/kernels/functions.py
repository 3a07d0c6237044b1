"""The functions that generated formulas call. Each behaves as its PyTorch namesake."""

import triton
import triton.language as tl


@triton.jit
def constant(number: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    return tl.full((), number, dtype)


@triton.jit
def inside(at: tl.tuple, call: tl.tuple) -> tl.tensor:
    return (at.i < call.queries) & (at.j < call.keys)


@triton.jit
def first_of(first: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """An index within the block of a tile: its first, or all where the kernel names none."""
    if first is not None:
        indices = first
    return indices


@triton.jit
def load_captured(
    address: tl.tensor,
    at: tl.tuple,
    call: tl.tuple,
    BY_QUERY: tl.constexpr,
    BY_KEY: tl.constexpr,
    FULL: tl.constexpr,
) -> tl.tensor:
    """A load from a captured tensor, bounds-checked along the sides that it varies with."""
    if FULL or not (BY_QUERY or BY_KEY):
        x = tl.load(address)
    elif BY_QUERY and BY_KEY:
        x = tl.load(address, inside(at, call), 0)
    elif BY_QUERY:
        x = tl.load(address, at.i < call.queries, 0)
    else:
        x = tl.load(address, at.j < call.keys, 0)
    return x


@triton.jit
def prefetch(addresses: tl.tensor) -> tl.tensor:
    """NVIDIA's request for these lines of 128 bytes, into L2."""
    return tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [addresses], tl.int32, False, 1
    )


@triton.jit
def tile(
    x: tl.tensor, like: tl.tensor, at: tl.tuple, call: tl.tuple, FULL: tl.constexpr
) -> tl.tensor:
    """`x` in the shape of the tile, and zero where the tile overhangs the matrix."""
    x, _ = tl.broadcast(x.to(tl.float32), like)
    if not FULL:
        x = tl.where(inside(at, call), x, 0.0)
    return x


@triton.constexpr_function
def _tile_axis(rank: int) -> int | None:
    """The axis that holds one side of a tile. Of three, the first two count tiles."""
    return 2 if rank == 3 else None


@triton.jit
def tile_min(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.int1:
        least = tl.min(x.to(tl.int32), _tile_axis(len(x.shape))) != 0
    else:
        least = tl.min(x, _tile_axis(len(x.shape)))
    return least


@triton.jit
def tile_max(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.int1:
        most = tl.max(x.to(tl.int32), _tile_axis(len(x.shape))) != 0
    else:
        most = tl.max(x, _tile_axis(len(x.shape)))
    return most


@triton.jit
def where(condition: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(condition, a, b)


select_once = where  # The Hopper kernels have their own.


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp(x)


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    return tl.log(x)


@triton.jit
def log2(x: tl.tensor) -> tl.tensor:
    return tl.log2(x)


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    size = tl.exp2(exponent * tl.log2(tl.abs(base)))
    of_negative = tl.where(tl.floor(exponent / 2) * 2 == exponent, size, -size)
    of_negative = tl.where(tl.floor(exponent) == exponent, of_negative, float("nan"))
    found = tl.where(base == 1, 1.0, tl.where(base < 0, of_negative, size))
    return tl.where(exponent == 0, 1.0, found)


@triton.jit
def sin(x: tl.tensor) -> tl.tensor:
    return tl.sin(x)


@triton.jit
def cos(x: tl.tensor) -> tl.tensor:
    return tl.cos(x)


@triton.jit
def floor(x: tl.tensor) -> tl.tensor:
    return tl.floor(x)


@triton.jit
def absolute(x: tl.tensor) -> tl.tensor:
    return tl.abs(x)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a < b) | (a != a), a, b)


@triton.jit
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    rest = a % b  # Triton divides towards zero.
    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@triton.jit
def floor_div(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    quotient = a // b
    return tl.where((quotient * b != a) & ((a < 0) != (b < 0)), quotient - 1, quotient)


@triton.jit
def mix(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    x = a.to(tl.uint32) ^ b.to(tl.uint32)
    x = (x ^ (x >> 16)) * tl.cast(0x85EBCA6B, tl.uint32)
    x = (x ^ (x >> 13)) * tl.cast(0xC2B2AE35, tl.uint32)
    return (x >> 1).to(tl.int32)


@triton.jit
def draw(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return ((a.to(tl.uint32) * 2 + 1) * (b.to(tl.uint32) * 2 + 1) >> 1).to(tl.int32)


@triton.jit
def round_to_bfloat16(x: tl.tensor) -> tl.tensor:
    return x.to(tl.bfloat16, fp_downcast_rounding="rtne").to(tl.float32)


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(x)


@triton.jit
def erf(x: tl.tensor) -> tl.tensor:
    return tl.erf(x)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def log_sigmoid(x: tl.tensor) -> tl.tensor:
    return minimum(x, 0.0) - tl.log(1 + tl.exp(-tl.abs(x)))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """tanh from `exp`. Near zero, where that form cancels, the Taylor series takes over."""
    square = x * x
    series = x * (
        1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    )
    return tl.where(square < 0.09, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def rough_tanh(x: tl.tensor) -> tl.tensor:
    """NVIDIA's `tanh.approx`. It is good to 11 bits, which is as much as 16-bit eager keeps."""
    return tl.inline_asm_elementwise(
        "tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1
    )

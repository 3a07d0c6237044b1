"""Decodes keys and values of 8 bits: int8, uint8, and float8 as e4m3 or e5m2.

They are loaded in pairs of neighbouring features, since `ldmatrix` can transpose only 16 bits. A
pair gives one element to a tile of the even features, and one to a tile of the odd ones.

A GPU converts integers too slowly to keep up with its memory. So a byte is set into the mantissa of
a power of two, which is then subtracted.
"""

import triton
import triton.language as tl

from compile_attn.lowerings.triton.kernels.arguments import Features

# Each takes two pairs in $1, and leaves their even or their odd features in $0. Triton keeps an asm
# with two results out of a matmul's layout, and `ptxas` merges what two of these have in common.
_E4M3 = """.reg .b16 a, b, a0, a1, b0, b1; .reg .b32 x, y; mov.b32 {{a, b}}, $1;
cvt.rn.f16x2.e4m3x2 x, a; cvt.rn.f16x2.e4m3x2 y, b; mov.b32 {{a0, a1}}, x; mov.b32 {{b0, b1}}, y;"""
_E4M3_TO_FLOAT16 = _E4M3 + "mov.b32 $0, {{a{odd}, b{odd}}};"
_E4M3_TO_BFLOAT16 = (
    _E4M3 + "cvt.f32.f16 x, a{odd}; cvt.f32.f16 y, b{odd}; prmt.b32 $0, x, y, 0x7632;"
)
# bfloat16 has room for seven bits, so the sign picks what is subtracted: 128 or 256.
_INT8_TO_BFLOAT16 = """.reg .b32 x, low, high; shr.u32 x, $1, 8 * {odd};
lop3.b32 low, x, 0x007f007f, 0x43004300, 0xea; lop3.b32 high, x, 0x00800080, 0x43004300, 0xea;
sub.bf16x2 $0, low, high;"""
_BYTE_TO_FLOAT16 = """.reg .b32 x, least; xor.b32 x, $1, 0x01010101 * {sign};
prmt.b32 x, x, 0x64646464, 0x4240 + 0x0101 * {odd};
mov.b32 least, 0x64006400 + 0x00010001 * {sign}; sub.f16x2 $0, x, least;"""


@triton.jit
def load_pairs(
    starts: tl.tensor, step: tl.tensor, pair: tl.tensor, is_there: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    """These pairs of the rows at `starts`, as uint16. `D` is their `Features`."""
    if D.is_paired:
        whole = starts.to(tl.pointer_type(tl.uint16))
        pairs = tl.load(whole + pair, is_there & (pair < D.head_dim // 2), 0)
    else:
        even = starts + 2 * pair.to(tl.int64) * step
        pairs = tl.load(even, is_there & (2 * pair < D.head_dim), 0).to(tl.uint16)
        pairs |= tl.load(even + step, is_there & (2 * pair + 1 < D.head_dim), 0).to(tl.uint16) << 8
    return pairs


@triton.jit
def decode(
    pairs: tl.tensor, ODD: tl.constexpr, D: tl.constexpr, CAPABILITY: tl.constexpr
) -> tl.tensor:
    """The even or the odd features. Every type that they may be decoded to holds them exactly."""
    byte = pairs >> 8 if ODD else pairs & 0xFF
    PTX: tl.constexpr = _ptx(D, ODD, CAPABILITY)
    if PTX is not None:
        bits = tl.inline_asm_elementwise(PTX, "=r,r", [pairs], tl.int16, is_pure=True, pack=2)
        x = bits.to(tl.bfloat16 if _gives_bfloat16(D, CAPABILITY) else tl.float16, bitcast=True)
    elif D.format == "float8_e5m2":
        x = _as_float16(byte << 8)
    elif D.format == "float8_e4m3fn":  # As float16, its exponent is 8 too small and its NaN finite.
        size = byte & 0x7F
        x = _as_float16(tl.where(size == 0x7F, 0x7E00, size << 7) | (byte & 0x80) << 8) * 256.0
    elif D.format == "int8":
        x = _as_float16(byte ^ 0x6480) - 1152.0
    else:
        x = _as_float16(byte | 0x6400) - 1024.0
    return x.to(D.decoded)


@triton.constexpr_function
def _gives_bfloat16(side: Features, capability: int) -> bool:
    return side.decoded == tl.bfloat16 and side.format != "uint8" and capability >= 90


@triton.constexpr_function
def _ptx(side: Features, odd: int, capability: int) -> str | None:
    """NVIDIA's instructions for two elements at once, where it has them."""
    is_bfloat16 = _gives_bfloat16(side, capability)
    if side.format == "float8_e4m3fn" and capability >= 89:
        form = _E4M3_TO_BFLOAT16 if is_bfloat16 else _E4M3_TO_FLOAT16
    elif side.format in ("int8", "uint8") and capability:
        form = _INT8_TO_BFLOAT16 if is_bfloat16 else _BYTE_TO_FLOAT16
    else:
        return None
    return "{" + form.format(odd=odd, sign=0x80 * (side.format == "int8")) + "}"


@triton.jit
def _as_float16(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True)

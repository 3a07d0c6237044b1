"""Register layouts, compiler fences, and the parts of Gluon that releases name differently."""

from typing import Any

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma

from compile_attn.lowerings.triton.hopper import tiles

HALF = gl.constexpr(tiles.HALF)

barrier = getattr(gl, "barrier", None) or gl.thread_barrier
load_async = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
store_async = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
gather_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@builtin
def _add_async(descriptor: Any, corner: Any, source: Any, _semantic: Any = None) -> None:
    corner = _semantic._convert_to_ir_values(corner, require_i64=False)
    kind = ir.DESCRIPTOR_REDUCE_KIND.ADD
    _semantic.builder.create_async_tma_reduce(kind, descriptor.handle, corner, source.handle)


add_async = getattr(tma, "async_atomic_add", _add_async)


@builtin
def reinterpret(buffer: Any, dtype: Any, shape: Any, layout: Any, _semantic: Any = None) -> Any:
    method = getattr(buffer, "reinterpret", None) or buffer._reinterpret
    return method(dtype, shape, layout, _semantic=_semantic)


@gluon.constexpr_function
def accumulator(columns: int) -> Any:
    """The layout of a WGMMA accumulator in one warpgroup."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def down(columns: int) -> Any:
    """The layout of one number for each row of an accumulator."""
    return gl.SliceLayout(1, accumulator(columns))


@gluon.constexpr_function
def across(columns: int) -> Any:
    """The layout of one number for each column of an accumulator."""
    return gl.SliceLayout(0, accumulator(columns))


@gluon.constexpr_function
def lanes(warps: int) -> Any:
    """The layout of a vector with one element for each thread."""
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.jit
def constant(number: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    return gl.full((), number, dtype)


@gluon.jit
def zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([HALF, COLUMNS], gl.float32, accumulator(COLUMNS))


@gluon.jit
def as_operand(x: gl.tensor, dtype: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    """An accumulator as the A operand of a WGMMA whose result has COLUMNS. No data moves."""
    return gl.convert_layout(x.to(dtype), gl.DotOperandLayout(0, accumulator(COLUMNS), 2))


@gluon.jit
def by_row(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    """One number for each row, to be broadcast over the columns of `like`. No data moves."""
    return gl.convert_layout(x, gl.SliceLayout(1, like.type.layout))[:, None]


@gluon.jit
def matrix(buffer: gl.tensor) -> gl.tensor:
    """A [1, 1, rows, columns] buffer, as TMA fills it, with two dimensions."""
    return buffer.reshape([buffer.shape[2], buffer.shape[3]])


@gluon.jit
def aligned(starts: gl.tensor, d: gl.tensor) -> gl.tensor:
    """Addresses of rows that start at multiples of 16 bytes, which Triton cannot always tell."""
    return gl.max_contiguous(gl.multiple_of(starts + d, [16, 16]), [1, 8])


@gluon.jit
def pinned(x: gl.tensor) -> gl.tensor:
    """`x`, as a value of 32 bits that LLVM takes to be made at this very point."""
    return gl.inline_asm_elementwise("", "=r,0", [x], x.dtype, is_pure=False, pack=1)


@gluon.jit
def opaque(INSTRUCTION: gl.constexpr, a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """One PTX instruction on 32 bits that LLVM cannot see into.

    It would turn a test of a bit into shifts, and comparisons into a vector that it then packs.
    """
    return gl.inline_asm_elementwise(INSTRUCTION, "=r,r,r", [a, b], a.dtype, is_pure=True, pack=1)


@gluon.jit
def draw(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    product = opaque("mul.lo.u32 $0, $1, $2;", a.to(gl.uint32) * 2 + 1, b.to(gl.uint32) * 2 + 1)
    return (product >> 1).to(gl.int32)


@gluon.jit
def select_once(condition: gl.tensor, a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """`where`, in float32. LLVM would select again for each part of a compound condition."""
    return gl.inline_asm_elementwise(
        "selp.f32 $0, $1, $2, $3;", "=f,f,f,b", [a, b, condition], gl.float32, is_pure=True, pack=1
    )


@gluon.jit
def execute(INSTRUCTION: gl.constexpr) -> None:
    """One PTX instruction with no operands in registers. Triton needs a result, so it gets zero."""
    CODE: gl.constexpr = INSTRUCTION + " mov.u32 $0, 0;"
    gl.inline_asm_elementwise(CODE, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def finish_stores() -> None:
    """Wait until TMA has written. `store_wait` waits only until it has read shared memory."""
    execute("cp.async.bulk.wait_group 0;")


@gluon.jit
def await_store_reads() -> None:
    """`store_wait(0)`, less the barrier that Triton puts after it."""
    execute("cp.async.bulk.wait_group.read 0;")


@gluon.jit
def keep_order() -> None:
    """A fence that keeps ptxas from moving a WGMMA wait above the work that should overlap it.

    It moves no instruction across a profiler's event, which has no other effect.
    """
    execute("pmevent 0;")


@gluon.jit
def in_order(x: gl.tensor) -> gl.tensor:
    """`x`, which neither LLVM nor ptxas computes any later than here."""
    x = pinned(x)
    keep_order()
    return x

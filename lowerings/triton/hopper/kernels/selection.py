"""Which pairs of a partial tile count, in about one instruction for each.

A thread holds 32 columns of each of its two rows. A range of columns becomes one word of bits for
the row, which ptxas unpacks into predicates, several at a time.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from compile_attn.lowerings.triton.hopper.kernels import staging
from compile_attn.lowerings.triton.hopper.kernels.language import across, opaque, pinned
from compile_attn.lowerings.triton.hopper.kernels.pipelines import read_number, slot_of
from compile_attn.lowerings.triton.kernels.arguments import Place


@gluon.jit
def visible(
    step_states: gl.tuple,
    step: gl.tensor,
    staged: gl.tuple,
    at: gl.tuple,
    call: gl.tuple,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tensor:
    """The pairs that the mask leaves, and that lie within the matrix. It needs `F.selects`."""
    start = _start_of(step_states, step)
    low, high = F.band(call)
    own, length = at.i, call.keys
    if C.down:
        own, length, low, high = at.j, call.queries, -high, -low
    first, stop = own * 0, own * 0 + length
    if F.has_upper_limit if C.down else F.has_lower_limit:
        first = own + low
    if F.has_lower_limit if C.down else F.has_upper_limit:
        stop = gl.minimum(stop, own + high + 1)
    if F.has_table:  # It moves the ends of the range, and so costs a pair nothing.
        is_listed, is_waived = F.table(_corner(at, at.first_i, at.first_j, call), call, True)
        first = gl.where(is_waived, 0, first)
        stop = gl.where(is_listed, gl.where(is_waived, length, stop), 0)
    if C.is_one_pass:  # Else the rows beyond the matrix are never used.
        stop = gl.where(own < call.keys, stop, 0)
    bits = _bits_between(first - start, stop - start, C)
    if F.has_rest and F.has_table:  # With an `or` for each pair, ptxas would spill the predicates.
        rest = F.visible(staged, at, call, False)
        bits = gl.where(rest, bits, opaque("and.b32 $0, $1, $2;", bits, -is_waived.to(gl.int32)))
    found = _unpacked(bits, C)
    if F.has_rest and not F.has_table:
        found &= F.visible(staged, at, call, False)
    return found


@gluon.jit
def before(length: gl.tensor, step_states: gl.tuple, step: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Which columns of a step lie before `length`."""
    stop = length - _start_of(step_states, step)
    return _unpacked(_bits_between(stop * 0, stop, C), C)


@gluon.jit
def preload(TABLE: gl.constexpr, at: gl.tuple, call: gl.tuple) -> None:
    """Read a tile's entry of the table in a producer, so that the consumers find it in L1.

    ptxas would drop a load with no use, so it decides on a profiler's event, which has no effect.
    """
    is_listed, is_waived = TABLE(_corner(at, gl.min(at.i, 0), gl.min(at.j, 0), call), call, True)
    CODE: gl.constexpr = "@$1 pmevent 1; mov.u32 $0, 0;"
    gl.inline_asm_elementwise(CODE, "=r,b", [is_listed == is_waived], gl.int32, False, 1)


@gluon.jit
def _corner(at: gl.tuple, i: gl.tensor, j: gl.tensor, call: gl.tuple) -> gl.tuple:
    """A tile's first pair. The one step of an empty work tile lies beyond the matrix."""
    i, j = gl.minimum(i, call.queries - 1), gl.minimum(j, call.keys - 1)
    return Place(at.b, at.h, i, j, i, j)


@gluon.jit
def _start_of(step_states: gl.tuple, step: gl.tensor) -> gl.tensor:
    """Pinned, so that what follows from it stays in the branch for partial tiles."""
    return pinned(read_number(step_states.starts, slot_of(step, staging.STATE_STAGES)))


@gluon.jit
def _bits_between(first: gl.tensor, stop: gl.tensor, C: gl.constexpr) -> gl.tensor:
    columns = gl.arange(0, C.step, across(C.step))[None, :]
    lowest = _count_before(first, columns, C)
    count = gl.maximum(_count_before(stop, columns, C) - lowest, 0)
    return opaque("bmsk.clamp.b32 $0, $1, $2;", lowest, count)


@gluon.jit
def _unpacked(bits: gl.tensor, C: gl.constexpr) -> gl.tensor:
    columns = gl.arange(0, C.step, across(C.step))[None, :]
    return opaque("and.b32 $0, $1, $2;", bits, 1 << ((columns >> 3) * 2 + (columns & 1))) != 0


@gluon.jit
def _count_before(limit: gl.tensor, columns: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """How many of a thread's own columns lie before a limit. It has two in each eight."""
    ahead = gl.minimum(gl.maximum(limit - (columns & 6), 0), C.step)
    return (ahead >> 3) * 2 + gl.minimum(ahead & 7, 2)

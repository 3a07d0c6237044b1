"""Which pairs of a partial tile count, in about one instruction for each.

A thread holds 32 columns of each of its two rows. A range of columns becomes one word of bits for
the row, which ptxas unpacks into predicates, several at a time.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from compile_attn.lowerings.triton.hopper.kernels import staging
from compile_attn.lowerings.triton.hopper.kernels.language import across, opaque, pinned
from compile_attn.lowerings.triton.hopper.kernels.pipelines import read_number, slot_of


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
    if C.is_one_pass:  # Else the rows beyond the matrix are never used.
        stop = gl.where(own < call.keys, stop, 0)
    found = _between(first - start, stop - start, C)
    if F.has_rest:
        found &= F.visible(staged, at, call, False)
    return found


@gluon.jit
def before(length: gl.tensor, step_states: gl.tuple, step: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Which columns of a step lie before `length`."""
    stop = length - _start_of(step_states, step)
    return _between(stop * 0, stop, C)


@gluon.jit
def _start_of(step_states: gl.tuple, step: gl.tensor) -> gl.tensor:
    """Pinned, so that what follows from it stays in the branch for partial tiles."""
    return pinned(read_number(step_states.starts, slot_of(step, staging.STATE_STAGES)))


@gluon.jit
def _between(first: gl.tensor, stop: gl.tensor, C: gl.constexpr) -> gl.tensor:
    columns = gl.arange(0, C.step, across(C.step))[None, :]
    lowest = _count_before(first, columns, C)
    count = gl.maximum(_count_before(stop, columns, C) - lowest, 0)
    bits = opaque("bmsk.clamp.b32 $0, $1, $2;", lowest, count)
    return opaque("and.b32 $0, $1, $2;", bits, 1 << ((columns >> 3) * 2 + (columns & 1))) != 0


@gluon.jit
def _count_before(limit: gl.tensor, columns: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """How many of a thread's own columns lie before a limit. It has two in each eight."""
    ahead = gl.minimum(gl.maximum(limit - (columns & 6), 0), C.step)
    return (ahead >> 3) * 2 + gl.minimum(ahead & 7, 2)

"""What the kernels with heads as rows share: a program's rows, and the keys that they visit.

A stack is some heads of one group, for each of a few queries, so one load of a key serves them all.
A wide row comes in pieces, each a power of two.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from compile_attn.lowerings.triton.kernels.arguments import Place
from compile_attn.lowerings.triton.kernels.forward import FAINT_ROW
from compile_attn.lowerings.triton.kernels.isolation import has_nonfinite, weigh
from compile_attn.lowerings.triton.kernels.memory import addresses, row_offsets
from compile_attn.lowerings.triton.kernels.planning import BLOCK, HIDDEN, count_runs, run_list
from compile_attn.lowerings.triton.kernels.rounding import remainder_of


class Stack(NamedTuple):
    """Rows that are not real repeat one that is."""

    b: Any
    key_head: Any
    h: Any  # A column, or a scalar where all rows agree.
    i: Any  # A column, with one entry where all rows agree.
    first: Any  # The batch entry, head and query of the first row.
    offsets: Any  # Of each row, in a contiguous [batch, heads, queries].
    is_real: Any


@triton.constexpr_function
def count_pieces(width: int, piece: int) -> int:
    return -(-width // piece)


@triton.constexpr_function
def piece_width(width: int, piece: int, n: int) -> int:
    return max(16, 1 << (min(piece, width - n * piece) - 1).bit_length())


@triton.constexpr_function
def pipeline_depth(formulas: Any, config: Any) -> int:
    """Triton shares the stages out among loads that wait for each other."""
    return (config.stages.value - 1) * (1 + formulas.indirections) + 1


@triton.jit
def own_stack(call: tl.tuple, splits: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """This program's stack, and its split of the keys. Late queries, with most keys, go first."""
    zero = tl.cast(0, tl.int32)
    parts, blocks = tl.cdiv(zero + call.group, C.members), tl.cdiv(zero + call.queries, C.queries)
    across = call.heads // call.group * parts
    part, rest = tl.program_id(0) % across, tl.program_id(0) // across
    split, block, b = rest % splits, rest // splits % blocks, rest // splits // blocks
    key_head, member, start = (
        part // parts,
        part % parts * C.members,
        (blocks - 1 - block) * C.queries,
    )
    row = tl.arange(0, C.rows)
    members, queries = member + row % C.members, start + row // C.members % C.queries
    is_real = (members < call.group) & (queries < call.queries) & (row < C.members * C.queries)
    heads = key_head * call.group + tl.minimum(members, call.group - 1)
    queries = tl.minimum(queries, call.queries - 1)
    first = (b, key_head * call.group + member, start)
    h = first[1] if C.members == 1 else heads[:, None]
    i = start + tl.zeros([1, 1], tl.int32) if C.queries == 1 else queries[:, None]
    offsets = row_offsets(call, b, heads, queries, call.queries)
    return Stack(b, key_head, h, i, first, offsets, is_real), split


@triton.jit
def in_split(stack: tl.tuple, split: tl.tensor, splits: tl.tensor, call: tl.tuple) -> tl.tuple:
    """The same rows of a tensor in which each batch entry has become `splits` of them."""
    b = stack.b * splits + split
    offsets = stack.offsets + row_offsets(call, b - stack.b, 0, 0, call.queries)
    return Stack(b, stack.key_head, stack.h, stack.i, stack.first, offsets, stack.is_real)


@triton.jit
def row_starts(x: tl.tuple, stack: tl.tuple, C: tl.constexpr) -> tl.tensor:
    """A column of addresses in [batch, heads, queries, width]."""
    return addresses(x, stack.b, stack.h, stack.i, tl.zeros([C.rows, 1], tl.int32))


@triton.jit
def features(WIDTH: tl.constexpr, N: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    return tl.arange(0, piece_width(WIDTH, C.piece, N)) + N * C.piece


@triton.jit
def load_pieces(
    starts: tl.tensor, step: tl.tensor, is_there: tl.tensor, WIDTH: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    pieces = ()
    for n in tl.static_range(count_pieces(WIDTH, C.piece)):
        d = features(WIDTH, n, C)[None, :]
        pieces += (tl.load(starts + d.to(tl.int64) * step, is_there & (d < WIDTH), 0.0),)
    return pieces


@triton.jit
def load_for_backward(
    q: tl.tuple, d_out: tl.tuple, rows: tl.tuple, stack: tl.tuple, C: tl.constexpr
) -> tl.tuple:
    """The stack's queries, their cotangents, and their `RowArguments` as columns."""
    queries = load_pieces(row_starts(q, stack, C), q.strides[3], True, C.width, C)
    starts, is_real = row_starts(d_out, stack, C), stack.is_real[:, None]
    d_rows = load_pieces(starts, d_out.strides[3], is_real, C.value_width, C)
    top, log2_sum = tl.load(rows.row_max + stack.offsets), tl.load(rows.log2_sum + stack.offsets)
    delta = tl.load(rows.delta + stack.offsets, stack.is_real, 0.0)
    return queries, d_rows, (top[:, None], log2_sum[:, None], delta[:, None])


@triton.jit
def is_tainted(out: tl.tuple, stack: tl.tuple, C: tl.constexpr) -> tl.tensor:
    """Whether a NaN may have spread to the stack's result; see `isolation.py`."""
    pieces = load_pieces(row_starts(out, stack, C), out.strides[3], True, C.value_width, C)
    found = tl.full((), False, tl.int1)
    for n in tl.static_range(len(pieces)):
        found |= has_nonfinite(pieces[n])
    return found


@triton.jit
def store_pieces(
    x: tl.tuple, stack: tl.tuple, pieces: tl.tuple, WIDTH: tl.constexpr, C: tl.constexpr
) -> None:
    for n in tl.static_range(len(pieces)):
        d = features(WIDTH, n, C)[None, :]
        target = row_starts(x, stack, C) + d.to(tl.int64) * x.strides[3]
        tl.store(target, pieces[n], stack.is_real[:, None] & (d < WIDTH))


@triton.jit
def zero_pieces(WIDTH: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    pieces = ()
    for n in tl.static_range(count_pieces(WIDTH, C.piece)):
        pieces += (tl.zeros([C.rows, piece_width(WIDTH, C.piece, n)], tl.float32),)
    return pieces


@triton.jit
def scaled(pieces: tl.tuple, factors: tl.tensor) -> tl.tuple:
    found = ()
    for n in tl.static_range(len(pieces)):
        found += (pieces[n] * factors[:, None],)
    return found


@triton.jit
def remainders(
    pieces: tl.tuple, drift: tl.tensor, dtype: tl.constexpr, F: tl.constexpr
) -> tl.tuple:
    found = ()
    for n in tl.static_range(len(pieces)):
        found += (remainder_of(pieces[n], drift[:, None], dtype, F),)
    return found


@triton.jit
def multiply(rows: tl.tuple, keys: tl.tuple, C: tl.constexpr) -> tl.tensor:
    product = tl.zeros([C.rows, C.columns], tl.float32)
    for n in tl.static_range(len(rows)):
        product = tl.dot(rows[n], keys[n].T, product, input_precision=C.precision)
    return product


@triton.jit
def add_weighted(
    accs: tl.tuple, weights: tl.tensor, keys: tl.tuple, ISOLATES: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    found = ()
    for n in tl.static_range(len(accs)):
        found += (weigh(weights, keys[n], accs[n], ISOLATES, C.precision),)
    return found


@triton.jit
def places_of(at: tl.tuple, call: tl.tuple, F: tl.constexpr) -> tl.tuple:
    """The pages and slots of the keys `at.j`. Past the last key, the slot is negative."""
    if F.looks_up:
        page, slot = F.place(Place(at.b, at.h, at.i + at.j * 0, at.j), call, False)
    else:
        page, slot = at.b, at.j
    return page + at.j * 0, tl.where(at.j < call.keys, slot, -1)


@triton.jit
def tile_places(
    stack: tl.tuple, column: tl.tensor, call: tl.tuple, F: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    b, h, i = stack.first
    return places_of(Place(b, h, i, column + tl.arange(0, C.columns)), call, F)


@triton.jit
def find(tensors: tl.tuple, extents: tl.tuple, key_head: tl.tensor, places: tl.tuple) -> tl.tuple:
    """Two columns: where each key starts, and whether any pool has it."""
    page, slot = places
    for n in tl.static_range(len(tensors)):
        is_here = (page >= 0) & (page < extents[n][0]) & (slot >= 0) & (slot < extents[n][1])
        own = addresses(tensors[n], page.to(tl.int32), key_head, slot.to(tl.int32), key_head * 0)
        if n == 0:
            starts, is_there = own, is_here
        else:
            starts, is_there = tl.where(is_here, own, starts), is_there | is_here
        slot -= extents[n][1]
    return starts[:, None], is_there[:, None]


@triton.jit
def load_keys(
    pools: tl.tuple, stack: tl.tuple, places: tl.tuple, F: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    starts, is_there = find(pools.k, pools.extents, stack.key_head, places)
    keys = load_pieces(starts, pools.k[0].strides[3], is_there, C.width, C)
    if F.values_are_keys:
        values = keys
    else:
        starts, is_there = find(pools.v, pools.extents, stack.key_head, places)
        values = load_pieces(starts, pools.v[0].strides[3], is_there, C.value_width, C)
    return keys, values


@triton.jit
def count_hidden(own: tl.tuple, call: tl.tuple, F: tl.constexpr) -> tl.tensor:
    """The runs of hidden tiles for a batch entry, head and query. One more stretch is visible."""
    return count_runs(call, own, HIDDEN, True, False, F) if F.has_plan else own[0] * 0


@triton.jit
def count_stretches(stack: tl.tuple, top: tl.tensor, call: tl.tuple, F: tl.constexpr) -> tl.tuple:
    """The runs of hidden tiles, and the stretches that backward visits. `top` is a column."""
    hidden = count_hidden(stack.first, call, F)
    revisited = tl.where(is_faint(top.reshape(top.shape[0])), hidden, 0) if F.revisits else 0
    return hidden, hidden + 1 + revisited


@triton.jit
def stretch(
    own: tl.tuple, number: tl.tensor, hidden: tl.tensor, call: tl.tuple, F: tl.constexpr
) -> tl.tuple:
    """The first key of a stretch, and the one after its last. The visible ones come first."""
    first, stop = number * 0, number * 0 + call.keys
    if F.has_plan:
        edges = run_list(call, own[0], own[1], own[2] // BLOCK, HIDDEN, False, F)
        edge = tl.where(number <= hidden, 2 * number, 2 * (number - hidden) - 1)
        before, after = tl.load(edges + edge), tl.load(edges + edge + 1)  # Another list follows.
        first = tl.where(edge > 0, before * BLOCK, 0)
        stop = tl.where(edge < 2 * hidden, tl.minimum(stop, after * BLOCK), stop)
    return first, stop


@triton.jit
def is_faint(top: tl.tensor) -> tl.tensor:
    return tl.max((top <= FAINT_ROW).to(tl.int32), 0) == 1

"""What the packed GQA kernels share: a program's rows, and the keys that they visit.

A *pack* is some heads of one GQA group, for each of a few queries, so one load of a key serves them
all. A large head_dim comes in *pieces*, each a power of two.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from compile_attn.lowerings.triton.kernels import quantised
from compile_attn.lowerings.triton.kernels.arguments import Features, Place
from compile_attn.lowerings.triton.kernels.block_masks import (
    BLOCK,
    EMPTY,
    band_edges,
    count_runs,
    run_list,
)
from compile_attn.lowerings.triton.kernels.forward import MASKED_ROW
from compile_attn.lowerings.triton.kernels.functions import prefetch
from compile_attn.lowerings.triton.kernels.isolation import has_nonfinite, weigh
from compile_attn.lowerings.triton.kernels.memory import addresses, row_offsets
from compile_attn.lowerings.triton.kernels.rounding import residual_of


class Pack(NamedTuple):
    """The rows of one program. Those that are not real repeat one that is."""

    b: Any
    key_head: Any
    h: Any  # A column, or a scalar where all rows agree.
    i: Any  # A column, with one entry where all rows agree.
    first: Any  # The batch entry, head and query of the first row.
    offsets: Any  # Of each row, in a contiguous [batch, heads, queries].
    is_real: Any


class Rows(NamedTuple):
    """Some rows of a pack, with a vector for all but `b`."""

    b: Any
    h: Any
    i: Any
    offsets: Any
    is_real: Any


@triton.constexpr_function
def count_loads(side: Features) -> int:
    return -(-side.head_dim // side.piece)


@triton.constexpr_function
def pieces_in_load(side: Features) -> int:
    """A load of 8 bits gives its even features as one piece, and its odd ones as the next."""
    return 1 if side.format is None else 2


@triton.constexpr_function
def piece_size(side: Features, n: int) -> int:
    parts, piece = pieces_in_load(side), side.piece
    loaded = min(piece, side.head_dim - n // parts * piece)
    return max(16, (1 << (loaded - 1).bit_length()) // parts)


@triton.constexpr_function
def pipeline_depth(formulas: Any, config: Any) -> int:
    """`num_stages` for the loop over keys. Triton divides it among loads that depend on others."""
    return (config.stages.value - 1) * (1 + formulas.indirections) + 1


@triton.jit
def own_pack(call: tl.tuple, splits: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """This program's pack, and its split of the keys. Late queries, with most keys, go first."""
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
    first = (b, key_head * call.group + member, start)
    rows = rows_from(first, tl.arange(0, C.rows), call, C)
    h = first[1] if C.members == 1 else rows.h[:, None]
    i = start + tl.zeros([1, 1], tl.int32) if C.queries == 1 else rows.i[:, None]
    return Pack(b, key_head, h, i, first, rows.offsets, rows.is_real), split


@triton.jit
def rows_from(first: tl.tuple, row: tl.tensor, call: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """The rows with these numbers, of the pack that starts at `first`."""
    b, head, query = first
    last = head - head % call.group + call.group - 1
    h, i = head + row % C.members, query + row // C.members % C.queries
    is_real = (h <= last) & (i < call.queries) & (row < C.members * C.queries)
    h, i = tl.minimum(h, last), tl.minimum(i, call.queries - 1)
    return Rows(b, h, i, row_offsets(call, b, h, i, call.queries), is_real)


@triton.jit
def row_starts(x: tl.tuple, pack: tl.tuple, C: tl.constexpr) -> tl.tensor:
    """The address of each row in [batch, heads, queries, head_dim], as a column."""
    return addresses(x, pack.b, pack.h, pack.i, tl.zeros([C.rows, 1], tl.int32))


@triton.jit
def features(D: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    """Those of piece N. `D` is a `Features`, here and below."""
    PARTS: tl.constexpr = pieces_in_load(D)
    return tl.arange(0, piece_size(D, N)) * PARTS + (N // PARTS * D.piece + N % PARTS)


@triton.jit
def load_pieces(
    starts: tl.tensor, step: tl.tensor, is_there: tl.tensor, D: tl.constexpr
) -> tl.tuple:
    pieces = ()
    for n in tl.static_range(count_loads(D) * pieces_in_load(D)):
        d = features(D, n)[None, :]
        pieces += (tl.load(starts + d.to(tl.int64) * step, is_there & (d < D.head_dim), 0.0),)
    return pieces


@triton.jit
def load_queries(q: tl.tuple, pack: tl.tuple, F: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    starts, step, latent = row_starts(q, pack, C), q.strides[3], ()
    if F.is_latent:
        latent = load_pieces(starts, step, True, C.values)
        starts += tl.cast(C.values.head_dim, tl.int64) * step
    return latent + load_pieces(starts, step, True, C.keys)


@triton.jit
def load_for_backward(
    q: tl.tuple, d_out: tl.tuple, rows: tl.tuple, pack: tl.tuple, C: tl.constexpr
) -> tl.tuple:
    """The pack's Q and dO, and its `RowArguments` as columns."""
    queries = load_pieces(row_starts(q, pack, C), q.strides[3], True, C.keys)
    starts, is_real = row_starts(d_out, pack, C), pack.is_real[:, None]
    d_rows = load_pieces(starts, d_out.strides[3], is_real, C.values)
    row_max, log2_sum = tl.load(rows.row_max + pack.offsets), tl.load(rows.log2_sum + pack.offsets)
    delta = tl.load(rows.delta + pack.offsets, pack.is_real, 0.0)
    return queries, d_rows, (row_max[:, None], log2_sum[:, None], delta[:, None])


@triton.jit
def is_tainted(out: tl.tuple, pack: tl.tuple, C: tl.constexpr) -> tl.tensor:
    """Whether a NaN may have spread to the pack's result; see `isolation.py`."""
    pieces = load_pieces(row_starts(out, pack, C), out.strides[3], True, C.values)
    found = tl.full((), False, tl.int1)
    for n in tl.static_range(len(pieces)):
        found |= has_nonfinite(pieces[n])
    return found


@triton.jit
def store_rows(
    x: tl.tuple, pack: tl.tuple, pieces: tl.tuple, D: tl.constexpr, C: tl.constexpr
) -> None:
    store_pieces(row_starts(x, pack, C), x.strides[3], pack, pieces, D)


@triton.jit
def store_pieces(
    starts: tl.tensor, step: tl.tensor, pack: tl.tuple, pieces: tl.tuple, D: tl.constexpr
) -> None:
    for n in tl.static_range(len(pieces)):
        d = features(D, n)[None, :]
        tl.store(
            starts + d.to(tl.int64) * step, pieces[n], pack.is_real[:, None] & (d < D.head_dim)
        )


@triton.jit
def zero_pieces(D: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    pieces = ()
    for n in tl.static_range(count_loads(D) * pieces_in_load(D)):
        pieces += (tl.zeros([C.rows, piece_size(D, n)], tl.float32),)
    return pieces


@triton.jit
def normaliser(row_sum: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return 1 / (tl.where(row_sum == 0, 1.0, row_sum) if F.empty_rows_are_zero else row_sum)


@triton.jit
def scaled(pieces: tl.tuple, factors: tl.tensor) -> tl.tuple:
    found = ()
    for n in tl.static_range(len(pieces)):
        found += (pieces[n] * factors[:, None],)
    return found


@triton.jit
def residuals(pieces: tl.tuple, drift: tl.tensor, dtype: tl.constexpr, F: tl.constexpr) -> tl.tuple:
    found = ()
    for n in tl.static_range(len(pieces)):
        found += (residual_of(pieces[n], drift[:, None], dtype, F),)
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
    pack: tl.tuple, column: tl.tensor, call: tl.tuple, F: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    b, h, i = pack.first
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
    pools: tl.tuple,
    pack: tl.tuple,
    column: tl.tensor,
    call: tl.tuple,
    F: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """The pieces of a tile's keys and values. Those of 8 bits are decoded, and not yet scaled."""
    keys = _load_tile(pools.k, pools.extents, pack, column, call, C.keys, F, C)
    if F.values_are_keys:
        values = keys
    else:
        values = _load_tile(pools.v, pools.extents, pack, column, call, C.values, F, C)
    return keys, values


@triton.jit
def prefetch_keys(
    x: tl.tuple, pack: tl.tuple, column: tl.tensor, call: tl.tuple, D: tl.constexpr, C: tl.constexpr
) -> None:
    """Have L2 fetch a tile of keys or values that lie in order."""
    LINE: tl.constexpr = 1024 // x.pointer.dtype.element_ty.primitive_bitwidth
    LINES: tl.constexpr = triton.next_power_of_2(triton.cdiv(D.head_dim, LINE))
    n = tl.arange(0, C.columns * LINES)
    j, d = tl.minimum(column + n // LINES, call.keys - 1), n % LINES * LINE
    prefetch(addresses(x, pack.b, pack.key_head, j, tl.minimum(d, D.head_dim - 1)))


@triton.jit
def _load_tile(
    tensors: tl.tuple,
    extents: tl.tuple,
    pack: tl.tuple,
    column: tl.tensor,
    call: tl.tuple,
    D: tl.constexpr,
    F: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    if F.looks_up:
        places = tile_places(pack, column, call, F, C)
        starts, is_there = find(tensors, extents, pack.key_head, places)
    else:  # Where the stride is known, a key's distance from the tile's start costs no instruction.
        key, x, zero = tl.arange(0, C.columns)[:, None], tensors[0], pack.b * 0
        apart = key * D.head_dim if D.is_dense else key.to(tl.int64) * x.strides[2]
        starts = addresses(x, pack.b, pack.key_head, zero + column, zero) + apart
        is_there = key < call.keys - column
    step = tensors[0].strides[3]
    if D.format is None:
        pieces = load_pieces(starts, step, is_there, D)
    else:
        pieces = ()
        for n in tl.static_range(count_loads(D)):
            pair = (tl.arange(0, piece_size(D, 2 * n)) + n * D.piece // 2)[None, :]
            pairs = quantised.load_pairs(starts, step, pair, is_there, D)
            for odd in tl.static_range(2):
                pieces += (quantised.decode(pairs, odd, D, C.capability),)
    return pieces


@triton.jit
def count_empty_runs(own: tl.tuple, call: tl.tuple, F: tl.constexpr) -> tl.tensor:
    """The runs of empty tiles for a batch entry, head and query. One more stretch is visible."""
    return count_runs(call, own, EMPTY, True, False, F) if F.is_masked else own[0] * 0


@triton.jit
def count_stretches(
    pack: tl.tuple, row_max: tl.tensor, call: tl.tuple, F: tl.constexpr
) -> tl.tuple:
    """The runs of empty tiles, and the stretches that backward visits. `row_max` is a column."""
    empty_runs = count_empty_runs(pack.first, call, F)
    revisited = (
        tl.where(is_fully_masked(row_max.reshape(row_max.shape[0])), empty_runs, 0)
        if F.revisits
        else 0
    )
    return empty_runs, empty_runs + 1 + revisited


@triton.jit
def stretch(
    own: tl.tuple, number: tl.tensor, empty_runs: tl.tensor, call: tl.tuple, F: tl.constexpr
) -> tl.tuple:
    """The first key of a stretch, and the one after its last. The visible ones come first."""
    first, stop = number * 0, number * 0 + call.keys
    if F.has_block_mask:
        edges = run_list(call, own[0], own[1], own[2] // BLOCK, EMPTY, False, F)
        edge = tl.where(number <= empty_runs, 2 * number, 2 * (number - empty_runs) - 1)
        before, after = tl.load(edges + edge), tl.load(edges + edge + 1)  # Another list follows.
        first = tl.where(edge > 0, before * BLOCK, 0)
        stop = tl.where(edge < 2 * empty_runs, tl.minimum(stop, after * BLOCK), stop)
    elif F.is_masked:  # One stretch is visible, and those between the others have no key.
        low, _, _, high = band_edges(call, own[2], False, F)
        is_before, is_after = number == empty_runs + 2, number == empty_runs + 1
        first = tl.where(number == 0, low, tl.where(is_after, high, 0)) * BLOCK
        after = tl.where(number == 0, high, tl.where(is_before, low, 0)) * BLOCK
        stop = tl.where(is_after, stop, tl.minimum(stop, after))
    return first, stop


@triton.jit
def first_in_split(
    first: tl.tensor, split: tl.tensor, splits: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Where a split starts in a stretch. Tile n belongs to split n % splits, under any mask."""
    return first + (split + splits - first // COLUMNS % splits) % splits * COLUMNS


@triton.jit
def is_fully_masked(row_max: tl.tensor) -> tl.tensor:
    """Whether any of these rows is fully masked."""
    return tl.max((row_max <= MASKED_ROW).to(tl.int32), 0) == 1

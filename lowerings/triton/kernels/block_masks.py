"""The kernels that build a block mask, and the functions by which all others read it.

`classify_patches` or `classify_tiles` sorts the 128 x 128 tiles into empty, partial and full.
`list_runs` then lists the runs of each kind. They have one to eight warps, and no pipeline.
`_ir/block_mask.py` has the format.

An attention kernel loops over `count_runs` and `run_extent`, and so never sees an empty tile. A
*line* is a row of tiles or, going DOWN as dK and dV do, a column. In a call with no block mask,
the runs come from the mask's band in closed form: empty, partial, full, partial and empty. Any of
these may have no tile.
"""

from typing import Any

import triton
import triton.language as tl

from compile_attn._ir import block_mask as layout
from compile_attn.lowerings.triton.kernels.arguments import Place

BLOCK, KINDS = tl.constexpr(layout.BLOCK), tl.constexpr(layout.KINDS)
FULL = tl.constexpr(layout.FULL)
PARTIAL = tl.constexpr(layout.PARTIAL)
EMPTY = tl.constexpr(layout.EMPTY)
TILES_IN_WORD = tl.constexpr(layout.TILES_IN_WORD)
_IN_HALF = tl.constexpr(layout.TILES_IN_WORD // 2)
SHARED_ROOM, LEAST_ROOM = tl.constexpr(layout.SHARED_ROOM), tl.constexpr(layout.LEAST_ROOM)


@triton.jit
def _grid(call: tl.tuple) -> tl.tuple:
    zero = tl.cast(0, tl.int32)  # A length of 1 arrives as a Python constant.
    return tl.cdiv(zero + call.queries, BLOCK), tl.cdiv(zero + call.keys, BLOCK)


@triton.jit
def _room(lines: tl.tensor, length: tl.tensor) -> tl.tensor:
    """As `room_of` gives it."""
    most = tl.maximum(lines * LEAST_ROOM, SHARED_ROOM)
    return tl.minimum(lines.to(tl.int64) * length, most).to(tl.int32)


@triton.jit
def _kinds_before(call: tl.tuple, row: tl.tensor) -> tl.tensor:
    """Where the kinds of a row start in a section."""
    return 1 + row.to(tl.int64) * tl.cdiv(_grid(call)[1], TILES_IN_WORD)


@triton.jit
def _section(call: tl.tuple, b: tl.tensor, h: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """The part of the block mask for one head."""
    rows, columns = _grid(call)
    number = (b if F.mask_by_batch else b * 0).to(tl.int64)
    if F.mask_by_head:
        number = number * call.heads + h
    lists = KINDS * (_room(rows, columns) + _room(columns, rows) + 2 * (rows + columns))
    return call.block_mask + number * (_kinds_before(call, rows) + lists)


@triton.jit
def run_list(
    call: tl.tuple,
    b: tl.tensor,
    h: tl.tensor,
    line: tl.tensor,
    kind: tl.tensor,
    DOWN: tl.constexpr,
    F: tl.constexpr,
) -> tl.tensor:
    rows, columns = _grid(call)
    lists = _section(call, b, h, F) + _kinds_before(call, rows)
    if DOWN:
        lists += KINDS * (_room(rows, columns) + 2 * rows)
    return lists + (line * KINDS + kind) * (_room_in_line(call, DOWN) + 2)


@triton.jit
def _room_in_line(call: tl.tuple, DOWN: tl.constexpr) -> tl.tensor:
    rows, columns = _grid(call)
    lines, length = columns if DOWN else rows, rows if DOWN else columns
    return _room(lines, length) // lines


@triton.jit
def _load_kinds(
    section: tl.tensor, call: tl.tuple, row: tl.tensor, column: tl.tensor, is_there: tl.tensor
) -> tl.tensor:
    word = tl.load(section + _kinds_before(call, row) + column // TILES_IN_WORD, is_there, 0)
    return (word >> (column % TILES_IN_WORD * 2)) & 3


@triton.jit
def classify_patches(
    call: tl.tuple, F: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Classify ROWS x COLUMNS tiles, from their sides. A small, only patch also lists the runs."""
    rows, columns = _grid(call)
    across = tl.cdiv(columns, COLUMNS)
    patches = tl.cdiv(rows, ROWS) * across
    head, number = tl.program_id(0) // patches, tl.program_id(0) % patches
    b, h = head // call.heads, head % call.heads
    row = number // across * ROWS + tl.arange(0, ROWS)[:, None]
    column = number % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    side = tl.arange(0, BLOCK)[None, None, :]
    i = tl.minimum(row[:, :, None] * BLOCK + side, call.queries - 1)
    j = tl.minimum(column[:, :, None] * BLOCK + side, call.keys - 1)
    masked, unmasked = F.classify(Place(b, h, i, j), call, True)
    is_whole = (row < call.queries // BLOCK) & (column < call.keys // BLOCK)
    kinds = tl.where(masked, EMPTY, tl.where(unmasked, tl.where(is_whole, FULL, PARTIAL), PARTIAL))
    HALVES: tl.constexpr = COLUMNS // _IN_HALF  # Of words, in a row of the patch.
    section = _section(call, b, h, F)
    half = number % across * HALVES + tl.arange(0, HALVES)[None, :]
    halves = (section + _kinds_before(call, row)).to(tl.pointer_type(tl.int16)) + half
    packed = tl.sum((kinds << (column % _IN_HALF * 2)).reshape(ROWS, HALVES, _IN_HALF), 2)
    tl.store(halves, packed.to(tl.int16), (row < rows) & (half * _IN_HALF < columns))
    tl.store(section, 0, number == 0)
    if HALVES == 1 and patches == 1:
        tl.debug_barrier()
        _list_lines(call, b, h, tl.arange(0, ROWS), False, COLUMNS, False, F)
        _list_lines(call, b, h, tl.arange(0, COLUMNS), True, max(2, ROWS), False, F)


@triton.jit
def classify_tiles(call: tl.tuple, F: tl.constexpr) -> None:
    """Classify one tile for each program, by testing every pair."""
    rows, columns = _grid(call)
    head, number = tl.program_id(0) // (rows * columns), tl.program_id(0) % (rows * columns)
    b, h = head // call.heads, head % call.heads
    first_i, first_j = number // columns * BLOCK, number % columns * BLOCK
    corner = Place(b, h, first_i, first_j)
    if (first_i + BLOCK <= call.queries) & (first_j + BLOCK <= call.keys):
        kind = _classify(call, corner, 64, True, F)
    else:  # Clamped indices take many registers, so fewer at a time.
        kind = _classify(call, corner, 8, False, F)
    section, column = _section(call, b, h, F), number % columns
    word = section + _kinds_before(call, number // columns) + column // TILES_IN_WORD
    shift = column % TILES_IN_WORD * 2
    # In either order, these two leave `kind`.
    tl.atomic_and(word, ~((kind ^ 3) << shift), sem="relaxed")
    tl.atomic_or(word, kind << shift, sem="relaxed")
    tl.store(section, 0, number == 0)


@triton.jit
def _classify(
    call: tl.tuple, corner: tl.tuple, ROWS: tl.constexpr, IS_WHOLE: tl.constexpr, F: tl.constexpr
) -> tl.tensor:
    all_masked, all_unmasked = tl.full((), True, tl.int1), tl.full((), IS_WHOLE, tl.int1)
    for row in range(corner.i, tl.minimum(corner.i + BLOCK, call.queries), ROWS):
        i, j = row + tl.arange(0, ROWS)[:, None], corner.j + tl.arange(0, BLOCK)[None, :]
        if not IS_WHOLE:
            i, j = tl.minimum(i, call.queries - 1), tl.minimum(j, call.keys - 1)
        masked, unmasked = F.classify(Place(corner.b, corner.h, i, j), call, True)
        all_masked, all_unmasked = all_masked & masked, all_unmasked & unmasked
    return tl.where(all_masked, EMPTY, tl.where(all_unmasked, FULL, PARTIAL))


@triton.jit
def list_runs(
    call: tl.tuple, F: tl.constexpr, SCAN: tl.constexpr, COLUMNS: tl.constexpr, COARSE: tl.constexpr
) -> None:
    """One program for each row of tiles, and for COLUMNS columns. It reads SCAN tiles at once.

    A COARSE launch follows a plain one, and lists again the heads whose runs did not fit.
    """
    rows, columns = _grid(call)
    programs = rows + tl.cdiv(columns, COLUMNS)
    head, line = tl.program_id(0) // programs, tl.program_id(0) % programs
    b, h = head // call.heads, head % call.heads
    if COARSE:
        if tl.load(_section(call, b, h, F)) == 0:
            return
    if line < rows:
        _list_lines(call, b, h, line + tl.arange(0, 1), False, SCAN, COARSE, F)
    else:
        lines = (line - rows) * COLUMNS + tl.arange(0, COLUMNS)
        _list_lines(call, b, h, lines, True, SCAN // COLUMNS, COARSE, F)


@triton.jit
def _list_lines(
    call: tl.tuple,
    b: tl.tensor,
    h: tl.tensor,
    lines: tl.tensor,
    DOWN: tl.constexpr,
    PLACES: tl.constexpr,
    COARSE: tl.constexpr,
    F: tl.constexpr,
) -> None:
    """Edges fill each kind's list from the front, and other places write zeros from the back."""
    rows, columns = _grid(call)
    tiles, room = rows if DOWN else columns, _room_in_line(call, DOWN)
    line, kind = lines[:, None, None], tl.arange(0, KINDS + 1)[None, :, None]
    is_line, section = line < (columns if DOWN else rows), _section(call, b, h, F)
    runs, count = run_list(call, b, h, line, kind, DOWN, F), line * kind * 0
    cut = None
    if COARSE:  # Partial runs have up to two more edges than empty ones.
        empty_runs, kept = run_list(call, b, h, line, EMPTY, DOWN, F), (room - 1) // 2 * 2
        cut = tl.load(empty_runs + kept + 1, tl.load(empty_runs, is_line, 0) > kept, tiles)
        tl.debug_barrier()
    for first in range(0, tiles + 1, PLACES):
        place = first + tl.arange(0, PLACES)[None, None, :]
        is_place = is_line & (place <= tiles)
        after = _kinds_along(section, call, line, place, is_line & (place < tiles), cut, DOWN)
        before = _kinds_along(section, call, line, place - 1, is_place & (place > 0), cut, DOWN)
        is_edge = ((before == kind) != (after == kind)).to(tl.int32)
        edges = count + tl.cumsum(is_edge, 2)
        slot = tl.where(is_edge == 1, edges, tiles + 1 - (place - edges))
        tl.store(runs + slot, place * is_edge, is_place & (kind < KINDS) & (slot <= room + 1))
        count += tl.sum(is_edge, 2)[:, :, None]
    tl.store(runs, count, is_line & (kind < KINDS))
    tl.store(section + count * 0, 1, count > room + 1)


@triton.jit
def _kinds_along(
    section: tl.tensor,
    call: tl.tuple,
    line: tl.tensor,
    place: tl.tensor,
    is_there: tl.tensor,
    cut: tl.tensor,
    DOWN: tl.constexpr,
) -> tl.tensor:
    """-1 where there is no tile. With a `cut`, they are the kinds for a coarse list."""
    place = tl.maximum(place, 0)
    kinds = _load_kinds(section, call, place if DOWN else line, line if DOWN else place, is_there)
    if cut is not None:
        kinds = tl.where((kinds == EMPTY) & (place < cut), EMPTY, PARTIAL)
    return tl.where(is_there, kinds, -1)


@triton.jit
def count_runs(
    call: tl.tuple,
    own: tl.tuple,
    kind: tl.constexpr,
    is_needed: tl.tensor,
    DOWN: tl.constexpr,
    F: tl.constexpr,
) -> tl.tensor:
    """How many runs of a kind to visit, in a row of tiles or, if DOWN, in a column.

    `own` is the batch entry, the head and the first query of the row, or key of the column.
    Needless runs count as none: a loop under an `if` makes ptxas serialise all matrix products.
    """
    b, h, start = own
    if F.has_block_mask:
        count = tl.load(run_list(call, b, h, start // BLOCK, kind, DOWN, F)) // 2
    else:
        count = tl.cast(_count_band_runs(kind, DOWN, F), tl.int32)
    return tl.where(is_needed, count, 0)


@triton.jit
def run_extent(
    call: tl.tuple,
    own: tl.tuple,
    kind: tl.constexpr,
    run: tl.tensor,
    DOWN: tl.constexpr,
    F: tl.constexpr,
) -> tl.tuple:
    """The first key of a run and the one after its last; if DOWN, the queries."""
    b, h, start = own
    along = call.queries if DOWN else call.keys
    if F.has_block_mask:
        edges = run_list(call, b, h, start // BLOCK, kind, DOWN, F) + 1 + 2 * run
        first, stop = tl.load(edges), tl.load(edges + 1)
    else:
        edges, is_last = (
            band_edges(call, start, DOWN, F),
            run + 1 == _count_band_runs(kind, DOWN, F),
        )
        if kind == FULL:
            first, stop = edges[1], edges[2]
        elif kind == PARTIAL:
            first, stop = (
                tl.where(is_last, edges[2], edges[0]),
                tl.where(is_last, edges[3], edges[1]),
            )
        else:
            first = tl.where(is_last, edges[3], 0)
            stop = tl.where(is_last, _grid(call)[0 if DOWN else 1], edges[0])
    return tl.multiple_of(first * BLOCK, BLOCK), tl.minimum(stop * BLOCK, along)


@triton.constexpr_function
def _count_band_runs(kind: int, down: bool, formulas: Any) -> int:
    """A line that starts inside the band has no run before its full one."""
    starts_outside = formulas.has_upper_limit if down else formulas.has_lower_limit
    return int(formulas.is_band) if kind == layout.FULL else 1 + starts_outside


@triton.jit
def band_edges(call: tl.tuple, start: tl.tensor, DOWN: tl.constexpr, F: tl.constexpr) -> tl.tuple:
    """In tiles along a line: where its visible and its full ones start, and where they stop."""
    low, high = F.band(call)
    along, across = call.keys, call.queries
    if DOWN:
        low, high, along, across = -high, -low, call.queries, call.keys
    top = start // BLOCK * BLOCK
    bottom = tl.minimum(top + BLOCK, across) - 1
    first, stop, first_full, after_full = top * 0, top * 0 + along, top * 0, top * 0 + along
    if F.has_upper_limit if DOWN else F.has_lower_limit:
        first, first_full = _within(top + low, along), _within(bottom + low, along)
    if F.has_lower_limit if DOWN else F.has_upper_limit:
        stop, after_full = _within(bottom + high + 1, along), _within(top + high + 1, along)
    stop = tl.where(first < stop, tl.cdiv(stop, BLOCK), first // BLOCK)
    first, first_full, after_full = first // BLOCK, tl.cdiv(first_full, BLOCK), after_full // BLOCK
    has_full = (first_full < after_full) & (top + BLOCK <= across) & F.is_band
    return first, tl.where(has_full, first_full, first), tl.where(has_full, after_full, first), stop


@triton.jit
def _within(place: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(place, 0), length)


@triton.jit
def span_of(
    call: tl.tuple, own: tl.tuple, kind: tl.constexpr, DOWN: tl.constexpr, F: tl.constexpr
) -> tl.tensor:
    """How many tiles lie from the start of the first run to the end of the last."""
    b, h, start = own
    if F.has_block_mask:
        runs = run_list(call, b, h, start // BLOCK, kind, DOWN, F)
        span = tl.load(runs + tl.load(runs)) - tl.load(runs + 1)
    else:
        edges = band_edges(call, start, DOWN, F)
        span = edges[2] - edges[1] if kind == FULL else edges[3] - edges[2] + edges[1] - edges[0]
    return span


@triton.jit
def tile_kind(
    call: tl.tuple, b: tl.tensor, h: tl.tensor, i: tl.tensor, j: tl.tensor, F: tl.constexpr
) -> tl.tensor:
    if F.has_block_mask:
        section = _section(call, b, h, F)
        kind = _load_kinds(section, call, i // BLOCK, j // BLOCK, True)
        kind = tl.maximum(kind, tl.load(section) * PARTIAL)  # Coarse lists have no full tile.
    else:
        edges, column = band_edges(call, i, False, F), j // BLOCK
        kind = tl.where((edges[0] <= column) & (column < edges[3]), PARTIAL, EMPTY)
        kind = tl.where((edges[1] <= column) & (column < edges[2]), FULL, kind)
    return kind

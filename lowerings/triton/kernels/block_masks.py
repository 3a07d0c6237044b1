"""Builds a tile plan on the device, and reads runs of tiles from it."""

import triton
import triton.language as tl

from compile_attn._ir import block_mask as layout
from compile_attn.lowerings.triton.kernels.arguments import Place

BLOCK, KINDS = tl.constexpr(layout.BLOCK), tl.constexpr(layout.KINDS)
FULL = tl.constexpr(layout.FULL)
PARTIAL = tl.constexpr(layout.PARTIAL)
EMPTY = tl.constexpr(layout.EMPTY)


@triton.jit
def _grid(call: tl.tuple) -> tl.tuple:
    zero = tl.cast(0, tl.int32)  # A length of 1 arrives as a Python constant.
    return tl.cdiv(zero + call.queries, BLOCK), tl.cdiv(zero + call.keys, BLOCK)


@triton.jit
def _section(call: tl.tuple, b: tl.tensor, h: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """The part of the plan for one head."""
    rows, columns = _grid(call)
    number = (b if F.mask_by_batch else b * 0).to(tl.int64)
    if F.mask_by_head:
        number = number * call.heads + h
    tiles = rows.to(tl.int64) * columns
    return call.block_mask + number * (tiles + KINDS * 2 * (tiles + rows + columns))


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
    rows, columns = rows.to(tl.int64), columns.to(tl.int64)
    lists = _section(call, b, h, F) + rows * columns
    if DOWN:
        lists += rows * KINDS * (columns + 2)
    return lists + (line * KINDS + kind) * ((rows if DOWN else columns) + 2)


@triton.jit
def classify_patches(
    call: tl.tuple, F: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """For tests that take each side of a tile apart. A head's only patch also lists the runs."""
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
    target = _section(call, b, h, F) + row * columns + column
    tl.store(target, kinds, (row < rows) & (column < columns))
    if patches == 1:
        tl.debug_barrier()
        _list_lines(call, b, h, tl.arange(0, ROWS), False, COLUMNS, F)
        _list_lines(call, b, h, tl.arange(0, COLUMNS), True, max(2, ROWS), F)


@triton.jit
def classify_tiles(call: tl.tuple, F: tl.constexpr) -> None:
    """For tests that take every pair. One program for each tile."""
    rows, columns = _grid(call)
    head, number = tl.program_id(0) // (rows * columns), tl.program_id(0) % (rows * columns)
    b, h = head // call.heads, head % call.heads
    first_i, first_j = number // columns * BLOCK, number % columns * BLOCK
    corner = Place(b, h, first_i, first_j)
    if (first_i + BLOCK <= call.queries) & (first_j + BLOCK <= call.keys):
        kind = _classify(call, corner, 64, True, F)
    else:  # Clamped indices take many registers, so fewer at a time.
        kind = _classify(call, corner, 8, False, F)
    tl.store(_section(call, b, h, F) + number, kind)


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
def list_runs(call: tl.tuple, F: tl.constexpr, SCAN: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    """One program for each row of tiles, and for COLUMNS columns. It reads SCAN tiles at once."""
    rows, columns = _grid(call)
    programs = rows + tl.cdiv(columns, COLUMNS)
    head, line = tl.program_id(0) // programs, tl.program_id(0) % programs
    b, h = head // call.heads, head % call.heads
    if line < rows:
        _list_lines(call, b, h, line + tl.arange(0, 1), False, SCAN, F)
    else:
        lines = (line - rows) * COLUMNS + tl.arange(0, COLUMNS)
        _list_lines(call, b, h, lines, True, SCAN // COLUMNS, F)


@triton.jit
def _list_lines(
    call: tl.tuple,
    b: tl.tensor,
    h: tl.tensor,
    lines: tl.tensor,
    DOWN: tl.constexpr,
    PLACES: tl.constexpr,
    F: tl.constexpr,
) -> None:
    """Edges fill each kind's list from the front, and other places write zeros from the back."""
    rows, columns = _grid(call)
    tiles, step = rows if DOWN else columns, columns if DOWN else 1
    line, kind = lines[:, None, None], tl.arange(0, KINDS + 1)[None, :, None]
    is_line = line < (columns if DOWN else rows)
    kinds = _section(call, b, h, F) + line * (1 if DOWN else columns)
    runs, count = run_list(call, b, h, line, kind, DOWN, F), line * kind * 0
    for first in range(0, tiles + 1, PLACES):
        place = first + tl.arange(0, PLACES)[None, None, :]
        is_place = is_line & (place <= tiles)
        after = tl.load(kinds + place * step, is_line & (place < tiles), -1) == kind
        before = tl.load(kinds + (place - 1) * step, is_place & (place > 0), -1) == kind
        is_edge = (before != after).to(tl.int32)
        edges = count + tl.cumsum(is_edge, 2)
        slot = tl.where(is_edge == 1, edges, tiles + 1 - (place - edges))
        tl.store(runs + slot, place * is_edge, is_place & (kind < KINDS))
        count += tl.sum(is_edge, 2)[:, :, None]
    tl.store(runs, count, is_line & (kind < KINDS))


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
        count = tl.cast(1, tl.int32)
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
    along, across = call.queries if DOWN else call.keys, call.keys if DOWN else call.queries
    if F.has_block_mask:
        edges = run_list(call, b, h, start // BLOCK, kind, DOWN, F) + 1 + 2 * run
        first, stop = tl.load(edges) * BLOCK, tl.minimum(tl.load(edges + 1) * BLOCK, along)
    else:  # With no mask, only the tiles that overhang are partial.
        whole = tl.where(start < across // BLOCK * BLOCK, along // BLOCK, 0) * BLOCK
        first, stop = whole * (0 if kind == FULL else 1), whole if kind == FULL else along
    return tl.multiple_of(first, BLOCK), stop


@triton.jit
def span_of(
    call: tl.tuple, own: tl.tuple, kind: tl.constexpr, DOWN: tl.constexpr, F: tl.constexpr
) -> tl.tensor:
    """How many tiles lie from the start of the first run to the end of the last."""
    b, h, start = own
    runs = run_list(call, b, h, start // BLOCK, kind, DOWN, F)
    return tl.load(runs + tl.load(runs)) - tl.load(runs + 1)


@triton.jit
def tile_kind(
    call: tl.tuple, b: tl.tensor, h: tl.tensor, i: tl.tensor, j: tl.tensor, F: tl.constexpr
) -> tl.tensor:
    columns = _grid(call)[1]
    if F.has_block_mask:
        kind = tl.load(_section(call, b, h, F) + i // BLOCK * columns + j // BLOCK)
    else:
        whole = (i < call.queries // BLOCK * BLOCK) & (j < call.keys // BLOCK * BLOCK)
        kind = tl.where(whole, FULL, PARTIAL)
    return kind

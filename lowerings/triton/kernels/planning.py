"""Builds a tile plan on the device, and reads runs of tiles from it."""

import triton
import triton.language as tl

from compile_attn._ir import plan as layout
from compile_attn.lowerings.triton.kernels.arguments import Place

BLOCK, KINDS = tl.constexpr(layout.BLOCK), tl.constexpr(layout.KINDS)
FULL = tl.constexpr(layout.FULL)
PARTIAL = tl.constexpr(layout.PARTIAL)
HIDDEN = tl.constexpr(layout.HIDDEN)
SCAN = tl.constexpr(64)


@triton.jit
def _grid(call: tl.tuple) -> tl.tuple:
    zero = tl.cast(0, tl.int32)  # A length of 1 arrives as a Python constant.
    return tl.cdiv(zero + call.queries, BLOCK), tl.cdiv(zero + call.keys, BLOCK)


@triton.jit
def _section(call: tl.tuple, b: tl.tensor, h: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """The part of the plan for one head."""
    rows, columns = _grid(call)
    number = (b if F.plan_by_batch else b * 0).to(tl.int64)
    if F.plan_by_head:
        number = number * call.heads + h
    tiles = rows.to(tl.int64) * columns
    return call.plan + number * (tiles + KINDS * 2 * (tiles + rows + columns))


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
def classify_tiles(call: tl.tuple, F: tl.constexpr, ROWS: tl.constexpr) -> None:
    """One program for each tile, which it takes ROWS at a time."""
    rows, columns = _grid(call)
    head, number = tl.program_id(0) // (rows * columns), tl.program_id(0) % (rows * columns)
    b, h = head // call.heads, head % call.heads
    first_i, first_j = number // columns * BLOCK, number % columns * BLOCK
    corner = Place(b, h, first_i, first_j)
    if (first_i + BLOCK <= call.queries) & (first_j + BLOCK <= call.keys):
        kind = _classify(call, corner, ROWS, True, F)
    else:  # Clamped indices take many registers, so fewer at a time.
        kind = _classify(call, corner, (ROWS + 7) // 8, False, F)
    tl.store(_section(call, b, h, F) + number, kind)


@triton.jit
def _classify(
    call: tl.tuple, corner: tl.tuple, ROWS: tl.constexpr, IS_WHOLE: tl.constexpr, F: tl.constexpr
) -> tl.tensor:
    all_hidden, all_clear = tl.full((), True, tl.int1), tl.full((), IS_WHOLE, tl.int1)
    for row in range(corner.i, tl.minimum(corner.i + BLOCK, call.queries), ROWS):
        i, j = row + tl.arange(0, ROWS)[:, None], corner.j + tl.arange(0, BLOCK)[None, :]
        if not IS_WHOLE:
            i, j = tl.minimum(i, call.queries - 1), tl.minimum(j, call.keys - 1)
        hidden, clear = F.classify(Place(corner.b, corner.h, i, j), call, True)
        all_hidden, all_clear = all_hidden & hidden, all_clear & clear
    return tl.where(all_hidden, HIDDEN, tl.where(all_clear, FULL, PARTIAL))


@triton.jit
def list_runs(call: tl.tuple, F: tl.constexpr) -> None:
    """One program for each row and each column of tiles."""
    rows, columns = _grid(call)
    head, line = tl.program_id(0) // (rows + columns), tl.program_id(0) % (rows + columns)
    b, h = head // call.heads, head % call.heads
    kinds = _section(call, b, h, F)
    if line < rows:
        _write_edges(run_list(call, b, h, line, 0, False, F), kinds + line * columns, 1, columns)
    else:
        line -= rows
        _write_edges(run_list(call, b, h, line, 0, True, F), kinds + line, columns, rows)


@triton.jit
def _write_edges(lists: tl.tensor, kinds: tl.tensor, step: tl.tensor, tiles: tl.tensor) -> None:
    """Edges fill each kind's list from the front, and other places write zeros from the back."""
    kind = tl.arange(0, KINDS + 1)[:, None]
    runs, count = lists + kind * (tiles + 2), kind * 0
    for first in range(0, tiles + 1, SCAN):
        place = first + tl.arange(0, SCAN)[None, :]
        after = tl.load(kinds + place * step, place < tiles, -1) == kind
        before = tl.load(kinds + (place - 1) * step, (place > 0) & (place <= tiles), -1) == kind
        is_edge = (before != after).to(tl.int32)
        edges = count + tl.cumsum(is_edge, 1)
        slot = tl.where(is_edge == 1, edges, tiles + 1 - (place - edges))
        tl.store(runs + slot, place * is_edge, (place <= tiles) & (kind < KINDS))
        count += tl.sum(is_edge, 1)[:, None]
    tl.store(runs, count, kind < KINDS)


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
    if F.has_plan:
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
    if F.has_plan:
        edges = run_list(call, b, h, start // BLOCK, kind, DOWN, F) + 1 + 2 * run
        first, stop = tl.load(edges) * BLOCK, tl.minimum(tl.load(edges + 1) * BLOCK, along)
    else:  # With no mask, only the tiles that overhang are partial.
        whole = tl.where(start < across // BLOCK * BLOCK, along // BLOCK, 0) * BLOCK
        first, stop = whole * (0 if kind == FULL else 1), whole if kind == FULL else along
    return tl.multiple_of(first, BLOCK), stop


@triton.jit
def tile_kind(
    call: tl.tuple, b: tl.tensor, h: tl.tensor, i: tl.tensor, j: tl.tensor, F: tl.constexpr
) -> tl.tensor:
    columns = _grid(call)[1]
    if F.has_plan:
        kind = tl.load(_section(call, b, h, F) + i // BLOCK * columns + j // BLOCK)
    else:
        whole = (i < call.queries // BLOCK * BLOCK) & (j < call.keys // BLOCK * BLOCK)
        kind = tl.where(whole, FULL, PARTIAL)
    return kind

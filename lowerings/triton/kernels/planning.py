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
    zero = tl.full((), 0, tl.int32)  # A length of 1 arrives as a Python constant.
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
def _run_list(
    call: tl.tuple, b: tl.tensor, h: tl.tensor, line: tl.tensor, kind: tl.tensor, DOWN: tl.constexpr, F: tl.constexpr
) -> tl.tensor:
    rows, columns = _grid(call)
    rows, columns = rows.to(tl.int64), columns.to(tl.int64)
    lists = _section(call, b, h, F) + rows * columns
    if DOWN:
        lists += rows * KINDS * (columns + 2)
    return lists + (line * KINDS + kind) * ((rows if DOWN else columns) + 2)


@triton.jit
def classify_tiles(call: tl.tuple, F: tl.constexpr) -> None:
    """One program for each tile."""
    rows, columns = _grid(call)
    head, number = tl.program_id(0) // (rows * columns), tl.program_id(0) % (rows * columns)
    b, h = head // call.heads, head % call.heads
    first_i, first_j = number // columns * BLOCK, number % columns * BLOCK
    i, j = first_i + tl.arange(0, BLOCK)[:, None], first_j + tl.arange(0, BLOCK)[None, :]
    if (first_i + BLOCK <= call.queries) & (first_j + BLOCK <= call.keys):
        hidden, clear = F.classify(Place(b, h, i, j), call, True)
        kind = tl.where(hidden, HIDDEN, tl.where(clear, FULL, PARTIAL))
    else:
        clamped = Place(b, h, tl.minimum(i, call.queries - 1), tl.minimum(j, call.keys - 1))
        kind = tl.where(F.classify(clamped, call, True)[0], HIDDEN, PARTIAL)
    tl.store(_section(call, b, h, F) + number, kind)


@triton.jit
def list_runs(call: tl.tuple, F: tl.constexpr) -> None:
    """One program for each row and each column of tiles, and each kind."""
    rows, columns = _grid(call)
    kind, rest = tl.program_id(0) % KINDS, tl.program_id(0) // KINDS
    head, line = rest // (rows + columns), rest % (rows + columns)
    b, h = head // call.heads, head % call.heads
    kinds = _section(call, b, h, F)
    if line < rows:
        _write_edges(_run_list(call, b, h, line, kind, False, F), kinds + line * columns, 1, columns, kind)
    else:
        line -= rows
        _write_edges(_run_list(call, b, h, line, kind, True, F), kinds + line, columns, rows, kind)


@triton.jit
def _write_edges(
    runs: tl.tensor, kinds: tl.tensor, step: tl.tensor, tiles: tl.tensor, kind: tl.tensor
) -> None:
    """Edges fill the list from the front, and the other places write its zeros from the back."""
    count = tl.full((), 0, tl.int32)
    for first in range(0, tiles + 1, SCAN):
        place = first + tl.arange(0, SCAN)
        after = tl.load(kinds + place * step, place < tiles, -1) == kind
        before = tl.load(kinds + (place - 1) * step, (place > 0) & (place <= tiles), -1) == kind
        is_edge = (before != after).to(tl.int32)
        edges = count + tl.cumsum(is_edge, 0)
        slot = tl.where(is_edge == 1, edges, tiles + 1 - (place - edges))
        tl.store(runs + slot, place * is_edge, place <= tiles)
        count += tl.sum(is_edge, 0)
    tl.store(runs, count)


@triton.jit
def count_runs(
    call: tl.tuple, b: tl.tensor, h: tl.tensor, start: tl.tensor, kind: tl.tensor, DOWN: tl.constexpr, F: tl.constexpr
) -> tl.tensor:
    """How many runs of a kind the row of tiles at query `start` has; if DOWN, the column at that key."""
    if F.has_plan:
        count = tl.load(_run_list(call, b, h, start // BLOCK, kind, DOWN, F)) // 2
    else:
        count = tl.full((), 1, tl.int32)
    return count


@triton.jit
def run_extent(
    call: tl.tuple,
    b: tl.tensor,
    h: tl.tensor,
    start: tl.tensor,
    kind: tl.tensor,
    run: tl.tensor,
    DOWN: tl.constexpr,
    F: tl.constexpr,
) -> tl.tuple:
    """The first key of a run and the one after its last; if DOWN, the queries."""
    along, across = call.queries if DOWN else call.keys, call.keys if DOWN else call.queries
    if F.has_plan:
        edges = _run_list(call, b, h, start // BLOCK, kind, DOWN, F) + 1 + 2 * run
        first, stop = tl.load(edges) * BLOCK, tl.minimum(tl.load(edges + 1) * BLOCK, along)
    else:  # With no mask, only the tiles that overhang are partial.
        whole = tl.where(start < across // BLOCK * BLOCK, along // BLOCK, 0) * BLOCK
        first, stop = tl.where(kind == FULL, 0, whole), tl.where(kind == FULL, whole, along)
    return tl.multiple_of(first, BLOCK), stop


@triton.jit
def tile_kind(
    call: tl.tuple, b: tl.tensor, h: tl.tensor, i: tl.tensor, j: tl.tensor, F: tl.constexpr
) -> tl.tensor:
    rows, columns = _grid(call)
    if F.has_plan:
        kind = tl.load(_section(call, b, h, F) + i // BLOCK * columns + j // BLOCK)
    else:
        whole = (i < call.queries // BLOCK * BLOCK) & (j < call.keys // BLOCK * BLOCK)
        kind = tl.where(whole, FULL, PARTIAL)
    return kind

"""Which tile a program owns, and how it reads and writes rows."""

import triton
import triton.language as tl

HEADS_TOGETHER = tl.constexpr(8)
SHUFFLED = tl.constexpr(32)  # Columns in a group.


@triton.jit
def own_tile(blocks: tl.tensor) -> tl.tuple:
    """This program's head, counted across the batch, and its block of that head."""
    return swizzled(tl.program_id(0), blocks, tl.num_programs(0) // blocks, HEADS_TOGETHER)


@triton.jit
def swizzled(
    number: tl.tensor, blocks: tl.tensor, heads: tl.tensor, together: tl.tensor
) -> tl.tuple:
    """The head and block of a work tile, when `together` heads go through theirs side by side.

    Their operands then stay in L2, and under a causal mask the long blocks start before the short
    ones. Heads that are left over join the last group: alone, their long blocks would end last.
    """
    last = tl.maximum(heads // together - 1, 0) * together
    first = tl.minimum(number // (together * blocks) * together, last)
    count = tl.where(first == last, heads - last, together)
    rest = number - first * blocks
    return first + rest % count, rest // count


@triton.jit
def own_square(call: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """With one program for each tile of the scores: its head, first query and first key."""
    columns = tl.cdiv(call.keys, C.columns)
    tiles = tl.cdiv(call.queries, C.rows) * columns
    head, number = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    return head, number // columns * C.rows, number % columns * C.columns


@triton.constexpr_function
def pipeline_depth(stages: int, is_full: bool) -> int:
    """`num_stages` for a loop. Partial runs are short, and their masks' buffers cost occupancy."""
    return stages if is_full else min(stages, 2)


@triton.jit
def addresses(
    x: tl.tuple, b: tl.tensor, h: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    head = x.pointer + b.to(tl.int64) * x.strides[0] + h.to(tl.int64) * x.strides[1]
    return head + rows.to(tl.int64) * x.strides[2] + columns.to(tl.int64) * x.strides[3]


@triton.jit
def load_rows(
    x: tl.tuple,
    b: tl.tensor,
    h: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    OF_VALUES: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """x[b, h, start : start + ROWS], with zeros beyond its ends."""
    HEAD_DIM: tl.constexpr = C.head_dim_v if OF_VALUES else C.head_dim
    PADDED: tl.constexpr = C.padded_dim_v if OF_VALUES else C.padded_dim
    if C.descriptors:
        block = x.load([b, h, start, 0]).reshape(ROWS, PADDED)
    else:
        rows, columns = start + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
        block = tl.load(
            addresses(x, b, h, rows, columns), (rows < length) & (columns < HEAD_DIM), 0.0
        )
    return block


@triton.jit
def store_rows(
    x: tl.tuple,
    b: tl.tensor,
    h: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    head_dim: tl.tensor,
    block: tl.tensor,
) -> None:
    rows = start + tl.arange(0, block.shape[0])[:, None]
    columns = tl.arange(0, block.shape[1])[None, :]
    tl.store(addresses(x, b, h, rows, columns), block, (rows < length) & (columns < head_dim))


@triton.jit
def shuffled(x: tl.tensor) -> tl.tensor:
    """`x` with its columns in another order, which a second call undoes.

    A thread has two of every eight columns of an accumulator. Shuffled, it has eight in a row, and
    writes them to shared memory with no bank conflict.
    """
    groups = x.reshape(x.shape[0], x.shape[1] // SHUFFLED, 4, 4, 2)
    return groups.permute(0, 1, 3, 2, 4).reshape(x.shape[0], x.shape[1])


@triton.jit
def scale_rows(
    sums: tl.tensor,
    target: tl.tuple,
    factor: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """target = sums * factor, where `sums` is contiguous, with WIDTH `shuffled` columns."""
    blocks = tl.cdiv(length, ROWS)
    head, start = tl.program_id(0) // blocks, tl.program_id(0) % blocks * ROWS
    rows, columns = start + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    offsets = (head.to(tl.int64) * length + rows) * WIDTH + columns
    block = tl.load(sums + offsets, (rows < length) & (columns < WIDTH)) * factor
    block = shuffled(block.to(target.pointer.dtype.element_ty))
    store_rows(target, head // heads, head % heads, start, length, HEAD_DIM, block)


@triton.jit
def row_offsets(
    call: tl.tuple, b: tl.tensor, h: tl.tensor, i: tl.tensor, length: tl.tensor
) -> tl.tensor:
    """Into a contiguous [batch, heads, length]."""
    return (b.to(tl.int64) * call.heads + h) * length + i

"""Split-KV: several programs share the keys of a pack, and their partial results are merged.

Each split of each row has a float32 *record*: its accumulator, any residual, `row_max`, `row_sum`,
and room for a counter. Where a pack has few records, the last of its programs to finish merges
them, so a step takes one launch. Else `merge_splits` follows. The order of the sums is fixed.
"""

from typing import Any

import triton
import triton.language as tl

from compile_attn.lowerings.triton.kernels import pack_gqa
from compile_attn.lowerings.triton.kernels.forward import LOG2_E
from compile_attn.lowerings.triton.kernels.memory import addresses
from compile_attn.lowerings.triton.kernels.rounding import residual_of

MERGED_FEATURES = tl.constexpr(128)  # By one program of `merge_splits`.

# A counter starts as whatever its memory held, since zeroing it would take a launch, and one that
# calls share would tie streams together. It counts only once its upper 56 bits are these. Both
# halves are signalling NaNs, which no arithmetic gives, and the last program clears them.
_COUNTING = tl.constexpr(0x7FA5C3E17F9D6B00)


@triton.constexpr_function
def record_size(head_dim: int, formulas: Any) -> int:
    """In floats. It ends with a sector of 32 bytes for the statistics, and one for the counter."""
    return -(-head_dim // 8) * 8 * (1 + formulas.keeps_residual) + 16


@triton.jit
def store_statistics(
    own: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    word: tl.tensor,
    is_real: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    """Fill the sector, or L2 would read the rest from memory. `word` counts to 8 along a row."""
    tl.store(own + (SIZE - 16) + word, tl.where(word == 0, row_max, row_sum), is_real)


@triton.jit
def counter_of(
    records: tl.tensor, pack: tl.tuple, splits: tl.tensor, call: tl.tuple, SIZE: tl.constexpr
) -> tl.tensor:
    b, h, i = pack.first
    row = (b.to(tl.int64) * call.heads + h) * call.queries + i
    return (records + row * splits * SIZE + (SIZE - 8)).to(tl.pointer_type(tl.int64))


@triton.jit
def arrive(counter: tl.tensor, seen: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """Publish this program's records, and say whether it is the last. It has `seen` the counter."""
    garbage = tl.where(seen >> 8 == _COUNTING >> 8, 0, seen)  # A counter in use is never zero.
    tl.atomic_cas(counter, garbage, tl.full((), _COUNTING, tl.int64), sem="relaxed")
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") - _COUNTING == programs - 1
    tl.store(counter, 0, is_last)
    return is_last


@triton.jit
def merge_pack(
    records: tl.tensor,
    pack: tl.tuple,
    filled: tl.tensor,
    splits: tl.tensor,
    results: tl.tuple,
    call: tl.tuple,
    F: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """Merge the first `filled` records of a pack's rows. Returns whether any is fully masked."""
    d = tl.arange(0, triton.next_power_of_2(C.values.head_dim))[None, :]
    is_masked = tl.full((), False, tl.int1)
    for start in range(0, C.members * C.queries, C.merged_rows):
        rows = pack_gqa.rows_from(pack.first, start + tl.arange(0, C.merged_rows), call, C)
        row_max = _merge(
            records, rows, d, filled, splits, results, C.merged_splits, C.values.head_dim, F
        )
        if F.revisits:
            is_masked |= pack_gqa.is_fully_masked(row_max)
    return is_masked


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    records: tl.tensor,
    results: tl.tuple,
    splits: tl.tensor,
    call: tl.tuple,
    F: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """The merge as a kernel of its own. A program takes MERGED_FEATURES of one row."""
    blocks = tl.cdiv(HEAD_DIM, MERGED_FEATURES)
    row, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    head, zero = row // call.queries, tl.zeros([1], tl.int32)
    h, i = zero + head % call.heads, zero + row % call.queries
    rows = pack_gqa.Rows(head // call.heads, h, i, (zero + row).to(tl.int64), zero == 0)
    d = block * MERGED_FEATURES + tl.arange(0, MERGED_FEATURES)[None, :]
    _merge(records, rows, d, splits, splits, results, AT_ONCE, HEAD_DIM, F)


@triton.jit
def _merge(
    records: tl.tensor,
    rows: tl.tuple,
    d: tl.tensor,
    filled: tl.tensor,
    splits: tl.tensor,
    results: tl.tuple,
    AT_ONCE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    F: tl.constexpr,
) -> tl.tensor:
    """Merge and store the features `d` of some rows, AT_ONCE splits a step. Returns `row_max`.

    The splits are unrolled, so that their loads overlap and no thread needs another's numbers.
    """
    SIZE: tl.constexpr = record_size(HEAD_DIM, F)
    starts = (records + rows.offsets * splits * SIZE)[:, None]
    row_max = tl.full(starts.shape, float("-inf"), tl.float32)
    row_sum = tl.zeros_like(row_max)
    acc = tl.zeros([starts.shape[0], d.shape[1]], tl.float32)
    lost = acc
    for first in range(0, filled, AT_ONCE):
        own, new_max = starts + first * SIZE, row_max
        found: tl.tuple = ()
        left = tl.zeros([1, 1], tl.int32) + filled - first
        for n in tl.static_range(AT_ONCE):
            found += (_load_record(own + n * SIZE, d, left > n, HEAD_DIM, F),)
            new_max = tl.maximum(new_max, found[n][0])
        shift = tl.where(new_max == float("-inf"), 0.0, new_max)
        rescale = tl.exp2((row_max - shift) * LOG2_E)
        row_max, row_sum, acc, lost = new_max, row_sum * rescale, acc * rescale, lost * rescale
        for n in tl.static_range(AT_ONCE):
            share = tl.exp2((found[n][0] - shift) * LOG2_E)
            row_sum = tl.fma(found[n][1], share, row_sum)
            acc, lost = tl.fma(found[n][2], share, acc), tl.fma(found[n][3], share, lost)

    factor = pack_gqa.normaliser(row_sum, F)
    acc *= factor
    place = (rows.b, rows.h[:, None], rows.i[:, None], d)
    is_wanted = rows.is_real[:, None] & (d < HEAD_DIM)
    for n in tl.static_range(len(results.outs)):
        tl.store(addresses(results.outs[n], *place), acc, is_wanted)
    if F.keeps_residual:
        dtype: tl.constexpr = results.residuals[0].pointer.dtype.element_ty
        lost = lost * factor + residual_of(acc, tl.zeros_like(acc), dtype, F)
        tl.store(addresses(results.residuals[0], *place), lost, is_wanted)
    tl.store(results.row_max + rows.offsets[:, None], row_max, rows.is_real[:, None])
    tl.store(results.row_sum + rows.offsets[:, None], row_sum, rows.is_real[:, None])
    return row_max.reshape(row_max.shape[0])


@triton.jit
def _load_record(
    own: tl.tensor, d: tl.tensor, is_there: tl.tensor, HEAD_DIM: tl.constexpr, F: tl.constexpr
) -> tl.tuple:
    """Its `row_max`, `row_sum`, accumulator and residual. From L2, since other SMs wrote them."""
    STATISTICS: tl.constexpr = record_size(HEAD_DIM, F) - 16
    row_max = tl.load(own + STATISTICS, is_there, float("-inf"), cache_modifier=".cg")
    row_sum = tl.load(own + STATISTICS + 1, is_there, 0.0, cache_modifier=".cg")
    is_feature = is_there & (d < HEAD_DIM)
    acc = tl.load(own + d, is_feature, 0.0, cache_modifier=".cg")
    lost = acc
    if F.keeps_residual:
        lost = tl.load(own + STATISTICS // 2 + d, is_feature, 0.0, cache_modifier=".cg")
    return row_max, row_sum, acc, lost

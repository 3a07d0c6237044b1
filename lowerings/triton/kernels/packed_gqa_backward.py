"""The packed GQA backward kernel: dQ, dK and dV in one pass, for lookups and a large head_dim.

Tiles: a program takes a pack of up to 32 rows, and steps through `C.columns` keys at a time. dQ
stays in registers. dK and dV go out by float32 atomics, in no fixed order.

Warps and pipeline: as in `packed_gqa_forward.py`.
"""

import triton
import triton.language as tl

from compile_attn.lowerings.triton.kernels import pack_gqa
from compile_attn.lowerings.triton.kernels.arguments import Place
from compile_attn.lowerings.triton.kernels.backward import differentiate
from compile_attn.lowerings.triton.kernels.isolation import weigh
from compile_attn.lowerings.triton.kernels.memory import addresses


@triton.jit
def packed_gqa_backward(
    q: tl.tuple,
    pools: tl.tuple,
    d_out: tl.tuple,
    rows: tl.tuple,
    d_q: tl.tuple,
    d_pools: tl.tuple,
    d_reads: tl.tuple,
    call: tl.tuple,
    F: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """The kernel. `d_pools` and `d_reads` are float32, and start at zero."""
    pack, _ = pack_gqa.own_pack(call, 1, C)
    is_real = pack.is_real[:, None]
    queries, d_rows, stats = pack_gqa.load_for_backward(q, d_out, rows, pack, C)
    accs = pack_gqa.zero_pieces(C.keys, C)
    empty_runs, stretches = pack_gqa.count_stretches(pack, stats[0], call, F)
    for number in range(stretches):
        first, stop = pack_gqa.stretch(pack.first, number, empty_runs, call, F)
        for column in tl.range(first, stop, C.columns, num_stages=pack_gqa.pipeline_depth(F, C)):
            places = pack_gqa.tile_places(pack, column, call, F, C)
            keys, values = pack_gqa.load_keys(pools, pack, column, call, F, C)
            j = tl.multiple_of(column, C.columns) + tl.arange(0, C.columns)[None, :]
            product = pack_gqa.multiply(queries, keys, C)
            d_weighted = pack_gqa.multiply(d_rows, values, C)
            at = Place(pack.b, pack.h, pack.i, j)
            weights, gradients = differentiate(product, d_weighted, stats, at, call, False, F)
            accs = pack_gqa.add_weighted(accs, gradients[0], keys, F.isolates, C)
            factors = (gradients[0].to(keys[0].dtype), weights.to(values[0].dtype))
            _add_to_keys(d_pools, (pack, places), factors, queries, d_rows, F, C)
            _add_to_reads(d_reads, gradients, at, is_real, call)
    pack_gqa.store_rows(d_q, pack, accs, C.keys, C)


@triton.jit
def _add_to_reads(
    d_reads: tl.tuple, gradients: tl.tuple, at: tl.tuple, is_real: tl.tensor, call: tl.tuple
) -> None:
    """Add to `d_reads`, which are in the order of `gradients`, and broadcast by strides of 0."""
    rows = tl.zeros(is_real.shape, tl.int32)
    for kind in tl.static_range(3):
        for n in tl.static_range(len(d_reads[kind])):
            part, j = gradients[1 + kind][n], at.j
            if kind == 0:
                part, j = tl.sum(part, 1)[:, None], rows
            target = addresses(d_reads[kind][n], at.b, at.h, at.i + rows, j)
            tl.atomic_add(target, part, is_real & (j < call.keys), "relaxed")


@triton.jit
def _add_to_keys(
    d_pools: tl.tuple,
    own: tl.tuple,
    factors: tl.tuple,
    queries: tl.tuple,
    d_rows: tl.tuple,
    F: tl.constexpr,
    C: tl.constexpr,
) -> None:
    for n in tl.static_range(len(queries)):
        part = weigh(factors[0].T, queries[n], None, F.isolates, C.precision)
        if F.values_are_keys:
            part = weigh(factors[1].T, d_rows[n], part, F.isolates, C.precision)
        _add(d_pools.k, d_pools.extents, own, part, n, C.keys)
    if not F.values_are_keys:
        for n in tl.static_range(len(d_rows)):
            part = weigh(factors[1].T, d_rows[n], None, F.isolates, C.precision)
            _add(d_pools.v, d_pools.extents, own, part, n, C.values)


@triton.jit
def _add(
    sums: tl.tuple,
    extents: tl.tuple,
    own: tl.tuple,
    part: tl.tensor,
    N: tl.constexpr,
    D: tl.constexpr,
) -> None:
    starts, is_there = pack_gqa.find(sums, extents, own[0].key_head, own[1])
    d = pack_gqa.features(D, N)[None, :]
    tl.atomic_add(starts + d, part, is_there & (d < D.head_dim), "relaxed")

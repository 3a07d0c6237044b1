"""The backward pass with heads as rows. The keys' gradients are added up in no fixed order."""

import triton
import triton.language as tl

from compile_attn.lowerings.triton.kernels import stacks
from compile_attn.lowerings.triton.kernels.arguments import Place
from compile_attn.lowerings.triton.kernels.backward import differentiate
from compile_attn.lowerings.triton.kernels.isolation import weigh
from compile_attn.lowerings.triton.kernels.memory import addresses


@triton.jit
def stacked_backward(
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
    """`d_pools` and `d_reads` are float32, and start at zero."""
    stack, _ = stacks.own_stack(call, 1, C)
    is_real = stack.is_real[:, None]
    queries, d_rows, stats = stacks.load_for_backward(q, d_out, rows, stack, C)
    accs = stacks.zero_pieces(C.width, C)
    hidden, stretches = stacks.count_stretches(stack, stats[0], call, F)
    for number in range(stretches):
        first, stop = stacks.stretch(stack.first, number, hidden, call, F)
        for column in tl.range(first, stop, C.columns, num_stages=stacks.pipeline_depth(F, C)):
            places = stacks.tile_places(stack, column, call, F, C)
            keys, values = stacks.load_keys(pools, stack, places, F, C)
            j = tl.multiple_of(column, C.columns) + tl.arange(0, C.columns)[None, :]
            product = stacks.multiply(queries, keys, C)
            d_weighted = stacks.multiply(d_rows, values, C)
            at = Place(stack.b, stack.h, stack.i, j)
            weights, gradients = differentiate(product, d_weighted, stats, at, call, False, F)
            accs = stacks.add_weighted(accs, gradients[0], keys, F.isolates, C)
            factors = (gradients[0].to(keys[0].dtype), weights.to(values[0].dtype))
            _add_to_keys(d_pools, (stack, places), factors, queries, d_rows, F, C)
            _add_to_reads(d_reads, gradients, at, is_real, call)
    stacks.store_pieces(d_q, stack, accs, C.width, C)


@triton.jit
def _add_to_reads(
    d_reads: tl.tuple, gradients: tl.tuple, at: tl.tuple, is_real: tl.tensor, call: tl.tuple
) -> None:
    """`d_reads` have a stride of zero where they broadcast, and the order of `gradients`."""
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
        _add(d_pools.k, d_pools.extents, own, part, n, C.width, C)
    if not F.values_are_keys:
        for n in tl.static_range(len(d_rows)):
            part = weigh(factors[1].T, d_rows[n], None, F.isolates, C.precision)
            _add(d_pools.v, d_pools.extents, own, part, n, C.value_width, C)


@triton.jit
def _add(
    sums: tl.tuple,
    extents: tl.tuple,
    own: tl.tuple,
    part: tl.tensor,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    C: tl.constexpr,
) -> None:
    starts, is_there = stacks.find(sums, extents, own[0].key_head, own[1])
    d = stacks.features(WIDTH, N, C)[None, :]
    tl.atomic_add(starts + d, part, is_there & (d < WIDTH), "relaxed")

"""The work that the Triton kernels do for a call."""

from __future__ import annotations

from compile_attn._ir.block_mask import BLOCK
from compile_attn._ir.call import Call
from compile_attn.lowerings import costs
from compile_attn.lowerings.costs import Work
from compile_attn.lowerings.symbolic import cdiv, next_power_of_2
from compile_attn.lowerings.triton import hopper, targets
from compile_attn.lowerings.triton.families import Family, family_of, runs_on_hopper
from compile_attn.lowerings.triton.hopper.tiles import Pieces
from compile_attn.lowerings.triton.tiles import short_tiles

_TILE = 64  # About that of the portable kernels.
_LEAST_ROWS = 16  # That a matrix product takes.


def work(call: Call) -> Work:
    target = targets.target_of(call.q.device)
    (batch, heads, queries, key_dim), value_dim = call.q.shape, call.v.shape[3]
    kernel, rows, columns = "portable", _TILE if queries > _LEAST_ROWS else _LEAST_ROWS, _TILE
    programs = batch * heads * cdiv(queries, rows)
    is_latent = call.spec.cache is not None and call.spec.cache.is_latent
    if (family := family_of(call)) is Family.PACKED_GQA:
        is_by_query = call.spec.lookup and call.spec.lookup.is_by_query
        packs, packed = (queries, 1) if is_by_query else (1, queries)
        rows = _LEAST_ROWS
        programs = batch * call.k.shape[1] * packs * cdiv(heads // call.k.shape[1] * packed, rows)
        if is_latent and target.is_hopper and not call.spec.wants_statistics:
            kernel = "hopper" if hopper.takes_mla(call) else kernel
    elif family is Family.SHORT:
        size = short_tiles(queries, call.keys)
        kernel, rows, columns = "short", size.rows, size.columns
        programs = batch * heads * cdiv(queries, rows)
    else:
        if runs_on_hopper(call):
            kernel, rows, columns = "hopper", BLOCK, BLOCK
            programs = batch * heads * cdiv(queries, rows)
        programs = max(programs, target.multiprocessors)  # These kernels never split the keys.
    if call.dtype.itemsize > 2:
        kernel = "portable_float32"
    pairs = programs * rows * cdiv(call.keys, columns) * columns * costs.visited_share(call)
    counts = costs.on_pairs(kernel, call, pairs)
    padded_dims = sum(max(_LEAST_ROWS, next_power_of_2(x)) for x in (key_dim, value_dim))
    if is_latent:  # Its pieces are not padded.
        padded_dims = key_dim + value_dim
    elif kernel == "hopper":
        pieces = Pieces.of(key_dim, value_dim)
        padded_dims = pieces.key_dim + pieces.value_dim
    return counts._replace(flops=2 * pairs * padded_dims, rows=programs * rows)

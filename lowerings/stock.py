"""The work of the program as it was written, under stock Inductor. It competes with our kernels."""

from __future__ import annotations

import math

from compile_attn._ir.block_mask import BLOCK
from compile_attn._ir.call import Call
from compile_attn._ir.original import Original
from compile_attn.lowerings import costs
from compile_attn.lowerings.costs import Work
from compile_attn.lowerings.symbolic import cdiv

_MAPPED_BYTES = 32 * 2**20  # From here on, malloc returns memory to the system at once.
# cuDNN plans for about 60 ms at each new length. One call in a thousand is taken to have one.
_PLANNING_SECONDS = 60e-3 / 1000
_BUSY_TILES = 132  # With fewer tiles of queries, multiprocessors idle.


def work(original: Original, call: Call) -> Work:
    """The original's work. `call` is the first of the calls that would replace it."""
    device = "cpu" if call.q.device.type == "cpu" else "gpu"
    precision = "_float32" if device == "gpu" and call.dtype.itemsize > 2 else ""
    if original.is_flex:
        return _of_flex(call)
    if original.sdpa_kernel is not None:
        kernels = (x for x in ("cudnn", "flash") if x in original.sdpa_kernel and not precision)
        kernel = "cpu" if device == "cpu" else next(kernels, "efficient")
        return _of_sdpa(f"sdpa_{kernel}{precision}", original, call)
    counts = costs.on_pairs(f"written_{device}{precision}", call, original.pairs)
    weights = original.pairs * call.dtype.itemsize
    return counts._replace(
        operand_bytes=original.operand_bytes,
        flops=original.flops,
        returned_pairs=0,  # They are stored anyway.
        rows=original.pairs / max(1, call.keys) * original.lengths_vary,
        spilled_bytes=weights * (device == "cpu" and weights >= _MAPPED_BYTES),
    )


def _of_flex(call: Call) -> Work:
    """FlexAttention's Triton kernels visit the same tiles as ours."""
    batch, heads, queries, _ = call.q.shape
    rows = max(batch * heads * cdiv(queries, BLOCK), _BUSY_TILES) * BLOCK
    pairs = rows * cdiv(call.keys, BLOCK) * BLOCK * costs.visited_share(call)
    return costs.on_pairs("flex", call, pairs)._replace(rows=rows)


def _of_sdpa(kernel: str, original: Original, call: Call) -> Work:
    (batch, heads, queries, key_dim), keys = call.q.shape, call.keys
    pairs, rows = float(original.pairs), 0
    tile = 64 if "efficient" in kernel else 128
    if call.q.device.type != "cpu":
        rows = max(batch * heads * cdiv(queries, tile), _BUSY_TILES) * tile
        pairs = rows * cdiv(keys, tile) * tile
    if original.is_causal:
        pairs *= min(1, (queries + tile) / 2 / keys)
    has_dense_mask = original.mask_bytes >= math.prod((queries, keys, call.q.element_size()))
    return Work(
        kernel,
        operand_bytes=original.operand_bytes + 2 * original.mask_bytes,
        pairs=pairs,
        rows=rows,
        flops=2 * pairs * (key_dim + call.v.shape[3]),
        formula_ops=pairs * bool(original.mask_bytes),
        draws=pairs * ("mix" in call.spec.weight.ops),
        dense_bytes=pairs * call.q.element_size() * (has_dense_mask and queries > 1),
        bias_gradients=pairs * bool(costs.dense_biases(call)),
        setup_seconds=_PLANNING_SECONDS * (kernel == "sdpa_cudnn" and original.lengths_vary),
    )

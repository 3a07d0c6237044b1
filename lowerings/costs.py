"""The cost model: a kernel's time is linear in a few counts of its work.

`rates.json` has the seconds for one unit of each count, by kernel, for inference and for a training
step. `benchmarks/fit_costs.py` measures them, on an H200 and on one CPU core. Only ratios matter,
so other GPUs borrow the H200's.
"""

from __future__ import annotations

import json
import math
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import torch

from compile_attn._ir.block_mask import BLOCK
from compile_attn._ir.calculus import is_dense, is_per_tile
from compile_attn._ir.call import Call
from compile_attn._ir.expr import LOADS, TRUE, Expr, walk
from compile_attn.lowerings.tiled.evaluate import Evaluator, Window

_SAMPLES = 61  # Along each side of a mask. A prime, so that few strides alias with it.
COSTLY_FUNCTIONS = (
    "exp",
    "log",
    "log2",
    "log1p",
    "pow",
    "tanh",
    "erf",
    "sigmoid",
    "log_sigmoid",
    "sin",
    "cos",
)
_OPS_IN_FUNCTION = 8


class Work(NamedTuple):
    """What a kernel does in its forward pass. A training step is priced by the same counts."""

    kernel: str  # Its key in `rates.json`.
    calls: float = 1  # Each takes a fixed time.
    operand_bytes: float = 0
    pairs: float = 0  # Scores that are computed, with those that only fill a tile.
    flops: float = 0
    formula_ops: float = 0  # Scalar operators of the score, over all pairs.
    draws: float = 0  # Random numbers.
    dense_bytes: float = 0  # Of masks, biases and weights, over all pairs.
    gathers: float = 0  # Loads at a computed place, over all pairs.
    divisions: float = 0  # Of integers, to find such places.
    returned_pairs: float = 0  # Weights that take a pass of their own to write.
    rows: float = 0  # That have a fixed cost, as in a tile or in a softmax of unknown length.
    spilled_bytes: float = 0  # Of weights so large that they get fresh pages in each call.
    bias_gradients: float = 0  # Pairs that are visited again for the gradient of a bias.
    scatters: float = 0  # Atomic additions to the gradient of a table.
    setup_seconds: float = 0


COUNTS = Work._fields[1:-1]


def seconds(is_training: bool, work: Work) -> float:
    """The predicted time. The host's overlaps the device's, so the longer counts most."""
    rates = _rates()[work.kernel]["training" if is_training else "inference"]
    serial, *parallel = (rates.get(name, 0) * getattr(work, name) for name in COUNTS)
    threads = torch.get_num_threads() if "cpu" in work.kernel else 1
    return math.hypot(work.setup_seconds + rates.get("host", 0), serial + sum(parallel) / threads)


@cache
def _rates() -> dict[str, dict[str, dict[str, float]]]:
    return json.loads(files(__package__).joinpath("rates.json").read_bytes())


def on_pairs(kernel: str, call: Call, pairs: float) -> Work:
    """The counts that follow from the formulas, for a kernel that computes so many scores."""
    spec = call.spec
    dense = [x for x in walk(spec.score, spec.weight) if is_dense(x) and not is_per_tile(x)]
    scored = [x for x in walk(spec.score) if x.args and (x in dense or "product" in x.ops)]
    loads = [x for x in dense if x.op in LOADS]
    stored = [call.captured[x.value.number].element_size() for x in loads if x.op == "read"]
    return Work(
        kernel,
        operand_bytes=operand_bytes(call),
        pairs=pairs,
        flops=2 * pairs * (call.q.shape[3] + call.v.shape[3]),
        formula_ops=pairs
        * sum(_OPS_IN_FUNCTION if x.op in COSTLY_FUNCTIONS else 1 for x in scored),
        draws=pairs * ("mix" in spec.weight.ops),
        dense_bytes=pairs * sum(stored),
        gathers=pairs * sum(x.op == "gather" for x in loads),
        divisions=pairs * sum(x.op in ("floor_div", "remainder") for x in dense),
        returned_pairs=pairs * bool(spec.returned_weights),
        bias_gradients=pairs * len(dense_biases(call)),
        scatters=sum(distinct_pairs(call, x) for x in dense_biases(call) if x.op == "gather"),
    )


def operand_bytes(call: Call) -> int:
    """The bytes of the queries, of the keys and values that they visit, and of the result."""
    (batch, heads, queries, key_dim), lookup = call.q.shape, call.spec.lookup
    keys = call.k.shape[1] * call.keys * (queries if lookup and lookup.is_by_query else 1)
    stored = sum(x.shape[3] * x.element_size() for x in (call.k, call.v))
    computed = (key_dim + call.v.shape[3]) * call.dtype.itemsize
    return batch * (heads * queries * computed + keys * stored)


def dense_biases(call: Call) -> list[Expr]:
    """The loads that vary with the query and the key, and get a gradient."""
    return [x for x in call.spec.grad_reads.values() if is_dense(x) or x.op == "gather"]


def distinct_pairs(call: Call, load: Expr) -> int:
    """The pairs that a load tells apart. Batch entries and heads that share it count once."""
    sizes = zip("bhij", (*call.q.shape[:3], call.keys), strict=True)
    return math.prod(size for axis, size in sizes if axis in load.indices or axis in "ij")


def visited_share(call: Call) -> float:
    """Of all tiles, those that the mask does not let a kernel skip.

    Only conditions on positions are known at compile time. A tensor is taken to mask nothing.
    """
    known = [x for x in call.spec.masking.conditions if not x.ops & LOADS]
    keeps = TRUE
    for condition in known:
        keeps &= condition
    if keeps is TRUE:
        return 1.0
    i, j = (slice(0, n, max(1, n // _SAMPLES)) for n in (call.q.shape[2], call.keys))
    window = Window(slice(0, 1), slice(0, 1), i, j)
    share = Evaluator(window, [], call.sizes, torch.device("cpu"))(keeps).float().mean().item()
    return min(1.0, share + BLOCK / 2 / call.keys)  # A row's last tile is half empty.

"""The limits on what the pass fuses. docs/fusion.md says what happens past each."""

from __future__ import annotations

from compile_attn.patterns.refusal import Reason, Refusal

MAX_HEAD_DIM = 1024
WIDE_HEAD_DIM = 256  # Past it there are only the kernels for packed GQA, which also do lookups.
MAX_STEPS = 500  # Between the two products. All of them end up in the inner loop of a kernel.
MAX_INLINED = 200  # Nodes in the formula of a mask or a bias.
MAX_STRETCHES = 8  # Of keys, each with a product of its own.
MAX_POOLS = 4  # Each costs a few operations for every key.

# These bound the search around each site, which keeps the pass linear in the size of the graph.
MAX_CHAIN = 56  # Steps in a row between the two products.
MAX_CHAIN_AFTER_SOFTMAX = 24
MAX_DEPTH = 64  # Steps in a row from the weights to anything that is inlined.


def chain_too_long() -> Refusal:
    return Refusal(Reason.SIZE, f"more than {MAX_CHAIN} steps in a row between the products")


def chain_after_softmax_too_long() -> Refusal:
    detail = f"more than {MAX_CHAIN_AFTER_SOFTMAX} steps in a row after the softmax"
    return Refusal(Reason.SIZE, detail)

"""A site as the program wrote it, reduced to the counts that decide how long PyTorch takes."""

from __future__ import annotations

from typing import NamedTuple

import torch


class Original(NamedTuple):
    """The counts are those of the call that is being compiled, and of its forward pass."""

    sdpa_kernel: str | None  # The operator, if the program calls SDPA or FlexAttention.
    is_causal: bool  # SDPA's flag, with which it skips tiles.
    mask_bytes: int  # Of the mask that SDPA reads.
    # Whether it is `softmax(q @ k.mT * scale) @ v` with at most an added mask, which Inductor
    # turns into SDPA.
    is_textbook: bool
    has_backward: bool
    lengths_vary: bool  # From call to call.
    pairs: int  # Of a query and a key, over all heads.
    flops: int  # Of the matrix products.
    operand_bytes: int  # Read and written for queries, keys and values, with their copies.
    stored_bytes: int | torch.SymInt  # Of the weights, SDPA's mask or a copy: the largest.
    has_tangents: bool = False  # It is then priced as a training step, which has as many matmuls.
    samples: int = 1  # Of the `vmap`s around it. The counts above are for all together.

    @property
    def is_flex(self) -> bool:
        return self.sdpa_kernel == "flex_attention"

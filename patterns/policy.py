"""What the caller of a rewrite decides, since it knows the back ends and the user's settings."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, fx

from compile_attn._ir.original import Original
from compile_attn._ir.spec import BlockMaskSpec


class Estimate(NamedTuple):
    """The cost model's view of a site."""

    kernel: str  # That would run the fused call.
    gain: float  # The original's time over the fused call's.
    is_worth_fusing: bool  # For its time, or for its memory.


@dataclass(frozen=True)
class Policy:
    backend: str  # It is passed on to the operators.
    serves: Callable[[torch.device], bool]
    wants_residual: Callable[[Tensor, object], bool]  # With these values, and so many keys.
    # For a mask on a device, with so many queries, if they are a decoding step, and keys.
    wants_block_mask: Callable[[torch.device, BlockMaskSpec, object, object], bool]
    bounds_scores: Callable[[torch.device], bool]  # Whether that lets a kernel skip more tiles.
    reads_caches: Callable[[torch.device], bool]  # Whether a Spec may have a `Cache` there.
    excludes: Callable[[fx.Node], bool]
    vendor_casts: Collection[str]  # Operators outside ATen that mean `Tensor.to`.
    # Whether a call of SDPA with no mask is a site. Else it keeps PyTorch's kernel.
    takes_unmasked_sdpa: Callable[[torch.device], bool]
    takes_flex: Callable[[torch.device], bool]  # Likewise for `flex_attention`.
    # From the original and the nodes that would replace it. None if there is no model for them.
    estimate: Callable[[Original, Sequence[fx.Node]], Estimate | None]
    only_if_worth_it: bool  # Else the estimate is only reported.

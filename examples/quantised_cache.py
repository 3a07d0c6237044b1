"""A KV cache in float8, in plain PyTorch. On a GPU, a compiled step reads its 8 bits in place."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

import compile_attn

BATCH, HEADS, KEY_HEADS, SLOTS, HEAD_DIM = 4, 8, 2, 256, 64
FLOAT8 = torch.float8_e4m3fn


def quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x` in 8 bits, and a scale for each token."""
    scale = x.abs().amax(-1, keepdim=True) / torch.finfo(FLOAT8).max
    return (x / scale).to(FLOAT8), scale


def step(q: Tensor, cache: Tensor, scales: Tensor, used: Tensor) -> Tensor:
    """One token for each request. `cache` has the keys, then the values, and `used` counts them."""
    k, v = cache.to(q.dtype) * scales
    is_filled = torch.arange(SLOTS, device=q.device) < used[:, None, None, None]
    return F.scaled_dot_product_attention(q, k, v, is_filled, enable_gqa=True)


def main() -> None:
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        q, used = torch.randn(BATCH, HEADS, 1, HEAD_DIM), torch.tensor([3, 200, 47, 95])
        cache, scales = quantise(torch.randn(2, BATCH, KEY_HEADS, SLOTS, HEAD_DIM))

    # Under "auto", a step this small may stay with PyTorch.
    compile_attn.enable("triton" if q.is_cuda else "tiled", strict=True)
    inputs = (q, cache, scales, used)
    torch.testing.assert_close(torch.compile(step)(*inputs), step(*inputs))
    print("The step agrees with eager.")
    [site] = compile_attn.explain(step)(*inputs).sites
    print(f"The fused call has: {site.features}")


if __name__ == "__main__":
    main()

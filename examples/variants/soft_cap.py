"""A soft cap, as in Gemma 2: `tanh` keeps every score between -30 and 30.

It prints what was found, and the score.

    soft cap 30
    tanh(dot(q, k) / 8 / 30) * 30
"""

import torch
from torch import Tensor

import compile_attn


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = 30 * torch.tanh(q @ k.mT / 8 / 30)
    return scores.softmax(-1) @ v


if __name__ == "__main__":
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        q, k, v = torch.randn(3, 1, 2, 1024, 64)

    [site] = compile_attn.explain(attention)(q, k, v).sites
    print(site.features, site.formula, sep="\n")

    compile_attn.enable()
    fused = torch.compile(attention)(q, k, v)
    torch.testing.assert_close(fused, attention(q, k, v), atol=1e-4, rtol=1e-4)

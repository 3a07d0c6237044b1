"""ALiBi: a score falls with the distance to its key, at another slope in each head.

It prints what was found, and the score, in which `t0`, `t1`, ... are tensors.

    causal, bias by distance
    where(i < j, -inf, dot(q, k) / 8 - t0[h] * (i - j))
"""

import torch
from torch import Tensor

import compile_attn


def attention(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor) -> Tensor:
    i = torch.arange(q.shape[-2], device=q.device)[:, None]
    j = torch.arange(k.shape[-2], device=q.device)
    scores = q @ k.mT / 8 - slopes[:, None, None] * (i - j)
    return scores.masked_fill(j > i, -torch.inf).softmax(-1) @ v


if __name__ == "__main__":
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        q, k, v = torch.randn(3, 1, 2, 1024, 64)
        slopes = torch.tensor([2**-4, 2**-8])

    [site] = compile_attn.explain(attention)(q, k, v, slopes).sites
    print(site.features, site.formula, sep="\n")

    compile_attn.enable()
    fused = torch.compile(attention)(q, k, v, slopes)
    torch.testing.assert_close(fused, attention(q, k, v, slopes), atol=1e-4, rtol=1e-4)

"""Sinks, as in GPT-OSS: each head has one more score, which takes weight and has no value.

It prints what was found, and the score.

    sink
    dot(q, k) / 8
"""

import torch
from torch import Tensor

import compile_attn


def attention(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
    scores = q @ k.mT / 8
    column = sinks[:, None, None].expand(*scores.shape[:-1], 1)
    return torch.cat([scores, column], -1).softmax(-1)[..., :-1] @ v


if __name__ == "__main__":
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        q, k, v = torch.randn(3, 1, 2, 1024, 64)
        sinks = torch.tensor([4.0, 8.0])

    [site] = compile_attn.explain(attention)(q, k, v, sinks).sites
    print(site.features, site.formula, sep="\n")

    compile_attn.enable()
    fused = torch.compile(attention)(q, k, v, sinks)
    torch.testing.assert_close(fused, attention(q, k, v, sinks), atol=1e-4, rtol=1e-4)

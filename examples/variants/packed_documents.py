"""Packed documents: several share one sequence, and a query sees only the past of its own.

It prints what was found, the score, and the tiles of the mask. Keys run across and queries down:
`.` is skipped, `+` partial and `#` full.

    causal, documents
    where(i < j or not t0[i] == t1[j], -inf, dot(q, k) / 8)
    +.......
    #+......
    ##+.....
    ...+....
    ....+...
    ....#+..
    ....##+.
    ....###+
"""

import torch
from torch import Tensor

import compile_attn


def attention(q: Tensor, k: Tensor, v: Tensor, document: Tensor) -> Tensor:
    i = torch.arange(q.shape[-2], device=q.device)[:, None]
    j = torch.arange(k.shape[-2], device=q.device)
    masked = (j > i) | (document[:, None] != document)
    scores = q @ k.mT / 8
    return scores.masked_fill(masked, -torch.inf).softmax(-1) @ v


if __name__ == "__main__":
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        q, k, v = torch.randn(3, 1, 2, 1024, 64)
        document = torch.repeat_interleave(torch.tensor([384, 128, 512]))  # That of each token.

    [site] = compile_attn.explain(attention)(q, k, v, document).sites
    print(site.features, site.formula, *site.mask.tiles, sep="\n")

    compile_attn.enable()
    fused = torch.compile(attention)(q, k, v, document)
    torch.testing.assert_close(fused, attention(q, k, v, document), atol=1e-4, rtol=1e-4)

"""A sliding window, as in Mistral: a query sees itself and the 383 keys before it.

It prints what was found, the score, and the tiles of the mask. Keys run across and queries down:
`.` is skipped, `+` partial and `#` full.

    causal, window 384
    where(i < j or 384 <= i - j, -inf, dot(q, k) / 8)
    +.......
    #+......
    ##+.....
    +##+....
    .+##+...
    ..+##+..
    ...+##+.
    ....+##+
"""

import torch
from torch import Tensor

import compile_attn


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    i = torch.arange(q.shape[-2], device=q.device)[:, None]
    j = torch.arange(k.shape[-2], device=q.device)
    masked = (j > i) | (i - j >= 384)
    scores = q @ k.mT / 8
    return scores.masked_fill(masked, -torch.inf).softmax(-1) @ v


if __name__ == "__main__":
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        q, k, v = torch.randn(3, 1, 2, 1024, 64)

    [site] = compile_attn.explain(attention)(q, k, v).sites
    print(site.features, site.formula, *site.mask.tiles, sep="\n")

    compile_attn.enable()
    fused = torch.compile(attention)(q, k, v)
    torch.testing.assert_close(fused, attention(q, k, v), atol=1e-4, rtol=1e-4)

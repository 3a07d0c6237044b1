"""A prefix language model: every query sees the whole prompt, and the rest is causal.

It prints what was found, the score, and the tiles of the mask. Keys run across and queries down:
`.` is skipped, `+` partial and `#` full.

    mask from positions and tensors
    where(i < j and t0[j], -inf, dot(q, k) / 8)
    ###.....
    ###.....
    ###.....
    ###+....
    ####+...
    #####+..
    ######+.
    #######+
"""

import torch
from torch import Tensor

import compile_attn


def attention(q: Tensor, k: Tensor, v: Tensor, prompt_length: Tensor) -> Tensor:
    i = torch.arange(q.shape[-2], device=q.device)[:, None]
    j = torch.arange(k.shape[-2], device=q.device)
    masked = (j > i) & (j >= prompt_length[:, None, None, None])
    scores = q @ k.mT / 8
    return scores.masked_fill(masked, -torch.inf).softmax(-1) @ v


if __name__ == "__main__":
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        q, k, v = torch.randn(3, 1, 2, 1024, 64)
        prompt_length = torch.tensor([384])  # For each batch entry.

    [site] = compile_attn.explain(attention)(q, k, v, prompt_length).sites
    print(site.features, site.formula, *site.mask.tiles, sep="\n")

    compile_attn.enable()
    fused = torch.compile(attention)(q, k, v, prompt_length)
    torch.testing.assert_close(fused, attention(q, k, v, prompt_length), atol=1e-4, rtol=1e-4)

"""A forgetting gate: a key's weight is scaled by the gates of all tokens since.

It prints what was found, and the score, in which `t0`, `t1`, ... are tensors.

    causal, bias by query and key
    where(i < j, -inf, dot(q, k) / 8 + (t0[h, i] - t1[h, j]))
"""

import torch
from torch import Tensor

import compile_attn


def attention(q: Tensor, k: Tensor, v: Tensor, gates: Tensor) -> Tensor:
    i = torch.arange(q.shape[-2], device=q.device)[:, None]
    j = torch.arange(k.shape[-2], device=q.device)
    decay = gates.log().cumsum(-1)
    scores = q @ k.mT / 8 + (decay[..., :, None] - decay[..., None, :])
    return scores.masked_fill(j > i, -torch.inf).softmax(-1) @ v


if __name__ == "__main__":
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        q, k, v = torch.randn(3, 1, 2, 1024, 64)
        gates = torch.randn(1, 2, 1024).add(4).sigmoid()

    [site] = compile_attn.explain(attention)(q, k, v, gates).sites
    print(site.features, site.formula, sep="\n")

    compile_attn.enable()
    fused = torch.compile(attention)(q, k, v, gates)
    torch.testing.assert_close(fused, attention(q, k, v, gates), atol=1e-4, rtol=1e-4)

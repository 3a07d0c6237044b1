"""Ask why one of four layers is not fused. With a file name, also save the report there."""

import sys

import torch
from torch import Tensor, nn

import compile_attn


class Attention(nn.Module):
    def __init__(self, guarded: bool) -> None:
        super().__init__()
        self.project, self.guarded = nn.Linear(256, 768), guarded

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.project(x).unflatten(-1, (3, 4, 64)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT / 8
        i = torch.arange(x.shape[1], device=x.device)
        masked = (i > i[:, None]) | (i[:, None] - i >= 384)
        if self.guarded and scores.isnan().any():
            raise ValueError("NaN in the scores")
        weights = scores.masked_fill(masked, -torch.inf).softmax(-1)
        return (weights @ v).transpose(1, 2).flatten(2)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(Attention(guarded=n == 2) for n in range(4)))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)


if __name__ == "__main__":
    report = compile_attn.explain(Model())(torch.randn(2, 1024, 256))
    print(report)
    for name in sys.argv[1:]:
        report.save(name)

"""Plain PyTorch with a window, a soft cap, a forgetting gate and a sink, as one fused call."""

from __future__ import annotations

import logging

import torch
import torch.nn.functional as F
from torch import Tensor

import compile_attn


def attention(q: Tensor, k: Tensor, v: Tensor, gate: Tensor, sink: Tensor) -> Tensor:
    i = torch.arange(q.shape[-2], device=q.device)[:, None]
    j = torch.arange(k.shape[-2], device=q.device)
    decay = F.logsigmoid(gate).cumsum(-1)
    scores = 30 * torch.tanh(q @ k.mT / q.shape[-1] ** 0.5 / 30)
    scores = scores + (decay[..., :, None] - decay[..., None, :])
    scores = scores.masked_fill((j > i) | (i - j >= 256), -torch.inf)
    scores = torch.cat([scores, sink.expand(*scores.shape[:-1], 1)], -1)
    return scores.softmax(-1)[..., :-1] @ v


def main() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("compile_attn").setLevel(logging.INFO)  # Says what was fused.
    device = "cuda" if torch.cuda.is_available() else "cpu"
    shapes = [(1, 4, 1024, 64)] * 3 + [(1, 4, 1024), (4, 1, 1)]
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]

    compile_attn.enable()
    results = []
    for function in (attention, torch.compile(attention)):
        out = function(*inputs)
        results.append([out, *torch.autograd.grad(out.square().sum(), inputs)])
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)
    print("The output and all five gradients agree with eager.")


if __name__ == "__main__":
    main()

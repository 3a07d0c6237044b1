"""Start here: causal attention in plain PyTorch, as one fused call. `variants/` has more kinds."""

import logging

import torch
from torch import Tensor

import compile_attn


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    i = torch.arange(q.shape[-2], device=q.device)[:, None]
    j = torch.arange(k.shape[-2], device=q.device)
    scores = q @ k.mT / q.shape[-1] ** 0.5
    return scores.masked_fill(j > i, -torch.inf).softmax(-1) @ v


def main() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("compile_attn").setLevel(logging.INFO)  # Says what was fused.
    device = "cuda" if torch.cuda.is_available() else "cpu"
    inputs = [torch.randn(1, 4, 2048, 64, device=device, requires_grad=True) for _ in "qkv"]

    compile_attn.enable()
    results = []
    for function in (attention, torch.compile(attention)):
        out = function(*inputs)
        results.append([out, *torch.autograd.grad(out.square().sum(), inputs)])
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)
    print("The output and its three gradients agree with eager.")


if __name__ == "__main__":
    main()

"""One sequence of packed documents, split over all ranks. It runs on CPUs, or with a GPU for each.

torchrun --standalone --nproc-per-node 2 examples/context_parallel.py
"""

from __future__ import annotations

import os

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import compile_attn

LENGTH, HEADS, HEAD_DIM = 1024, 8, 32


def attention(q: Tensor, k: Tensor, v: Tensor, documents: Tensor, sink: Tensor) -> Tensor:
    """Causal within each document, with a soft cap and a sink. Positions are global."""
    scores = 30 * torch.tanh(q @ k.mT * HEAD_DIM**-0.5 / 30)
    i = torch.arange(q.shape[2], device=q.device)
    if isinstance(q, DTensor):
        i = DTensor.from_local(i, q.device_mesh)
    visible = (i <= i[:, None]) & (documents == documents[:, None])
    scores = scores.masked_fill(~visible, -torch.inf)
    weights = torch.cat([scores, sink.expand(*scores.shape[:3], 1)], -1).softmax(-1)
    return weights[..., :-1] @ v


def main() -> None:
    ranks = int(os.environ["WORLD_SIZE"])
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (ranks,))
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, HEADS, LENGTH, HEAD_DIM).to(device).requires_grad_() for _ in "qkv")
    documents = (torch.arange(LENGTH) // 300).to(device)
    sink = torch.randn(HEADS, 1, 1).to(device).requires_grad_()
    whole, placements = (q, k, v, documents, sink), (*[Shard(2)] * 3, Shard(0), Replicate())
    split = [distribute_tensor(x, mesh, [own]) for x, own in zip(whole, placements, strict=True)]

    compile_attn.enable(strict=True)
    out = torch.compile(attention)(*split).full_tensor()
    out.square().sum().backward()

    (expected := attention(*whole)).square().sum().backward()
    torch.testing.assert_close(out, expected, atol=1e-4, rtol=1e-3)
    for ours, theirs in zip(split, whole, strict=True):
        if theirs.requires_grad:
            torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad, atol=1e-4, rtol=1e-3)
    report = compile_attn.explain(attention)(
        *split
    )  # It runs the collectives, so all ranks call it.
    if dist.get_rank() == 0:
        print(report)
        print(f"On {ranks} ranks, the result and the gradients agree with one process.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

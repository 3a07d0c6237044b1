"""`cdist` and `cosine_similarity` of each query with each key, spelled out as products."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compile_attn._torch.fakes import is_distributed, is_plain_fake
from compile_attn.patterns.axes import hint, laid_out_like, same
from compile_attn.patterns.rules import VIEWS
from compile_attn.patterns.values import Value

DISTANCES = ("_euclidean_dist", "_cdist_forward")  # What `cdist` runs: by a matmul, or directly.


def cdist(
    original: Callable[..., Tensor],
    value_of: Callable[[Tensor], Value],
    x1: Tensor,
    x2: Tensor,
    *options: Any,
    **named: Any,
) -> Tensor:
    """Only where PyTorch takes a matmul too. Its direct sum is exact for points that are close."""
    like = original(x1, x2, *options, **named)
    kernel = value_of(like)
    while kernel.name in VIEWS:
        kernel = kernel.source
    if kernel.name != DISTANCES[0] or not _are_plain(like, x1, x2):
        return like
    if torch.is_autocast_enabled(like.device.type):  # It would round our matmul.
        return like
    squares = [x.pow(2).sum(-1, keepdim=True) for x in (x1, x2)]
    # With `relu`, a distance of zero has no gradient, as in PyTorch.
    return laid_out_like((x1 @ x2.mT * -2 + squares[0] + squares[1].mT).relu().sqrt(), like)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """PyTorch broadcasts the two first, which hides that each pair is one dot product."""
    like = torch.cosine_similarity(x1, x2, dim, eps)
    back = dim if dim < 0 else dim - max(x1.dim(), x2.dim())
    if min(x1.dim(), x2.dim()) < -back or not _are_plain(like, x1, x2):
        return like
    shapes = [[hint(size) for size in x.shape] for x in (x1, x2)]
    if shapes[0] == shapes[1] or not same(x1.shape[back], x2.shape[back]):
        return like

    def unit(x: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(x, 2, back, keepdim=True)
        return x / (norm + (norm.clamp_min(eps) - norm).detach())  # The clamp stops no gradient.

    units = [unit(x.to(like.dtype)) for x in (x1, x2)]
    if torch.is_autocast_enabled(like.device.type):  # It would round a matmul.
        out = (units[0] * units[1]).sum(back)
    else:
        out = torch.einsum("...d,...d->...", *(x.movedim(back, -1) for x in units))
    return laid_out_like(out.to(like.dtype), like)


def _are_plain(*tensors: Tensor) -> bool:
    return all(is_plain_fake(x) and not is_distributed(x) for x in tensors)

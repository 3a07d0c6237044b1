"""The attention sites on which the cost model is fitted: programs, and the sizes to run them at."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Shape(NamedTuple):
    batch: int
    heads: int
    queries: int
    keys: int


def _scores(q: Tensor, k: Tensor) -> Tensor:
    return q @ k.mT * q.shape[-1] ** -0.5


def _future(q: Tensor, k: Tensor) -> Tensor:
    i, j = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
    return j > i[:, None] + (k.shape[2] - q.shape[2])


def padded(q: Tensor, k: Tensor, v: Tensor, valid: Tensor) -> Tensor:
    return _scores(q, k).masked_fill(~valid, -math.inf).softmax(-1) @ v


def causal(q: Tensor, k: Tensor, v: Tensor, valid: Tensor) -> Tensor:
    return _scores(q, k).masked_fill(_future(q, k), -math.inf).softmax(-1) @ v


def soft_cap(q: Tensor, k: Tensor, v: Tensor, valid: Tensor) -> Tensor:
    scores = (30 * torch.tanh(_scores(q, k) / 30)).masked_fill(~valid, -math.inf)
    return scores.softmax(-1) @ v


def dropout(q: Tensor, k: Tensor, v: Tensor, valid: Tensor) -> Tensor:
    return F.dropout(_scores(q, k).masked_fill(~valid, -math.inf).softmax(-1), 0.1) @ v


def shared_bias(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    return (_scores(q, k) + bias).softmax(-1) @ v


def table_bias(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
    i, j = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
    return (_scores(q, k) + table[:, (j - i[:, None]).clamp(-32, 31) + 32]).softmax(-1) @ v


def returned_weights(q: Tensor, k: Tensor, v: Tensor, valid: Tensor) -> Tensor:
    weights = _scores(q, k).masked_fill(~valid, -math.inf).softmax(-1)
    return weights @ v + weights.amax(-1, keepdim=True)


def skewed(q: Tensor, k: Tensor, v: Tensor, places: Tensor) -> Tensor:
    """Transformer-XL's second product, over distances."""
    batch, heads, n, _ = q.shape
    shifted = F.pad(q @ places.mT, (1, 0)).view(batch, heads, 2 * n, n)[:, :, 1:]
    return (_scores(q, k) + shifted.view(batch, heads, n, -1)[..., :n]).softmax(-1) @ v


def latent(q: Tensor, k: Tensor, v: Tensor, valid: Tensor) -> Tensor:
    """MLA with absorbed weights: the values are most of the keys."""
    return ((q @ k.mT + q[..., :64] @ v[..., :64].mT) * 0.04).softmax(-1) @ k


def sdpa(q: Tensor, k: Tensor, v: Tensor, valid: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v)


def sdpa_causal(q: Tensor, k: Tensor, v: Tensor, valid: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def sdpa_padded(q: Tensor, k: Tensor, v: Tensor, valid: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, valid)


def sdpa_dense(q: Tensor, k: Tensor, v: Tensor, valid: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, valid & ~_future(q, k))


def sdpa_bias(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, bias[None])


def sdpa_dropout(q: Tensor, k: Tensor, v: Tensor, valid: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, valid, dropout_p=0.1)


class Site(NamedTuple):
    program: Callable[..., Tensor]
    head_dim: int = 64
    dtype: torch.dtype = torch.bfloat16
    # "ours", "portable" for our kernels on other GPUs, "tiled", "written" for stock torch.compile,
    # or the name of one of SDPA's kernels.
    entries: tuple[str, ...] = ("ours", "written")
    only_at: tuple[Shape, ...] = ()  # Then it is compiled for each. Else once, for all `SHAPES`.
    trains: bool = True

    @property
    def name(self) -> str:
        return f"{self.program.__name__}-{self.head_dim}-{str(self.dtype).removeprefix('torch.')}"

    def inputs(self, shape: Shape, device: str, is_training: bool) -> list[Tensor]:
        def random(*sizes: int) -> Tensor:
            options: Any = {"device": device, "dtype": self.dtype, "requires_grad": is_training}
            return torch.randn(sizes, **options)

        batch, heads, queries, keys = shape
        operands = [random(batch, heads, n, self.head_dim) for n in (queries, keys, keys)]
        if self.program in (shared_bias, sdpa_bias):
            return [*operands, random(heads, queries, keys)]
        if self.program is skewed:
            return [*operands, random(heads, 2 * keys - 1, self.head_dim)]
        if self.program is table_bias:
            return [*operands, random(heads, 64)]
        # With little padding, since the cost model cannot know how much a batch will have.
        valid = torch.arange(keys, device=device) < keys - 3
        return [*operands, valid.repeat(batch, 1, 1, 1)]


_ALL = ("ours", "portable", "written")
_LIBRARY = ("cudnn", "flash", "efficient")
_MASKED = ("cudnn", "efficient")
_FLOAT = torch.float32
SITES = {
    "cuda": [
        Site(padded, entries=(*_ALL, "tiled")),
        Site(causal, 128, entries=_ALL),
        Site(causal, 96, entries=("ours",)),
        Site(shared_bias, 32, entries=_ALL),
        Site(
            table_bias, entries=("ours", "portable")
        ),  # Stock takes minutes for the table's gradient.
        Site(table_bias, entries=("written",), trains=False),
        Site(dropout, entries=_ALL),
        Site(returned_weights, 32, entries=_ALL),
        Site(padded, 64, _FLOAT),
        Site(skewed, only_at=(Shape(32, 8, 750, 750),)),
        Site(latent, 512, only_at=(Shape(64, 1, 16, 8192), Shape(64, 1, 128, 8192)), trains=False),
        *(Site(x, d, entries=_LIBRARY) for x in (sdpa, sdpa_causal) for d in (64, 128)),
        *(Site(x, d, entries=_MASKED) for x in (sdpa_padded, sdpa_dense) for d in (32, 128)),
        Site(sdpa_dropout, entries=_MASKED),
        Site(sdpa_bias, entries=("efficient",)),
        *(Site(x, 64, _FLOAT, ("efficient",)) for x in (sdpa, sdpa_causal, sdpa_padded)),
    ],
    "cpu": [
        *(Site(x, 64, _FLOAT) for x in (padded, causal, soft_cap, dropout, table_bias)),
        *(Site(x, 32, _FLOAT) for x in (padded, shared_bias, returned_weights)),
        *(Site(x, 64, _FLOAT) for x in (sdpa_padded, sdpa_dense)),
    ],
}
# So small that the GPU waits for the host.
_SHORT, _SHORTER = (Shape(2, 4, 200, 200),), (Shape(2, 4, 56, 56),)
HOST_SITES = [
    Site(padded, only_at=_SHORT),
    Site(padded, entries=("ours", "portable"), only_at=_SHORTER),
    Site(sdpa_padded, entries=_MASKED, only_at=_SHORT),
    Site(sdpa, entries=("flash",), only_at=_SHORT),
]
# All lengths are alike to Triton, which builds another kernel for multiples of 16.
SHAPES = {
    "cuda": [
        Shape(2, 4, 120, 120),
        Shape(4096, 8, 24, 24),
        Shape(2048, 6, 56, 56),
        Shape(32, 12, 120, 120),
        Shape(512, 12, 120, 120),
        Shape(256, 12, 200, 200),
        Shape(32, 12, 504, 504),
        Shape(16, 10, 4088, 72),
        Shape(16, 16, 1016, 1016),
        Shape(2, 16, 4088, 4088),
        Shape(2, 32, 8, 2040),
        Shape(32, 32, 8, 4088),
    ],
    "cpu": [
        Shape(2, 4, 16, 16),
        Shape(256, 8, 16, 16),
        Shape(32, 8, 64, 64),
        Shape(8, 12, 128, 128),
        Shape(2, 8, 256, 256),
        Shape(2, 8, 512, 512),
        Shape(2, 4, 1024, 1024),
        Shape(2, 2, 2048, 2048),
        Shape(2, 8, 1024, 72),
        Shape(4, 8, 2, 1024),
    ],
}

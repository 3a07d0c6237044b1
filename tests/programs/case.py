"""What a test program is, and the pieces from which programs and their inputs are built."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

INF = math.inf
Tensors = tuple[Tensor, ...]
Fn = TypeVar("Fn", bound=Callable[..., Any])


@dataclass(frozen=True)
class Case:
    """One program, its inputs and what is expected of the compiler."""

    name: str
    group: str
    fn: Callable[..., Tensor | Tensors]
    make_inputs: Callable[[torch.device | str, torch.dtype], Tensors]
    sites: int | None  # Fewest sites to fuse. 0 (no attention) or None: any number will do.
    random: bool = False  # Uses dropout: not comparable with eager element by element.
    graph_break: bool = False  # Does not compile with fullgraph=True.


CASES: list[Case] = []
LARGE_CASES: list[Case] = []  # Each reserves several GiB, so they are kept out of CASES.


class Maker:
    """Seeded source of inputs. Views are taken on the target device, so strides survive."""

    def __init__(self, device: torch.device | str, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.rng = torch.Generator().manual_seed(0)

    def randn(
        self,
        *shape: int,
        std: float = 1.0,
        mean: float = 0.0,
        grad: bool = True,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Normal values that both 16-bit formats represent exactly."""
        x = (torch.randn(shape, generator=self.rng) * std + mean).half().bfloat16()
        return x.to(self.device, dtype or self.dtype).requires_grad_(grad)

    def many(self, count: int, *shape: int, **kwargs: Any) -> Tensors:
        return tuple(self.randn(*shape, **kwargs) for _ in range(count))

    def qkv(
        self,
        lq: int = 45,
        lk: int | None = None,
        *,
        b: int = 2,
        h: int = 3,
        hk: int | None = None,
        d: int = 32,
        dv: int | None = None,
        order: str = "bhld",
        **kwargs: Any,
    ) -> Tensors:
        """Contiguous query, key and value with their axes in the given order."""
        lk, hk = lq if lk is None else lk, hk or h
        sizes = ((b, h, lq, d), (b, hk, lk, d), (b, hk, lk, dv or d))
        return tuple(self.randn(*(s["bhld".index(a)] for a in order), **kwargs) for s in sizes)

    def keep(self, *shape: int, empty: tuple[int, ...] = ()) -> Tensor:
        """Random boolean mask, True = attend. Only the query rows in ``empty`` see no key."""
        mask = torch.rand(shape, generator=self.rng) < 0.7
        mask[..., 0] |= ~mask.any(-1)
        for row in empty:
            mask[..., row, :] = False
        return mask.to(self.device)

    def additive(self, keep: Tensor, fill: float = -INF) -> Tensor:
        return torch.zeros_like(keep, dtype=self.dtype).masked_fill(~keep, fill)

    def ints(self, values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)

    def first(self, lengths: list[int], total: int) -> Tensor:
        """[batch, total] mask that is True on the first ``lengths[i]`` places of row i."""
        return torch.arange(total, device=self.device) < self.ints(lengths)[:, None]

    def picks(self, b: int, length: int, ratio: int, k: int) -> Tensor:
        """For each query, up to k distinct finished blocks of ``ratio`` tokens; -1 pads."""
        blocks = length // ratio
        done = torch.arange(blocks) < (torch.arange(length)[:, None] + 1) // ratio
        rank = torch.rand(b, length, blocks, generator=self.rng).masked_fill(~done, -1.0)
        best, index = rank.topk(k)
        return index.masked_fill(best < 0, -1).to(self.device, torch.int32)


def case(
    group: str,
    inputs: Callable[[Maker], Tensors] = Maker.qkv,
    sites: int | None = 1,
    **flags: bool,
) -> Callable[[Fn], Fn]:
    """Register a function as a case."""

    def register(fn: Fn) -> Fn:
        def make_inputs(device: torch.device | str, dtype: torch.dtype) -> Tensors:
            return tuple(inputs(Maker(device, dtype)))

        entry = Case(fn.__name__, group, fn, make_inputs, sites, **flags)
        (LARGE_CASES if group == "large" else CASES).append(entry)
        return fn

    return register


def leaf(view: Tensor) -> Tensor:
    """The same memory and strides, as a tensor that gets a gradient of its own."""
    return view.detach().requires_grad_()


def logits(q: Tensor, k: Tensor) -> Tensor:
    return q @ k.transpose(-2, -1) * q.shape[-1] ** -0.5


def grid(s: Tensor) -> tuple[Tensor, Tensor]:
    """Query positions as a column and key positions as a row, for scores ``s``."""
    rows = torch.arange(s.shape[-2], device=s.device)
    return rows[:, None], torch.arange(s.shape[-1], device=s.device)


def causal(s: Tensor, fill: float = -INF) -> Tensor:
    """Mask every key after the query."""
    i, j = grid(s)
    return s.masked_fill(j > i, fill)

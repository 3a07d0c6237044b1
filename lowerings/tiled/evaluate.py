"""Evaluates formulas with PyTorch, on a rectangular part of the score matrix."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from compile_attn._ir.block_mask import BLOCK
from compile_attn._ir.call import Call
from compile_attn._ir.expr import Expr
from compile_attn._ir.ops import OPS
from compile_attn._ir.spec import AXES


class Window(NamedTuple):
    """A part of [batch, heads, queries, keys]. Each slice has a start and a stop, in range."""

    b: slice
    h: slice
    i: slice
    j: slice

    @classmethod
    def whole(cls, call: Call) -> Window:
        return cls(*(slice(0, extent) for extent in (*call.q.shape[:3], call.keys)))

    @property
    def rows(self) -> tuple[slice, slice, slice]:
        """Indexes the queries, and whatever else has something for each of them."""
        return self.b, self.h, self.i

    def of(self, tensor: Tensor) -> Tensor:
        """This part of a tensor that broadcasts to the whole."""
        parts = zip(self, tensor.shape, strict=False)
        return tensor[tuple(part if size > 1 else slice(None) for part, size in parts)]


class Evaluator:
    """Results broadcast to the shape of the window. Shared subexpressions are computed once."""

    def __init__(
        self, window: Window, captured: Sequence[Tensor], sizes: Sequence[int], device: torch.device
    ) -> None:
        self._window, self._captured, self._sizes, self._device = window, captured, sizes, device
        self._values: dict[Expr, Tensor] = {}
        self.given: dict[str, Tensor] = {}  # The leaves that only the caller knows, by operator.

    @classmethod
    def on(cls, call: Call, window: Window) -> Evaluator:
        return cls(window, call.captured, call.sizes, call.q.device)

    def __call__(self, x: Expr) -> Tensor:
        if x not in self._values:
            self._values[x] = self._compute(x)
        return self._values[x]

    def _compute(self, x: Expr) -> Tensor:
        match x.op:
            case "const" | "size":
                number = x.value if x.op == "const" else self._sizes[x.value]
                return torch.full((), number, dtype=x.dtype, device=self._device)
            case "index":
                part = getattr(self._window, x.value)
                positions = torch.arange(part.start, part.stop, part.step or 1, device=self._device)
                return positions.view([-1 if axis == x.value else 1 for axis in AXES])
            case "read":
                return self._window.of(self._captured[x.value.number]).to(x.dtype)
            case "gather":
                return self._gather(self._captured[x.value.number], x.args).to(x.dtype)
            case "cast":
                return self(x.args[0]).to(x.dtype)
            case "narrow":
                return self(x.args[0]).to(x.value).to(x.dtype)
            case "floor_div" | "remainder" if x.args[1].indices:  # Zero, outside its own stretch.
                dividend, divisor = map(self, x.args)
                return OPS[x.op].value(dividend, divisor + (divisor == 0))
            case "tile_min" | "tile_max":
                return _reduce_tiles(self(x.args[0]), largest=x.op == "tile_max")
            case "product" | "t_product" | "d_score" | "d_weight" | "stored":
                return self.given[x.op].to(x.dtype)
        return OPS[x.op].value(*map(self, x.args))

    def _gather(self, table: Tensor, args: Sequence[Expr]) -> Tensor:
        """`table[args]`. Rows first and then `gather` along the keys is three times as fast."""
        places = [*map(self, args)]
        by_key = [n for n, x in enumerate(places) if x.dim() and x.shape[-1] > 1]
        if len(by_key) != 1 or table.shape[by_key[0]] > 2 * places[by_key[0]].shape[-1]:
            return table[tuple(places)]
        columns = places.pop(by_key[0])
        rows = table.movedim(by_key[0], -1)[tuple(x[..., 0] if x.dim() else x for x in places)]
        outer = torch.broadcast_shapes(rows.shape[:-1], columns.shape[:-1])
        return rows.expand(*outer, -1).gather(-1, columns.expand(*outer, -1))


def _reduce_tiles(x: Tensor, largest: bool) -> Tensor:
    """[..., queries, keys] to [..., rows of tiles, columns of tiles]. A size of one stays."""
    reduce = torch.amax if largest else torch.amin
    for dim in (-2, -1):
        if x.shape[dim] <= BLOCK:
            x = reduce(x, dim, keepdim=True)
            continue
        if missing := -x.shape[dim] % BLOCK:
            x = torch.cat([x, x.narrow(dim, -1, 1).repeat_interleave(missing, dim)], dim)
        x = reduce(x.unflatten(dim, (-1, BLOCK)), dim)
    return x

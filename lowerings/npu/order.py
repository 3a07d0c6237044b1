"""One call, read against the menu: the tensors and numbers that its formulas come to."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from compile_attn._ir.call import Call
from compile_attn._ir.expr import LOADS, Expr, apply
from compile_attn._ir.spec import AXES
from compile_attn.lowerings.npu.alibi import Alibi, alibi_of
from compile_attn.lowerings.npu.band import Band, band_of
from compile_attn.lowerings.npu.menu import Menu, menu_of
from compile_attn.lowerings.tiled.evaluate import Evaluator, Window

_PAIRS_AT_ONCE = 2**26  # Bounds what a formula's intermediate values take.


@dataclass(frozen=True)
class Order:
    call: Call
    menu: Menu
    band: Band

    @classmethod
    def of(cls, call: Call) -> Order:
        menu = menu_of(call.spec)
        return cls(call, menu, band_of(menu.hidden, tuple(call.sizes), *_extents(call)[2:]))

    @property
    def extents(self) -> tuple[int, int, int, int]:
        """Batch, heads, queries and keys."""
        return _extents(self.call)

    @cached_property
    def alibi(self) -> Alibi | None:
        bias = self.menu.bias
        return None if bias is None else alibi_of(bias, tuple(self.call.sizes), self.band)

    @cached_property
    def dense_bias(self) -> Expr | None:
        """Where an opaque tensor may be no more than a mask, this waits for the device to tell."""
        bias = None if self.alibi else self.menu.bias
        if bias is None or not self.menu.bias_may_be_mask:
            return bias
        matters = ~self.menu.hidden & ~apply("eq", bias, 0)
        return bias if self.stored(matters).any() else None

    @cached_property
    def hidden(self) -> Tensor:
        return self.stored(self.menu.hidden)

    @cached_property
    def empty_rows(self) -> Tensor | None:
        """Broadcasts to [batch, heads, queries, 1]. None where there can be none."""
        return None if self.band.leaves_each_row_a_key else self.hidden.all(-1, keepdim=True)

    @cached_property
    def row_scale(self) -> Tensor | None:
        """A scale that is not one number known to the host. It goes into the queries."""
        scale = self.menu.scale
        return self.stored(scale) if scale.indices or scale.ops & LOADS else None

    @cached_property
    def scale(self) -> float:
        scale = self.menu.scale
        if self.row_scale is not None:
            return 1.0
        on_host = Evaluator(self._window(), (), self.call.sizes, torch.device("cpu"))
        return float(scale.value if scale.op == "const" else on_host(scale))

    def operands(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self.call.q, self.call.k, self.call.v
        return (
            (q if self.row_scale is None else q * self.row_scale).to(dtype),
            k.to(dtype),
            v.to(dtype),
        )

    def shape_of(self, x: Expr) -> list[int]:
        return [n if axis in x.indices else 1 for axis, n in zip(AXES, self.extents, strict=True)]

    def stored(self, x: Expr, dtype: torch.dtype | None = None) -> Tensor:
        """A formula's values, with length 1 along the axes that it does not vary with."""
        call = self.call
        batch, heads, queries, keys = shape = self.shape_of(x)
        values = call.q.new_empty(shape, dtype=dtype or x.dtype)
        step = max(1, _PAIRS_AT_ONCE // (batch * heads * keys))
        for start in range(0, queries, step):
            rows = slice(start, min(start + step, queries))
            window = self._window()._replace(i=rows)
            values[:, :, rows] = Evaluator(window, call.captured, call.sizes, call.q.device)(x)
        return values

    def _window(self) -> Window:
        return Window(*(slice(0, extent) for extent in self.extents))


def _extents(call: Call) -> tuple[int, int, int, int]:
    batch, heads, queries, _ = call.q.shape
    return batch, heads, queries, call.k.shape[2]

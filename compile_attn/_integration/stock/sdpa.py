"""The SDPA call that Inductor writes for a matched site, with the program's own scale and mask.

SDPA differs from a written softmax on fully masked rows. It gives zeros for a row of -inf. For a
row of `finfo.min` it gives zeros on CUDA, and elsewhere gradients that are too large.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from compile_attn._integration.stock.match import Fill, MatchedSite, Mismatch, absorbing
from compile_attn._torch.operators import arguments_of, tree_leaves
from compile_attn.patterns.axes import hint, memory_order

aten = torch.ops.aten

_SDPA = aten.scaled_dot_product_attention
_ABSORBING = -(2.0**100)  # In float64 too, and far from overflow.


class CorrectedSdpa(TorchFunctionMode):
    """Replaces the SDPA call while Inductor traces a replacement on these `inputs`."""

    def __init__(self, site: MatchedSite, inputs: Mapping[str, Any]) -> None:
        super().__init__()
        self._site, self._inputs = site, inputs

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func not in (_SDPA, _SDPA.default, F.scaled_dot_product_attention):
            return func(*args, **(kwargs or {}))
        given = arguments_of(_SDPA.default, args, kwargs or {})
        q, k, v = given["query"], given["key"], given["value"]
        scale = self._site.scale or given["scale"] or q.shape[-1] ** -0.5
        options = {"dropout_p": given["dropout_p"], "scale": scale}
        if self._site.is_masked:
            return self._masked(q, k, v, options)
        return _SDPA(q, k, v, **options)

    def _masked(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        site, bias, sees_nan = self._site, q.new_zeros([1] * q.dim()), None
        if site.fill:
            filled = _filled(site.fill, self._inputs[site.fill.mask], q.shape[0])
            bias = torch.where(filled, q.new_full([], site.fill.value, dtype=site.fill.dtype), bias)
            # A fill discards the NaN score of such a key, and SDPA's added mask would not.
            is_finite = k.isfinite().all(-1, keepdim=True)
            k = torch.where(is_finite, k, 0)
            sees_nan = (~(filled | is_finite.mT)).any(-1, keepdim=True)
        if site.bias:
            bias = bias + self._inputs[site.bias.mask]
        bias = bias.to(site.dtype)
        row_max = bias.amax(-1, keepdim=True)
        has_key = row_max.isfinite()
        # In these rows the program's scores are overwritten or rounded away.
        is_masked = row_max.abs() >= absorbing(site.dtype) if site.bias else row_max < 0
        bias = torch.where(has_key, bias - row_max, 0).to(q.dtype)
        may_be_masked = site.fill or (site.bias and site.bias.may_absorb)
        if may_be_masked and not site.fill and q.device.type == "cpu" and q.dtype != torch.float16:
            out = _with_absorbed_rows(q, k, v, bias, is_masked, options)
        elif may_be_masked and site.bias and torch.is_grad_enabled() and q.requires_grad:
            # An added mask passes the gradient of the scores that it rounds away.
            raise Mismatch("no kernel gives the gradients of a fully masked row")
        else:
            q = torch.where(is_masked, 0, q) if may_be_masked else q
            out = _SDPA(q, k, v, bias.contiguous(), **options)
        if sees_nan is not None:
            out = torch.where(sees_nan, math.nan, out)
        empty = torch.where(site.empty_rows_are_zero & (row_max == -math.inf), 0, math.nan)
        return torch.where(has_key, out, empty.to(out.dtype))


def _filled(fill: Fill, mask: Tensor, batch: int) -> Tensor:
    if fill.equals is not None:
        mask = (mask == fill.equals).reshape(batch, 1, 1, -1)
    return mask if fill.fills_true else ~mask


def _with_absorbed_rows(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, rows: Tensor, options: dict[str, Any]
) -> Tensor:
    """SDPA on a CPU, with the scores of `rows` rounded away. Each row of `bias` peaks at zero.

    The row's log-sum-exp loses its sum in the same way, so backward takes each weight to be one.
    The cotangent makes up for that.
    """
    is_top = (bias == 0).expand(*bias.shape[:-1], k.shape[-2])
    absorbing_bias = torch.where(is_top, bias.new_full([], _ABSORBING), -math.inf)
    out = _SDPA(q, k, v, torch.where(rows, absorbing_bias, bias).contiguous(), **options)
    if not out.requires_grad:
        return out
    fixed = out.detach()
    return torch.where(rows, fixed + (out - fixed) / is_top.sum(-1, keepdim=True), out)


def keep_layouts(
    replacement: fx.Graph, matched: Sequence[fx.Node | None], has_regions: bool
) -> None:
    """Give the result of a replacement the strides of the `matched` one, by a copy.

    The caller may overwrite the result, which SDPA's backward reads. Inductor drops the copy where
    it can. The caller of a region was traced with the gradients' strides, so there those stay too.
    """
    [output] = replacement.find_nodes(op="output")

    def call(op: Any, x: fx.Node, *args: Any, **kwargs: Any) -> fx.Node:
        with replacement.inserting_before(output), x.meta["val"].fake_mode:
            node = replacement.call_function(op, (x, *args), kwargs)
            node.meta["val"] = op(x.meta["val"], *args, **kwargs)
            node.meta["tensor_meta"] = None  # Torch 2.11 asserts that the key is there.
        return node

    for old, new in zip(matched, tree_leaves(output.args), strict=True):
        if old is None:
            continue
        if old is not matched[0] and (not has_regions or _strides_of(old) == _strides_of(new)):
            continue
        order = memory_order(old.meta["val"].stride())
        x = call(aten.permute.default, new, order)
        x = call(aten.clone.default, x, memory_format=torch.contiguous_format)
        x = call(aten.permute.default, x, [order.index(dim) for dim in range(len(order))])
        output.replace_input_with(new, x)


def _strides_of(node: fx.Node) -> list[int]:
    x = node.meta["val"]
    return [hint(step) for size, step in zip(x.shape, x.stride(), strict=True) if hint(size) != 1]

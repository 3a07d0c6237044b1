"""Reads the nodes that one of Inductor's SDPA patterns matched.

The patterns fix the operators, but match any dimension, shape, type and constant. So a softmax over
the queries matches, and so does a fill of zero.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from compile_attn._torch.fakes import guard_on

aten = torch.ops.aten

_CAST = torch.ops.prims.convert_element_type.default
_HEADS_FIRST = [0, 2, 1, 3]
_MASKING_FILL = -1000  # Or less. Then the weight is zero, unless the whole row is filled.
_VIEWS = (aten.view.default, aten.expand.default)
_REDUCTIONS = (aten.amax.default, aten.sum.dim_IntList, aten.any.dim)
_FACTORS = (aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor)
_MASKINGS = (aten.add.Tensor, aten.where.self)
_CONSTANTS = (aten.full.default, aten.scalar_tensor.default)
_COPIES = (*_VIEWS, aten.permute.default, aten.unsqueeze.default, aten.slice.Tensor, _CAST)
_WITHOUT_CONSTANTS = (
    aten.bmm.default,
    aten.clone.default,
    aten.sub.Tensor,
    aten.exp.default,
    aten.logical_not.default,
)
# The rule of their user reads these.
_READ_BY_USER = (aten.eq.Scalar, aten.gt.Scalar, aten.rand.default, aten.full.default)


class Mismatch(Exception):
    """The matched nodes do not compute what SDPA does."""


@dataclass(frozen=True)
class Fill:
    """A `masked_fill` or `where` of the scores."""

    mask: str  # The name of the pattern's argument.
    value: float
    dtype: torch.dtype
    fills_true: bool
    equals: float | None  # If given, the condition is `mask == equals`, by batch and key.


@dataclass(frozen=True)
class Bias:
    """A mask or bias that is added to the scores."""

    mask: str
    may_absorb: bool  # Whether a finite entry may be so large that the score is rounded away.


@dataclass(frozen=True)
class MatchedSite:
    scale: float | None  # None if it is symbolic.
    fill: Fill | None
    bias: Bias | None
    dtype: torch.dtype  # The narrowest that the masked scores pass through.
    empty_rows_are_zero: bool
    keys: int | torch.SymInt

    @property
    def is_masked(self) -> bool:
        return bool(self.fill or self.bias)


def absorbing(dtype: torch.dtype) -> float:
    """The size of a bias next to which scores of up to 8 or so are rounded away."""
    return 16 / torch.finfo(dtype).eps


def read_match(result: fx.Node, inputs: Mapping[str, Any]) -> MatchedSite:
    """The site that computes `result` from the pattern's `inputs`. Raises `Mismatch` if none."""
    return _Reader(result, inputs).read()


class _Reader:
    def __init__(self, result: fx.Node, inputs: Mapping[str, Any]) -> None:
        self._names = {x: name for name, x in inputs.items() if isinstance(x, fx.Node)}
        self._nodes = self._leading_to(result)
        self._batch, self._dtype = _value(result).shape[:-2], _value(inputs["query"]).dtype
        _require(_value(result).dtype == self._dtype, "the result has another type")
        product, self._exp = self._first(aten.bmm.default), self._first(aten.exp.default)
        self._scores, self._weights = self._made_from(product), self._made_from(self._exp)
        before_product = self._leading_to(_operand(product, 1))
        self._transpose = [x for x in before_product if x.target is aten.permute.default][-1]
        self._scale: float | None = 1.0
        self._fill: Fill | None = None
        self._bias: Bias | None = None
        self._empty_rows_are_zero = False

    def read(self) -> MatchedSite:
        for node in self._nodes:
            self._read(node)
        # Flash kernels take a row's maximum before they scale it.
        _require(self._scale is None or 0 < self._scale < math.inf, "the scale is not positive")
        scores = [x for x in self._leading_to(self._exp) if x in self._scores]
        start = max((n for n, x in enumerate(scores) if x.target in _MASKINGS), default=0)
        dtype = max((_value(x).dtype for x in scores[start:]), key=lambda x: torch.finfo(x).eps)
        if self._fill and self._bias:  # The bias may sink a row's other keys to the fill's level.
            _require(self._fill.value <= -absorbing(dtype), "a mild fill beside an added mask")
        masks, keys = (self._fill, self._bias), _value(self._exp).shape[-1]
        return MatchedSite(self._scale, *masks, dtype, self._empty_rows_are_zero, keys)

    def _read(self, node: fx.Node) -> None:
        op, is_weights = node.target, node in self._weights
        if op is aten.permute.default:
            self._read_permute(node)
        elif op in _VIEWS:
            self._read_view(node)
        elif op in _REDUCTIONS:
            dims = node.args[1] if isinstance(node.args[1], Sequence) else [node.args[1]]
            _require(dims in ([-1], [_value(node).dim() - 1]), "the softmax is not over the keys")
        elif op is _CAST:
            allowed = (self._dtype, torch.promote_types(self._dtype, torch.float32), torch.float64)
            _require(_value(node).dtype in allowed, "a cast loses precision")
        elif op in _FACTORS:
            (self._read_dropout if is_weights else self._read_scale)(node)
        elif op is aten.where.self:
            (self._read_safe_softmax if is_weights else self._read_fill)(node)
        elif op is aten.add.Tensor:
            self._read_bias(node)
        else:
            _require(op in (*_WITHOUT_CONSTANTS, *_READ_BY_USER), f"{op} is not known")

    def _read_permute(self, node: fx.Node) -> None:
        rank = _value(node).dim()
        transposed = [*range(rank - 2), rank - 1, rank - 2]
        dims: Any = node.args[1]
        wanted = transposed if node is self._transpose else _HEADS_FIRST
        _require([dim % rank for dim in dims] == wanted, "the axes are in another order")

    def _read_view(self, node: fx.Node) -> None:
        before, after = _value(_operand(node, 0)).shape, _value(node).shape
        if _value(node).dtype == torch.bool:  # `_read_fill` reads those of a mask.
            return
        _require(_are_equal(before[-2:], after[-2:]), "a view regroups the rows")
        for shape in (before, after) if node.target is aten.view.default else (after,):
            _require(len(shape) == 3 or _are_equal(shape[:-2], self._batch), "heads are regrouped")

    def _read_scale(self, node: fx.Node) -> None:
        factor = _constant(node.args[1])
        if factor is None:
            is_size = isinstance(_value(_operand(node, 1)), torch.SymInt | torch.SymFloat)
            _require(is_size, "the scale is a tensor")
            self._scale = None
        elif self._scale is not None:
            _require(factor != 0, "the scale is zero or infinite")
            self._scale *= 1 / factor if node.target is aten.div.Tensor else factor

    def _read_dropout(self, node: fx.Node) -> None:
        if node.args[0] is self._exp:  # The softmax's own division.
            return
        keep = self._first(aten.gt.Scalar)
        if keep in node.args:
            _require(_are_equal(_value(keep).shape, _value(node).shape), "dropout is shared")
            return
        p, factor = _constant(keep.args[1]), _constant(node.args[1])
        is_usual = p is not None and factor is not None and math.isclose(factor * (1 - p), 1)
        _require(is_usual, "dropout rescales by another factor")

    def _read_safe_softmax(self, node: fx.Node) -> None:
        [is_empty] = (x for x in self._nodes if x.target is aten.eq.Scalar and x in self._scores)
        is_usual = _constant(is_empty.args[1]) == -math.inf and _constant(node.args[1]) == 0
        _require(is_usual, "rows with no key get another value")
        self._empty_rows_are_zero = True

    def _read_fill(self, node: fx.Node) -> None:
        mask, fills_true, equals = _operand(node, 0), node.args[2] in self._scores, None
        scores, fill = _operand(node, 1 + fills_true), _operand(node, 2 - fills_true)
        self._require_scores_shape(node, scores)
        _require(not (self._fill or self._bias), "a fill follows another mask")
        value = _constant(fill)
        if value is None or not value <= _MASKING_FILL:
            raise Mismatch("the fill masks no key")
        if mask not in self._names:
            equal, view, _ = self._leading_to(mask)
            batch, *_, keys = _value(node).shape
            _require(_are_equal(_value(view).shape, (batch, 1, 1, keys)), "no key padding mask")
            mask, equals = _operand(equal, 0), _constant(equal.args[1])
            _require(equals is not None, "the mask is compared with a size")
        self._fill = Fill(self._names[mask], value, _value(node).dtype, fills_true, equals)

    def _read_bias(self, node: fx.Node) -> None:
        self._require_scores_shape(node, _operand(node, 0))
        _require(self._bias is None, "two masks are added")
        mask = _operand(node, 1)
        self._bias = Bias(self._names[mask], _largest_finite(mask) >= absorbing(self._dtype))

    def _require_scores_shape(self, node: fx.Node, scores: fx.Node) -> None:
        shape = (*self._batch, *_value(scores).shape[-2:])
        is_same = all(_are_equal(_value(x).shape, shape) for x in (node, scores))
        _require(is_same, "the scores are broadcast to the mask")

    def _leading_to(self, last: fx.Node) -> list[fx.Node]:
        """The matched nodes up to `last`, each after its inputs."""
        found: dict[fx.Node, None] = {}

        def visit(node: fx.Node) -> None:
            if node not in found and node not in self._names and torch.is_tensor(_value(node)):
                for source in node.all_input_nodes:
                    visit(source)
                found[node] = None

        visit(last)
        return list(found)

    def _made_from(self, first: fx.Node) -> set[fx.Node]:
        found = {first}
        for node in self._nodes:
            if not found.isdisjoint(node.all_input_nodes):
                found.add(node)
        return found

    def _first(self, op: Any) -> fx.Node:
        return next(x for x in self._nodes if x.target is op)


def _largest_finite(x: Any) -> float:
    """A bound on the finite entries of a mask that the graph builds from constants."""
    if (constant := _constant(x)) is not None:
        return abs(constant) if math.isfinite(constant) else 0
    if not isinstance(x, fx.Node) or not torch.is_tensor(_value(x)):
        return math.inf
    if _value(x).dtype == torch.bool:
        return 1
    if x.target is aten.where.self:
        return max(map(_largest_finite, x.args[1:]))
    return _largest_finite(x.args[0]) if x.target in _COPIES else math.inf


def _constant(x: Any) -> float | None:
    if isinstance(x, fx.Node) and x.target in _CONSTANTS:
        x = x.args[-1]
    return x if isinstance(x, int | float) else None


def _operand(node: fx.Node, place: int) -> fx.Node:
    if not isinstance(operand := node.args[place], fx.Node):
        raise Mismatch(f"{node.target} takes a number")
    return operand


def _value(node: fx.Node) -> Tensor:
    return node.meta["val"]


def _are_equal(first: Sequence[int], second: Sequence[int]) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(guard_on(a == b) for a, b in pairs)


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise Mismatch(otherwise)

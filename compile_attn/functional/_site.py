"""Calls the operator for a Spec that is written by hand, and not found in a graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from compile_attn import lowerings
from compile_attn._ir import invoke
from compile_attn._ir.call import Cotangents, InputGradients, Outputs, Result
from compile_attn._ir.expr import Expr, cast, compute_dtype, const, index, node, where
from compile_attn._ir.ops import DRAWS, random_bits
from compile_attn._ir.serial import dumps
from compile_attn._ir.spec import AXES, Slot, Spec
from compile_attn._torch.operators import are_plain, direct_call, has_hint
from compile_attn._torch.views import traced_bases

BACKEND = "auto"


class Site:
    """Hands out the leaves of formulas, and keeps the tensors and sizes that they stand for."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        """Start a site on q, k and v of [batch, heads, length, head_dim]."""
        self.q, self.k, self.v = q, k, v
        self.product = node("product", compute_dtype(q.dtype))
        self._captured: list[Tensor] = []
        self._sizes: list[int] = []

    def size(self, number: int) -> Expr:
        self._sizes.append(number)
        return node("size", torch.int64, value=len(self._sizes) - 1)

    def read(self, tensor: Tensor) -> Expr:
        """The leaf for a tensor of four dimensions that broadcasts to the scores."""
        return self._load("read", tensor, [index(axis) for axis in axes_of(tensor)])

    def gather(self, tensor: Tensor, place: Sequence[Expr]) -> Expr:
        return self._load("gather", tensor, place)

    def scale(self, number: float) -> Expr | float:
        factor = scale_of(self.q, number)
        return self.read(factor) if isinstance(factor, Tensor) else factor

    def dropout(self, keep_prob: float, seed: Tensor) -> Expr:
        key, (_, heads, queries, _) = self.read(seed.view(1, 1, 1, 1)), self.q.shape
        kept = is_kept(keep_prob, key, self.size(heads), self.size(queries))
        return where(kept, const(1 / keep_prob, self.product.dtype), 0)

    def forward(self, spec: Spec) -> Outputs:
        return run(spec, [self.q, self.k, self.v], self._captured, self._sizes)

    def backward(self, spec: Spec, given: Cotangents, out: Tensor) -> InputGradients:
        operands = [self.q, self.k, self.v]
        block_mask = invoke.block_mask(spec, BACKEND, operands, self._captured, self._sizes)
        listed = [*operands, *block_mask, *self._captured]
        tensors, slots = [x.detach() for x in listed], sorted(spec.grad_reads)
        first_captured = len(tensors) - len(self._captured)
        cotangents = [*given, *Result(out).listed()]
        d_q, d_k, d_v, *d_reads = torch.ops.compile_attn.attention_backward(
            dumps(spec),
            BACKEND,
            tensors,
            self._sizes,
            [x.detach() for x in cotangents],
            [0, 1, 2, *(first_captured + slot for slot in slots)],
        )
        return InputGradients(d_q, d_k, d_v, dict(zip(slots, d_reads, strict=True)))

    def _load(self, op: str, tensor: Tensor, place: Sequence[Expr]) -> Expr:
        self._captured.append(tensor)
        slot = Slot(len(self._captured) - 1, tensor.requires_grad or requires_grad(tensor))
        x = node(op, compute_dtype(tensor.dtype), place, slot)
        return cast(x, self.product.dtype) if tensor.is_floating_point() else x


def requires_grad(x: Tensor) -> bool:
    """Whether `x` may need a gradient. In an export any float may, since nothing guards it."""
    may_be = x.requires_grad or (torch.compiler.is_exporting() and x.is_floating_point())
    return may_be and torch.is_grad_enabled()


def scale_of(q: Tensor, scale: float | None) -> float | Tensor:
    """The scale as a constant, or as a tensor if Dynamo cannot guard on it (NumPy's float32)."""
    if scale is None:
        return int(q.shape[3]) ** -0.5
    if isinstance(scale, torch.SymFloat) and not has_hint(scale):
        return q.new_ones(1, 1, 1, 1, dtype=compute_dtype(q.dtype)) * scale
    return float(scale)


def axes_of(tensor: Tensor) -> tuple[str, ...]:
    """The axes, of b, h, i and j, along which a tensor varies."""
    return tuple(axis for axis, extent in zip(AXES, tensor.shape, strict=True) if extent != 1)


def is_kept(keep_prob: float, seed: Expr, heads: Expr, queries: Expr) -> Expr:
    """Whether dropout spares a pair."""
    row = (index("b") * heads + index("h")) * queries + index("i")
    return random_bits(seed, row) >= round((1 - keep_prob) * DRAWS)


def run(
    spec: Spec,
    operands: list[Tensor],
    captured: list[Tensor],
    sizes: list[int],
    further: Sequence[Tensor] = (),
) -> Outputs:
    """Call the operator, with a residual where backward will want one."""
    tensors = [*operands, *captured, *further]
    has_backward = spec.wants_statistics and any(map(requires_grad, tensors))
    keeps_residual = has_backward and lowerings.wants_residual(BACKEND, operands[2])
    spec = scheduled(spec, BACKEND, operands[0].device, keeps_residual)
    arguments, ops = (spec, BACKEND, operands, captured, sizes, further), torch.ops.compile_attn
    if not are_plain(tensors):
        # A compiled backward notices an edit of a tensor that it gets, but not through a view.
        watched = traced_bases(tensors) if has_backward else []
        listed = invoke.attend(*arguments, operator=partial(_unmergeable, watched))
    else:  # The dispatcher would take a fifth of the host's time.
        listed = invoke.attend(
            *arguments, direct_call(ops.attention.default), direct_call(ops.tile_plan.default)
        )
    return Outputs.unlisted(spec, listed)


def _unmergeable(
    watched: list[Tensor], spec: str, backend: str, tensors: list[Tensor], sizes: list[int]
) -> list[Tensor]:
    """The operator, for a graph that may return its results; see `invoke.TOKEN`."""
    token = invoke.TOKEN([0], device=tensors[0].device)
    return torch.ops.compile_attn.attention.default(
        spec, backend, [*tensors, *watched, token], sizes
    )


@lru_cache(maxsize=1024)
def scheduled(spec: Spec, backend: str, device: torch.device, keeps_residual: bool) -> Spec:
    """The Spec with what the device's lowering wants beside it."""
    mask = spec.block_mask
    takes_block_mask = mask is None or lowerings.wants_block_mask(backend, device, mask, None, None)
    return replace(spec, keeps_residual=keeps_residual, takes_block_mask=takes_block_mask)

"""`vmap` as one more batch axis: entry `b` of sample `n` becomes entry `n * batch + b`."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from compile_attn._ir import invoke
from compile_attn._ir.call import Call
from compile_attn._ir.expr import LOADS, Expr, const, index, node, walk, with_args
from compile_attn._ir.spec import AXES

_b = index("b")


class Folding:
    """A call whose tensors have samples along `dims`, as one `call` with a larger batch.

    The tensors at the places `apart` get a part for each sample even if they have none, since
    their gradients or tangents do.
    """

    def __init__(
        self,
        call: Call,
        backend: str,
        samples: int,
        dims: Sequence[int | None],
        apart: Collection[int] = (),
    ) -> None:
        spec, tensors, first = call.spec, call.listed(), call.first_captured
        self._samples, self._first = samples, first
        self._shapes = [self._by_sample(*x).shape[1:] for x in zip(tensors, dims, strict=True)]
        self._batch = self._shapes[0][0]
        places = (spec.lookup.page, spec.lookup.slot) if spec.lookup else ()
        loads = [x for x in walk(spec.score, spec.weight, *places) if x.op in LOADS]
        self._gathered = {first + x.value.number for x in loads if x.op == "gather"}
        self._pools = {1, 2, *range(first - len(call.further), first)} if spec.lookup else set()
        self._folded = {n for n, dim in enumerate(dims) if dim is not None} | {0, *apart}
        self._folded |= {first + x.value.number for x in loads if _b in x.args} - self._gathered
        if not spec.lookup or self._folded & self._pools:
            self._folded |= {1, 2, *self._pools}
        if spec.has_sink and len(self._shapes[3]) == 4 and self._shapes[3][0] != 1:
            self._folded.add(3)

        batch = node("size", torch.int64, value=len(call.sizes))
        self._sample, self._entry = _b // batch, _b % batch
        spec = replace(spec, score=self._restated(spec.score), weight=self._restated(spec.weight))
        if spec.lookup:
            page, slot = map(self._restated, places)
            if 1 in self._folded:  # Interleaved, a page that lies outside a pool stays outside.
                page = page * node("size", torch.int64, value=len(call.sizes) + 1) + self._sample
            spec = replace(spec, lookup=replace(spec.lookup, page=page, slot=slot))
        sizes = [*call.sizes, self._batch, samples]
        mask, read = 3 + spec.has_sink, first + spec.captures
        operands, rest = (
            [self.like_input(n, tensors[n], dims[n]) for n in part]
            for part in (range(mask), range(first - len(call.further), read))
        )
        block_mask = invoke.block_mask(spec, backend, operands, rest[len(call.further) :], sizes)
        self.call = Call.unpack(spec, [*operands, *block_mask, *rest, *tensors[read:]], sizes)

    def like_input(self, place: int, x: Tensor, dim: int | None) -> Tensor:
        """The tensor at a place in the operator's list, or its tangent, for the larger batch."""
        if place not in self._folded:
            return x
        x = self._by_sample(x, dim)
        if place in self._gathered:
            return x
        if place in self._pools:
            return x.transpose(0, 1).flatten(0, 1)
        return self.like_result(x[(slice(None), *[None] * (5 - x.dim()))], 0)

    def like_result(self, x: Tensor, dim: int | None) -> Tensor:
        x = self._by_sample(x, dim)
        return x.expand(-1, self._batch, *x.shape[2:]).flatten(0, 1)

    def result_by_sample(self, x: Tensor) -> Tensor:
        return x.unflatten(0, (self._samples, self._batch))

    def gradient_by_sample(self, place: int, x: Tensor) -> Tensor:
        shape = self._shapes[place]
        if place in self._gathered:
            return x
        if place in self._pools:
            return x.unflatten(0, (shape[0], self._samples)).transpose(0, 1)
        padded = (self._samples, *[1] * (4 - len(shape)), *shape)
        return self.result_by_sample(x).sum_to_size(padded).reshape(self._samples, *shape)

    def _by_sample(self, x: Tensor, dim: int | None) -> Tensor:
        return x.expand(self._samples, *x.shape) if dim is None else x.movedim(dim, 0)

    def _restated(self, formula: Expr) -> Expr:
        done = {_b: self._entry}
        for x in walk(formula):
            if x not in done:
                args = [done[arg] for arg in x.args]
                done[x] = self._load(x, args) if x.op in LOADS else with_args(x, *args)
        return done[formula]

    def _load(self, x: Expr, args: list[Expr]) -> Expr:
        place = self._first + x.value.number
        is_folded = place in self._folded
        if place not in self._gathered:
            args = [*[_b] * is_folded, *(arg for arg in x.args if arg is not _b)]
            return node("read", x.dtype, args, x.value)
        if x.op == "read":  # Another leaf gathers from the same tensor.
            given = dict(zip(x.args, args, strict=True))
            args = [given.get(index(axis), const(0, torch.int64)) for axis in AXES]
        return node("gather", x.dtype, [*[self._sample] * is_folded, *args], x.value)

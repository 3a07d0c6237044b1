"""Makes each run of queries that look up the same keys into a batch entry of its own.

The sequences of a packed batch are such runs. At worst each query is one. Runs of one length go
into one call, so nothing is padded.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from compile_attn._ir.expr import Expr, apply, const, index, node, walk, with_args
from compile_attn._ir.spec import AXES
from compile_attn.lowerings.npu.request import Request, capture
from compile_attn.lowerings.npu.rows import Given, Gradients, Rows

_COPIED_AT_ONCE = 2**28  # Elements of keys.
_MOST_RUNS = 65_536


class _Runs(NamedTuple):
    b: Tensor  # [runs, 1]
    i: Tensor  # [runs, length]

    def take(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2)[self.b, self.i].transpose(1, 2)

    def put(self, part: Tensor, whole: Tensor) -> None:
        whole.transpose(1, 2)[self.b, self.i] = part.transpose(1, 2).to(whole.dtype)


def forward(request: Request, run: Callable[[Request], Rows]) -> Rows:
    v, shape = request.call.v, request.extents[:3]
    statistics = (v.new_empty(*shape, 1, dtype=torch.float32) for _ in range(2))
    rows = Rows(v.new_empty(*shape, v.shape[3]), *statistics)
    for runs, own in _split(request):
        for part, whole in zip(run(own), rows, strict=True):
            runs.put(part, whole)
    return rows


def backward(
    request: Request, given: Given, run: Callable[[Request, Given], Gradients]
) -> Gradients:
    d_q = torch.empty_like(request.call.q)
    totals: list[Tensor | None] = []
    for runs, own in _split(request):
        d_log_sum = None if given.d_log_sum is None else runs.take(given.d_log_sum)
        rows = Rows(*map(runs.take, given.rows))
        own_d_q, *parts = run(own, Given(rows, runs.take(given.d_out), d_log_sum))
        assert own_d_q is not None
        runs.put(own_d_q, d_q)
        for total, part in zip(totals, parts, strict=False):
            if total is not None and part is not None:
                total += part
        totals = totals or parts
    return [d_q, *totals]


def _split(request: Request) -> Iterator[tuple[_Runs, Request]]:
    call, lookup, variant = request.call, request.lookup, request.variant
    for number, runs in enumerate(_find(request)):
        captured = list(call.captured)
        b, first = (capture(x[:, :1, None, None], "b", captured) for x in runs)
        at_first, at_each = {"b": b, "i": first}, {"b": b, "i": first + index("i")}
        if variant.dropout:  # Else calls of one shape would drop the same pairs.
            captured[variant.dropout.seed_slot] = captured[variant.dropout.seed_slot] + number
        page, slot = (_moved(x, at_first) for x in (lookup.page, lookup.slot))
        scale, masked = (_moved(x, at_each) for x in (variant.scale, variant.masked))
        bias = variant.bias and _moved(variant.bias, at_each)
        own = request.restated(
            replace(lookup, page=page, slot=slot),
            replace(variant, scale=scale, bias=bias, masked=masked),
            q=runs.take(call.q),
            captured=captured,
        )
        yield runs, own


def _find(request: Request) -> Iterator[_Runs]:
    """The runs, in batches of one length. This synchronises."""
    k, lookup, (batch, _, queries, keys) = request.call.k, request.lookup, request.extents
    above = {"i": apply("maximum", index("i") - 1, 0)}
    same_page, same_slot = (apply("eq", x, _moved(x, above)) for x in (lookup.page, lookup.slot))
    goes_on = request.values.by_row(same_page & same_slot, lambda x: x.all(-1))
    opens = ~goes_on.expand(batch, 1, queries).cpu()
    opens[..., 0] = True
    [starts] = opens.flatten().nonzero(as_tuple=True)
    lengths = starts.diff(append=starts.new_tensor([batch * queries]))
    at_once = min(max(_COPIED_AT_ONCE // (k.shape[1] * keys * k.shape[3]), 1), _MOST_RUNS)
    for length in lengths.unique().tolist():
        for own in starts[lengths == length, None].to(k.device).split(at_once):
            yield _Runs(own // queries, own % queries + torch.arange(length, device=k.device))


def _moved(root: Expr, indices: Mapping[str, Expr]) -> Expr:
    """The formula at other indices. What it read at the old ones, it gathers at the new."""
    done = {index(axis): x for axis, x in indices.items()}
    for x in walk(root):
        if x.op == "read" and x.indices & indices.keys():
            place = (done[index(n)] if n in x.indices else const(0, torch.int64) for n in AXES)
            done[x] = node("gather", x.dtype, place, x.value)
        elif x not in done:
            done[x] = with_args(x, *(done[arg] for arg in x.args))
    return done[root]

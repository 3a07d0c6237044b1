"""Records weights that meet one row of a table for each pair, as with Shaw's relative values.

    Σ_j w[i, j] · table[clamp(d[i, j])]  =  Σ_t (Σ_j w[i, j] · [clamp(d[i, j]) = t]) · table[t]

The inner sums are attention with one-hot values, if the distance d is a key's position plus a
query's. Between the bounds, a key's position modulo their gap tells a query's distances apart. Each
bound has a column of its own. So the softmax gets three stretches of keys, which see the pairs
below, between and above the bounds. Their calls skip the rest, and together make about one pass.
"""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from compile_attn._ir.expr import Expr
from compile_attn._ir.linear import ONE, added, expression_of, linear_form
from compile_attn._ir.ops import OPS
from compile_attn._torch.fakes import guard_on_range, size_from
from compile_attn._torch.operators import as_call
from compile_attn.patterns.axes import Span, atoms, axes_in, extent, hint, identify
from compile_attn.patterns.describe import Describer
from compile_attn.patterns.limits import WIDE_HEAD_DIM
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.rules import VIEWS
from compile_attn.patterns.rules.views import RESHAPES, place_behind
from compile_attn.patterns.tracing.table_rows import TableRows, rearrangements_of, table_rows_in
from compile_attn.patterns.values import Value

if TYPE_CHECKING:
    from compile_attn.patterns.tracing.recorder import Recorder

_SIDES = {"clamp_min": "low", "maximum": "low", "clamp_max": "high", "minimum": "high"}


class _Distances(NamedTuple):
    """`of_queries[i] + of_keys[j]`, clamped. Each distance from `low` to `high` has its row."""

    of_queries: Tensor
    of_keys: Tensor
    low: int
    high: int
    rows: range


def with_relative_values(a: Tensor, b: Tensor, recorder: Recorder) -> Tensor | None:
    """`bmm(a, b)` by the right side. None unless a softmax meets rows by clamped distance."""
    for weights, operand, is_first in ((a, b, False), (b, a, True)):
        rows = table_rows_in(recorder.value_of(operand), not is_first, recorder.steps[-1].modes)
        if rows is None or (table := recorder.tensor_of(rows.table)) is None:
            continue
        with suppress(Refusal):
            distances = _distances_of(rows, recorder, weights)
            softmax, scores = _softmax_behind(weights, 1 if is_first else 2, recorder)
            scores = (scores.mT if is_first else scores).transpose(0, 1)
            joined = _by_distance(scores, distances).softmax(2, softmax.dtype)
            recorder.value_of(joined).stands_for = softmax
            sums, own = _sums(joined.to(weights.dtype), distances), distances.rows
            table = table[torch.arange(own.start, own.stop, own.step, device=table.device)]
            out = _weighted_rows(sums, table.to(weights.dtype))
            return out.permute((1, 2, 0) if is_first else (1, 0, 2)).contiguous()
    return None


def _by_distance(scores: Tensor, distances: _Distances) -> Tensor:
    """Scores of [batch, queries, keys] three times over. Each pair is visible just once."""
    of_queries, of_keys, low, high, _ = distances
    d = of_queries[:, None] + of_keys
    masks = (d > low, (d <= low) | (d >= high), d < high)
    return torch.cat([scores.masked_fill(x, -torch.inf) for x in masks], 2)


def _sums(weights: Tensor, distances: _Distances) -> Tensor:
    """The sum of each query's weights at each distance."""
    of_queries, of_keys, low, high, _ = distances
    gap = high - low - 1
    below, above = torch.full_like(of_keys, 0), torch.full_like(of_keys, gap + 1)
    columns = torch.arange(gap + 2, device=weights.device)
    one_hot = torch.cat([below, of_keys % gap + 1, above])[:, None] == columns
    sums = torch.bmm(weights, one_hot.to(weights.dtype).expand(weights.shape[0], -1, -1))
    is_between = (columns > 0) & (columns <= gap)
    order = torch.where(is_between, (columns + low - of_queries[:, None]) % gap + 1, columns)
    return sums.gather(2, order.expand(sums.shape))


def _weighted_rows(sums: Tensor, table: Tensor) -> Tensor:
    """`sums @ table`, where a NaN or infinity counts only for the queries that give it a weight."""
    is_nan = table.isnan()
    signs = torch.cat([table.isposinf() | is_nan, table.isneginf() | is_nan], 1).to(sums.dtype)
    rises, falls = ((sums != 0).to(sums.dtype) @ signs > 0).chunk(2, -1)
    spoiled = torch.where(rises, torch.inf, 0) - torch.where(falls, torch.inf, 0)
    # As a product, so that it spoils the gradient of those weights too.
    return sums @ table.nan_to_num(0, 0, 0) + sums.sum(-1, True) * spoiled.to(sums.dtype)


def _softmax_behind(weights: Tensor, dim: int, recorder: Recorder) -> tuple[Value, Tensor]:
    """The softmax along `dim` that the weights rearrange, and its scores, rearranged alike."""
    steps, softmax = rearrangements_of(recorder.value_of(weights), recorder.steps[-1].modes)
    if softmax is None or softmax.name != "_softmax":
        raise Refusal(Reason.NOT_A_SOFTMAX)
    given = tuple(map(Span.over, weights.shape))
    views = [x for x in steps if x.name in VIEWS]
    at = place_behind(views, given)
    if identify((at[softmax["dim"]],)) != identify((given[dim],)):
        raise Refusal(Reason.NOT_A_SOFTMAX)
    if (scores := recorder.tensor_of(softmax.source)) is None:
        raise Refusal(Reason.OVERWRITTEN)
    for view in reversed(views):
        assert view.op is not None
        args, kwargs = as_call(view.op, view.arguments | {"self": scores})
        scores = scores.reshape(view.shape) if view.name in RESHAPES else view.op(*args, **kwargs)
    return softmax, scores


def _distances_of(rows: TableRows, recorder: Recorder, like: Tensor) -> _Distances:
    """Read the places of the rows. Raises `Refusal` unless a clamped distance picks them."""
    at = tuple(map(Span.over, rows.places.shape))
    queries, keys = reversed(at) if rows.is_transposed else at
    describer = Describer(recorder.steps[-1], like.device, like.dtype, (queries,), keys, set())
    place = linear_form(describer.element(rows.places, at), lambda x: x)
    offset = place.pop(ONE, 0)
    if len(place) != 1:
        raise Refusal(Reason.UNKNOWN_STEP)
    [(clamp, step)] = place.items()
    distance, low, high = _clamped(clamp)
    own = range(offset + step * low, offset + step * (high + 1), step)
    # Where a row is missing, only the program knows whether some pair asks for it.
    size = rows.table.shape[0]
    if not (
        3 <= len(own) <= min(WIDE_HEAD_DIM, hint(extent(queries.axes)) // 2)
        and guard_on_range(max(own) < size)
        and guard_on_range(-min(own) <= (size if rows.wraps else 0))
    ):
        raise Refusal(Reason.SIZE)
    form = linear_form(distance, lambda x: x)
    of_keys = {x: n for x, n in form.items() if not axes_in(x).isdisjoint(keys.atoms)}
    return _Distances(
        _vector(expression_of(added(form, of_keys, -1)), queries, recorder, like),
        _vector(expression_of(of_keys), keys, recorder, like),
        low,
        high,
        own,
    )


def _clamped(x: Expr) -> tuple[Expr, int, int]:
    """What `x` keeps between two numbers, and those."""
    bounds: dict[str, int] = {}
    while (side := _SIDES.get(x.op)) and side not in bounds:
        x, bound = sorted(x.args, key=lambda arg: arg.op == "const")
        if bound.op != "const":
            break
        bounds[side] = bound.value
    if len(bounds) < 2:
        raise Refusal(Reason.UNKNOWN_STEP)
    return x, bounds["low"], bounds["high"]


def _vector(formula: Expr, span: Span, recorder: Recorder, like: Tensor) -> Tensor:
    """A formula of integers along a span, which is all that it may vary with."""
    length: Any = extent(span.axes)
    device = like.device

    def compute(x: Expr) -> Tensor:
        if x.op == "index" and atoms(x.value) == span.atoms:
            return torch.arange(length, device=device)
        if x.op in ("const", "size") and x.dtype == torch.int64:
            return torch.ones((), dtype=x.dtype, device=device) * size_from(x.value, like)
        if x.op == "read" and x.dtype == torch.int64 and x.value.value.device == device:
            if (tensor := recorder.tensor_of(x.value.value)) is not None:
                return (tensor[tuple(map(compute, x.args))] if x.args else tensor).long()
        elif x.op == "narrow" and x.dtype == torch.int64:
            return compute(x.args[0]).to(x.value).long()
        elif x.op in OPS and x.dtype == torch.int64 and x.value is None:
            return OPS[x.op].value(*map(compute, x.args))
        raise Refusal(Reason.UNKNOWN_STEP)

    return compute(formula).expand(length)

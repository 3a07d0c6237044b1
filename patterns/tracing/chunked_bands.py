"""Records a sliding window that is computed in overlapping chunks, as in Longformer and LED.

The program multiplies chunks of queries and keys, and gathers the diagonals in a tensor with
`width` columns. After the softmax it skews them back, to meet overlapping chunks of values:

    band[i, t] = q[i] · k[i + t - before]        out[i] = Σ_t weights[i, t] · v[i + t]

If `moves` confirms that, the record has plain attention over the keys j = i + t instead. The
pointwise steps from the band to the weights are repeated there.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial, reduce
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from compile_attn._ir.expr import FALSE, Expr, const, index, substitute
from compile_attn._torch.operators import as_call
from compile_attn.patterns.axes import (
    At,
    Position,
    Span,
    are_fixed,
    axes_in,
    flat_index,
    hint,
    identify,
    index_expr,
)
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.rules import VIEWS
from compile_attn.patterns.rules.reductions import factors
from compile_attn.patterns.rules.views import place_behind
from compile_attn.patterns.sources import Source
from compile_attn.patterns.tracing.moves import Moved, equal
from compile_attn.patterns.tracing.table_rows import rearrangements_of
from compile_attn.patterns.values import Size, Step, Value

if TYPE_CHECKING:
    from compile_attn.patterns.tracing.recorder import Recorder

_CHUNKINGS = ("as_strided", "unfold")
_ALSO_POINTWISE = ("_softmax", "native_dropout", "_to_copy", "masked_fill")


class _Rows(NamedTuple):
    """The matrix that overlapping chunks are cut from."""

    chunks: Value
    dims: tuple[int, int]  # Of a chunk's rows and features. The last of the others counts chunks.
    step: int  # In rows, from one chunk to the next.

    def joined(self, chunks: Tensor) -> Tensor:
        x = chunks.movedim(self.dims, (-2, -1))
        return torch.cat([x[..., :-1, : self.step, :].flatten(-3, -2), x[..., -1, :, :]], -2)


class _Band(NamedTuple):
    steps: Sequence[Value]  # The pointwise ones, from the band to the weights.
    dims: tuple[int, int]  # Of i and t in them.
    product: Value
    q: _Rows
    k: _Rows
    v: _Rows
    before: int
    edge: float  # The score of a key outside the sequence.


def with_chunked_band(a: Tensor, b: Tensor, recorder: Recorder) -> Tensor | None:
    """`bmm(a, b)` as plain attention. None unless it is the second product of such a window."""
    if are_fixed(*a.shape, *b.shape):
        with suppress(Refusal):
            band = _read(recorder.value_of(a), recorder.value_of(b), recorder.steps[-1])
            return _attend(band, recorder).reshape(*a.shape[:2], -1)
    return None


def reads_chunks(product: Value) -> bool:
    """Whether a factor of a matmul rearranges overlapping chunks."""
    return any(_views_back_to_chunks(x)[-1].name in _CHUNKINGS for x in product.inputs)


def _read(skewed: Value, values: Value, step: Step) -> _Band:
    """Raises `Refusal` unless the product of the two is a band's."""
    batch, r, n = at = tuple(map(Span.over, skewed.shape))
    features = Span.over(values.shape[2])
    chunks = _chunks_behind(values, (batch, n, features), step)
    moved = Moved(skewed, at, partial(_is_pointwise, step), step)
    zero = const(0, skewed.dtype)
    element, *others = [x for x in moved.origins if x is not zero] or [zero]
    _require(element.op == "element" and not others)
    steps = _pointwise_steps(element.value, step)
    softmaxes, shape = [x for x in steps if x.name == "_softmax"], element.value.shape
    _require(len(softmaxes) == 1 and are_fixed(*shape))
    t_dim = softmaxes[0]["dim"] % len(shape)
    by_row = [d for d, x in enumerate(element.args) if d != t_dim and axes_in(x) & set(r.atoms)]
    _require(len(by_row) == 1 and skewed.shape[2] >= skewed.shape[1] + shape[t_dim] - 1)
    dims = by_row[0], t_dim
    entry, i, t = _place_in_band(element.args, shape, dims)
    v, own_entry, own_row = _rows_of(chunks, n, features)
    is_its_value = equal(own_entry, entry) & equal(own_row, i + t)
    row, column = entry * hint(shape[dims[0]]) + i, index_expr(n) - index_expr(r)
    is_placed = equal(row, index_expr(Span(batch.axes + r.axes))) & equal(t, column)
    is_in_band = (column >= 0) & (column < hint(shape[t_dim]))
    _require(moved.satisfies({element: is_placed & is_its_value, zero: ~is_in_band}))
    return _with_scores(steps, dims, v, step)


def _with_scores(steps: Sequence[Value], dims: tuple[int, int], v: _Rows, step: Step) -> _Band:
    """Read the first product. The window is centred on its query, or ends there."""

    def is_product(value: Value) -> bool:
        source = rearrangements_of(value, step.modes)[1]
        return source is not None and source.name == "bmm"

    band = _scored_input(steps[0])
    at = tuple(map(Span.over, band.shape))
    moved = Moved(band, at, is_product, step)
    numbers = [x for x in moved.origins if x.op == "const"]
    entry, i, t = _place_in_band([*map(index_expr, at)], band.shape, dims)
    length, width = (hint(band.shape[dim]) for dim in dims)
    for before, edge in product((width // 2, width - 1), numbers):
        key = i + t - before
        is_inside = (key >= 0) & (key < length)
        found = {x: _factors_of(x, entry, i, key, step) for x in moved.origins if x not in numbers}
        claims = {x: is_inside & claim for x, (_, claim) in found.items()}
        claims |= dict.fromkeys(numbers, FALSE) | {edge: ~is_inside}
        read = {x for x, _ in found.values()}
        if len(read) == 1 and moved.satisfies(claims):
            return _Band(steps, dims, *read.pop(), v, before, edge.value)
    raise Refusal(Reason.NOT_A_PRODUCT)


def _factors_of(
    element: Expr, entry: Expr, query: Expr, key: Expr, step: Step
) -> tuple[tuple[Value, _Rows, _Rows], Expr]:
    """The product, its queries and keys, and the claim that `element` takes these rows of them."""
    views, bmm = rearrangements_of(element.value, step.modes)
    assert bmm is not None
    _require(all(x.name in VIEWS for x in views))
    spans = tuple(map(Span.over, element.value.shape))
    at = place_behind(views, spans)
    features = Span.over(bmm.source.shape[2])
    left, right = (_chunks_behind(*x, step) for x in factors(bmm, at, features))
    (q, *of_q), (k, *of_k) = _rows_of(left, at[1], features), _rows_of(right, at[2], features)
    _require(all(len(span.atoms) <= 1 for span in spans))
    place = {index(span.atoms): x for span, x in zip(spans, element.args, strict=True)}
    pairs = zip((*of_q, *of_k), (entry, query, entry, key), strict=True)
    claims = (equal(substitute(x, place), wanted) for x, wanted in pairs)
    return (bmm, q, k), reduce(Expr.__and__, claims)


def _place_in_band(
    at: Sequence[Expr], shape: Sequence[Size], dims: tuple[int, int]
) -> tuple[Expr, Expr, Expr]:
    """The batch entry, i and t."""
    *outer, i, t = _last(at, dims)
    return flat_index(zip(outer, _last(shape, dims), strict=False)), i, t


def _chunks_behind(value: Value, at: At, step: Step) -> Source:
    """The overlapping view that a matmul's operand rearranges."""
    *views, chunks = chain = _views_back_to_chunks(value)
    _require(chunks.name in _CHUNKINGS and len(chunks.shape) > 2 and chunks.distributed is None)
    for x in chain:
        _require(x.step.modes == step.modes and are_fixed(*x.shape, *x.strides))
    return Source(chunks, place_behind(views, at))


def _views_back_to_chunks(value: Value) -> list[Value]:
    chain = [value]
    while chain[-1].name in VIEWS and chain[-1].name not in _CHUNKINGS:
        chain.append(chain[-1].source)
    return chain


def _rows_of(chunks: Source, inner: Position, features: Span) -> tuple[_Rows, Expr, Expr]:
    """The matrix behind the chunks, and the batch entry and the row at which they are read."""
    value, places = chunks.value, [identify((x,)) for x in chunks.at]
    wanted = [identify((x,)) for x in (inner, features)]
    _require(all(places.count(x) == 1 for x in wanted))
    dims = places.index(wanted[0]), places.index(wanted[1])
    *outer, chunk, row, _ = _last([*map(index_expr, chunks.at)], dims)
    *sizes, count, height, width = _last(value.shape, dims)
    by_chunk, by_row, _ = _last(value.strides, dims)[-3:]
    step = height if count == 1 else by_chunk // max(by_row, 1)
    _require(features.covers(width) and 0 < step <= height)
    _require(count == 1 or by_chunk == step * by_row)
    return _Rows(value, dims, step), flat_index(zip(outer, sizes, strict=True)), chunk * step + row


def _attend(band: _Band, recorder: Recorder) -> Tensor:
    """The result as [batch, queries, features]."""

    def tensor_of(value: Value) -> Tensor:
        if (tensor := recorder.tensor_of(value)) is None:
            raise Refusal(Reason.OVERWRITTEN)
        return tensor

    def matrix(rows: _Rows, count: int) -> Tensor:
        x = rows.joined(tensor_of(rows.chunks))[..., :count, :]
        return x.reshape(-1, count, x.shape[-1])

    def spread(given: Any) -> Any:
        """An operand of a pointwise step, as [..., queries, keys]."""
        if not isinstance(given, Value) or not given.shape:
            return tensor_of(given) if isinstance(given, Value) else given
        x = tensor_of(given)[(None,) * (len(outer) + 2 - len(given.shape))]
        x = x.movedim(band.dims, (-2, -1))
        if x.shape[-1] == 1:
            return x
        if given.memory.is_edited_in_part:  # No rule sees through a copy, to repeat those edits.
            x = torch.ops.compile_attn.snapshot(x)
        sizes = (*x.shape[:-2], length, -1)
        return x.expand(sizes).gather(-1, t.clamp(0, width - 1).expand(sizes))

    *outer, length, width = _last(band.steps[0].shape, band.dims)
    after, device = width - 1 - band.before, band.product.device
    j = torch.arange(length + width - 1, device=device)
    t = j - torch.arange(length, device=device)[:, None]
    k = F.pad(matrix(band.k, length), (0, 0, band.before, after))
    x = torch.bmm(matrix(band.q, length), k.mT)
    recorder.value_of(x).stands_for = band.product
    is_outside = (j < band.before) | (j >= band.before + length)
    x = x.view(*outer, length, -1).masked_fill(is_outside, band.edge)
    for n, step in enumerate(band.steps):
        scored = _scored_input(step)
        if step.name == "_softmax":
            # A row that is dropped may have no key. With these scores, it stays within the band.
            for fill in filter(partial(_drops_rows, band.dims[1]), band.steps[n:]):
                x = x.masked_fill(spread(fill["mask"]), 0)
            x = x.masked_fill((t < 0) | (t >= width), -torch.inf).softmax(-1, step.dtype)
            recorder.value_of(x).stands_for = step
        elif _drops_rows(band.dims[1], step) and any(y.name == "_softmax" for y in band.steps[:n]):
            x = x * ~spread(step["mask"])
        else:
            assert step.op is not None
            given = {name: x if y is scored else spread(y) for name, y in step.arguments.items()}
            args, kwargs = as_call(step.op, given)
            found = getattr(torch.ops.aten, step.name)(*args, **kwargs)  # Never in place.
            x = found if step.output is None else found[step.output]
    return x.reshape(-1, length, len(j)) @ matrix(band.v, len(j))


def _drops_rows(t_dim: int, step: Value) -> bool:
    if step.name != "masked_fill" or isinstance(step["value"], Value) or step["value"] != 0:
        return False
    return (*[1] * len(step.shape), *step["mask"].shape)[t_dim - len(step.shape)] == 1


def _pointwise_steps(last: Value, step: Step) -> list[Value]:
    steps = [last]
    while _is_pointwise(step, earlier := _scored_input(steps[0])):
        steps.insert(0, earlier)
    return steps


def _is_pointwise(step: Step, value: Value) -> bool:
    """Whether it is, or is a softmax, and could run again at `step`."""
    if value.op is None or value.view or value.name in VIEWS or value.step.modes != step.modes:
        return False
    is_tagged = value.op.namespace == "aten" and torch.Tag.pointwise in value.op.tags
    return is_tagged or value.name in _ALSO_POINTWISE


def _scored_input(value: Value) -> Value:
    """The first operand that may hold the scores."""
    for x in value.inputs:
        is_alike = (x.numel, len(x.shape)) == (value.numel, len(value.shape))
        if is_alike and x.dtype.is_floating_point and not x.is_synthetic:
            return x
    raise Refusal(Reason.NOT_A_PRODUCT)


def _last(entries: Sequence[Any], dims: tuple[int, int]) -> list[Any]:
    """One entry for each dimension, with those of `dims` moved to the end."""
    return [x for dim, x in enumerate(entries) if dim not in dims] + [entries[dim] for dim in dims]


def _require(condition: bool) -> None:
    if not condition:
        raise Refusal(Reason.NOT_A_PRODUCT)

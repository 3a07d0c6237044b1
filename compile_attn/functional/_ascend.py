"""Fusion attention and its gradient, in the call forms of both torch_npu and MindSpeed.

docs/ascend.md says where these differ from the vendor's.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from compile_attn._ir.call import Cotangents, Outputs
from compile_attn._ir.expr import compute_dtype
from compile_attn._ir.ops import DRAWS
from compile_attn._ir.spec import Spec
from compile_attn.functional._ascend_layouts import Packing, Piece, packing_of
from compile_attn.functional._ascend_scores import (
    UNLIMITED,
    Options,
    check_shape,
    part_of_pse,
    spec_of,
)
from compile_attn.functional._checks import checked_number
from compile_attn.functional._site import Site

# The vendor's statistics of a row with no key.
_EMPTY_MAX, _EMPTY_SUM = torch.finfo(torch.float32).min, torch.finfo(torch.float32).max

_Number = TypeVar("_Number", int, float)


def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int | None = None,
    next_tockens: int | None = None,
    inner_precise: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
    *,
    pre_tokens: int = UNLIMITED,
    next_tokens: int = UNLIMITED,
    pse_type: int = 1,
    q_start_idx: Sequence[int] | None = None,
    kv_start_idx: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int | Tensor, int, int]:
    """Returns `(out, softmax_max, softmax_sum, softmax_in, seed, offset, numels)`.

    The positions, and the spellings `pre_tockens` and `next_tockens`, are torch_npu's. The
    arguments after them that go only by keyword are MindSpeed's.

    With dropout the returned `seed` is a tensor, and it alone decides what is dropped: `offset`
    and `numels` are 0. A row with no key gives zeros for any `inner_precise`.
    `gen_mask_parallel` and `sync` only schedule the vendor's work, and change no result.
    """
    _check_common(padding_mask, keep_prob, inner_precise)
    if dropout_mask is not None or (keep_prob < 1 and (seed or offset)):
        raise ValueError("dropout_mask, seed and offset must be unset: use torch.manual_seed")
    drawn = torch.randint(DRAWS, (), device=query.device) if keep_prob < 1 else None
    out, softmax_max, softmax_sum = _forward(
        (query, key, value),
        (head_num, input_layout, actual_seq_qlen, actual_seq_kvlen, softmax_layout),
        pse=pse,
        atten_mask=atten_mask,
        sink=sink,
        seed=drawn,
        scale=checked_number("scale", scale),
        keep_prob=keep_prob,
        pre_tokens=_either("pre_tokens and pre_tockens", pre_tokens, pre_tockens, UNLIMITED),
        next_tokens=_either("next_tokens and next_tockens", next_tokens, next_tockens, UNLIMITED),
        prefix=prefix,
        sparse_mode=sparse_mode,
        pse_type=pse_type,
        q_start_idx=q_start_idx,
        kv_start_idx=kv_start_idx,
    )
    return out, softmax_max, softmax_sum, query.new_empty(0), 0 if drawn is None else drawn, 0, 0


def npu_fusion_attention_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    grad_outputs: Tensor,
    head_num: int,
    input_layout: str,
    *,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    softmax_max: Tensor | None = None,
    softmax_sum: Tensor | None = None,
    softmax_in: Tensor | None = None,
    attention_in: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tokens: int = UNLIMITED,
    next_tokens: int = UNLIMITED,
    inner_precise: int = 0,
    seed: int | Tensor = 1234,
    offset: int = 0,
    numels: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    pse_type: int = 1,
    q_start_idx: Sequence[int] | None = None,
    kv_start_idx: Sequence[int] | None = None,
    scale_value: float | None = None,
    pre_tockens: int | None = None,
    next_tockens: int | None = None,
    softmax_layout: str | None = None,
    sink: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    """Returns the gradients of `(query, key, value, pse)`. The last needs `pse.requires_grad`.

    The last five arguments are torch_npu's. With any of them the gradient of `sink` follows, as it
    does there.

    The statistics and `attention_in` are used as given, so they may cover more keys than this call.
    """
    _check_common(padding_mask, keep_prob, inner_precise)
    if softmax_max is None or softmax_sum is None or attention_in is None:
        raise ValueError("softmax_max, softmax_sum and attention_in are needed, from forward")
    if softmax_in is not None and softmax_in.numel():
        raise ValueError("softmax_in is reserved by the vendor, and must be None or empty")
    if keep_prob < 1 and (offset or numels):
        raise ValueError("offset and numels must be 0: the vendor's dropout cannot be replayed")
    d_query, d_key, d_value, *rest = _backward(
        (query, key, value),
        (head_num, input_layout, actual_seq_qlen, actual_seq_kvlen, softmax_layout or ""),
        (grad_outputs, attention_in, softmax_max, softmax_sum),
        pse=pse,
        atten_mask=atten_mask,
        sink=sink,
        seed=query.new_zeros((), dtype=torch.int64) + seed if keep_prob < 1 else None,
        scale=_either("scale and scale_value", checked_number("scale", scale), scale_value, 1.0),
        keep_prob=keep_prob,
        pre_tokens=_either("pre_tokens and pre_tockens", pre_tokens, pre_tockens, UNLIMITED),
        next_tokens=_either("next_tokens and next_tockens", next_tokens, next_tockens, UNLIMITED),
        prefix=prefix,
        sparse_mode=sparse_mode,
        pse_type=pse_type,
        q_start_idx=q_start_idx,
        kv_start_idx=kv_start_idx,
    )
    d_sink = None if sink is None else rest.pop()
    gradients = d_query, d_key, d_value, rest[0] if rest else None
    of_torch_npu = scale_value, pre_tockens, next_tockens, softmax_layout, sink
    return gradients if all(x is None for x in of_torch_npu) else (*gradients, d_sink)


def _either(names: str, mindspeed: _Number, torch_npu: _Number | None, default: _Number) -> _Number:
    """The value of an argument that the two libraries spell differently."""
    if torch_npu is None:
        return mindspeed
    if mindspeed != default:
        raise ValueError(f"{names} are the same argument: give one of them")
    return torch_npu


def _check_common(padding_mask: Tensor | None, keep_prob: float, inner_precise: int) -> None:
    if padding_mask is not None:
        raise ValueError("padding_mask is reserved by the vendor: mask the keys in atten_mask")
    if not 0 < keep_prob <= 1:
        raise ValueError(f"keep_prob must be above 0 and at most 1, not {keep_prob}")
    if inner_precise not in (0, 1, 2):
        raise ValueError(f"inner_precise must be 0, 1 or 2, not {inner_precise}")


@torch.compiler.allow_in_graph  # Dynamo cannot follow the building of a Spec.
def _forward(operands: Sequence[Tensor], layout: Sequence[Any], **named: Any) -> list[Tensor]:
    """The result and the statistics.

    Dynamo passes only plain values: `layout` is for `packing_of`, and `named` for `Options`.
    """
    packing, options, query = packing_of(operands, *layout), Options(**named), operands[0]
    found = [site.forward(spec) for _, site, spec in _sites(operands, packing, options)]
    if options.sink is not None:
        found = [_with_sink(x, options.sink[:, None]) for x in found]
    maxima = [x.row_max.masked_fill(x.row_sum == 0, _EMPTY_MAX) for x in found]
    sums = [x.row_sum.masked_fill(x.row_sum == 0, _EMPTY_SUM) for x in found]
    return [
        packing.joined([x.outs[0] for x in found], [x.queries for x in packing.pieces], query),
        *(packing.joined_statistics(parts, query).detach() for parts in (maxima, sums)),
    ]


@torch.compiler.allow_in_graph
def _backward(
    operands: Sequence[Tensor], layout: Sequence[Any], given: Sequence[Tensor], **named: Any
) -> list[Tensor]:
    packing, options = packing_of(operands, *layout), Options(**named)
    _check_given(operands, packing, given)
    results, statistics, found, d_sinks = given[:2], given[2:], [], []
    for piece, site, spec in _sites(operands, packing, options):
        dtype = compute_dtype(site.q.dtype)
        d_out, out = (packing.of_queries(x, piece).to(site.q.dtype) for x in results)
        row_max, row_sum = (packing.of_statistics(x, piece).to(dtype) for x in statistics)
        is_empty = row_max <= _EMPTY_MAX
        row_max, row_sum = row_max.masked_fill(is_empty, 0), row_sum.masked_fill(is_empty, 1)
        delta = (d_out.to(dtype) * out).sum(-1)
        found.append(site.backward(spec, Cotangents(d_out, row_max, row_sum.log2(), delta), out))
        if options.sink is not None:
            share = (options.sink[:, None] - row_max).exp() / row_sum
            d_sinks.append(-(share * delta).sum((0, 2)).to(options.sink.dtype))
    queries, keys = [x.queries for x in packing.pieces], [x.keys for x in packing.pieces]
    gradients = [
        packing.joined([x.listed()[n] for x in found], spans, operands[n])
        for n, spans in enumerate((queries, keys, keys))
    ]
    if options.pse is not None and options.pse.requires_grad:
        d_pse = torch.zeros_like(options.pse)
        for piece, parts in zip(packing.pieces, found, strict=True):
            [part], queries_in_piece = parts.reads.values(), parts.listed()[0].shape[2]
            part_of_pse(d_pse, options, packing, piece, queries_in_piece).add_(part)
        gradients.append(d_pse)
    if d_sinks:
        gradients.append(torch.stack(d_sinks).sum(0))
    return [x.detach() for x in gradients]


def _with_sink(found: Outputs, sink: Tensor) -> Outputs:
    """The result and statistics once one more logit, which has no value, joins each row."""
    row_max = found.row_max.maximum(sink.detach())
    share = found.row_sum * (found.row_max - row_max).exp()
    row_sum = share + (sink - row_max).exp()
    out = found.outs[0] * (share / row_sum)[..., None]
    return Outputs((out.to(found.outs[0].dtype),), row_max, row_sum)


def _sites(
    operands: Sequence[Tensor], packing: Packing, options: Options
) -> Iterator[tuple[Piece, Site, Spec]]:
    options.check(packing)
    query, key, value = operands
    for piece in packing.pieces:
        k, v = (packing.of_keys(x, piece) for x in (key, value))
        site = Site(packing.of_queries(query, piece), k, v)
        yield piece, site, spec_of(site, options, packing, piece)


def _check_given(operands: Sequence[Tensor], packing: Packing, given: Sequence[Tensor]) -> None:
    query, _, value = operands
    width = value.shape[-1] * (packing.heads // packing.key_heads if "H" in packing.layout else 1)
    shapes = [(*query.shape[:-1], width)] * 2 + [packing.statistics_shape(query)] * 2
    names = ("grad_outputs", "attention_in", "softmax_max", "softmax_sum")
    for name, x, shape in zip(names, given, shapes, strict=True):
        check_shape(name, x, [shape])

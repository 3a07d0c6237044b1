"""What Ascend's `sparse_mode` and `pse_type` mean, as a Spec."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from compile_attn._ir.expr import FALSE, Expr, apply, cast, const, index, where
from compile_attn._ir.ops import DRAWS
from compile_attn._ir.spec import Spec
from compile_attn.functional._ascend_layouts import Packing, Piece
from compile_attn.functional._site import Site

UNLIMITED = 2147483647
_TRIANGLE, _TRIANGLE_AND_PREFIX = (2048, 2048), (3072, 2048)
_COMPRESSED_ROWS = 1024

# Values of `sparse_mode`. All but the stored ones come with a fixed triangle, which is not read.
_STORED_WITHIN_BAND, _STORED = 0, 1
_TOP_LEFT, _BOTTOM_RIGHT, _BAND = 2, 3, 4
_STORED_PREFIX, _PREFIX = 5, 6
_BAND_IN_LAST, _BAND_IN_FIRST = 7, 8  # Of the packed sequences. The others are causal.
# Values of `pse_type`.
_AFTER_SCALE, _BEFORE_SCALE, _SLOPES, _SLOPES_OF_ROOTS = 0, 1, 2, 3

i, j = index("i"), index("j")


@dataclass(frozen=True)
class Options:
    """The arguments that shape the scores, by the vendor's names."""

    pse: Tensor | None
    atten_mask: Tensor | None
    sink: Tensor | None
    seed: Tensor | None
    scale: float
    keep_prob: float
    pre_tokens: int
    next_tokens: int
    prefix: Sequence[int] | None
    sparse_mode: int
    pse_type: int
    q_start_idx: Sequence[int] | None
    kv_start_idx: Sequence[int] | None

    def check(self, packing: Packing) -> None:
        modes = (0, 1, 2, 3, 4, 6, 7, 8) if packing.layout == "TND" else (0, 1, 2, 3, 4, 5, 6)
        if self.sparse_mode not in modes:
            raise ValueError(f"{packing.layout} takes sparse_mode {modes}, not {self.sparse_mode}")
        if self.pse_type not in (0, 1, 2, 3):
            raise ValueError(f"pse_type must be 0, 1, 2 or 3, not {self.pse_type}")
        if self.pse is not None and self.sparse_mode in (_BAND_IN_LAST, _BAND_IN_FIRST):
            raise ValueError("sparse_mode 7 and 8 take no pse")
        has_prefix = self.sparse_mode in (_STORED_PREFIX, _PREFIX)
        if has_prefix and len(self.prefix or ()) != packing.sequences:
            raise ValueError(f"prefix needs {packing.sequences} entries, one for each sequence")
        if self.prefix and not has_prefix:
            raise ValueError("prefix goes only with sparse_mode 5 and 6")
        if any(x is not None and len(x) != 1 for x in (self.q_start_idx, self.kv_start_idx)):
            raise ValueError("q_start_idx and kv_start_idx must be lists of one integer")
        if self.atten_mask is not None and self.atten_mask.dtype not in (torch.bool, torch.uint8):
            raise ValueError(f"atten_mask must be bool or uint8, not {self.atten_mask.dtype}")
        if self.sink is not None:
            check_shape("sink", self.sink, [(packing.heads,)])


def spec_of(site: Site, options: Options, packing: Packing, piece: Piece) -> Spec:
    score = _biased(site, options, packing, piece)
    weight = const(1, score.dtype)
    if options.seed is not None:
        weight = site.dropout(options.keep_prob, (options.seed + piece.number) % DRAWS)
    return Spec(
        where(_masked(site, options, packing, piece), -math.inf, score),
        weight,
        empty_rows_are_zero=True,
        heads_last=packing.layout != "BNSD",
    )


def part_of_pse(
    pse: Tensor, options: Options, packing: Packing, piece: Piece, queries: int
) -> Tensor:
    """The view that a piece reads. The last row of a compressed bias holds every distance."""
    if options.pse_type >= _SLOPES:
        pse = (pse[None] if pse.dim() == 1 else pse)[..., None, None]
    elif _is_compressed(pse, packing, queries):
        pse = pse[:, :, -1]
    is_own = packing.layout == "TND" and pse.shape[0] != 1
    return pse[piece.number : piece.number + 1] if is_own else pse


def _biased(site: Site, options: Options, packing: Packing, piece: Piece) -> Expr:
    scale = site.scale(options.scale)
    pse, scaled = options.pse, site.product * scale
    if pse is None:
        return scaled
    if options.pse_type < _SLOPES:
        bias = _stored_bias(site, pse, options, packing, piece)
        if options.pse_type == _AFTER_SCALE:
            return scaled + bias
        return (site.product + bias) * scale
    check_shape("pse", pse, [(packing.heads,), (packing.sequences, packing.heads)])
    slopes = part_of_pse(pse, options, packing, piece, site.q.shape[2])
    [first_query], [first_key] = options.q_start_idx or [0], options.kv_start_idx or [0]
    shift = first_key - first_query
    distance = cast(apply("abs", j - i + site.size(shift)), scaled.dtype)
    distance = apply("sqrt", distance) if options.pse_type == _SLOPES_OF_ROOTS else distance
    return scaled - site.read(slopes) * distance


def _stored_bias(site: Site, pse: Tensor, options: Options, packing: Packing, piece: Piece) -> Expr:
    (_, heads, queries, _), keys = site.q.shape, site.k.shape[2]
    leads = [(packing.sequences, heads), (1, heads)]
    if not _is_compressed(pse, packing, queries):
        check_shape("pse", pse, [(*lead, rows, keys) for lead in leads for rows in (queries, 1)])
        return site.read(pse)
    width = max(keys, pse.shape[-1])
    check_shape("pse", pse, [(*lead, _COMPRESSED_ROWS, width) for lead in leads])
    ends_at_diagonal = options.sparse_mode == _STORED_WITHIN_BAND and options.next_tokens == 0
    is_causal = options.sparse_mode in (_TOP_LEFT, _BOTTOM_RIGHT) or ends_at_diagonal
    if queries != keys or options.atten_mask is None or not is_causal:
        raise ValueError("a pse of 1024 rows needs a causal mask, and as many queries as keys")
    last_rows = part_of_pse(pse, options, packing, piece, queries)
    batch = index("b") if last_rows.shape[0] != 1 else const(0, torch.int64)
    return site.gather(
        last_rows, [batch, index("h"), apply("minimum", j - i, 0) + site.size(width - 1)]
    )


def _masked(site: Site, options: Options, packing: Packing, piece: Piece) -> Expr:
    mask, mode = options.atten_mask, options.sparse_mode
    if mask is None:
        return FALSE
    if mode == _STORED:
        return _stored_mask(site, mask, packing)
    if mode == _STORED_WITHIN_BAND:
        return _stored_mask(site, mask, packing) | _outside_band(site, options, 0)
    if mode != _STORED_PREFIX:
        check_shape("atten_mask", mask, [_TRIANGLE_AND_PREFIX if mode == _PREFIX else _TRIANGLE])
    shift = site.k.shape[2] - site.q.shape[2]
    if (
        mode == _BAND
        or (mode == _BAND_IN_LAST and piece is packing.pieces[-1])
        or (mode == _BAND_IN_FIRST and piece is packing.pieces[0])
    ):
        return _outside_band(site, options, shift)
    if mode in (_TOP_LEFT, _BAND_IN_FIRST):
        return j > i
    is_ahead = j > i + site.size(shift)
    if mode in (_BOTTOM_RIGHT, _BAND_IN_LAST):
        return is_ahead
    masked = is_ahead & (j >= _prefix(site, options.prefix or (), packing, piece))
    return masked | _stored_mask(site, mask, packing) if mode == _STORED_PREFIX else masked


def _outside_band(site: Site, options: Options, shift: int) -> Expr:
    masked = FALSE
    if options.pre_tokens < UNLIMITED:
        masked |= j < i + site.size(shift - options.pre_tokens)
    if options.next_tokens < UNLIMITED:
        masked |= j > i + site.size(shift + options.next_tokens)
    return masked


def _prefix(site: Site, lengths: Sequence[int], packing: Packing, piece: Piece) -> Expr:
    if packing.layout == "TND" or all(n == lengths[0] for n in lengths):
        return site.size(lengths[piece.number])
    return site.read(torch.tensor(lengths, device=site.q.device).view(-1, 1, 1, 1))


def _stored_mask(site: Site, mask: Tensor, packing: Packing) -> Expr:
    (batch, heads, queries, _), keys = site.q.shape, site.k.shape[2]
    if packing.layout == "TND" and mask.dim() == 2:  # It is as large as the longest sequence.
        mask = mask[:queries, :keys]
    leads = [(batch, heads), (batch, 1), (1, heads), (1, 1), ()]
    check_shape("atten_mask", mask, [(*lead, queries, keys) for lead in leads])
    return cast(site.read(mask[None, None] if mask.dim() == 2 else mask), torch.bool)


def _is_compressed(pse: Tensor, packing: Packing, queries: int) -> bool:
    return packing.layout == "TND" or (
        pse.dim() == 4 and queries > _COMPRESSED_ROWS == pse.shape[2]
    )


def check_shape(name: str, x: Tensor, allowed: Sequence[tuple[int, ...]]) -> None:
    if not any(x.dim() == len(shape) and x.shape == shape for shape in allowed):
        choices = " or ".join(dict.fromkeys(str(list(shape)) for shape in allowed))
        raise ValueError(f"{name} must have the shape {choices} here, not {list(x.shape)}")

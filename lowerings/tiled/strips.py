"""Cuts the score matrix into strips: one row of tiles, for as many heads as suit the cache."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from torch import Tensor

from compile_attn._ir.block_mask import BLOCK, EMPTY, FULL
from compile_attn._ir.call import Call
from compile_attn._ir.expr import walk
from compile_attn.lowerings.tiled.block_masks import block_mask_of, unpacked, words_of
from compile_attn.lowerings.tiled.evaluate import Window

# Scores in one strip. A CPU wants them in its cache; an accelerator wants few launches.
_CPU_STRIP, _ACCELERATOR_STRIP = 2**20, 2**26
_TERMS_IN_STRIP = 64  # Each term of a formula is stored, so longer ones get smaller strips.
_LEAST_GAP = 3  # Fewer empty tiles within a strip take less time than one more run does.


class Run(NamedTuple):
    """Neighbouring tiles of a strip."""

    keys: slice
    is_unmasked: bool  # Then the score needs no mask.


@dataclass(frozen=True)
class Strip:
    window: Window  # From the first tile that is not empty to the last.
    key_heads: slice
    runs: tuple[Run, ...]  # Empty tiles may lie between them.

    @property
    def stretches(self) -> list[Window]:
        """The runs, with those that touch joined."""
        found = [self.runs[0].keys]
        for keys, _ in self.runs[1:]:
            touches = found[-1].stop == keys.start
            found.append(slice(found.pop().start, keys.stop) if touches else keys)
        return [self.window._replace(j=keys) for keys in found]

    def has_all_keys(self, keys: int) -> bool:
        return [x.j for x in self.stretches] == [slice(0, keys)]

    def with_all_keys(self, keys: int) -> Strip:
        """The same rows, with the empty tiles put back."""
        edges = [0, *(x for run in self.runs for x in (run.keys.start, run.keys.stop)), keys]
        gaps = (slice(*x) for x in zip(edges[::2], edges[1::2], strict=True) if x[0] < x[1])
        runs = sorted((*self.runs, *(Run(x, is_unmasked=False) for x in gaps)), key=_start_of)
        return Strip(self.window._replace(j=slice(0, keys)), self.key_heads, tuple(runs))


def count_strips(call: Call, by_mask: bool = False) -> int:
    """Roughly how many strips a call has, for the cost model."""
    batch, heads, queries, _ = call.q.shape
    rows = min(queries, _rows_by_mask(call) if by_mask else BLOCK)
    stored = batch * (1 if by_mask else heads)
    at_once = max(1, _scores_in_strip(call) // (rows * call.keys))
    return math.ceil(queries / rows) * math.ceil(stored / at_once)


def strips(call: Call, by_mask: bool = False) -> Iterator[Strip]:
    """The call's strips. `by_mask` is for a caller that stores only their masks, not scores."""
    batch, heads, queries, _ = call.q.shape
    key_heads, keys = call.k.shape[1], call.keys
    group = heads // key_heads
    on_cpu = call.q.device.type == "cpu"
    budget = _scores_in_strip(call)
    rows = _rows_by_mask(call) if by_mask else _rows_in_strip(call, budget)
    copied = call.q.shape[3] if call.spec.lookup or call.spec.cache else 0  # Room for each key.
    heads_at_once = max(1, budget // ((group + copied) * min(queries, rows) * keys))  # Of keys.
    if by_mask and "h" not in call.spec.score.indices:
        heads_at_once *= key_heads
    words, shape = None, call.spec.block_mask_shape(batch, heads, queries, keys)
    if on_cpu and (block_mask := block_mask_of(call)) is not None:  # Elsewhere, it would stall.
        words = words_of(block_mask, shape)
    batches = _cut(batch, max(1, heads_at_once // key_heads))
    for b, own_heads, i in product(batches, _cut(key_heads, heads_at_once), _cut(queries, rows)):
        h = slice(own_heads.start * group, own_heads.stop * group)
        runs: tuple[Run, ...] = (Run(slice(0, keys), is_unmasked=False),)
        if words is not None:
            row = slice(i.start // BLOCK, (i.stop - 1) // BLOCK + 1)
            tiles = Window(b, h, row, slice(None)).of(words).flatten(0, 2)
            runs = _runs(unpacked(tiles, shape.columns), keys)
        j = slice(runs[0].keys.start, runs[-1].keys.stop)
        yield Strip(Window(b, h, i, j), own_heads, runs)


def _scores_in_strip(call: Call) -> int:
    budget = _CPU_STRIP if call.q.device.type == "cpu" else _ACCELERATOR_STRIP
    return budget // (1 + len(walk(call.spec.score, call.spec.weight)) // _TERMS_IN_STRIP)


def _rows_by_mask(call: Call) -> int:
    """The queries in a strip for PyTorch's kernel, which is faster on more of them."""
    if "i" not in call.spec.score.indices:
        return call.q.shape[2]
    return 2 * BLOCK if call.keys >= 8 * BLOCK else BLOCK


def _rows_in_strip(call: Call, budget: int) -> int:
    """A row of tiles, or an even part of one where each query's keys are copied for it."""
    if not (call.spec.lookup and call.spec.lookup.is_by_query):
        return BLOCK
    return min(BLOCK, 2 << (budget // (call.keys * call.q.shape[3])).bit_length())


def _cut(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def _runs(kinds: Tensor, keys: int) -> tuple[Run, ...]:
    """The runs to visit, from the kinds of a row of tiles, as [the strip's heads, columns]."""
    visible = (kinds.amin(0) != EMPTY).nonzero().flatten().tolist() or [0]
    are_full = (kinds[:, visible].amax(0) == FULL).tolist()
    runs: list[Run] = []

    def add(first: int, stop: int, is_unmasked: bool) -> None:
        start, stop = first * BLOCK, min(stop * BLOCK, keys)
        if runs and (runs[-1].keys.stop, runs[-1].is_unmasked) == (start, is_unmasked):
            start = runs.pop().keys.start
        runs.append(Run(slice(start, stop), is_unmasked))

    for last, column, is_full in zip([visible[0], *visible], visible, are_full, strict=False):
        if 0 < column - last - 1 < _LEAST_GAP:
            add(last + 1, column, is_unmasked=False)
        add(column, column + 1, is_full)
    return tuple(runs)


def _start_of(run: Run) -> int:
    return run.keys.start

"""Cuts the score matrix into strips: one row of tiles, for as many heads as suit the cache."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, product
from typing import NamedTuple

from compile_attn._ir.call import Call
from compile_attn._ir.expr import walk
from compile_attn._ir.plan import BLOCK, FULL, HIDDEN
from compile_attn.lowerings.tiled.evaluate import Window
from compile_attn.lowerings.tiled.planning import kinds_of

# Scores in one strip. A CPU wants them in its cache; an accelerator wants few launches.
_CPU_STRIP, _ACCELERATOR_STRIP = 2**20, 2**26
_TERMS_IN_STRIP = 64  # Each term of a formula is stored, so longer ones get smaller strips.


class Run(NamedTuple):
    """Neighbouring tiles of a strip."""

    keys: slice
    is_clear: bool  # Of masks, so that the bare score holds.


@dataclass(frozen=True)
class Strip:
    window: Window  # From the first tile that is not hidden to the last.
    key_heads: slice
    runs: tuple[Run, ...]

    def with_all_keys(self, keys: int) -> Strip:
        """The same rows, with the hidden tiles at both ends put back."""
        before, after = slice(0, self.window.j.start), slice(self.window.j.stop, keys)
        runs = (Run(before, is_clear=False), *self.runs, Run(after, is_clear=False))
        nonempty = tuple(run for run in runs if run.keys.start < run.keys.stop)
        return Strip(self.window._replace(j=slice(0, keys)), self.key_heads, nonempty)


def strips(call: Call, by_mask: bool = False) -> Iterator[Strip]:
    """`by_mask` is for a caller that stores only the masks of a strip, and not its scores."""
    batch, heads, queries, _ = call.q.shape
    key_heads, keys = call.k.shape[1], call.keys
    group = heads // key_heads
    on_cpu = call.q.device.type == "cpu"
    budget = _CPU_STRIP if on_cpu else _ACCELERATOR_STRIP
    budget //= 1 + len(walk(call.spec.score, call.spec.weight)) // _TERMS_IN_STRIP
    rows = _rows_in_strip(call, budget)
    copied = call.k.shape[3] if call.spec.lookup else 0  # A key that is looked up takes room too.
    heads_at_once = max(1, budget // ((group + copied) * min(queries, rows) * keys))  # Of keys.
    if by_mask and "h" not in call.spec.score.indices:
        heads_at_once *= key_heads
    kinds = None
    if call.spec.plan and call.plan is not None and on_cpu:  # Elsewhere, reading it would stall.
        kinds = kinds_of(call.plan, call.spec.plan_shape(batch, heads, queries, keys))
    batches = _cut(batch, max(1, heads_at_once // key_heads))
    for b, own_heads, i in product(batches, _cut(key_heads, heads_at_once), _cut(queries, rows)):
        h = slice(own_heads.start * group, own_heads.stop * group)
        runs: tuple[Run, ...] = (Run(slice(0, keys), is_clear=False),)
        if kinds is not None:
            row = slice(i.start // BLOCK, i.start // BLOCK + 1)
            tiles = Window(b, h, row, slice(None)).of(kinds).flatten(0, 2)
            runs = _runs(tiles.amin(0).tolist(), tiles.amax(0).tolist(), keys)
        j = slice(runs[0].keys.start, runs[-1].keys.stop)
        yield Strip(Window(b, h, i, j), own_heads, runs)


def _rows_in_strip(call: Call, budget: int) -> int:
    """A row of tiles, or an even part of one where each query's keys are copied for it."""
    if not (call.spec.lookup and call.spec.lookup.is_by_query):
        return BLOCK
    return min(BLOCK, 2 << (budget // (call.keys * call.k.shape[3])).bit_length())


def _cut(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def _runs(least: list[int], most: list[int], keys: int) -> tuple[Run, ...]:
    """From the least and the greatest kind of each column of tiles, over the strip's heads."""
    visible = [n for n, kind in enumerate(least) if kind != HIDDEN] or [0]
    runs = []
    for is_clear, run in groupby(range(visible[0], visible[-1] + 1), lambda n: most[n] == FULL):
        columns = list(run)
        runs.append(Run(slice(columns[0] * BLOCK, min((columns[-1] + 1) * BLOCK, keys)), is_clear))
    return tuple(runs)

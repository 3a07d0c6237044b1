"""Guesses for the symbols whose values depend on data, which PyTorch calls unbacked."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

_LONG = 4096

_guesses: WeakKeyDictionary[Any, dict[Any, int]] = WeakKeyDictionary()  # For each ShapeEnv.


def guess_at(size: Any) -> int:
    """The size, if each such symbol has its guess. With none it is long, or at its upper limit."""
    env, symbol = size.node.shape_env, size.node.expr
    guesses = _guesses.get(env, {})
    values = {
        x: guesses.get(x, min(env.var_to_range[x].upper, _LONG))
        for x in free_unbacked_symbols(symbol)
    }
    hints = env.var_to_val if torch.__version__ < "2.11" else env.backed_var_to_val
    return int(symbol.xreplace(values | hints))


def make_guesses(sizes: Iterable[Any]) -> None:
    """Guess so that all these sizes are long. At its upper limit, `u0` would empty `40 - u0`."""
    symbolic = (x for x in sizes if isinstance(x, torch.SymInt))
    unknown = {x.node.expr: x for x in symbolic if x.node.hint is None}
    users: dict[Any, list[Any]] = {}
    for size in unknown.values():
        for symbol in sorted(free_unbacked_symbols(size.node.expr), key=str):
            users.setdefault(symbol, []).append(size)
    for symbol, own in users.items():
        if all(guess_at(x) > 1 for x in own):
            continue
        env = own[0].node.shape_env
        guesses, limits = _guesses.setdefault(env, {}), env.var_to_range[symbol]
        high = int(min(limits.upper, _LONG))
        volumes = {}
        for guess in (high >> n for n in range(high.bit_length() + 1)):
            guesses[symbol] = guess = int(max(guess, limits.lower, min(high, 1)))
            lengths = [x for x in map(guess_at, own) if x > 1]
            volumes[guess] = len(lengths), math.prod(lengths)
        guesses[symbol] = max(volumes, key=volumes.__getitem__)

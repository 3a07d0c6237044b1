"""The short way to the launch, for an eager call with no gradient: one closure for each kind.

Checking the options and finding their Spec would take the host twice as long as all the rest.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from compile_attn import lowerings
from compile_attn._ir.expr import compute_dtype
from compile_attn._ir.serial import dumps
from compile_attn._torch.host import allocator_for, current_gpu
from compile_attn._torch.operators import are_idle
from compile_attn.functional import _site
from compile_attn.functional._attend import Options, limits_of
from compile_attn.functional._checks import FLOATS
from compile_attn.functional._formulas import band_spec

_NUMBERS = frozenset({type(None), bool, int, float})


def attend_directly(
    q: Tensor, k: Tensor, v: Tensor, options_of: Callable[..., Options], window: Any, *numbers: Any
) -> Tensor | None:
    """Attention on [batch, length, heads, head_dim], with `options_of(q, window, *numbers)`.

    None for a call that is unusual in any way. The long way then runs it, or says what is wrong.
    """
    if not (
        type(q) is type(k) is type(v) is Tensor and are_idle((q, k, v)) and q.ndim == k.ndim == 4
    ):
        return None
    (batch, queries, heads, head_dim), shape, dtype, device = q.shape, k.shape, q.dtype, q.device
    key_batch, keys, key_heads, key_dim = shape
    if not (
        (key_batch, key_dim, shape) == (batch, head_dim, v.shape)
        and batch * queries * heads * head_dim * keys * key_heads > 0 == heads % key_heads
        and dtype is k.dtype is v.dtype
        and device == k.device == v.device
        and (not q.is_cuda or device.index == current_gpu()())
        and type(window) is tuple
        and _NUMBERS.issuperset(map(type, (*window, *numbers)))
    ):
        return None
    kind = (dtype, device, head_dim, queries > 1, _site.BACKEND, options_of)
    if not (found := _closure(kind, len(window), *window, *numbers)):
        return None
    return found(q, k, v, (batch, heads, queries), keys)


@lru_cache(maxsize=1024, typed=True)
def _closure(kind: tuple[Any, ...], sides: int, *given: Any) -> Callable[..., Tensor] | None:
    dtype, device, head_dim, has_queries, backend, options_of = kind
    if dtype not in FLOATS:
        return None
    like = torch.empty(0, 0, 0, head_dim, dtype=dtype, device=device)
    options: Any = options_of(like, given[:sides], *given[sides:])
    limits = ("shift", *limits_of(options, 1, 1))
    flags = (bool(options.causal and has_queries), bool(options.deterministic))
    spec = band_spec(
        dtype, limits, _site.scale_of(like, options.scale), float(options.softcap), *flags
    )
    spec = _site.scheduled(spec, backend, device, keeps_residual=False)
    if spec.has_block_mask or options.dropout_p:
        return None
    run, empty = lowerings.forward_pass(dumps(spec), backend, 3), allocator_for(device)
    wide = compute_dtype(dtype)

    def attend(q: Tensor, k: Tensor, v: Tensor, rows: tuple[int, int, int], keys: int) -> Tensor:
        batch, heads, queries = rows
        token, by_row, sizes = heads * head_dim, (heads * queries, queries, 1), [keys - queries]
        out = empty((batch, queries, heads, head_dim), (queries * token, token, head_dim, 1), dtype)
        if len(limits) > 1:
            sizes += limits_of(options, queries, keys).values()
        operands = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        statistics = empty(rows, by_row, wide), empty(rows, by_row, wide)
        run((*operands, out.transpose(1, 2), *statistics), sizes)
        return out

    return attend

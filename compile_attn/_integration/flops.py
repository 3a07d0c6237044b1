"""Our operators' work, counted as PyTorch counts that of its own attention: with masked pairs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from compile_attn._ir.call import Call
from compile_attn._ir.serial import load_spec


def of_forward(
    spec: str, backend: str, tensors: Sequence[Tensor], sizes: Sequence[int], **_: Any
) -> int:
    return _products(Call.unpack(load_spec(spec), tensors, sizes), with_keys=1, with_values=1)


def of_backward(
    spec: str, backend: str, tensors: Sequence[Tensor], sizes: Sequence[int], *rest: Any, **_: Any
) -> int:
    """The FLOPs of five matmuls, since backward recomputes the scores."""
    return _products(Call.unpack(load_spec(spec), tensors, sizes), with_keys=3, with_values=2)


def _products(call: Call, with_keys: int, with_values: int) -> int:
    batch, heads, queries, head_dim = call.q.shape
    pairs = batch * heads * queries * call.keys
    return 2 * pairs * (with_keys * head_dim + with_values * call.v.shape[3])

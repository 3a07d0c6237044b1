"""Lowers the operators for Inductor, whose code then allocates the results and runs each pass.

A module of generated code looks its passes up once, when it is loaded. So a call reads no Spec.
"""

from __future__ import annotations

from typing import Any

import torch

from compile_attn._ir.call import Call
from compile_attn._ir.serial import load_block_mask_spec, load_spec
from compile_attn._torch.inductor import Launch, compare_sizes_by_value, lower, lower_as_copy
from compile_attn.lowerings import dispatch


def register() -> None:
    ops = torch.ops.compile_attn
    lower(ops.attention.default, dispatch.__name__, _forward)
    lower(ops.attention_backward.default, dispatch.__name__, _backward)
    lower(ops.tile_plan.default, dispatch.__name__, _block_mask)
    lower_as_copy(ops.snapshot.default)
    lower_as_copy(ops.aligned.default, has_exact_strides=True)
    compare_sizes_by_value()


def _forward(spec: str, backend: str, tensors: list[Any], sizes: list[Any]) -> Launch:
    read = _read_by(spec, tensors)
    return Launch(f"forward({spec!r}, {backend!r}, {len(read)})", read, sizes)


def _backward(
    spec: str,
    backend: str,
    tensors: list[Any],
    sizes: list[Any],
    cotangents: list[Any],
    wanted: list[int],
) -> Launch:
    read = _read_by(spec, tensors) + tensors[-1:] * bool(load_spec(spec).returned_weights)
    settings = (spec, backend, len(read), len(cotangents), tuple(map(int, wanted)))
    return Launch(f"backward{settings!r}", [*read, *cotangents], sizes)


def _block_mask(
    spec: str, backend: str, tensors: list[Any], sizes: list[Any], shape: list[Any], device: Any
) -> Launch:
    read = tensors[: load_block_mask_spec(spec).captures]
    return Launch(f"block_mask({spec!r}, {backend!r}, {len(read)})", read, [*sizes, *shape])


def _read_by(text: str, tensors: list[Any]) -> list[Any]:
    """The tensors that the kernels read. The rest were there only for autograd's sake."""
    spec = load_spec(text)
    return tensors[: Call.unpack(spec, tensors, []).first_captured + spec.captures]

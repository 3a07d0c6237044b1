"""Records a product that is written as a multiplication and a sum as a matmul."""

from __future__ import annotations

from string import ascii_letters
from typing import Any

import torch
from torch import Tensor

from compile_attn.patterns.axes import laid_out_like, same
from compile_attn.patterns.rules.reductions import reduced_dim
from compile_attn.patterns.tracing.recorder import Recorder
from compile_attn.patterns.values import FLOATS, Value


def is_multiplied_and_summed(value: Value) -> bool:
    """Whether `value` is `(a * b).sum(dim)`, where both vary along `dim` and one broadcasts."""
    if value.name != "sum" or value.source.name != "mul" or value.dtype not in FLOATS:
        return False
    terms, dim = value.source, reduced_dim(value)
    if dim is None or len(terms.inputs) != 2 or terms.dtype != value.dtype:
        return False
    back = dim - len(terms.shape)
    do_vary = all(len(x.shape) >= -back and not same(x.shape[back], 1) for x in terms.inputs)
    return do_vary and any(x.numel < terms.numel for x in terms.inputs)


def as_matrix_product(result: Any, recorder: Recorder) -> Any:
    """`result` computed again by `einsum`, strides and all. Else `result` itself."""
    if not isinstance(result, Tensor) or not is_multiplied_and_summed(recorder.value_of(result)):
        return result
    total = recorder.value_of(result)
    terms, dim = total.source, reduced_dim(total)
    factors = [x for value in terms.inputs if (x := recorder.tensor_of(value)) is not None]
    # Autocast would round the factors of a matrix product, and it spares those of `*`.
    is_autocast = torch.is_autocast_enabled(result.device.type)
    if dim is None or len(factors) != 2 or terms.step.modes != total.step.modes or is_autocast:
        return result
    names = ascii_letters[: len(terms.shape)]
    equation = ",".join(names[-x.dim() :] for x in factors) + "->" + names.replace(names[dim], "")
    out = torch.einsum(equation, *(x.to(result.dtype) for x in factors))
    out = out.unsqueeze(dim) if total["keepdim"] else out
    return laid_out_like(out, result)

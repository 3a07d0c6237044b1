"""Records a `baddbmm` of weights and values as a `bmm`, where a site can end, and a sum."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from compile_attn._torch.fakes import is_distributed
from compile_attn.patterns.recognition.candidates import is_weighed

if TYPE_CHECKING:
    from compile_attn.patterns.tracing.recorder import Recorder


def with_sum_apart(
    recorder: Recorder, added: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor | None:
    """`baddbmm(added, a, b)` in two steps. None unless one factor comes from a softmax."""
    if not all(isinstance(x, int | float) for x in (alpha, beta)) or is_distributed(a):
        return None
    # A term with a factor of zero is not read, and still gets a gradient.
    drops_a_gradient = alpha == 0 or (beta == 0 and recorder.value_of(added).requires_grad)
    if drops_a_gradient or not any(is_weighed(recorder.value_of(x)) for x in (a, b)):
        return None
    product = torch.bmm(a, b) if alpha == 1 else torch.bmm(a, b) * alpha
    return product if beta == 0 else product.add(added, alpha=beta).contiguous()

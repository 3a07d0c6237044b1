"""Attention as people write it in plain PyTorch.

A case passes when ``torch.compile(case.fn)`` agrees with ``case.fn`` up to rounding in its
outputs, its gradients and the final contents of its inputs, and fuses ``case.sites`` sites or more.

* Call ``make_inputs`` afresh for every run: some cases write to their inputs, and cloning
  would lose the strides and aliasing that others are about.
* Random inputs hold the same values on every device and in every dtype, so a float64 run is
  a reference for the lower precisions.
* Backpropagate random cotangents. Probability rows sum to one, so ``sum()`` hides errors.
* Literal scales are far from 1 / sqrt(D) on purpose, so that assuming the default shows.
* Tensors are [batch, head, position, feature] unless a case says otherwise.
"""

from tests.programs import decode, edge, spelling, trap, variant  # noqa: F401
from tests.programs.case import CASES, LARGE_CASES

BY_NAME = {case.name: case for case in CASES}

__all__ = ["BY_NAME", "CASES", "LARGE_CASES"]

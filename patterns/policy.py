"""What the caller of a rewrite decides, since it knows the back ends and the user's settings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, fx


@dataclass(frozen=True)
class Policy:
    backend: str  # It is passed on to the operators.
    serves: Callable[[torch.device], bool]
    wants_residual: Callable[[Tensor], bool]  # With these values, where backward follows.
    excludes: Callable[[fx.Node], bool]

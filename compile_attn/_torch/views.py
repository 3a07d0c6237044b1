"""The tensors behind views, as AOTAutograd sees them while it traces a graph."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor


def traced_bases(tensors: Sequence[Tensor]) -> list[Tensor]:
    """What these tensors are views of, each once. An input of the graph counts as no view."""
    pairs = ((x, x._base) for x in tensors if isinstance(x, FunctionalTensor))
    bases = {id(base): base for x, base in pairs if base is not None and base.dtype == x.dtype}
    return list(bases.values())

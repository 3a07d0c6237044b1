"""Finds what installed vendors add to the handling of graphs, so no other module names them."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from functools import cache
from typing import Protocol, cast

from torch import fx

from compile_attn import lowerings


class Vendor(Protocol):
    """A package beside this module, named after its row in the table of lowerings."""

    CASTS: tuple[str, ...]  # Its operators that mean `Tensor.to`.
    SDPA_KERNELS: tuple[str, ...]  # How the operators begin that SDPA becomes on its device.

    def leaves_to_tiled(self, calls: Sequence[fx.Node]) -> bool:
        """Whether it cannot run the calls of one site together, though it may support each."""

    def after_fusion(self, graph: fx.GraphModule, backend: str) -> None:
        """Adjust a Dynamo graph whose sites have just been fused."""

    def register(self) -> None:
        """Add its passes to Inductor's."""


@cache
def installed() -> tuple[Vendor, ...]:
    entries = (x for x in lowerings.LOWERINGS if x.has_passes)
    names = (x.name for x in entries if not x.package or lowerings.is_installed(x.package))
    return tuple(cast(Vendor, importlib.import_module(f"{__package__}.{x}")) for x in names)

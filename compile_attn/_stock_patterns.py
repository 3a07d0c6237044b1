"""Turns off Inductor's own attention patterns, which change the result of some programs."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from torch import fx

from compile_attn._torch.compiler import (
    CustomGraphPass,
    current_joint_pass,
    inductor_attention_patterns,
)


class WithoutStockPatterns(CustomGraphPass):
    """Runs the user's passes over the joint graph. While it is set, those patterns never match."""

    def __init__(self, passes: Sequence[Callable[[fx.Graph], None]]) -> None:
        self._passes = passes

    def __call__(self, graph: fx.Graph) -> None:
        # Inductor registers its patterns lazily, just before this pass.
        for pattern in inductor_attention_patterns():
            pattern.extra_check = _UnlessTurnedOff(pattern.extra_check)
        for custom_pass in self._passes:
            custom_pass(graph)

    def uuid(self) -> Any:
        """Part of Inductor's cache key. None turns the cache off, as the user's pass would."""
        theirs = [x.uuid() if isinstance(x, CustomGraphPass) else None for x in self._passes]
        return (_source_digest(), *theirs) if all(theirs) else None


@dataclass(frozen=True)
class _UnlessTurnedOff:
    check: Callable[[Any], bool]

    def __call__(self, match: Any) -> bool:
        is_off = isinstance(current_joint_pass(), WithoutStockPatterns)
        return not is_off and self.check(match)


@cache
def _source_digest() -> str:
    """Cached graphs hold what the fake kernels and the autograd formula said at the time."""
    package = Path(__file__).parent
    files = sorted([*package.glob("*.py"), *package.glob("_ir/*.py"), *package.glob("_torch/*.py")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()

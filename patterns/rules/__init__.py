"""One small rule for each ATen operator: what is the element of its result at a given place?

A rule knows nothing of attention. Where it does not apply, it raises `Refusal`.
"""

from compile_attn.patterns.rules import (  # noqa: F401
    edits,
    factories,
    indexing,
    pointwise,
    reductions,
)
from compile_attn.patterns.rules.registry import RULES
from compile_attn.patterns.rules.views import VIEWS

__all__ = ["RULES", "VIEWS"]

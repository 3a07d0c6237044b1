"""One small rule for each ATen operator: a place goes in, and that element's formula comes out.

A rule knows nothing of attention. Where it does not apply, it raises `Refusal`. Read in this order:

    registry    the table, and the decorator `rule`
    pointwise   arithmetic, comparisons, `where` and dropout
    views       operators that only move elements
    factories   `arange`, `full` and the like
    indexing    `tril`, `cat`, `pad` and `gather`
    edits       in-place writes through a view
    pieces      what `cat`, `pad` and edits share
    reductions  the matmuls, the softmax and the row statistics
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

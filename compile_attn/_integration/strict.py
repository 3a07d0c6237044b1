"""The error of `enable(strict=True)`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from compile_attn.patterns import Outcome


class UnfusedAttentionError(RuntimeError):
    """Under `enable(strict=True)`, a graph holds attention that could not be fused."""


def complaint_about(outcomes: Sequence[Outcome]) -> str | None:
    """The message of the error, if a site was missed."""
    misses = Counter(
        f"{x.refusal.location or x.location}: {x.refusal} [{x.refusal.reason.code}]\n"
        f"    {x.refusal.remedy}"
        for x in outcomes
        if x.refusal and x.refusal.reason.is_miss
    )
    if not misses:
        return None
    lines = [
        f"strict=True, and {misses.total()} of this graph's attention sites cannot be fused:",
        *(f"  {f'{count} at ' if count > 1 else ''}{text}" for text, count in misses.items()),
        "compile_attn.explain(model)(*inputs) also shows other graphs, and the graph breaks.",
    ]
    return "\n".join(lines)

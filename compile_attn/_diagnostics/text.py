"""Lays a report out for a terminal."""

from __future__ import annotations

import shutil
import textwrap

from compile_attn._diagnostics.findings import Findings
from compile_attn._diagnostics.summary import entries, headline


def as_text(report: Findings) -> str:
    width = max(40, min(shutil.get_terminal_size().columns, 100))
    lines = textwrap.wrap(headline(report), width)
    for entry in entries(report):
        lines += ["", *textwrap.wrap(entry.title, width)]
        for label, fact in entry.facts.items():
            lead = f"  {label:9}" if label else "  "
            wrapper = textwrap.TextWrapper(width, lead, " " * len(lead), break_on_hyphens=False)
            lines += wrapper.wrap(_printable(fact))
    return "\n".join(lines)


def _printable(text: str) -> str:
    """`text` on one line, with control characters escaped so that none steers the terminal."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in " ".join(text.split()))

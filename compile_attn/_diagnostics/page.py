"""Lays a report out as HTML, with no script and no other file. All text is escaped."""

from __future__ import annotations

import re
from collections.abc import Sequence
from html import escape

from compile_attn._diagnostics.findings import FULL, PARTIAL, SKIPPED, Findings, Picture
from compile_attn._diagnostics.summary import Entry, entries, headline
from compile_attn._ir.block_mask import BLOCK

_COLOURS = {SKIPPED: "#e6e8ec", PARTIAL: "#f0a63c", FULL: "#2a62b8"}
_KINDS = {SKIPPED: "skipped", PARTIAL: "partial", FULL: "full"}
_CODE = ("at", "cause", "code", "in", "score")
_STYLE = """
.compile-attn { font: 14px/1.45 system-ui, sans-serif; max-width: 64rem; margin: 1rem auto }
.compile-attn h1 { font-size: 1.35em }
.compile-attn h2 { font-size: 1.05em; margin: 0 0 .4em }
.compile-attn section { display: flex; flex-wrap: wrap; gap: .5em 1.5em; margin: .8em 0;
  padding: .7em 1em; background: #8881; border-left: 4px solid #999 }
.compile-attn section.bad { border-color: #d1453b }
.compile-attn section.good { border-color: #2f9e5b }
.compile-attn section > div { flex: 1 1 24em; min-width: 0 }
.compile-attn dl { display: grid; grid-template-columns: 4.5em 1fr; gap: .15em .6em; margin: 0 }
.compile-attn dt { opacity: .65; float: none; width: auto }
.compile-attn dd { margin: 0; float: none; width: auto; overflow-wrap: anywhere }
.compile-attn figure { margin: 0; width: 150px; font-size: .85em }
.compile-attn svg { display: block; width: 150px; height: 150px; shape-rendering: crispEdges }
.compile-attn i { display: inline-block; width: .8em; height: .8em; margin-right: .25em }
.compile-attn span { white-space: nowrap }
"""


def as_page(report: Findings) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        '<meta name="color-scheme" content="light dark"><title>compile_attn report</title>'
        f"</head><body>{as_fragment(report)}</body></html>\n"
    )


def as_fragment(report: Findings) -> str:
    """The report as one `div`, for a notebook."""
    sections = "\n".join(map(_section, entries(report)))
    heading = f"<h1>{escape(headline(report))}</h1>"
    # The second class stops a notebook from reading dollar signs as mathematics.
    classes = "compile-attn tex2jax_ignore mathjax_ignore"
    return f'<div class="{classes}"><style>{_STYLE}</style>{heading}\n{sections}</div>'


def _section(entry: Entry) -> str:
    def row(label: str, fact: str) -> str:
        text = f"<code>{escape(fact)}</code>" if label in _CODE else escape(fact)
        return f"<dt>{label}</dt><dd>{text}</dd>"

    rows = "".join(row(label, fact) for label, fact in entry.facts.items() if fact)
    facts = f"<div><h2>{escape(entry.title)}</h2><dl>{rows}</dl></div>"
    return f'<section class="{entry.tone}">{facts}{_figures(entry.mask)}</section>'


def _figures(mask: Picture | None) -> str:
    if mask is None:
        return ""
    legend = " ".join(
        f'<span><i style="background:{_COLOURS[sign]}"></i>{name}</span>'
        for sign, name in _KINDS.items()
    )
    pairs = _figure(mask.pairs, "The mask", "Pairs that attend. Keys run across, queries down.")
    return pairs + _figure(mask.tiles, "The tiles", f"Tiles of {BLOCK}: {legend}", outlined=True)


def _figure(rows: Sequence[str], name: str, caption: str, outlined: bool = False) -> str:
    width, height = max(map(len, rows), default=1), len(rows)
    paths = [
        f'<path fill="{colour}" d="{_cells(rows, sign)}"/>' for sign, colour in _COLOURS.items()
    ]
    if outlined:
        lines = [f"M{x} 0v{height}" for x in range(1, width)]
        lines += [f"M0 {y}h{width}" for y in range(1, height)]
        paths.append(
            f'<path stroke="#fff8" vector-effect="non-scaling-stroke" d="{"".join(lines)}"/>'
        )
    frame = f'viewBox="0 0 {width} {height}" preserveAspectRatio="none" role="img"'
    drawing = f'<svg {frame} aria-label="{name}">{"".join(paths)}</svg>'
    return f"<figure>{drawing}<figcaption>{caption}</figcaption></figure>"


def _cells(rows: Sequence[str], sign: str) -> str:
    """An SVG path that covers the cells which hold `sign`."""
    runs = ((y, x) for y, row in enumerate(rows) for x in re.finditer(f"[{sign}]+", row))
    return "".join(f"M{x.start()} {y}h{len(x[0])}v1h-{len(x[0])}z" for y, x in runs)

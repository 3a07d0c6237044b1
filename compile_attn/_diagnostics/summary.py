"""Selects and orders what a report says. `text` and `page` only lay that out."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from compile_attn._diagnostics.findings import (
    CUTS_A_SITE,
    HIDES_A_MASK,
    OTHER,
    SKIPS_A_SITE,
    Findings,
    GraphBreak,
    Location,
    Picture,
    Site,
)

_BREAK_TITLES = {
    CUTS_A_SITE: "Graph break that cuts attention in two",
    SKIPS_A_SITE: "Graph break that leaves attention uncompiled",
    HIDES_A_MASK: "Graph break that hides a mask",
    OTHER: "Graph break",
}


@dataclass(frozen=True)
class Entry:
    """One section of a report: a warning, a graph break, or a group of sites that look alike."""

    title: str
    tone: str  # "bad", "good" or "plain"
    facts: dict[str, str]
    mask: Picture | None = None


def headline(report: Findings) -> str:
    """The first line of a report, which counts the sites and the graph breaks."""
    tests = (attrgetter("fused"), attrgetter("missed"), attrgetter("faster_as_written"), _is_sdpa)
    fused, missed, faster, sdpa = (len(_modules(filter(test, report.sites))) for test in tests)
    parts = [f"{fused} of {_count(fused + missed, 'attention site')} fused"] * bool(fused + missed)
    for count, state in (
        (faster, "could be fused but left to PyTorch (faster here)"),
        (sdpa, "on PyTorch's own fused kernel"),
    ):
        if count:
            parts.append(f"{f'{count} more' if parts else _count(count, 'attention site')} {state}")
    parts = parts or ["No attention to fuse was found"]
    if others := len(_modules(report.sites)) - fused - missed - faster - sdpa:
        parts.append(f"{others} more left alone")
    return ", ".join([*parts, _count(len(report.graph_breaks), "graph break")])


def _is_sdpa(site: Site) -> bool:
    return site.backend == "pytorch" and not site.fused


def entries(report: Findings) -> Iterator[Entry]:
    """The sections of a report, those that need action first."""
    yield from (Entry("Warning", "bad", {"": warning}) for warning in report.warnings)
    yield from (_of_break(x) for x in report.graph_breaks if x.effect != OTHER)
    alike: dict[object, list[Site]] = defaultdict(list)
    for site in sorted(report.sites, key=lambda x: (not x.missed, not x.fused)):
        shapes = tuple(site.shapes.items())
        looks = (site.location, shapes, site.dtype, site.formula, site.features, site.reason)
        alike[looks, site.strategy].append(site)
    yield from map(_of_sites, alike.values())
    yield from (_of_break(x) for x in report.graph_breaks if x.effect == OTHER)


def _of_break(found: GraphBreak) -> Entry:
    facts = {"at": _short(found.location), "code": found.source, "why": found.reason}
    if found.effect == OTHER:
        return Entry(_BREAK_TITLES[OTHER], "plain", facts)
    return Entry(_BREAK_TITLES[found.effect], "bad", facts | {"fix": found.remedy})


def _of_sites(sites: list[Site]) -> Entry:
    site, modules = sites[0], _modules(sites)
    count = _count(len(modules), "site")
    shapes = ", ".join(f"{name} {'x'.join(map(str, x))}" for name, x in site.shapes.items())
    facts = {
        "in": _folded(modules),
        "at": _short(site.location),
        "shapes": f"{shapes}, {site.dtype}" if shapes else "",
    }
    if (reason := site.reason) and not site.faster_as_written:
        facts["why"] = str(reason)
        if not site.missed:
            return Entry(f"Left alone: {count}", "plain", facts)
        if reason.location != site.location:
            facts["cause"] = _short(reason.location)
        facts |= {"code": reason.source, "fix": reason.remedy}
        return Entry(f"Not fused: {count}", "bad", facts)
    facts |= {"has": site.features, "score": site.formula or ""}
    if site.gain is not None:
        facts["gain"] = f"{site.gain:g} times as fast when fused, by the cost model"
    if site.faster_as_written:
        return Entry(f"Left to PyTorch: {count}", "plain", facts | {"why": str(reason)}, site.mask)
    if _is_sdpa(site):
        return Entry(f"On PyTorch's own kernel: {count}", "plain", facts)
    facts["backend"] = site.backend or ""
    if site.fallback:
        facts["backend"] += f", since {site.fallback}"
    if mask := site.mask:
        facts["tiles"] = f"{mask.skipped} skipped, {mask.partial} partial, {mask.full} full"
    if site.strategy:
        facts["ranks"] = f"{site.strategy}; each sends {_bytes(site.bytes_sent)} in forward"
    if site.memory_saved:
        where = " at each site" if len(modules) > 1 else ""
        facts["saves"] = f"{_bytes(site.memory_saved)} of weights{where}"
    return Entry(f"Fused: {count}", "good", facts, site.mask)


def _modules(sites: Iterable[Site]) -> list[str]:
    return [path for site in sites for path in (site.module, *site.also_in)]


def _folded(paths: Sequence[str]) -> str:
    """Module paths in short: `layers.0.attn` to `layers.3.attn` are `layers.{0-3}.attn`."""
    numbers: dict[tuple[str, str], list[int]] = defaultdict(list)
    for path in filter(None, dict.fromkeys(paths)):
        if found := re.fullmatch(r"(.*\.|)([0-9]+)(\..*|)", path):
            numbers[found[1], found[3]].append(int(found[2]))
        else:
            numbers[path, ""] = []
    return ", ".join(f"{start}{_ranges(sorted(x))}{end}" for (start, end), x in numbers.items())


def _ranges(numbers: list[int]) -> str:
    if len(numbers) < 2:
        return "".join(map(str, numbers))
    starts = [n for n in numbers if n - 1 not in numbers]
    ends = [n for n in numbers if n + 1 not in numbers]
    runs = (str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))
    return "{" + ",".join(runs) + "}"


def _short(location: Location) -> str:
    """A location relative to site-packages, or to the working folder."""
    inside = re.split(r"(?:site|dist)-packages[/\\]", location)[-1]
    return inside.removeprefix(os.getcwd() + os.sep)


def _count(number: int, noun: str) -> str:
    return f"{number or 'no'} {noun}{'' if number == 1 else 's'}"


def _bytes(count: int) -> str:
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.4g} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"

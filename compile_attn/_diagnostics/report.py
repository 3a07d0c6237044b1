"""What `explain` returns, and its JSON form."""

from __future__ import annotations

import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from compile_attn.patterns import refusal

VERSION = 1

CUTS_A_SITE, HIDES_A_MASK, OTHER = EFFECTS = ("cuts-a-site", "hides-a-mask", "other")
SKIPPED, PARTIAL, FULL = ".+#"


class Location(str):
    """`file:line`"""

    @property
    def file(self) -> str:
        return self.rpartition(":")[0]

    @property
    def line(self) -> int:
        return int(self.rpartition(":")[2])


@dataclass(frozen=True)
class Reason:
    code: str  # It is the same in every release.
    message: str
    remedy: str
    location: Location  # Of the line to change.
    source: str  # That line.

    def __str__(self) -> str:
        return f"{self.message} [{self.code}]"


@dataclass(frozen=True)
class Picture:
    """A site's mask, for its last batch entry and first head. A string is a row, or a sample."""

    tiles: tuple[str, ...]  # Of SKIPPED, PARTIAL and FULL.
    pairs: tuple[str, ...]  # FULL where the query sees the key, else SKIPPED.
    skipped: int  # Tiles, over all batch entries and heads that the mask tells apart.
    partial: int
    full: int


@dataclass(frozen=True)
class Site:
    fused: bool
    location: Location
    source: str
    module: str  # Its path in the model. Empty outside any submodule.
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    dtype: str = ""
    features: str = ""
    backend: str | None = None
    fallback: str | None = None  # Why the device's own kernels do not run it.
    formula: str | None = None
    memory_saved: int = 0  # Bytes of the one matrix of weights that is no longer stored.
    also_in: tuple[str, ...] = ()  # After a graph break, more layers may run the same graph.
    reason: Reason | None = None
    mask: Picture | None = None

    @property
    def missed(self) -> bool:
        """Attention that is neither fused nor excluded."""
        harmless = {x.code for x in refusal.Reason if not x.is_miss}
        return self.reason is not None and self.reason.code not in harmless


@dataclass(frozen=True)
class GraphBreak:
    location: Location
    source: str
    reason: str
    effect: str  # One of EFFECTS.
    remedy: str

    @property
    def cuts_site(self) -> bool:
        return self.effect == CUTS_A_SITE

    @property
    def hides_mask(self) -> bool:
        return self.effect == HIDES_A_MASK


@dataclass(frozen=True, repr=False)
class Report:
    """The attention sites and graph breaks of one run. docs/diagnostics.md has the fields."""

    sites: tuple[Site, ...]
    graph_breaks: tuple[GraphBreak, ...]
    warnings: tuple[str, ...] = ()

    def __repr__(self) -> str:
        from compile_attn._diagnostics.text import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        from compile_attn._diagnostics.page import as_fragment

        return as_fragment(self)

    def to_html(self) -> str:
        """A whole page that needs no other file."""
        from compile_attn._diagnostics.page import as_page

        return as_page(self)

    def to_json(self) -> str:
        return json.dumps({"version": VERSION, **dataclasses.asdict(self)}, indent=1)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write HTML or JSON, as the suffix says. A file that was there survives a failure."""
        path = check_destination(path)
        text = self.to_json() if path.suffix.lower() == ".json" else self.to_html()
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            draft.write_text(text, encoding="utf-8", errors="backslashreplace")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    @classmethod
    def from_json(cls, text: str | bytes) -> Report:
        try:
            document = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
            if (version := document["version"]) != VERSION:
                raise ValueError(f"it has version {version!r}, and this release reads {VERSION}")
            breaks = (GraphBreak(**_located(x)) for x in document["graph_breaks"])
            sites = map(_site, document["sites"])
            return cls(tuple(sites), tuple(breaks), tuple(document["warnings"]))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"compile_attn cannot read this report: {cause}") from error


def check_destination(path: str | os.PathLike[str]) -> Path:
    path = Path(path)
    if path.suffix.lower() not in (".html", ".htm", ".json"):
        raise ValueError(f"a report is saved as .html or .json, not as {path.name!r}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {path.parent} to save the report in")
    return path


def _located(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {"location": Location(fields["location"])}


def _site(fields: dict[str, Any]) -> Site:
    reason, mask = fields["reason"], fields["mask"]
    nested: dict[str, Any] = {
        "shapes": {name: tuple(shape) for name, shape in fields["shapes"].items()},
        "also_in": tuple(fields["also_in"]),
        "reason": reason and Reason(**_located(reason)),
        "mask": mask and Picture(**mask | {name: tuple(mask[name]) for name in ("tiles", "pairs")}),
    }
    return Site(**_located(fields) | nested)

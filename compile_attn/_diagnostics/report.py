"""`Report`, which `explain` returns: its text, HTML and JSON forms."""

from __future__ import annotations

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from compile_attn._diagnostics.findings import Findings, GraphBreak, Location, Picture, Reason, Site
from compile_attn._diagnostics.page import as_fragment, as_page
from compile_attn._diagnostics.text import as_text

VERSION = 1


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Findings):
    """The attention sites and graph breaks of one run. docs/diagnostics.md has the fields."""

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_fragment(self)

    def to_html(self) -> str:
        """The report as one page that needs no other file."""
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
        """Read what `to_json` wrote. Anything else raises ValueError."""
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
    """Raise unless a report can be saved at `path`."""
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

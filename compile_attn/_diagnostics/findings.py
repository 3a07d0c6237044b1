"""The records of a report: attention sites, graph breaks, and their reasons and pictures."""

from __future__ import annotations

from dataclasses import dataclass, field

from compile_attn.patterns import refusal

EFFECTS = ("cuts-a-site", "skips-a-site", "hides-a-mask", "other")
CUTS_A_SITE, SKIPS_A_SITE, HIDES_A_MASK, OTHER = EFFECTS
SKIPPED, PARTIAL, FULL = ".+#"


class Location(str):
    """A string of the form `file:line`."""

    @property
    def file(self) -> str:
        return self.rpartition(":")[0]

    @property
    def line(self) -> int:
        return int(self.rpartition(":")[2])


@dataclass(frozen=True)
class Reason:
    """Why a site is not fused, and what to do about it."""

    code: str  # It is the same in every release.
    message: str
    remedy: str
    location: Location  # Of the line to change.
    source: str  # That line.

    def __str__(self) -> str:
        return f"{self.message} [{self.code}]"


@dataclass(frozen=True)
class Picture:
    """A sample of a site's mask, for its last batch entry and first head. A string is a row."""

    tiles: tuple[str, ...]  # Of SKIPPED, PARTIAL and FULL.
    pairs: tuple[str, ...]  # FULL where the query sees the key, else SKIPPED.
    skipped: int  # Tiles, over all batch entries and heads that the mask tells apart.
    partial: int
    full: int


@dataclass(frozen=True)
class Site:
    """One attention site, fused or not. docs/diagnostics.md explains the fields."""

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
    gain: float | None = None  # The cost model's: the original's time over the fused call's.
    strategy: str | None = None  # Of context parallelism, where DTensors are split by length.
    bytes_sent: int = 0  # By each rank, in the forward pass.

    @property
    def faster_as_written(self) -> bool:
        """Whether it could be fused, and stays with PyTorch because that is as fast here."""
        return self.reason is not None and self.reason.code == refusal.Reason.FASTER_AS_WRITTEN.code

    @property
    def missed(self) -> bool:
        """Whether this is attention that should have been fused, and could not be."""
        harmless = {x.code for x in refusal.Reason if not x.is_miss}
        return self.reason is not None and self.reason.code not in harmless


@dataclass(frozen=True)
class GraphBreak:
    """One of Dynamo's graph breaks, and its effect on attention."""

    location: Location
    source: str
    reason: str
    effect: str  # One of EFFECTS.
    remedy: str

    @property
    def cuts_site(self) -> bool:
        return self.effect == CUTS_A_SITE

    @property
    def skips_site(self) -> bool:
        return self.effect == SKIPS_A_SITE

    @property
    def hides_mask(self) -> bool:
        return self.effect == HIDES_A_MASK


@dataclass(frozen=True, repr=False)
class Findings:
    """The contents of a `Report`, without the methods that show and save it."""

    sites: tuple[Site, ...]
    graph_breaks: tuple[GraphBreak, ...]
    warnings: tuple[str, ...] = ()

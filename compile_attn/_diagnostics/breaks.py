"""The graph breaks of a run, and what each does to attention."""

from __future__ import annotations

import re
from traceback import FrameSummary
from typing import NamedTuple

from compile_attn._diagnostics.findings import CUTS_A_SITE, EFFECTS, HIDES_A_MASK, OTHER, GraphBreak
from compile_attn._diagnostics.flow import StraySite
from compile_attn._diagnostics.places import line_at
from compile_attn._torch.nodes import location_in, users_frame
from compile_attn.patterns.refusal import Reason

_REMEDIES = {
    CUTS_A_SITE: Reason.GRAPH_BREAK.remedy,
    HIDES_A_MASK: "The mask is stored, and read to find the tiles to skip. Remove the break, or"
    " build the mask after it.",
    OTHER: "Attention does not suffer from it.",
}


class _Break(NamedTuple):
    message: str  # Dynamo's.
    frames: list[FrameSummary]


class Breaks:
    """Collects the graph breaks of a run, by location. Times are those of `Flow.time`."""

    def __init__(self) -> None:
        self._breaks: dict[str, _Break] = {}
        self._crossings: list[tuple[int, str]] = []  # When a graph ended in a break, and in which.
        self._hiding: set[str] = set()

    def note(self, message: str, frames: list[FrameSummary]) -> None:
        self._breaks.setdefault(location_in(frames), _Break(message, frames))

    def note_crossing(self, time: int, location: str) -> None:
        """Record that the graph which ran at `time` ended in the break at `location`."""
        self._crossings.append((time, location))

    def note_stored_mask(self, made_at: int) -> None:
        """Blame the breaks since `made_at` for a mask that reached its site as a dense tensor."""
        self._hiding.update(location for time, location in self._crossings if time >= made_at)

    def within(self, stray: StraySite) -> list[str]:
        """The locations of the breaks between the two matmuls of `stray`."""
        crossed = [x for time, x in self._crossings if stray.origin.time <= time < stray.end]
        if crossed := [x for x in crossed if x in self._breaks]:
            return crossed
        # A break in a loop leaves its whole function uncompiled, with no graph that ends at it.
        own = {_function(users_frame(x.frames)) for x in stray.origin.places if x}
        return [x for x, each in self._breaks.items() if own & set(map(_function, each.frames))]

    def described(self, strays: list[StraySite]) -> tuple[GraphBreak, ...]:
        """The breaks as a report lists them, the most harmful first."""
        effects = dict.fromkeys(self._hiding, HIDES_A_MASK)
        effects |= {location: CUTS_A_SITE for stray in strays for location in self.within(stray)}
        found = []
        for location, each in self._breaks.items():
            effect, reason = effects.get(location, OTHER), _in_one_line(each.message)
            found.append(GraphBreak(*line_at(location), reason, effect, _REMEDIES[effect]))
        return tuple(sorted(found, key=lambda x: EFFECTS.index(x.effect)))


def _in_one_line(message: str) -> str:
    """The title and the explanation of Dynamo's message."""
    title, _, rest = message.partition("\n")
    explanation = re.search(r"Explanation: (.*)", rest)
    return f"{title}. {explanation[1]}" if explanation else title


def _function(frame: FrameSummary | None) -> tuple[str, str] | None:
    """The file and name of a frame's function. A resume function counts as its original."""
    if frame is None:
        return None
    return frame.filename, re.sub(r"^torch_dynamo_resume_in_|_at_\d+$", "", frame.name)

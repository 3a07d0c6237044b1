"""The graph breaks of a run, and what each does to attention."""

from __future__ import annotations

import re
from traceback import FrameSummary
from typing import NamedTuple

from compile_attn._diagnostics.findings import (
    CUTS_A_SITE,
    EFFECTS,
    HIDES_A_MASK,
    OTHER,
    SKIPS_A_SITE,
    GraphBreak,
)
from compile_attn._diagnostics.flow import StraySite
from compile_attn._diagnostics.places import line_at
from compile_attn._torch.nodes import (
    frames_in_pytorch,
    location_in,
    probes_for_a_causal_mask,
    users_frame,
)
from compile_attn.patterns.refusal import Reason

_REMEDIES = {
    CUTS_A_SITE: Reason.GRAPH_BREAK.remedy,
    SKIPS_A_SITE: "Dynamo cannot resume within a loop, a try block or one of PyTorch's layers, and"
    " skips the whole function. Remove the break, or move it out of there.",
    HIDES_A_MASK: "The mask is stored, and read to find the tiles to skip. Remove the break, or"
    " build the mask after it.",
    OTHER: "Attention does not suffer from it.",
}
_SAY_IF_CAUSAL = (
    "Say whether the mask is causal, so that PyTorch need not read it: pass tgt_is_causal=True or"
    " False, and likewise src_is_causal, or is_causal to a TransformerEncoder."
)


class _Break(NamedTuple):
    message: str  # Dynamo's.
    frames: list[FrameSummary]


class Blame(NamedTuple):
    """A break that keeps a site from being fused."""

    location: str
    effect: str
    remedy: str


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

    def blamed_for(self, stray: StraySite) -> list[Blame]:
        """The breaks between the two matmuls of `stray`, or else those that left it uncompiled."""
        crossed = [x for time, x in self._crossings if stray.origin.time <= time < stray.end]
        if crossed := [x for x in crossed if x in self._breaks]:
            return [self._blame(x, CUTS_A_SITE) for x in crossed]
        # A break in a loop leaves its whole function uncompiled, with no graph that ends at it.
        stacks = [x.frames for x in stray.origin.places if x]
        for frames in ([x for s in stacks for x in frames_in_pytorch(s)], map(users_frame, stacks)):
            own = set(map(_function, frames))
            stopped = (x for x, b in self._breaks.items() if own & set(map(_function, b.frames)))
            if found := [self._blame(x, SKIPS_A_SITE) for x in stopped]:
                return found
        return []

    def _blame(self, location: str, effect: str) -> Blame:
        is_probe = probes_for_a_causal_mask(self._breaks[location].frames)
        return Blame(location, effect, _SAY_IF_CAUSAL if is_probe else _REMEDIES[effect])

    def described(self, strays: list[StraySite]) -> tuple[GraphBreak, ...]:
        """The breaks as a report lists them, the most harmful first."""
        effects = dict.fromkeys(self._hiding, HIDES_A_MASK)
        blames = (x for stray in strays for x in self.blamed_for(stray))
        effects |= {x.location: x.effect for x in sorted(blames, key=_harm, reverse=True)}
        found = []
        for location, each in self._breaks.items():
            effect, reason = effects.get(location, OTHER), _in_one_line(each.message)
            remedy = self._blame(location, effect).remedy
            found.append(GraphBreak(*line_at(location), reason, effect, remedy))
        return tuple(sorted(found, key=_harm))


def _harm(found: Blame | GraphBreak) -> int:
    """The lower, the worse."""
    return EFFECTS.index(found.effect)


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

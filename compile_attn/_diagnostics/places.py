"""Locates a graph node or a running operator: the user's line, and the path of the module."""

from __future__ import annotations

import linecache
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from traceback import FrameSummary
from types import FrameType

from torch import fx, nn

from compile_attn._diagnostics.findings import Location
from compile_attn._torch.nodes import frames_of, location_in
from compile_attn._torch.watching import (
    is_entry_to_compiled_code,
    is_plumbing,
    module_called_in,
    modules_of,
)


@dataclass(frozen=True)
class Place:
    frames: list[FrameSummary]
    module: str

    @property
    def location(self) -> str:
        return location_in(self.frames)


class Places:
    """Maps modules to their paths in a given model, or else in the outermost running module."""

    def __init__(self) -> None:
        self._paths: dict[str, str] = {}  # By id, as Dynamo writes it.
        self._models: list[nn.Module] = []  # Alive, so that the ids stay theirs.

    def learn(self, model: nn.Module) -> None:
        """Record the paths of a model's submodules. Those that are known keep theirs."""
        if str(id(model)) not in self._paths:
            self._models.append(model)
            named = {str(id(x)): path for path, x in model.named_modules()}
            self._paths = named | self._paths

    def running_module(self) -> str:
        """The path of the innermost module that is being called."""
        called = map(module_called_in, _stack())
        modules = [x for x in called if x is not None and not isinstance(x, fx.GraphModule)]
        if not modules:
            return ""
        self.learn(modules[-1])
        return next(self._paths[key] for x in modules if (key := str(id(x))) in self._paths)

    def of_node(self, node: fx.Node, within: str) -> Place:
        """The place of a node, whose graph belongs to the module at the path `within`."""
        modules = modules_of(node)
        key, source = modules[-1] if modules else ("", "")
        known = self._paths.get(key, _as_path(source) if modules else within)
        return Place(frames_of(node), known)

    def here(self) -> Place | None:
        """The place of the eager code that is running. None outside torch.compile."""
        frames = list(_stack())
        entries = [n for n, frame in enumerate(frames) if is_entry_to_compiled_code(frame)]
        if not entries:
            return None
        summaries = [
            FrameSummary(x.f_code.co_filename, x.f_lineno, x.f_code.co_name, lookup_line=False)
            for x in reversed(frames[: entries[-1]])
            if not is_plumbing(x)
        ]
        return Place(summaries, self.running_module())


def line_at(location: str) -> tuple[Location, str]:
    """A `file:line` as a `Location`, and the text of that line."""
    where = Location(location)
    return where, linecache.getline(where.file, where.line).strip()


def moved(path: str, old: str, new: str) -> str:
    """`path` with its prefix `old` replaced by `new`. A path outside `old` stays as it is."""
    if old and not f"{path}.".startswith(f"{old}."):
        return path
    return ".".join(filter(None, (new, path.removeprefix(old).lstrip("."))))


def _stack() -> Iterator[FrameType]:
    """The Python frames, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _as_path(source: str) -> str:
    """Dynamo's source as a path: `L['model']._modules['layers'][0]` is `model.layers.0`."""
    return ".".join(x for x in re.findall(r"\w+", source)[1:] if x not in ("_modules", "self"))

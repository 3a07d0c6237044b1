"""A Dynamo back end that rewrites each graph, runs it as it is, and notes what it sees."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from traceback import FrameSummary
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx

from compile_attn import _switch
from compile_attn._diagnostics import sites
from compile_attn._diagnostics.flow import Flow, StraySite
from compile_attn._diagnostics.places import Place, Places
from compile_attn._diagnostics.report import (
    CUTS_A_SITE,
    EFFECTS,
    HIDES_A_MASK,
    OTHER,
    GraphBreak,
    Report,
    Site,
)
from compile_attn._fuse import fuse_attention
from compile_attn._ir.call import Call
from compile_attn._ir.serial import load_spec
from compile_attn._torch.nodes import break_after, location_in, users_frame
from compile_attn._torch.watching import (
    CompiledModule,
    backward_uncompiled,
    is_compiled,
    leaving_no_compiled_code,
    listening_for_breaks,
    original_of,
)
from compile_attn.patterns import meshes
from compile_attn.patterns.refusal import Reason, Refusal

GENERATE_WARNING = (
    "torch.compile(model).generate(...) compiles nothing, because generate is looked up on the"
    " original module. Call model.compile(), then model.generate(...)."
)
_CUT = Reason.GRAPH_BREAK.code
_REMEDIES = {
    CUTS_A_SITE: Reason.GRAPH_BREAK.remedy,
    HIDES_A_MASK: "The mask is stored, and read to find the tiles to skip. Remove the break, or"
    " build the mask after it.",
    OTHER: "Attention does not suffer from it.",
}


@dataclass
class _Graph:
    ends_at: str | None  # The location of its break.
    module: str  # That it was compiled for.
    sites: list[Site] = field(default_factory=list)
    others: dict[str, None] = field(default_factory=dict)  # The modules that ran it too.

    def moved(self, path: str, module: str) -> str:
        """What a path in the graph's own module is in another."""
        inner = path.removeprefix(self.module).lstrip(".")
        return ".".join(filter(None, (module, inner))) if path.startswith(self.module) else path


class Observer:
    def __init__(self) -> None:
        self.places = Places()
        self.warnings: list[str] = []
        self._flow = Flow(self._locate)
        self._graphs: list[_Graph] = []
        self._breaks: dict[str, tuple[str, list[FrameSummary]]] = {}  # By location.
        self._crossed: list[tuple[int, str]] = []  # When a graph ended in a break, and in which.
        self._hiding: set[str] = set()
        self._running: tuple[_Graph, fx.Node] | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """All that torch.compile builds in here is built by this observer."""
        generate = property(torch.compiler.disable(self._look_up_generate))
        with (
            leaving_no_compiled_code(),
            backward_uncompiled(),
            listening_for_breaks(self._note_break),
            mock.patch.object(CompiledModule, "generate", generate, create=True),
            torch.compiler.set_stance(force_backend=self.compile),
            self._flow,
        ):
            yield

    def compile(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        within = self.places.running_module()
        backend, graph = _switch.current_backend(), _Graph(break_after(module), within)
        for n, outcome in enumerate(fuse_attention(module, backend)):
            graph.sites.append(sites.of_outcome(outcome, self.places.of_node(outcome.node, within)))
            if outcome.call is not None:
                outcome.call.target = self._spy(graph, n, backend, outcome.call)
        # Plain PyTorch builds no kernel, and fills no cache.
        for body in (x for x in module.modules() if isinstance(x, fx.GraphModule)):
            plan = torch.ops.compile_attn.tile_plan.default
            for node in [x for x in body.graph.nodes if x.target is plan]:
                node.update_arg(1, "tiled")
            body.recompile()
        self._graphs.append(graph)
        return partial(self._run, module, graph)

    def report(self) -> Report:
        cutting: set[str] = set()
        strays: dict[tuple[str, str], Site] = {}
        for stray in self._flow.strays:
            cutting.update(breaks := self._breaks_within(stray))
            softmax = stray.origin.places[-1] or stray.place  # It may feed several products.
            strays.setdefault((softmax.location, softmax.module), _stray_site(stray, breaks))
        # A graph sees only its own half of a site that is cut. The flow has seen the whole.
        lines = {x.location for y in self._flow.strays for x in (y.place, *y.origin.places) if x}
        found = [
            replace(site, also_in=tuple(graph.moved(site.module, x) for x in graph.others))
            for graph in self._graphs
            for site in graph.sites
            if not (site.reason and (site.location in lines or site.reason.code == _CUT))
        ]
        breaks_seen = [self._described(location, cutting) for location in self._breaks]
        breaks_seen.sort(key=lambda x: EFFECTS.index(x.effect))
        warnings = tuple(dict.fromkeys(self.warnings))
        return Report((*found, *strays.values()), tuple(breaks_seen), warnings)

    def _run(self, module: fx.GraphModule, graph: _Graph, *inputs: Any) -> Any:
        interpreter = fx.Interpreter(module)
        interpreter.extra_traceback, run_node = False, interpreter.run_node

        def note_and_run(node: fx.Node) -> Any:
            self._running = (graph, node)
            return run_node(node)

        if (running := self.places.running_module()) != graph.module:
            graph.others[running] = None
        self._flow.time += 1
        try:
            with mock.patch.object(interpreter, "run_node", note_and_run):
                return interpreter.run(*inputs)
        finally:
            if graph.ends_at:
                self._crossed.append((self._flow.time, graph.ends_at))
            self._flow.time, self._running = self._flow.time + 1, None

    def _spy(
        self, graph: _Graph, number: int, backend: str, node: fx.Node
    ) -> Callable[..., list[Tensor]]:
        def attention(spec: str, _: str, tensors: list[Tensor], sizes: list[int]) -> Any:
            if graph.sites[number].backend is None:
                call = Call.unpack(load_spec(spec), tensors, sizes)
                with torch.no_grad():
                    graph.sites[number] = sites.as_called(graph.sites[number], call, backend)
                for mask in sites.dense_masks(call):
                    if (origin := self._flow.origin_of(mask)) and origin.time % 2:
                        self._hiding.update(x for time, x in self._crossed if time >= origin.time)
            return torch.ops.compile_attn.attention(spec, "tiled", tensors, sizes)

        def on_a_mesh(spec: str, _: str, tensors: list[Tensor], sizes: list[int]) -> Any:
            return meshes.attend(spec, "tiled", tensors, sizes, attention)

        return on_a_mesh if node.target is meshes.attend else attention

    def _locate(self) -> Place | None:
        if self._running is None:
            return self.places.here()
        graph, node = self._running
        place = self.places.of_node(node, graph.module)
        return replace(place, module=graph.moved(place.module, self.places.running_module()))

    def _look_up_generate(self, compiled: Any) -> Any:
        found = (module := original_of(compiled)).generate
        if not is_compiled(module):
            self.warnings.append(GENERATE_WARNING)
        return found

    def _note_break(self, message: str, frames: list[FrameSummary]) -> None:
        self._breaks.setdefault(location_in(frames), (message, frames))

    def _breaks_within(self, stray: StraySite) -> list[str]:
        crossed = [x for time, x in self._crossed if stray.origin.time <= time < stray.end]
        if crossed := [x for x in crossed if x in self._breaks]:
            return crossed
        # A break in a loop leaves its whole function uncompiled, with no graph that ends at it.
        own = {_function(users_frame(x.frames)) for x in stray.origin.places if x}
        return [x for x, (_, frames) in self._breaks.items() if own & set(map(_function, frames))]

    def _described(self, location: str, cutting: set[str]) -> GraphBreak:
        effect = CUTS_A_SITE if location in cutting else OTHER
        effect = HIDES_A_MASK if effect == OTHER and location in self._hiding else effect
        title, _, rest = self._breaks[location][0].partition("\n")
        explanation = re.search(r"Explanation: (.*)", rest)
        reason = f"{title}. {explanation[1]}" if explanation else title
        return GraphBreak(*sites.line_at(location), reason, effect, _REMEDIES[effect])


def _stray_site(stray: StraySite, breaks: list[str]) -> Site:
    refusal = Refusal(Reason.GRAPH_BREAK, location=breaks[0]) if breaks else None
    site = sites.refused(stray.place, refusal or Refusal(Reason.NOT_COMPILED))
    shape, dtype = stray.origin.weights
    return replace(site, shapes={"weights": shape}, dtype=dtype.removeprefix("torch."))


def _function(frame: FrameSummary | None) -> tuple[str, str] | None:
    name = re.sub(r"^torch_dynamo_resume_in_|_at_\d+$", "", frame.name if frame else "")
    return (frame.filename, name) if frame else None

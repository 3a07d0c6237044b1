"""A Dynamo back end that fuses each graph, interprets it, and records what it sees."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, fx

from compile_attn import _switch
from compile_attn._diagnostics import sites
from compile_attn._diagnostics.breaks import Breaks
from compile_attn._diagnostics.findings import Site
from compile_attn._diagnostics.flow import Flow, Origin, is_within_a_graph
from compile_attn._diagnostics.places import Place, Places, moved
from compile_attn._diagnostics.report import Report
from compile_attn._integration.fuse import Selection, fuse_attention
from compile_attn._integration.operators import BACKEND_ARGUMENT
from compile_attn._ir.call import Call
from compile_attn._ir.invoke import block_mask
from compile_attn._ir.serial import load_spec
from compile_attn._torch.nodes import break_after
from compile_attn._torch.patching import replaced
from compile_attn._torch.regions import bodies_of
from compile_attn._torch.transforms import one_sample_of, outside_transforms
from compile_attn._torch.watching import (
    CompiledModule,
    backward_uncompiled,
    capturing_as_under_fullgraph,
    has_compiled_parts,
    is_traced,
    leaving_no_compiled_code,
    listening_for_backends,
    listening_for_breaks,
    original_of,
)
from compile_attn.patterns import Outcome, meshes
from compile_attn.patterns.emission.builder import MADE_FROM
from compile_attn.patterns.refusal import Reason
from compile_attn.patterns.tracing.names import all_calls

GENERATE_WARNING = (
    "torch.compile(model).generate(...) compiles nothing, because generate is looked up on the"
    " original module. Call model.compile(), then model.generate(...)."
)
_BACKEND_WARNING = (
    "This was compiled with a back end that enable() does not reach, so nothing in it is fused."
    ' The report shows what backend="compile_attn" would give. To keep the other back end behind'
    ' it, add options={"backend": ...}.'
)
_FULLGRAPH_WARNING = (
    "Under fullgraph=True, torch.compile raises at a graph break. The report goes on past it, and"
    " may show what follows as not compiled."
)


@dataclass
class _Graph:
    """What is known of one Dynamo graph."""

    ends_at: str | None  # The location of its break.
    module: str  # That it was compiled for.
    sites: list[Site] = field(default_factory=list)
    others: dict[str, None] = field(default_factory=dict)  # The modules that ran it too.


class Observer:
    """Collects the sites and graph breaks of all that is compiled and run under `watching`."""

    def __init__(self) -> None:
        self.places = Places()
        self.warnings: list[str] = []
        self._flow = Flow(self._locate)
        self._graphs: list[_Graph] = []
        self._breaks = Breaks()
        self._running: tuple[_Graph, fx.Node] | None = None
        self._is_fullgraph = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Force this observer as the back end of every torch.compile in the block."""
        generate = property(torch.compiler.disable(self._look_up_generate))
        with (
            leaving_no_compiled_code(),
            backward_uncompiled(),
            listening_for_breaks(self._breaks.note),
            listening_for_backends(self._note_backend),
            capturing_as_under_fullgraph(self._note_fullgraph),
            replaced(CompiledModule, "generate", generate),
            torch.compiler.set_stance(force_backend=self.compile),
            self._flow,
        ):
            yield

    def compile(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        """The Dynamo back end: fuse the graph's attention, and return an interpreter for it."""
        within = self.places.running_module()
        backend, graph = _switch.current_backend(), _Graph(break_after(module), within)
        selection = Selection.ALL_WITH_ESTIMATES if _switch.competes() else Selection.ALL
        for n, outcome in enumerate(fuse_attention(module, backend, selection)):
            site = sites.of_outcome(outcome, self.places.of_node(outcome.node, within))
            graph.sites.append(self._with_other_callers(site, outcome.node, module, within))
            if outcome.call is not None:
                outcome.call.target = self._describing(graph, n, backend, outcome)
        _make_block_masks_tiled(module)
        self._graphs.append(graph)
        return partial(self._run, module, graph)

    def report(self) -> Report:
        strays = self._flow.strays
        whole: dict[tuple[str, str], Site] = {}
        for stray in strays:
            softmax = stray.origin.places[-1] or stray.place  # It may feed several products.
            site = sites.of_stray(stray, self._breaks.blamed_for(stray))
            whole.setdefault((softmax.location, softmax.module), site)
        lines = {x.location for stray in strays for x in (stray.place, *stray.origin.places) if x}

        def is_half(site: Site) -> bool:
            """A graph sees only its own half of a site that is cut. The flow has seen the whole."""
            if site.reason is None or site.faster_as_written:
                return False
            return site.location in lines or site.reason.code == Reason.GRAPH_BREAK.code

        found = [
            _with_other_runs(site, graph)
            for graph in self._graphs
            for site in graph.sites
            if not is_half(site)
        ]
        breaks = self._breaks.described(strays)
        warnings = self.warnings + [_FULLGRAPH_WARNING] * bool(breaks and self._is_fullgraph)
        return Report((*found, *whole.values()), breaks, tuple(dict.fromkeys(warnings)))

    def _with_other_callers(
        self, site: Site, node: fx.Node, root: fx.GraphModule, within: str
    ) -> Site:
        """Layers that are one nested region share its body, and so its sites."""
        calls = (x for x in all_calls(root) if node.graph.owning_module in bodies_of(x))
        paths = [self.places.of_node(x, within).module for x in calls]
        return replace(site, also_in=tuple(moved(site.module, paths[0], x) for x in paths[1:]))

    def _run(self, module: fx.GraphModule, graph: _Graph, *inputs: Any) -> Any:
        """Interpret a graph node by node, so that the flow knows which node is running."""
        interpreter = fx.Interpreter(module)
        interpreter.extra_traceback, run_node = False, interpreter.run_node
        origins: dict[str, Origin | None] = {}

        def note_and_run(node: fx.Node) -> Any:
            self._running = (graph, node)
            if isinstance(result := run_node(node), Tensor):
                if origin := origins.get(node.meta.get(MADE_FROM, "")):
                    self._flow.set_origin(result, origin)
                origins[node.name] = self._flow.origin_of(result)
            return result

        if (running := self.places.running_module()) != graph.module:
            graph.others[running] = None
        self._flow.time += 1
        try:
            with replaced(interpreter, "run_node", note_and_run):
                return interpreter.run(*inputs)
        finally:
            if graph.ends_at:
                self._breaks.note_crossing(self._flow.time, graph.ends_at)
            self._flow.time, self._running = self._flow.time + 1, None

    def _describing(
        self, graph: _Graph, number: int, backend: str, outcome: Outcome
    ) -> Callable[..., list[Tensor]]:
        """A stand-in for a fused call. It runs the tiled lowering, and first completes the site."""

        def attention(spec: str, _: str, tensors: list[Tensor], sizes: list[int]) -> Any:
            if graph.sites[number].backend is None and not is_traced(tensors[0]):
                with torch.no_grad(), outside_transforms() as samples:
                    call = Call.unpack(load_spec(spec), [*map(one_sample_of, tensors)], sizes)
                    if samples > 1 and call.block_mask is not None:  # vmap builds its own later.
                        given = ([call.q, call.k], [*call.captured], sizes)
                        call = replace(call, block_mask=block_mask(call.spec, "tiled", *given)[0])
                    site = sites.as_called(
                        graph.sites[number], call, backend, outcome.saves_weights
                    )
                graph.sites[number] = replace(site, memory_saved=samples * site.memory_saved)
                for mask in sites.dense_masks(call):
                    if (origin := self._flow.origin_of(mask)) and is_within_a_graph(origin.time):
                        self._breaks.note_stored_mask(origin.time)
            return torch.ops.compile_attn.attention(spec, "tiled", tensors, sizes)

        def on_a_mesh(spec: str, _: str, tensors: list[Tensor], sizes: list[int]) -> Any:
            was_described = graph.sites[number].backend is not None
            found = meshes.attend(spec, "tiled", tensors, sizes, attention)
            if not was_described and (site := graph.sites[number]).backend is not None:
                with torch.no_grad():
                    strategy = meshes.plan(load_spec(spec), tensors, sizes)[1]
                    graph.sites[number] = sites.on_a_mesh(site, strategy)
            return found

        return on_a_mesh if outcome.call and outcome.call.target is meshes.attend else attention

    def _locate(self) -> Place | None:
        """The user's line and module for the operator that is running."""
        if self._running is None:
            return self.places.here()
        graph, node = self._running
        place = self.places.of_node(node, graph.module)
        return replace(
            place, module=moved(place.module, graph.module, self.places.running_module())
        )

    def _look_up_generate(self, compiled: Any) -> Any:
        found = (module := original_of(compiled)).generate

        @wraps(found)
        def generate(*args: Any, **kwargs: Any) -> Any:
            self.warnings.append(GENERATE_WARNING)
            return found(*args, **kwargs)

        return found if has_compiled_parts(module) else generate

    def _note_fullgraph(self) -> None:
        self._is_fullgraph = True

    def _note_backend(self, backend: Any) -> None:
        if not str(getattr(backend, "__module__", None)).startswith("compile_attn."):
            self.warnings.append(_BACKEND_WARNING)


def _with_other_runs(site: Site, graph: _Graph) -> Site:
    """`site` with its paths in the other modules that ran its graph."""
    paths = (site.module, *site.also_in)
    others = (moved(path, graph.module, x) for x in graph.others for path in paths)
    return replace(site, also_in=(*site.also_in, *others))


def _make_block_masks_tiled(module: fx.GraphModule) -> None:
    """Have the tiled lowering build the block masks: it compiles and caches nothing."""
    tile_plan = torch.ops.compile_attn.tile_plan.default
    for body in (x for x in module.modules() if isinstance(x, fx.GraphModule)):
        for node in body.graph.find_nodes(op="call_function", target=tile_plan):
            node.update_arg(BACKEND_ARGUMENT, "tiled")
        body.recompile()

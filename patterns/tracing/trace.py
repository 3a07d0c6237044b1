"""Runs a Dynamo graph once on fake tensors. The record is only analysed, and never compiled."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from compile_attn._torch.dtensors import is_from_local
from compile_attn._torch.fakes import (
    DataDependentOutputException,
    FakeTensorMode,
    fake_alias,
    fake_execution,
    fake_mode_of,
    is_distributed,
    is_plain_fake,
    restoring_modes,
    storage_id,
)
from compile_attn._torch.flex import FLEX, flex_call_of, is_flex_call
from compile_attn._torch.nodes import (
    adds_hook,
    can_be_saved,
    example_of,
    is_snapshot,
    is_transparent,
    makes_new_symbols,
)
from compile_attn._torch.operators import sdpa, tree_leaves, tree_map
from compile_attn._torch.regions import Region, bodies_of, region_of
from compile_attn._torch.transforms import belongs_to_a_transform, needs_gradient, one_sample_of
from compile_attn._torch.unbacked import make_guesses
from compile_attn.patterns.policy import Policy
from compile_attn.patterns.refusal import falling_back
from compile_attn.patterns.tracing.by_hand import as_matrix_product
from compile_attn.patterns.tracing.derivatives import check_derivatives, transforms_around
from compile_attn.patterns.tracing.flex import FlexSpeller
from compile_attn.patterns.tracing.joined_queries import with_joined_queries
from compile_attn.patterns.tracing.library_calls import spelled_out
from compile_attn.patterns.tracing.names import all_calls, may_hold_attention
from compile_attn.patterns.tracing.on_meshes import record_from_local, record_sdpa
from compile_attn.patterns.tracing.recorder import Recorder
from compile_attn.patterns.values import Modes, Trace

_SCALARS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


def trace(
    module: fx.GraphModule, policy: Policy, products: Collection[fx.Node] = ()
) -> list[Trace]:
    """The records of the regions within the graph, each before its caller, and of the graph.

    `products` are sums of multiplications, to be recorded as matrix products.
    """
    check_derivatives(module)
    mode = fake_mode_of([example_of(node) for node in module.graph.nodes])
    if mode is None:
        return []
    made = _tensors([*map(example_of, all_calls(module))])
    make_guesses(size for x in made if not x.is_nested for size in x.shape)
    shared = _Shared(mode, policy, products)
    with restoring_modes(), fake_execution(mode):
        _Interpreter(module, shared).run()
    return [x for x in shared.traces.values() if x.module not in shared.ambiguous]


@dataclass
class _Shared:
    """What the interpreters of a graph and of its regions have in common."""

    mode: FakeTensorMode
    policy: Policy
    products: Collection[fx.Node]
    traces: dict[fx.GraphModule, Trace] = field(default_factory=dict)
    # Bodies that are called under several modes, so that no one record is true of all calls.
    ambiguous: set[torch.nn.Module] = field(default_factory=set)


class _Interpreter:
    """Runs the nodes of one graph under a `Recorder`, and adds its `Trace` to those shared."""

    def __init__(self, module: fx.GraphModule, shared: _Shared) -> None:
        self._module, self._shared, self._mode = module, shared, shared.mode
        self._recorder = Recorder(shared.policy.vendor_casts)
        self._entered = transforms_around(module.graph)
        self._spell_flex = FlexSpeller(self._recorder.value_of)
        self._carried: Collection[fx.Node] = ()
        self._results: dict[fx.Node, Any] = {}

    def run(self, region: Region | None = None) -> None:
        recorder, nodes = self._recorder, self._module.graph.nodes
        if region:
            inputs = self._module.graph.find_nodes(op="placeholder")
            self._carried = set(inputs) - set(region.inputs_of(self._module))
        hooked = {id(example_of(node.all_input_nodes[0])) for node in nodes if adds_hook(node)}
        for node in nodes:
            for source in node.all_input_nodes:  # A hook also counts for the uses before it.
                if id(example_of(source)) in hooked and self._results[source] is not None:
                    recorder.hide_origin(self._results[source])
            recorder.begin(node, self._entered.get(node, ()))
            result = self._results[node] = self._run_node(node)
            if isinstance(result, Tensor):
                recorder.hold(result)
            recorder.steps[-1].results.extend(map(recorder.memory_of, _tensors(result)))
        for value in reversed(recorder.values):
            value.is_live = value.escapes or bool(value.live_users)
        is_recomputed = region is not None and region.is_recomputed
        self._shared.traces[self._module] = Trace(
            self._module, self._mode, recorder.steps, recorder.values, is_recomputed
        )

    def _run_node(self, node: fx.Node) -> Any:
        example = example_of(node)
        if node.op == "output":
            return self._leave(node)
        if isinstance(example, _SCALARS):  # Running `.item()` again would invent a new symbol.
            return self._stand_in(node, may_write=False) if "item" in str(node.target) else example
        if node in self._entered and belongs_to_a_transform(node):
            return self._stand_in(node, may_write=False)
        if self._entered.get(node) and bodies_of(node):
            return self._stand_in(node, may_write=True)
        if (region := region_of(node)) and any(map(may_hold_attention, region.bodies)):
            return self._link(region, self._stand_in(node, may_write=self._enter(region)))
        if is_flex_call(node):
            return self._flex(node)
        if makes_new_symbols(node):
            return self._stand_in(node, may_write=not is_transparent(node))
        if is_from_local(node) and is_distributed(example):
            like, local = fake_alias(self._mode, example), self._results[node.all_input_nodes[0]]
            if (replica := record_from_local(self._recorder, like, local)) is not None:
                return replica
        if not is_transparent(node):
            return self._stand_in(node, may_write=not is_snapshot(node))
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._results.__getitem__)
        called = (
            getattr(type(args[0]), node.target) if isinstance(node.target, str) else node.target
        )
        function = spelled_out(called, self._recorder.value_of, self._shared.policy)
        if called is sdpa and is_distributed(example):
            like = fake_alias(self._mode, example)
            return record_sdpa(function, self._recorder, like, args, kwargs)
        try:
            with self._recorder:
                result = with_joined_queries(function(*args, **kwargs), self._recorder)
                is_product = node in self._shared.products
                return as_matrix_product(result, self._recorder) if is_product else result
        except DataDependentOutputException:  # Dynamo knew the value of a constant tensor.
            return self._stand_in(node, may_write=True)

    def _enter(self, region: Region) -> bool:
        """Record the bodies of a region. Returns whether they may write to its operands."""
        traces = self._shared.traces
        with region.modes():
            for body in region.bodies:
                if body not in traces:
                    _Interpreter(body, self._shared).run(region)
                elif traces[body].steps[0].modes != Modes.current():
                    self._shared.ambiguous.update(body.modules())
        values = (x for body in region.bodies for x in traces[body].values)
        return any(x.memory.placeholder and x.memory.writes for x in values)

    def _link(self, region: Region, results: Any) -> Any:
        """Note which of the caller's values a body's inputs and outputs may be, by their sizes."""
        read = self._recorder.steps[-1].reads
        made = [*map(self._recorder.value_of, _tensors(results))]
        for x in (x for body in region.bodies for x in self._shared.traces[body].values):
            others = read if x.memory.placeholder else made if x.memory.is_returned else []
            x.beyond += (other for other in others if other.numel == x.numel)
        return results

    def _flex(self, node: fx.Node) -> Any:
        """Record FlexAttention's kernel, and then its spelling if a fused call may replace it."""
        call, value_of = flex_call_of(node, self._results.__getitem__), self._recorder.value_of
        results = self._stand_in(node, may_write=False)
        kernel = value_of(results[0])
        operands = {name: value_of(getattr(call, name)) for name in ("query", "key", "value")}
        if self._shared.policy.takes_flex(kernel.device) and not call.names_another_kernel:
            with falling_back("spell out flex_attention"), self._recorder:
                results = self._spell_flex(call, results[0])
        kernel.name, kernel.arguments = FLEX, operands | {"results": [*map(value_of, results)]}
        return results

    def _leave(self, output: fx.Node) -> None:
        """Record what the caller of the graph can see: its outputs and its inputs."""
        inputs = self._module.graph.find_nodes(op="placeholder")
        for tensor in _tensors([self._results[x] for x in (*output.all_input_nodes, *inputs)]):
            self._recorder.expose(tensor).is_returned = True
        if any(step.modes.grad for step in self._recorder.steps):  # Backward then gets copies.
            for tensor in _tensors([self._results[x] for x in inputs if not can_be_saved(x)]):
                self._recorder.forget(tensor, requires_grad=False)

    def _stand_in(self, node: fx.Node, may_write: bool) -> Any:
        """Dynamo's example as the result of an opaque node, of which we assume the worst."""
        memories, has_tangents = {}, self._recorder.steps[-1].modes.has_tangents
        plain = one_sample_of if node in self._entered else lambda x: x
        for source in node.all_input_nodes:
            pairs = zip(_tensors(example_of(source)), _tensors(self._results[source]), strict=False)
            for example, tensor in pairs:
                self._recorder.steps[-1].reads.append(self._recorder.value_of(tensor))
                memory = self._recorder.expose(tensor)
                if may_write:
                    self._recorder.forget(tensor, needs_gradient(example))
                if is_plain_fake(plain(example)):
                    memories[storage_id(example)] = memory

        def copy(example: Any) -> Any:
            if not isinstance(example, Tensor):
                return example
            tensor = fake_alias(self._mode, plain(example))  # Dynamo's own must not be edited.
            # A loop's example is of its first turn. In later ones any float may need a gradient.
            may_move = has_tangents or (node in self._carried and torch.is_grad_enabled())
            requires_grad = needs_gradient(example) or (may_move and example.is_floating_point())
            value = self._recorder.introduce(tensor, requires_grad)
            if node.op in ("placeholder", "get_attr"):
                value.memory.placeholder = value.memory.placeholder or node
            if value.is_plain and (shared := memories.get(storage_id(example))):
                value.memory.aliases.append(shared)
                shared.aliases.append(value.memory)
            return tensor

        return tree_map(copy, example_of(node))


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]

"""Runs a Dynamo graph once on fake tensors. The record is only analysed, and never compiled."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, fx

from compile_attn._torch.fakes import (
    DataDependentOutputException,
    FakeTensorMode,
    fake_alias,
    fake_execution,
    fake_mode_of,
    is_plain_fake,
    restoring_modes,
    storage_id,
)
from compile_attn._torch.nodes import (
    adds_hook,
    can_be_saved,
    checkpointed_body,
    example_of,
    frames_of,
    is_transparent,
    location_of,
    makes_new_symbols,
    takes_derivatives,
)
from compile_attn._torch.operators import tree_leaves, tree_map
from compile_attn.patterns.policy import Policy
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.tracing.by_hand import as_matrix_product
from compile_attn.patterns.tracing.library_calls import spelled_out
from compile_attn.patterns.tracing.names import all_calls
from compile_attn.patterns.tracing.recorder import Recorder
from compile_attn.patterns.values import Trace

_SCALARS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


def trace(
    module: fx.GraphModule, policy: Policy, products: Collection[fx.Node] = ()
) -> list[Trace]:
    """The records of the graph and of the activation checkpoints within it.

    `products` are sums of multiplications, to be recorded as matrix products.
    """
    if found := list(filter(takes_derivatives, all_calls(module))):
        placed = (location_of(node) for node in found if frames_of(node))
        raise Refusal(Reason.DERIVATIVE, location=next(placed, None))
    mode = fake_mode_of([example_of(node) for node in module.graph.nodes])
    if mode is None:
        return []
    traces: list[Trace] = []
    with restoring_modes(), fake_execution(mode):
        _Interpreter(module, mode, traces, policy, products).run()
    return traces


class _Interpreter:
    """Runs the nodes of one graph under a `Recorder`, and appends its `Trace` to `traces`."""

    def __init__(
        self,
        module: fx.GraphModule,
        mode: FakeTensorMode,
        traces: list[Trace],
        policy: Policy,
        products: Collection[fx.Node],
    ) -> None:
        self._module, self._mode, self._traces, self._products = module, mode, traces, products
        self._policy, self._recorder = policy, Recorder()
        self._results: dict[fx.Node, Any] = {}

    def run(self, is_recomputed: bool = False) -> None:
        recorder, nodes = self._recorder, self._module.graph.nodes
        hooked = {id(example_of(node.all_input_nodes[0])) for node in nodes if adds_hook(node)}
        for node in nodes:
            for source in node.all_input_nodes:  # A hook also counts for the uses before it.
                if id(example_of(source)) in hooked:
                    recorder.hide_origin(self._results[source])
            recorder.begin(node)
            result = self._results[node] = self._run_node(node)
            if isinstance(result, Tensor):
                recorder.hold(result)
            recorder.steps[-1].results.extend(map(recorder.memory_of, _tensors(result)))
        for value in reversed(recorder.values):
            value.is_live = value.escapes or bool(value.live_users)
        self._traces.append(
            Trace(self._module, self._mode, recorder.steps, recorder.values, is_recomputed)
        )

    def _run_node(self, node: fx.Node) -> Any:
        example = example_of(node)
        if node.op == "output":
            return self._leave(node)
        if isinstance(example, _SCALARS):  # Running `.item()` again would invent a new symbol.
            return self._stand_in(node, may_write=False) if "item" in str(node.target) else example
        if makes_new_symbols(node):
            return self._stand_in(node, may_write=not is_transparent(node))
        if not is_transparent(node):
            if body := checkpointed_body(node):
                inner = _Interpreter(body, self._mode, self._traces, self._policy, self._products)
                inner.run(is_recomputed=True)
            return self._stand_in(node, may_write=True)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._results.__getitem__)
        called = (
            getattr(type(args[0]), node.target) if isinstance(node.target, str) else node.target
        )
        function = spelled_out(called, self._recorder.value_of, self._policy)
        try:
            with self._recorder:
                result = function(*args, **kwargs)
                return (
                    as_matrix_product(result, self._recorder) if node in self._products else result
                )
        except DataDependentOutputException:  # Dynamo knew the value of a constant tensor.
            return self._stand_in(node, may_write=True)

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
        memories = {}
        for source in node.all_input_nodes:
            pairs = zip(_tensors(example_of(source)), _tensors(self._results[source]), strict=False)
            for example, tensor in pairs:
                self._recorder.steps[-1].reads.append(self._recorder.value_of(tensor))
                memory = self._recorder.expose(tensor)
                if may_write:
                    self._recorder.forget(tensor, example.requires_grad)
                if is_plain_fake(example):
                    memories[storage_id(example)] = memory

        def copy(example: Any) -> Any:
            if not isinstance(example, Tensor):
                return example
            tensor = fake_alias(self._mode, example)  # Dynamo's own must not be edited.
            value = self._recorder.introduce(tensor, example.requires_grad)
            if node.op in ("placeholder", "get_attr"):
                value.memory.placeholder = value.memory.placeholder or node
            if value.is_plain and (shared := memories.get(storage_id(example))):
                value.memory.aliases.append(shared)
                shared.aliases.append(value.memory)
            return tensor

        return tree_map(copy, example_of(node))


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]

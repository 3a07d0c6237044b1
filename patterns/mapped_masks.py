"""Writes a mask that `vmap` builds from index functions with the broadcasting that it ran as.

Within a `vmap`, nodes hold only wrapped tensors. So a fused call could read none of the mask's
small parts, such as the padding, and no region could be given a copy of the nodes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache

import torch
from torch import Tensor, fx

from compile_attn._torch.nodes import example_of
from compile_attn._torch.operators import as_call, tree_map
from compile_attn._torch.transforms import belongs_to_a_transform, is_wrapped
from compile_attn.patterns.describe import has_rule
from compile_attn.patterns.emission.builder import Builder
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.rules.reductions import CONTRACTIONS
from compile_attn.patterns.tracing.derivatives import is_plain_vmap, spans_of_transforms
from compile_attn.patterns.values import Step, Trace, Value


def unmap_masks(traces: Sequence[Trace]) -> bool:
    """Whether there were any. The traces are then out of date."""
    is_changed = False
    for trace in traces:
        steps = {step.node: step for step in trace.steps}
        held = {x.holder.node: x for x in reversed(trace.values) if x.holder}  # Before any edits.
        spans = [[*x] for x in spans_of_transforms(trace.module.graph) if is_plain_vmap(x)]
        for span in reversed(spans):  # A later one may read the result of an earlier one.
            with suppress(Refusal):
                _unmap([steps[x] for x in span], trace, held)
                trace.module.recompile()
                is_changed = True
    return is_changed


def _unmap(span: list[Step], trace: Trace, held: Mapping[fx.Node, Value]) -> None:
    """Raises `Refusal`, and changes nothing, unless the `vmap` is pure and has no gradient."""
    mapped, modes = _mapped_nodes(span), span[0].modes
    _require(all(x.modes._replace(transformed=False) == modes for x in span))
    _require(not any(x.written or x.reads for x in span))
    builder = Builder(trace)
    builder.step = span[-1]

    @cache
    def node_for(value: Value) -> fx.Node:
        if value.holder and value.holder.node not in mapped:
            return builder.tensor(value)
        _require(value.can_be_redone and value.output is None and value.distributed is None)
        _require(value.is_synthetic or (has_rule(value) and value.name not in CONTRACTIONS))
        assert value.op is not None
        arguments = tree_map(lambda x: node_for(x) if isinstance(x, Value) else x, value.arguments)
        args, kwargs = as_call(value.op, arguments)
        node = builder.call_anew(value.op, *args, **kwargs)
        _require(example_of(node).dtype == value.dtype)  # Autocast sees this operator anew.
        return node

    results = [x for x in mapped if not mapped.keys() >= x.users.keys()]
    _require(all(x in held and not held[x].requires_grad for x in results))
    with builder.transaction():
        unmapped = {x: node_for(held[x]) for x in results}
    for old, new in unmapped.items():
        old.replace_all_uses_with(new)
    for node in reversed(mapped):
        trace.module.graph.erase_node(node)


def _mapped_nodes(span: list[Step]) -> dict[fx.Node, None]:
    """Those that need the `vmap`. The others can stay where they are."""
    mapped: dict[fx.Node, None] = {}
    for node in (step.node for step in span):
        example = example_of(node)
        is_mapped = isinstance(example, Tensor) and is_wrapped(example)
        if is_mapped or belongs_to_a_transform(node) or mapped.keys() & node.all_input_nodes:
            _require(not isinstance(example, torch.SymInt))  # A new node might need it.
            mapped[node] = None
    return mapped


def _require(condition: bool) -> None:
    if not condition:
        raise Refusal(Reason.TRANSFORMED)

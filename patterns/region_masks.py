"""Copies the nodes that build a mask into the regions that read it.

A region's body sees only its operands, so a mask that is built before it would stay a dense tensor.
With the nodes in the body it is a formula like any other. Where no fused call takes the formula
over, the body goes back to its operand.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from compile_attn._torch.fakes import (
    fake_alias,
    fake_execution,
    is_distributed,
    is_plain_fake,
    symbol_of,
    typical_of,
)
from compile_attn._torch.nodes import (
    example_of,
    is_erased,
    is_snapshot,
    is_transparent,
    makes_new_symbols,
)
from compile_attn._torch.regions import Region, region_of
from compile_attn.patterns.describe import has_rule
from compile_attn.patterns.recognition.candidates import find_candidates
from compile_attn.patterns.values import Memory, Step, Trace, Value


@dataclass(frozen=True)
class _Recipe:
    """How a graph builds a mask."""

    steps: list[Step]  # To be copied, in order.
    leaves: list[fx.Node]  # The small tensors and the sizes that those read.


@dataclass(frozen=True)
class CopiedMask:
    """One mask that has been copied into the bodies that `calls` share."""

    calls: list[Region]
    recipe: _Recipe
    mask: fx.Node
    operands: list[fx.Node]  # The mask's placeholder in each body.
    copies: list[dict[fx.Node, fx.Node]]  # For each body, by original. Leaves are placeholders.

    def settle(self) -> None:
        """After the rewrite, keep only the form of the mask that the bodies still need."""
        region, edits = self.calls[0], {step.node for step in self.recipe.steps if step.written}
        originals = [step.node for step in self.recipe.steps]
        for operand, copies in zip(self.operands, self.copies, strict=True):
            copied = [copies[x] for x in originals]
            for user in [x for x in copies[self.mask].users if x not in copied]:
                user.replace_input_with(copies[self.mask], operand)
            _erase_unused(copied, {copies[x] for x in edits})
        ours = {*self.operands, *(each[x] for each in self.copies for x in self.recipe.leaves)}
        inputs = zip(*map(region.inputs_of, region.bodies), strict=True)
        for n, placeholders in reversed(list(enumerate(inputs))):
            if all(x in ours and not x.users and _is_tensor(x) for x in placeholders):
                self._drop_operand(n, placeholders)
        _erase_unused(originals, edits)
        for module in (*region.bodies, region.node.graph.owning_module):
            assert module is not None
            module.recompile()

    def _drop_operand(self, n: int, placeholders: Sequence[fx.Node]) -> None:
        operand = self.calls[0].operands[n]
        for call in self.calls:
            call.set_operands(call.operands[:n] + call.operands[n + 1 :])
        _erase_unused([*placeholders, *[operand] * is_snapshot(operand)], set())


def copy_masks(traces: Sequence[Trace]) -> Iterator[CopiedMask]:
    """Copy masks one region deeper. If there were any, the traces are then out of date."""
    by_module = {trace.module: trace for trace in traces}
    masks = _mask_inputs(traces) if len(traces) > 1 else set()
    for trace in traces if masks else ():  # Bodies come first, so each is still as it was traced.
        calls_of: dict[fx.GraphModule, list[Region]] = defaultdict(list)
        for region in filter(None, (region_of(step.node) for step in trace.steps)):
            calls_of[region.bodies[0]].append(region)
        snapshots: dict[fx.Node, fx.Node] = {}
        for calls in calls_of.values():
            region = calls[0]
            inner = [by_module[x] for x in region.bodies if x in by_module]
            if len(inner) < len(region.bodies) or _is_called_elsewhere(calls, traces):
                continue
            for n, given in enumerate(zip(*map(region.inputs_of, region.bodies), strict=True)):
                mask = region.operands[n]
                if masks.isdisjoint(given) or any(x.operands[n] is not mask for x in calls):
                    continue
                if recipe := _recipe_for(mask, trace, inner[0].steps[0]):
                    yield _copy(calls, recipe, mask, list(given), trace, snapshots)


def _mask_inputs(traces: Sequence[Trace]) -> set[fx.Node]:
    """The placeholders that lead to scores with no product between, perhaps in a nested region."""
    found = set()
    for trace in traces[:-1]:
        behind = (x for each in find_candidates(trace) if each.softmaxes for x in each.upstream)
        # Not by their memory, which two may share: a mask that has been copied would stay found.
        found |= {x.step.node for x in behind if x.step.node.op == "placeholder"}
        for region in filter(None, (region_of(step.node) for step in trace.steps)):
            for body in region.bodies:
                pairs = zip(region.operands, region.inputs_of(body), strict=True)
                found |= {operand for operand, given in pairs if given in found}
    return found


def _is_called_elsewhere(calls: list[Region], traces: Sequence[Trace]) -> bool:
    regions = filter(None, (region_of(step.node) for x in traces for step in x.steps))
    return sum(x.bodies[0] is calls[0].bodies[0] for x in regions) > len(calls)


def _recipe_for(mask: fx.Node, trace: Trace, within: Step) -> _Recipe | None:
    """None unless running some nodes again `within` a body gives `mask` from small tensors."""
    steps = {step.node: step for step in trace.steps}
    made: dict[Step, list[Value]] = defaultdict(list)
    writers: dict[Memory, list[fx.Node]] = defaultdict(list)
    for value in trace.values:
        made[value.step].append(value)
    for step in trace.steps:
        for memory in step.written:
            writers[memory].append(step.node)
    copied, leaves, reached = set(), [], [mask]
    for node in reached:
        if node not in steps:
            return None
        step = steps[node]
        if isinstance(example_of(node), torch.SymInt):
            leaves.append(node)
            continue
        example, values = example_of(node), [x for x in made[step] if x.op is not None]
        is_plain = is_plain_fake(example) and not is_distributed(example)
        if isinstance(example, Tensor) and (example.requires_grad or not is_plain):
            return None
        edits = [x for memory in step.results for x in writers[memory]]
        is_synthetic = bool(values) and all(x.is_synthetic for x in values)
        is_needed = node is mask or edits or _is_dense(node, mask) or not _is_tensor(node)
        if is_needed or is_synthetic:
            if not _can_be_copied(step, values, within):
                return None
            copied.add(step)
            reached += [x for x in dict.fromkeys(node.all_input_nodes + edits) if x not in reached]
        else:
            leaves.append(node)
    first_use = min(steps[x].time for x in mask.users if x in steps and steps[x] not in copied)
    if any(step.time > first_use for step in copied):
        return None
    if not _is_dense(mask, mask) and any(map(_is_tensor, leaves)):
        return None
    sizes = _symbols_of([*leaves, *(step.node for step in copied)], trace)
    if sizes is None:
        return None
    return _Recipe(sorted(copied, key=lambda x: x.time), list(dict.fromkeys(sizes + leaves)))


def _can_be_copied(step: Step, values: list[Value], within: Step) -> bool:
    if not is_transparent(step.node) or makes_new_symbols(step.node) or step.reads:
        return False
    if step.modes._replace(grad=within.modes.grad) != within.modes:
        return False
    is_random = any(torch.Tag.nondeterministic_seeded in x.op.tags for x in values if x.op)
    return not is_random and all(has_rule(x) or x.is_synthetic for x in values)


def _is_dense(node: fx.Node, mask: fx.Node) -> bool:
    """Whether `node` has rows and columns, as many as `mask` or more."""
    if not _is_tensor(node):
        return False
    sides, least = ([*map(typical_of, example_of(x).shape[-2:])] for x in (node, mask))
    if len(sides) < 2 or len(least) < 2 or min(least) < 2:
        return False
    return min(sides) >= min(least) and max(sides) >= max(least)


def _symbols_of(nodes: list[fx.Node], trace: Trace) -> list[fx.Node] | None:
    """The placeholders for the symbols in these nodes' sizes. A body needs each as an operand."""
    symbols = set()
    for example in map(example_of, nodes):
        is_tensor = isinstance(example, Tensor)
        sizes = (*example.shape, *example.stride()) if is_tensor else (example,)
        symbols |= {s for x in sizes if isinstance(x, torch.SymInt) for s in _free_in(x)}
    inputs = trace.module.graph.find_nodes(op="placeholder")
    found = {
        symbol_of(x): node for node in inputs if isinstance(x := example_of(node), torch.SymInt)
    }
    return [x for key, x in found.items() if key in symbols] if symbols <= found.keys() else None


def _copy(
    calls: list[Region],
    recipe: _Recipe,
    mask: fx.Node,
    operands: list[fx.Node],
    trace: Trace,
    snapshots: dict[fx.Node, fx.Node],
) -> CopiedMask:
    region = calls[0]
    copies: list[dict[fx.Node, fx.Node]] = [{} for _ in region.bodies]
    for leaf in recipe.leaves:
        if _is_tensor(leaf) and leaf not in snapshots:
            snapshots[leaf] = _snapshot_of(leaf, trace)
        given = snapshots.get(leaf, leaf)
        columns = zip(*(x.operands for x in calls), strict=True)
        place = next((n for n, x in enumerate(columns) if set(x) == {given}), None)
        for body, each in zip(region.bodies, copies, strict=True):
            each[leaf] = _new_input(body, given) if place is None else region.inputs_of(body)[place]
        for call in calls if place is None else ():
            call.set_operands([*call.operands, given])
    for body, operand, each in zip(region.bodies, operands, copies, strict=True):
        with body.graph.inserting_before(_first_call(body.graph)):
            for step in recipe.steps:
                each[step.node] = body.graph.node_copy(step.node, each.__getitem__)
        operand.replace_all_uses_with(each[mask])
    return CopiedMask(calls, recipe, mask, operands, copies)


def _snapshot_of(leaf: fx.Node, trace: Trace) -> fx.Node:
    """A private copy: backward now reads the leaf, and no two operands may share memory."""
    graph, snapshot = leaf.graph, torch.ops.compile_attn.snapshot.default
    with graph.inserting_before(_first_call(graph) if leaf.op == "placeholder" else leaf.next):
        node = graph.call_function(snapshot, (leaf,))
    with fake_execution(trace.fake_mode):
        node.meta["example_value"] = snapshot(fake_alias(trace.fake_mode, example_of(leaf)))
    return node


def _new_input(body: fx.GraphModule, like: fx.Node) -> fx.Node:
    with body.graph.inserting_before(_first_call(body.graph)):
        node = body.graph.placeholder(f"mask_part_{like.name}")
    node.target, node.meta["example_value"] = node.name, example_of(like)
    return node


def _erase_unused(nodes: list[fx.Node], edits: set[fx.Node]) -> None:
    """Erase those that nothing reads. An edit in place stays if any of `nodes` is still read."""
    nodes = [x for x in nodes if not is_erased(x)]
    is_read = any(user not in nodes for x in nodes for user in x.users)
    for node in reversed(nodes):
        if not node.users and not (is_read and node in edits):
            node.graph.erase_node(node)


def _first_call(graph: fx.Graph) -> fx.Node:
    return next(x for x in graph.nodes if x.op != "placeholder")


def _free_in(size: torch.SymInt) -> set[object]:
    return set(getattr(symbol_of(size), "free_symbols", ()))


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(example_of(node), Tensor)

"""Adds nodes to a Dynamo graph. Nothing that was there changes until `finish`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx

from compile_attn._torch.dtensors import is_redistribution
from compile_attn._torch.fakes import fake_execution, is_distributed, symbol_of
from compile_attn._torch.nodes import example_of, makes_dual_of_view
from compile_attn._torch.operators import as_call, tree_leaves, tree_map, written_arguments
from compile_attn._torch.transforms import announce_dual_levels, is_wrapped, transform_entered_by
from compile_attn.patterns import meshes
from compile_attn.patterns.axes import same
from compile_attn.patterns.emission.dead_code import removing_dead_code
from compile_attn.patterns.emission.sizes import Sizes
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.values import Step, Trace, Value

aten = torch.ops.aten

MADE_FROM = "compile_attn_made_from"  # Leads diagnostics from a copy to the user's tensor.
_INHERITED_META = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom")
_SIZE_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}


class Changes(NamedTuple):
    """What a transaction has done so far."""

    added: Callable[[], list[fx.Node]]
    bypassed: Callable[[], list[Value]]


class Builder:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._graph = trace, trace.module.graph
        self.step = trace.steps[0]  # New nodes go before it.
        self.has_backward = False  # Whether what is being added will be differentiated.
        self._examples: dict[fx.Node, Any] = {}
        self._contents: dict[fx.Node, Value] = {}  # The program may edit a tensor between sites.
        self._added: list[fx.Node] = []
        self._held: dict[Value, None] = {}  # What the added nodes read.
        self._bypassed: dict[Value, None] = {}  # What they compute in the program's stead.
        self._replaced: list[Value] = []
        self._shared: dict[Hashable, tuple[Step, fx.Node]] = {}
        self._replacements: list[tuple[fx.Node, fx.Node]] = []
        self._sizes = Sizes(trace)

    @contextmanager
    def transaction(self) -> Iterator[Changes]:
        """On an error, what was done within it is undone. It yields a view of that."""
        added, replacements = len(self._added), len(self._replacements)
        held, bypassed, replaced = len(self._held), len(self._bypassed), len(self._replaced)
        try:
            yield Changes(lambda: self._added[added:], lambda: list(self._bypassed)[bypassed:])
        except Exception:
            while len(self._added) > added:
                self._graph.erase_node(self._added.pop())
            while len(self._replaced) > replaced:
                self._replaced.pop().is_replaced = False
            del self._replacements[replacements:]
            for values, count in ((self._held, held), (self._bypassed, bypassed)):
                while len(values) > count:
                    values.popitem()
            kept = set(self._added)
            self._shared = {key: x for key, x in self._shared.items() if x[1] in kept}
            raise

    @contextmanager
    def at(self, step: Step) -> Iterator[None]:
        """For nodes that stand before another step, and that backward does not read."""
        before = self.step, self.has_backward
        self.step, self.has_backward = step, False
        try:
            yield
        finally:
            self.step, self.has_backward = before

    def bypass(self, results: Iterable[Value]) -> list[Value]:
        """Notes, and returns, what lies between `results` and the tensors that new nodes read."""
        found, reached = [], list(results)
        for value in reached:
            is_known = value in self._held or value in self._bypassed or value.is_replaced
            if value.op is not None and not is_known:
                self._bypassed[value] = None
                found.append(value)
                reached += value.inputs
        return found

    def finish(self) -> None:
        if not self._replacements:
            return
        with removing_dead_code(self._trace, {value.step for value in self._bypassed}):
            for old, new in dict(self._replacements).items():  # The last for each node wins.
                old.replace_all_uses_with(new)
                if getattr(example_of(old), "requires_grad", False):
                    self._mark_differentiable(new)
        levels = ([*map(transform_entered_by, x.step.modes.entered)] for x in self._replaced)
        if any("dual" in kinds and "jvp" not in kinds for kinds in levels):
            announce_dual_levels(self._graph)
        self._trace.module.recompile()

    def _mark_differentiable(self, node: fx.Node) -> None:
        """A nested region gives no gradient to a result whose example has none."""
        with fake_execution(self._trace.fake_mode):
            node.meta["example_value"] = example_of(node).detach().requires_grad_()

    def example(self, node: fx.Node) -> Any:
        return self._examples[node] if node in self._examples else example_of(node)

    def call_anew(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        args, kwargs = tree_map(self._argument, (args, kwargs))
        like = self._distributed_among(args, kwargs)
        if like and getattr(target, "__module__", None) != meshes.__name__:
            target = meshes.STAND_INS.get(target, target)
            args, kwargs = fx.node.map_arg((args, kwargs), lambda x: self._on_mesh(x, like))
        examples = fx.node.map_arg((args, kwargs), self.example)
        try:
            with fake_execution(self._trace.fake_mode), torch.no_grad():
                example = target(*examples[0], **examples[1])
        except RuntimeError as error:
            if like is None:
                raise
            raise Refusal(Reason.TRANSFORMED, f"DTensor cannot do {target} here") from error
        with self._graph.inserting_before(self.step.node):
            node = self._graph.call_function(target, args, kwargs)
        node.meta = {key: x for key, x in self.step.node.meta.items() if key in _INHERITED_META}
        node.meta["example_value"] = example
        self._added.append(node)
        return node

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        """A pure call. Sites that make the same one, such as layers with one mask, share it."""
        args, kwargs = tree_map(self._argument, (args, kwargs))
        nodes = (x for x in tree_leaves((args, kwargs)) if isinstance(x, fx.Node))
        key = (target, repr(args), repr(kwargs), tuple(map(self._contents.get, nodes)))
        return self.shared(key, lambda: self.call_anew(target, *args, **kwargs))

    def shared(self, key: Hashable, make: Callable[[], fx.Node]) -> fx.Node:
        """The node for `key`, which is made unless one stands earlier, under the same modes."""
        key = (key, self.step.modes)
        if key not in self._shared or self._shared[key][0].time > self.step.time:
            self._shared[key] = (self.step, make())
        return self._shared[key][1]

    @contextmanager
    def unshared(self) -> Iterator[None]:
        """For nodes whose memory the program gets: it may edit one of two equal results."""
        before, self._shared = self._shared, {}
        try:
            yield
        finally:
            self._shared = before

    def may_change(self, value: Value) -> bool:
        """Between this call and its backward pass. A checkpoint reads its inputs again anyway."""
        return self.has_backward and value.memory.is_the_callers and not self._trace.is_recomputed

    def kept(self, value: Value) -> fx.Node:
        """A node that holds `value` here, and that nobody overwrites before backward."""
        return self.snapshot(value) if self.may_change(value) else self.tensor(value)

    def snapshot(self, value: Value) -> fx.Node:
        """A copy of `value` that nobody else has."""
        copy = partial(self.call_anew, torch.ops.compile_attn.snapshot.default)
        return self.shared(("snapshot", value), lambda: self.mapped(copy, value))

    def mapped(self, pointwise: Callable[[fx.Node], fx.Node], value: Value) -> fx.Node:
        """`pointwise` of the value, which is not computed anew along dimensions that it repeats."""
        whole = x = self._holder(value)
        if not value.requires_grad and value.distributed is None:
            for dim in (n for n, stride in enumerate(value.strides) if same(stride, 0)):
                x = self.call(aten.slice.Tensor, x, dim, 0, 1)
        found = pointwise(x)
        found.meta[MADE_FROM] = whole.name
        return found if x is whole else self.call(aten.expand.default, found, list(value.shape))

    def tensor(self, value: Value) -> fx.Node:
        """A node that holds `value` here, and that the graph does not overwrite before backward."""
        if not (value.is_overwritten and self.step.modes.grad):
            return self._holder(value)
        if value.memory.placeholder is not None and self.has_backward:
            return self.snapshot(value)
        # Only autograd has to be convinced. Inductor drops the copy.
        return self.shared(
            ("clone", value), lambda: self.call_anew(aten.clone.default, self._holder(value))
        )

    def is_distributed(self, node: fx.Node) -> bool:
        return is_distributed(self.example(node))

    def _distributed_among(self, *arguments: Any) -> fx.Node | None:
        nodes = (x for x in tree_leaves(arguments) if isinstance(x, fx.Node))
        return next(filter(self.is_distributed, nodes), None)

    def _on_mesh(self, node: fx.Node, like: fx.Node) -> fx.Node:
        is_local = isinstance(self.example(node), Tensor) and not self.is_distributed(node)
        return self.call(meshes.replicated, node, like) if is_local else node

    def _placed_like(self, value: Value, node: fx.Node) -> fx.Node:
        """`node` with the placements of `value`: the program may go on with its rank's shard."""
        if value.distributed is None:
            return node
        if value.holder and all(map(is_redistribution, value.holder.node.users)):
            return node  # It goes there directly.
        if (
            self.is_distributed(node)
            and self.example(node).placements == value.distributed.placements
        ):
            return node
        if (shards := meshes.shards_of(value.distributed)) is None:
            raise Refusal(Reason.TRANSFORMED, f"a result of {value.distributed.placements}")
        return self.call(meshes.placed, node, shards)

    def _holder(self, value: Value) -> fx.Node:
        if not value.is_reachable_at(self.step):
            raise Refusal(Reason.OVERWRITTEN)
        self._held[value] = None
        if value.holder is None:
            return self.shared(value, lambda: self._redo(value, self.tensor))
        node = value.holder.node
        self._contents[node] = value
        if value.distributed is not None:
            return node
        with fake_execution(self._trace.fake_mode):  # `transpose_` changes Dynamo's example.
            self._examples[node] = torch.empty_strided(
                value.shape, value.strides, dtype=value.dtype, device=value.device
            )
        if makes_dual_of_view(node):  # AOTAutograd fails on a view of it.
            return self.call(aten.clone.default, node)
        # Whoever looks at the arguments of our nodes must find plain examples there.
        return self.call(aten.alias.default, node) if is_wrapped(example_of(node)) else node

    def replace(self, value: Value, node: fx.Node) -> None:
        """Put `node` in the place of `value`, and redo the rest of a composite node on top."""
        self.step = value.step
        redone = {value: node}
        later = [value]
        for each in later:
            later += [x for x in each.users if x.step is value.step and x not in later]
        for each in sorted(later, key=lambda x: x.number):
            if each is not value and each.is_live:
                if each.in_place or not each.can_be_redone:
                    raise Refusal(Reason.OVERWRITTEN)
                redone[each] = self._redo(each, lambda x: redone.get(x) or self.tensor(x))
            self._replaced += [each] * (not each.is_replaced)
            each.is_replaced = True
            if each.holder is not None and each in redone:
                self._replacements.append((each.holder.node, self._placed_like(each, redone[each])))

    def number(self, symbol: Any) -> fx.Node | int:
        """A node that computes a sympy expression of sizes, or that holds a Python float."""
        if isinstance(symbol, int | sympy.Integer):
            return int(symbol)
        if found := self._sizes.find(symbol, self.step):
            (_, step, dim), factor = found
            node = step.node if dim is None else self.call(aten.sym_size.int, step.node, dim)
            return node if factor == 1 else self.call(operator.floordiv, node, factor)
        combine = _SIZE_ARITHMETIC.get(type(symbol).__name__)
        if combine is None or not symbol.is_integer:
            raise Refusal(Reason.SIZE, f"the graph does not have {symbol}")
        return reduce(lambda a, b: self.call(combine, a, b), map(self.number, symbol.args))

    def _argument(self, x: Any) -> Any:
        is_symbolic = isinstance(x, torch.SymInt | torch.SymFloat)
        return self.number(symbol_of(x)) if is_symbolic else x

    def _redo(self, value: Value, tensor: Callable[[Value], fx.Node]) -> fx.Node:
        assert value.op is not None
        arguments = tree_map(lambda x: tensor(x) if isinstance(x, Value) else x, value.arguments)
        args, kwargs = as_call(value.op, arguments)
        if written_arguments(value.op):
            args[0] = self.call_anew(aten.clone.default, args[0])
        # Our own views may have other strides than those that the trace saw.
        is_reshape = value.name in ("view", "_unsafe_view") and "size" in arguments
        node = self.call_anew(aten.reshape.default if is_reshape else value.op, *args, **kwargs)
        if value.output is None:
            return node
        return self.call_anew(operator.getitem, node, value.output)

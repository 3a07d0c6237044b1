"""Turns the ATen operators that run on fake tensors into pure values.

An edit of a view gives each tensor behind it a new value, "written_through". Other views are then
taken anew from those, when they are next read.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor, fx

from compile_attn._torch.fakes import is_distributed, is_plain_fake, known_number, storage_id
from compile_attn._torch.operators import (
    TorchDispatchMode,
    arguments_of,
    is_composite,
    name_of,
    tree_leaves,
    written_arguments,
)
from compile_attn.patterns.rules.reductions import MATRIX_BY_VECTOR
from compile_attn.patterns.tracing.added_products import with_sum_apart
from compile_attn.patterns.tracing.chunked_bands import with_chunked_band
from compile_attn.patterns.tracing.relative_keys import with_relative_keys
from compile_attn.patterns.tracing.relative_values import with_relative_values
from compile_attn.patterns.values import Memory, Modes, Step, Value

# These take only the shape, type and device of their first argument.
_IGNORE_CONTENTS = frozenset(
    {f"{kind}_like" for kind in ("empty", "zeros", "ones", "full", "rand", "randn")}
    | {f"new_{kind}" for kind in ("empty", "zeros", "ones", "full")}
    | {"fill", "zero", "copy"}
)
_IN_PLACE_DUNDERS = {"__iand__": "bitwise_and", "__ior__": "bitwise_or", "__ixor__": "bitwise_xor"}


class Recorder(TorchDispatchMode):
    """A dispatch mode that records each operator as a `Value`, and each write to memory."""

    def __init__(self, vendor_casts: Collection[str]) -> None:
        super().__init__()
        self._vendor_casts = vendor_casts
        self.steps: list[Step] = []
        self.values: list[Value] = []
        self._clock = count()
        # Keeping the tensors alive keeps their ids, and those of their storages, unique.
        self._tensors: dict[Value, Tensor] = {}
        self._aliases: list[Tensor] = []
        self._current: dict[int, Value] = {}  # By the id of a tensor.
        self._holders: dict[int, Step] = {}
        self._memories: dict[int, Memory] = {}
        # By the id of a view: the tensor that it was taken from, and how.
        self._parents: dict[Memory, dict[int, tuple[Tensor, Value]]] = defaultdict(dict)

    def begin(self, node: fx.Node, entered: tuple[fx.Node, ...]) -> None:
        """Start the step of a Dynamo node, under the transforms that these have `entered`."""
        previous = self.steps[-1] if self.steps else None
        self.steps.append(Step(node, next(self._clock), Modes.current(entered), previous))

    def hold(self, tensor: Tensor) -> None:
        """Record that the current node returned `tensor`."""
        if tensor.requires_grad and not self.value_of(tensor).requires_grad:  # A new leaf.
            self.forget(tensor, requires_grad=True)
        self.value_of(tensor).holder = self._holders.setdefault(id(tensor), self.steps[-1])

    def memory_of(self, tensor: Tensor) -> Memory:
        return self._memories.setdefault(
            storage_id(tensor) if is_plain_fake(tensor) else id(tensor), Memory()
        )

    def introduce(self, tensor: Tensor, requires_grad: bool) -> Value:
        """A new value for a tensor whose origin we do not see."""
        return self._new(tensor, next(self._clock), requires_grad=requires_grad)

    def value_of(self, tensor: Tensor) -> Value:
        """The value that `tensor` holds now, after any writes to its memory."""
        if id(tensor) not in self._current:
            return self.introduce(tensor, _is_differentiable(tensor))
        value = self._current[id(tensor)]
        if not value.is_overwritten:
            return value
        if link := self._parents[value.memory].get(id(tensor)):
            return self._view_again(tensor, *link)
        for written in value.memory.writes:  # Through an unrelated tensor, or by unseen code.
            if written is not None:
                written.escapes = True
        return self._new(
            tensor, value.memory.write_times[-1], requires_grad=_is_differentiable(tensor)
        )

    def alias(self, tensor: Tensor, other: Tensor) -> Tensor:
        """Record that `other` is `tensor` with other placements, and return it."""
        value = self._current[id(other)] = self.value_of(tensor)
        self._memories[storage_id(other)] = value.memory
        self._aliases.append(other)
        return other

    def tensor_of(self, value: Value) -> Tensor | None:
        """The tensor that holds `value` now."""
        tensor = self._tensors[value]
        is_current = self._current[id(tensor)] is value and not value.is_overwritten
        return tensor if is_current else None

    def expose(self, tensor: Tensor) -> Memory:
        """Record that code which we do not see reads `tensor`."""
        value = self.value_of(tensor)
        value.escapes = True
        return value.memory

    def hide_origin(self, tensor: Tensor) -> None:
        """Cut `tensor` off from its origin, so that no reader computes it in its stead."""
        if (value := self.value_of(tensor)).op is not None:
            value.escapes = True
            self.introduce(tensor, value.requires_grad)

    def forget(self, tensor: Tensor, requires_grad: bool) -> None:
        """Record that code which we do not see may have changed `tensor`."""
        value = self.value_of(tensor)
        self._write(value.memory, None)
        self.introduce(tensor, requires_grad or value.requires_grad)

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim":  # A question about a tensor, such as its device.
            return op(*args, **kwargs)
        name = name_of(op)
        if name in self._vendor_casts:
            with self:
                return args[0].to(args[1], copy=True)
        if name == "_to_copy" and not isinstance(args[0], Tensor):  # vmap converts numbers so.
            with self:
                return torch.scalar_tensor(args[0], dtype=kwargs["dtype"])
        if name == MATRIX_BY_VECTOR and "out" not in kwargs and not any(map(is_distributed, args)):
            with self:
                return torch.mm(args[0], args[1].unsqueeze(1)).squeeze(1)
        if op is torch.ops.aten.bmm.default:
            with self:
                for respell in (with_relative_keys, with_relative_values, with_chunked_band):
                    if (found := respell(args[0], args[1], self)) is not None:
                        return found
        if op is torch.ops.aten.baddbmm.default:
            with self:
                if (found := with_sum_apart(self, *args, **kwargs)) is not None:
                    return found
        if is_composite(op):  # Autograd, which would have expanded it, is off.
            with self:
                return op.decompose(*args, **kwargs)
        given = arguments_of(op, args, kwargs)
        arguments = {key: self._values_in(x) for key, x in given.items()}
        result = op(*args, **kwargs)
        if written := written_arguments(op):
            self._record_writes(op, arguments, {key: given[key] for key in written})
        else:
            results = enumerate(result) if isinstance(result, list | tuple) else [(None, result)]
            for output, tensor in results:
                if isinstance(tensor, Tensor):
                    value = self._record(tensor, op, name, arguments, output=output)
                    if op.is_view and value.memory is value.source.memory and tensor is not args[0]:
                        self._parents[value.memory][id(tensor)] = (args[0], value)
        return result

    def _values_in(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [self._values_in(x) for x in argument]
        return self.value_of(argument) if isinstance(argument, Tensor) else argument

    def _record_writes(self, op: Any, arguments: dict[str, Any], written: dict[str, Any]) -> None:
        name = name_of(op)
        twin = _IN_PLACE_DUNDERS.get(name, name.removesuffix("_"))
        target = written.get("self")
        if twin != name and len(written) == 1 and isinstance(target, Tensor):
            if torch.Tag.inplace_view in op.tags:
                self._parents.pop(arguments["self"].memory, None)
            self._edit(target, op, twin, arguments)
            return
        for value in _flat(arguments):
            value.escapes = True
        for tensor in tree_leaves(written):
            if tensor is not None:
                self._write(self.value_of(tensor).memory, None)

    def _edit(self, target: Tensor, op: Any, name: str, arguments: dict[str, Any]) -> None:
        """Record an in-place operator, and a new value for each tensor that `target` views."""
        links, behind, tensor = self._parents[arguments["self"].memory], [], target
        while id(tensor) in links:
            tensor, view = links[id(tensor)]
            behind.append((tensor, self.value_of(tensor), view))
        part = self._record(target, op, name, arguments, in_place=True)
        self._write(part.memory, part)
        for tensor, old, view in behind:
            inputs = {"self": old, "part": part}
            old.memory.is_edited_in_part |= part.numel < old.numel
            part = self._record(
                tensor, op, "written_through", inputs, part.time, in_place=True, view=view
            )

    def _view_again(self, tensor: Tensor, parent: Tensor, view: Value) -> Value:
        """Take a view anew from its parent, which was edited since."""
        source = self.value_of(parent)
        arguments = view.arguments | {next(iter(view.arguments)): source}
        value = self._record(
            tensor, view.op, view.name, arguments, source.time, in_place=True, output=view.output
        )
        value.step = view.step  # Its grad mode decides whether the view is detached.
        return value

    def _record(
        self,
        tensor: Tensor,
        op: Any,
        name: str,
        arguments: dict[str, Any],
        time: int | None = None,
        **facts: Any,
    ) -> Value:
        inputs = tuple(_flat(arguments))
        if name in _IGNORE_CONTENTS:
            inputs = inputs[1:]
        is_literal = name in ("lift_fresh", "lift_fresh_copy")
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        value = self._new(
            tensor,
            next(self._clock) if time is None else time,
            op=op,
            name=name,
            arguments=arguments,
            inputs=inputs,
            literal=known_number(tensor) if is_literal else None,
            requires_grad=_is_differentiable(tensor)
            and name != "detach"
            and not is_literal
            and any(x.requires_grad for x in inputs),
            is_synthetic=is_literal or (not is_random and all(x.is_synthetic for x in inputs)),
            **facts,
        )
        for source in inputs:
            source.users.append(value)
        return value

    def _new(self, tensor: Tensor, time: int, **facts: Any) -> Value:
        is_plain, memory = is_plain_fake(tensor), self.memory_of(tensor)
        shape, strides = (
            (tuple(tensor.shape), tensor.stride())
            if not tensor.is_nested and tensor.layout == torch.strided
            else ((), ())
        )
        facts |= {"step": self.steps[-1], "time": time, "number": len(self.values)}
        value = Value(shape, strides, tensor.dtype, tensor.device, memory=memory, **facts)
        value.is_plain, value.holder = is_plain, self._holders.get(id(tensor))
        value.distributed = tensor if is_distributed(tensor) else None
        self._current[id(tensor)], self._tensors[value] = value, tensor
        self.values.append(value)
        return value

    def _write(self, memory: Memory, value: Value | None) -> None:
        time = value.time if value else next(self._clock)
        reached = [memory]
        for each in reached:
            if value is None:  # The shapes may have changed too.
                self._parents.pop(each, None)
            each.writes.append(value)
            each.write_times.append(time)
            self.steps[-1].written.append(each)
            reached += [alias for alias in each.aliases if alias not in reached]


def _flat(arguments: dict[str, Any]) -> Iterator[Value]:
    for argument in arguments.values():
        for x in argument if isinstance(argument, list) else [argument]:
            if isinstance(x, Value):
                yield x


def _is_differentiable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()

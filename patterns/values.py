"""The recorded program: pure ATen values, and when the Dynamo graph holds each in a tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from compile_attn._torch.fakes import (
    FakeTensorMode,
    autocast_devices,
    is_under_transform,
    typical_of,
)
from compile_attn._torch.flex import is_flex_call
from compile_attn._torch.nodes import example_of, location_of
from compile_attn._torch.operators import Operator, tree_leaves
from compile_attn._torch.transforms import samples_of, transform_entered_by

Size = int | torch.SymInt
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
READABLE = (*FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class Modes(NamedTuple):
    """The grad, autocast and functorch state under which a node ran."""

    grad: bool
    autocast: tuple[torch.dtype | None, ...]
    transformed: bool  # By a transform that the trace runs under too.
    entered: tuple[fx.Node, ...] = ()  # The starts of those that it leaves out, outermost first.

    @classmethod
    def current(cls, entered: tuple[fx.Node, ...] = ()) -> Modes:
        autocast = tuple(
            torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
            for device in autocast_devices()
        )
        return cls(torch.is_grad_enabled(), autocast, is_under_transform(), entered)

    @property
    def has_tangents(self) -> bool:
        return any(transform_entered_by(x) == "dual" for x in self.entered)

    @property
    def differentiates(self) -> bool:
        return self.grad or self.has_tangents

    @property
    def batch_sizes(self) -> list[Size]:
        """Those of the `vmap`s."""
        sizes = (samples_of(x) for x in self.entered if transform_entered_by(x) == "vmap")
        return [example_of(x) if isinstance(x, fx.Node) else x for x in sizes]


@dataclass(frozen=True, eq=False)
class Step:
    """One node of the Dynamo graph, as it ran."""

    node: fx.Node
    time: int  # All that the step records is later than this, and earlier than the next step.
    modes: Modes
    previous: Step | None = field(default=None, repr=False)
    reads: list[Value] = field(default_factory=list)  # Only of a node that we cannot see into.
    results: list[Memory] = field(default_factory=list)  # In which the node's tensors lie.
    written: list[Memory] = field(default_factory=list)

    @property
    def location(self) -> str:
        return location_of(self.node)

    @property
    def stores_no_pairs(self) -> bool:
        """Whether its values are only our spelling of a kernel, which computes visible pairs."""
        return is_flex_call(self.node)


@dataclass(eq=False)
class Memory:
    """The storage that a tensor shares with its views, and the writes to it."""

    placeholder: fx.Node | None = None  # If it belongs to the caller of the graph.
    writes: list[Value | None] = field(default_factory=list)  # None: by code that we do not see.
    write_times: list[int] = field(default_factory=list)
    aliases: list[Memory] = field(default_factory=list)  # Through nodes that we cannot see into.
    is_edited_in_part: bool = False
    is_returned: bool = False

    @property
    def is_the_callers(self) -> bool:
        """Whether the caller of the graph has it, and so may change it before backward."""
        return any(x.placeholder or x.is_returned for x in (self, *self.aliases))


@dataclass(eq=False, repr=False)
class Value:
    """The contents of a tensor at one time. An in-place operator makes a new value."""

    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device
    step: Step
    time: int  # From when on the tensor holds it.
    memory: Memory
    number: int  # In the record. It is higher than those of the inputs.
    op: Operator | None = None  # None: an input, or something that we cannot see into.
    name: str = ""  # Of the operator. An in-place one goes by its pure twin.
    arguments: dict[str, Any] = field(default_factory=dict)  # With values in place of tensors.
    output: int | None = None  # Which, of several.
    inputs: tuple[Value, ...] = ()  # The arguments whose contents matter.
    users: list[Value] = field(default_factory=list)
    holder: Step | None = None  # The first Dynamo node that returns the tensor.
    view: Value | None = None  # For "written_through": how the edited view was taken.
    literal: Any = None  # The number in a one-element tensor that the program spells out.
    in_place: bool = False
    is_plain: bool = True  # Of no tensor subclass but DTensor.
    distributed: Any = None  # The fake tensor, if it is a DTensor.
    requires_grad: bool = False  # It would have a gradient, were gradients on.
    is_synthetic: bool = False  # Made from numbers and sizes alone.
    stands_for: Value | None = None  # If only the record has it: the program's softmax or product.
    # At the edge of a region: what it may come from, or become, in the caller. Only for reports.
    beyond: list[Value] = field(default_factory=list)
    escapes: bool = False  # Something that we did not record reads it.
    is_live: bool = False  # It escapes, or leads to a value that does.
    is_replaced: bool = False  # By a result of a fused call.

    def __repr__(self) -> str:
        return f"{self.name or 'opaque'}@{self.step.node.name}"

    def __getitem__(self, argument: str) -> Any:
        return self.arguments[argument]

    @property
    def source(self) -> Value:
        """The first argument."""
        first: Value = next(iter(self.arguments.values()))
        return first

    @property
    def live_users(self) -> list[Value]:
        return [user for user in self.users if user.is_live]

    @property
    def sole_user(self) -> Value | None:
        """The only live reader of this value, if it has just one."""
        users = self.live_users
        return users[0] if len(users) == 1 and not self.escapes else None

    @property
    def numel(self) -> int:
        """The count of elements in the call that is being compiled."""
        return math.prod(map(typical_of, self.shape))

    @property
    def is_float_cast(self) -> bool:
        if self.name != "_to_copy" or self.source.device != self.device:
            return False
        return self.dtype in FLOATS and self.source.dtype in FLOATS

    @property
    def is_overwritten(self) -> bool:
        return bool(self.memory.write_times) and self.memory.write_times[-1] > self.time

    def is_held_at(self, step: Step) -> bool:
        """Whether a node of the graph has a tensor with these contents when `step` runs."""
        if self.holder is None or max(self.holder.time, self.time) >= step.time:
            return False
        return not any(self.time < time < step.time for time in self.memory.write_times)

    def is_reachable_at(self, step: Step) -> bool:
        """Whether it is held, or lies inside a composite node and is safe to compute again."""
        if self.holder is not None or self.op is None:
            return self.is_plain and self.is_held_at(step)
        is_view = self.op.is_view or self.name in ("_unsafe_view", "_to_copy", "clone")
        same_modes = (
            self.step.modes.grad == step.modes.grad if is_view else self.step.modes == step.modes
        )
        return (
            same_modes
            and self.can_be_redone
            and all(x.is_reachable_at(step) for x in self.tensor_arguments())
        )

    @property
    def can_be_redone(self) -> bool:
        """Whether running its operator again gives the same. An in-place one runs on a copy."""
        unrepeatable = {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view}
        return self.op is not None and self.view is None and unrepeatable.isdisjoint(self.op.tags)

    def tensor_arguments(self) -> Iterator[Value]:
        return (x for x in tree_leaves(self.arguments) if isinstance(x, Value))


@dataclass(frozen=True)
class Trace:
    """The record of one graph: the root, or the body of a region such as a checkpoint."""

    module: fx.GraphModule
    fake_mode: FakeTensorMode
    steps: list[Step]
    values: list[Value]
    is_recomputed: bool = False  # In backward, as the body of a checkpoint is.

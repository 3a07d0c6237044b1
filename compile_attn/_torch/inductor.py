"""Inductor's lowerings, and a node for a call that fills buffers which Inductor has allocated."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._inductor import ir, lowering, tiling_utils
from torch._inductor.virtualized import V

from compile_attn._torch.operators import Operator, arguments_of, tree_leaves


class Launch(NamedTuple):
    """The generated code runs `function([*inputs, *results], sizes)`."""

    function: str  # As source, which the module evaluates once when it is loaded.
    inputs: Sequence[Any]
    sizes: Sequence[Any]


def lower(op: Operator, module: str, launch_of: Callable[..., Launch]) -> None:
    """Lower `op` to the `Launch` that `launch_of` makes of its arguments. It may use `module`."""
    fall_back = lowering.fallback_handler(op)

    def lowered(*args: Any, **kwargs: Any) -> Any:
        examples = V.graph.current_node.meta["val"]
        is_python = not (V.graph.cpp_wrapper or getattr(V.graph, "fx_wrapper", False))
        if not (is_python and tree_leaves(examples)[0].device.type in ("cpu", "cuda")):
            return fall_back(*args, **kwargs)
        results = [allocate(x) for x in tree_leaves(examples)]
        _Call(str(op._opname), module, launch_of(**arguments_of(op, args, kwargs)), results)
        return results[0] if isinstance(examples, Tensor) else results

    lowering.add_needs_realized_inputs(op)
    lowering.add_layout_constraint(op, lowering.constrain_to_fake_tensors)
    lowering.register_lowering(op, type_promotion_kind=None)(lowered)


def lower_as_copy(op: Operator, has_exact_strides: bool = False) -> None:
    """Lower `op` to a copy in its own buffer, written by the operand's kernel if it has one."""

    def lowered(x: Any) -> Any:
        copy = lowering.clone(x)
        copy.realize()
        if not has_exact_strides:
            return copy
        strides = ir.convert_shape_to_inductor(V.graph.current_node.meta["val"].stride())
        return ir.ExternKernel.require_exact_strides(copy, strides)

    lowering.register_lowering(op, type_promotion_kind=None)(lowered)


def compare_sizes_by_value() -> None:
    """Mend an assertion in Inductor's tiling before torch 2.13, which fused graphs can reach.

    It compares sizes by their form, so that `s * (t + 1)` differs from `s * t + s`.
    """
    if torch.__version__ >= "2.13":
        return
    splits: Any = tiling_utils.get_pw_red_splits

    def by_value(node: Any, numel: Any, *args: Any, **kwargs: Any) -> Any:
        own = math.prod(node._body.sizes[0])
        is_same = V.graph.sizevars.statically_known_equals(own, numel)
        return splits(node, own if is_same else numel, *args, **kwargs)

    vars(tiling_utils)["get_pw_red_splits"] = by_value


def is_making_a_package() -> bool:
    """Whether this is AOTInductor."""
    return V.aot_compilation is True


def allocate(like: Tensor) -> Any:
    """A buffer of Inductor's, laid out like a fake tensor."""
    shape, strides = (ir.convert_shape_to_inductor(x) for x in (like.shape, like.stride()))
    return lowering.empty_strided(shape, strides, dtype=like.dtype, device=like.device)


class FillingCall(ir.ExternKernel):
    """A call that writes into `results`. A subclass generates its code."""

    def __init__(self, inputs: Sequence[Any], results: Sequence[Any], sizes: Sequence[Any]) -> None:
        realized = [self.realize_input(x) for x in (*inputs, *results)]
        layout = ir.NoneLayout(device=results[0].get_device())
        super().__init__(None, layout, self.unwrap_storage(realized), tuple(sizes))
        self.mutation_outputs = [ir.MutationOutput(layout, x, self) for x in results]
        V.graph.register_operation(self)

    def get_outputs(self) -> list[Any]:
        return list(self.mutation_outputs)

    def get_device(self) -> torch.device | None:
        return self.layout.get_device()

    def codegen_tensors(self) -> str:
        return ", ".join(x.codegen_reference() for x in self.inputs)  # type: ignore[union-attr]


class _Call(FillingCall):
    def __init__(self, name: str, module: str, launch: Launch, results: Sequence[Any]) -> None:
        super().__init__(launch.inputs, results, launch.sizes)
        self._callee = f"{name}_{hashlib.sha256(launch.function.encode()).hexdigest()[:8]}"
        self._definition = f"import {module}; {self._callee} = {module}.{launch.function}"

    def codegen(self, wrapper: Any) -> None:
        root = wrapper
        while parent := getattr(root, "parent_wrapper", None):  # Of a subgraph or a partition.
            root = parent
        if self._definition not in root.header.getvalue():
            root.header.writeline(self._definition)
        tensors = self.codegen_tensors()
        sizes = ", ".join(map(wrapper.val_to_arg_str, self.constant_args))
        wrapper.writeline(f"{self._callee}([{tensors}], [{sizes}])")

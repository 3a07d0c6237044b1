"""Decides, for one site, between the fused call and the program as it was written.

Time is judged at the sizes of the call that is being compiled. Memory must hold at all sizes, so a
site that stays with PyTorch gets a guard, past which it is compiled again and fused.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, fx

from compile_attn import lowerings
from compile_attn._integration import alignment, vendors
from compile_attn._integration.shaped import Shaped
from compile_attn._ir.block_mask import BLOCK
from compile_attn._ir.call import Call
from compile_attn._ir.expr import LOADS, walk
from compile_attn._ir.original import Original
from compile_attn._ir.serial import load_spec
from compile_attn._torch.fakes import (
    fake_execution,
    guard_on_range,
    hint_of,
    sdpa_kernel_for,
    storage_id,
    typical_of,
)
from compile_attn._torch.nodes import example_of
from compile_attn.lowerings import costs, stock
from compile_attn.lowerings.costs import Work
from compile_attn.patterns.policy import Estimate

# The original may store this much for a site, or as much as the fused call's own tensors take.
SMALL_BYTES = 128 * 2**20
_LEAST_GAIN = 1.1  # The model is about this far off, and PyTorch's code is the safe side.
_LEAST_GAIN_WITH_PADDING = 0.95  # The estimate is for a batch with none, and most have some.
_LEAST_GAIN_OVER_PLAIN_SDPA = 1.3  # There the vendor's kernels are at their best.
_LEAST_GAIN_OVER_FLEX = 1.2  # Its rates are rougher than the others.
_TABLE_SECONDS = 35e-6  # Its block mask is ready, and ours takes up to six small launches.
_COPIES = ("cat", "clone", "contiguous", "reshape", "_to_copy", "to")


class Contest(NamedTuple):
    """The two ways to run a site. The tensors of the calls are `Shaped`."""

    original: Original
    calls: Sequence[Call]
    copied_bytes: int  # To bring the operands into the operator's shapes and types.
    backend: str = "auto"

    @classmethod
    def of(cls, original: Original, added: Sequence[fx.Node]) -> Contest:
        """`added` are the nodes that would replace the site."""
        nodes = _operator_calls(added)
        if _becomes_sdpa(original, call := _call_of(nodes[0])):
            original = original._replace(sdpa_kernel=sdpa_kernel_for(call.q, call.k, call.v))
        calls = [_for_all(original.samples, _call_of(x, Shaped.like)) for x in nodes]
        backend = _backend_for(nodes)
        if original.has_tangents:
            backend = lowerings.for_tangents(backend, calls[0].q.device)
        copies = [alignment.aligned_copies(x, backend) for x in calls]
        copied = original.samples * _copied_bytes(added)
        copied += sum(x.numel() * x.element_size() for some in copies for x in some.values())
        return cls(original, [*map(alignment.reading, calls, copies)], copied, backend)

    def fused_work(self) -> list[Work]:
        first, *others = (lowerings.work_of(x, self.backend) for x in self.calls)
        return [first._replace(operand_bytes=first.operand_bytes + 2 * self.copied_bytes), *others]

    def original_work(self) -> Work:
        return stock.work(self.original, self.calls[0])


def estimate(original: Original, added: Sequence[fx.Node]) -> Estimate | None:
    nodes = _operator_calls(added)  # There are none on DTensors, where all ranks must choose alike.
    calls, backend = (_call_of(x, Shaped.like) for x in nodes), _backend_for(nodes)
    if not nodes or not all(lowerings.is_priced(x, backend) for x in calls):
        return None
    contest, seconds = Contest.of(original, added), partial(costs.seconds, original.has_backward)
    fused = contest.fused_work()
    gain = seconds(contest.original_work()) / sum(map(seconds, fused))
    if original.is_flex:  # It stores nothing, so only time counts.
        gain = 1 / (1 / gain + _TABLE_SECONDS / seconds(contest.original_work()))
        is_known = fused[0].kernel == "hopper" and not _may_be_very_sparse(contest.calls[0])
        return Estimate(fused[0].kernel, gain, is_known and gain >= _LEAST_GAIN_OVER_FLEX)
    least = _least_gain(contest)
    call = _call_of(nodes[0])
    is_worth_fusing = (
        gain >= least or _must_not_vary(original, call) or not _fits_as_written(original, call)
    )
    return Estimate(fused[0].kernel, gain, is_worth_fusing)


def _becomes_sdpa(original: Original, call: Call) -> bool:
    """Whether Inductor rewrites the site if it stays. Under a mask, only a CPU is sure to."""
    is_sure = not original.mask_bytes or (
        call.q.device.type == "cpu" and call.q.dtype != torch.float16
    )
    return original.is_textbook and is_sure and not call.spec.cache


def _operator_calls(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    return [x for x in nodes if x.target is torch.ops.compile_attn.attention.default]


def _backend_for(calls: Sequence[fx.Node]) -> str:
    return "tiled" if any(x.leaves_to_tiled(calls) for x in vendors.installed()) else "auto"


def _least_gain(contest: Contest) -> float:
    original, call = contest.original, contest.calls[0]
    if original.sdpa_kernel and not original.mask_bytes:
        return _LEAST_GAIN_OVER_PLAIN_SDPA
    # On a CPU a strip holds several sequences, and so rarely skips their padding.
    may_skip = call.keys > BLOCK and call.q.device.type != "cpu"
    return (
        _LEAST_GAIN_WITH_PADDING
        if may_skip and call.spec.masking.masked.ops & LOADS
        else _LEAST_GAIN
    )


def _may_be_very_sparse(call: Call) -> bool:
    """Whether tensors pick each query's keys. Rows of a few tiles are faster in FlexAttention."""
    masking = call.spec.masking
    if not masking.conditions:
        return call.block_mask is not None
    loads = (x for x in walk(*masking.conditions) if x.op in LOADS)
    return any("i" in x.indices and not x.dtype.is_floating_point for x in loads)


def _must_not_vary(original: Original, call: Call) -> bool:
    """Batch invariance: the choice must not follow the batch, and PyTorch's kernels would."""
    return call.must_repeat and not original.has_backward and call.q.device.type != "cpu"


def _fits_as_written(original: Original, call: Call) -> bool:
    if call.spec.returned_weights:  # Then both store them.
        return True
    tensors = (call.q, call.q, call.k, call.v, *call.captured)  # The result is as large as q.
    own = sum(x.numel() * x.element_size() for x in tensors if 0 not in map(hint_of, x.stride()))
    return guard_on_range(
        original.stored_bytes <= torch.sym_max(SMALL_BYTES, original.samples * own)
    )


def _copied_bytes(added: Sequence[fx.Node]) -> int:
    def is_copy(node: fx.Node) -> bool:
        if getattr(node.target, "_opname", None) not in _COPIES:
            return False
        # The node's own example may be a view of another fake than the graph has for its input.
        args, kwargs = cast(Any, fx.node.map_arg((node.args, node.kwargs), example_of))
        source = example_of(node.all_input_nodes[0])
        with fake_execution(source.fake_mode), torch.no_grad():
            return storage_id(cast(Any, node.target)(*args, **kwargs)) != storage_id(source)

    copies = (Shaped.like(example_of(x)) for x in added if is_copy(x))
    return sum(x.numel() * x.element_size() for x in copies)


def _call_of(node: fx.Node, stand_in: Callable[[Tensor], Any] = lambda x: x) -> Call:
    text, _, tensors, sizes = cast(Any, fx.node.map_arg(node.args, example_of))
    return Call.unpack(load_spec(text), [*map(stand_in, tensors)], [*map(typical_of, sizes)])


def _for_all(samples: int, call: Call) -> Call:
    """The call as it runs under `vmap`, with a larger batch."""
    q, k, v = (
        replace(x, shape=(samples * x.shape[0], *x.shape[1:]))
        for x in cast(list[Any], call.listed()[:3])
    )
    return replace(call, q=q, k=k, v=v)

"""FlexAttention's higher-order operator: its arguments, and how to run its two functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._ops import HigherOrderOperator
from torch.overrides import TorchFunctionMode

from compile_attn._torch.regions import bodies_of

FLEX = "flex_attention"
_ONE_BLOCK = 1 << 30  # The block size of a call that was given no block mask.


class BlockList(NamedTuple):
    """For each row of blocks, which of its columns are of one kind."""

    counts: Tensor  # [batch, heads, rows]
    columns: Tensor  # [batch, heads, rows, room], of which the first `counts` are meant.


class FlexCall(NamedTuple):
    """A call, with its functions lifted from one pair to [batch, heads, queries, keys]."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    score_mod: Callable[..., Tensor]  # Of the scores, and the four vectors of indices.
    mask_mod: Callable[..., Tensor]  # Of those vectors.
    lists: list[BlockList]  # The partial blocks, and then any full ones. None with no block mask.
    block_size: tuple[int, int]
    names_another_kernel: bool  # Than Inductor's own.


def is_flex_call(node: fx.Node) -> bool:
    return isinstance(node.target, HigherOrderOperator) and node.target.__name__ == FLEX


def flex_call_of(node: fx.Node, result_of: Callable[[fx.Node], Any]) -> FlexCall:
    args: Any = fx.node.map_arg(node.args, result_of)
    query, key, value, _, blocks, scale, options, *rest = args
    for_score, for_mask = (*rest, (), ())[:2]
    score_mod, mask_mod = bodies_of(node)
    lists = [BlockList(*blocks[n : n + 2]) for n in (2, 4) if blocks[n] is not None]
    rows, columns = map(int, blocks[-3:-1])  # Inductor guards on them too.
    return FlexCall(
        query,
        key,
        value,
        scale,
        _over_pairs(score_mod, for_score, scores=1),
        _over_pairs(mask_mod, for_mask, scores=0),
        [] if rows == columns == _ONE_BLOCK else lists,
        (rows, columns),
        options.get("BACKEND") == "FLASH",
    )


class _NumbersAsFills(TorchFunctionMode):
    """Turns `torch.tensor(0)`, as for the index in `offset[0]`, into a call that can be redone."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.tensor and args and isinstance(args[0], int | float):
            func, args = torch.full, ((), *args)
        return func(*args, **kwargs or {})


def _over_pairs(
    body: fx.GraphModule, captured: Sequence[Any], scores: int
) -> Callable[..., Tensor]:
    def on_one_pair(*pair: Tensor) -> Tensor:
        # Without the second, an index of no dimensions is read on the host.
        with _NumbersAsFills(), TransformGetItemToIndex():
            result = body(*pair, *captured)
        return result if isinstance(result, Tensor) else result[0]

    lifted: Callable[..., Tensor] = on_one_pair
    for axis in reversed(range(4)):
        lifted = torch.vmap(
            lifted, (0,) * scores + tuple(0 if n == axis else None for n in range(4))
        )
    return lifted

"""Records the nodes that return DTensors and need more than to be run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compile_attn._torch.dtensors import runs_ring_attention
from compile_attn._torch.operators import sdpa, tree_map
from compile_attn.patterns import meshes
from compile_attn.patterns.axes import laid_out_like
from compile_attn.patterns.meshes.grid import is_replica
from compile_attn.patterns.tracing.recorder import Recorder


def record_sdpa(
    spelling: Callable[..., Tensor], recorder: Recorder, like: Any, args: Any, kwargs: Any
) -> Tensor:
    """Record `scaled_dot_product_attention`, whose result is `like`.

    DTensor has rules for its kernels, but refuses some steps of its spelling, such as to fold split
    heads into the batch. So the spelling runs on replicas of the operands.
    """
    if runs_ring_attention():  # It takes shards that are not in the order of the sequence.
        with recorder:
            return sdpa(*args, **kwargs)

    def replica(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        whole = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
        return recorder.alias(x, meshes.replicated(whole, like))

    args, kwargs = tree_map(replica, (args, kwargs))
    with recorder:
        result = laid_out_like(spelling(*args, **kwargs), like)
    return _placed_like(result, like, recorder)


def record_from_local(recorder: Recorder, like: Any, local: Tensor) -> Tensor | None:
    """Record a replica of positions, or of a mask made from them, as a view. Else return None."""
    if not (is_replica(like) and recorder.value_of(local).is_synthetic):
        return None
    with recorder:
        view = torch.ops.aten.alias.default(local)
    return _placed_like(view, like, recorder)


def _placed_like(x: Tensor, like: Any, recorder: Recorder) -> Tensor:
    recorder.value_of(x).distributed = like
    return recorder.alias(x, like)

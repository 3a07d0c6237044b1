"""A Spec as plain PyTorch on the whole matrix of scores, which every transform can follow.

It serves where the operator's own gradient does not: second derivatives and `torch.func`. Its
memory is that of the unfused program.
"""

from __future__ import annotations

import math

import torch

from compile_attn._ir.call import Call, Outputs
from compile_attn.lowerings.tiled.evaluate import Evaluator, Window
from compile_attn.lowerings.tiled.keys import Keys, matmul


def differentiable(call: Call) -> Outputs:
    spec, window, dtype = call.spec, Window.whole(call), call.compute_dtype
    with torch.autocast(call.q.device.type, enabled=False):
        k, v = (x.to(dtype) for x in Keys(call, window, slice(None)).read())
        evaluate = Evaluator.on(call, window)
        product = evaluate.given["product"] = matmul(call.q.to(dtype), k.mT)
        logits = [evaluate(spec.score).to(dtype).expand_as(product)]
        if call.sink is not None:
            logits.append(call.sink.to(dtype).expand(*product.shape[:3], 1))
        joined = torch.cat(logits, -1)
        row_max = joined.detach().amax(-1, keepdim=True)
        exponentials = (joined - row_max.masked_fill(row_max == -math.inf, 0)).exp()
        row_sum = exponentials.sum(-1, keepdim=True)
        divisor = row_sum.masked_fill(row_sum == 0, 1) if spec.empty_rows_are_zero else row_sum
        weights = exponentials[..., : call.keys] * evaluate(spec.weight) / divisor
        out = matmul(weights, v).to(call.dtype)
    if spec.heads_last:
        out = out.transpose(1, 2).contiguous().transpose(1, 2)
    return Outputs(
        (out, out.clone()) if spec.writes_twice else (out,),
        row_max[..., 0],
        row_sum[..., 0],
        weights.to(spec.returned_weights) if spec.returned_weights else None,
        torch.zeros_like(out) if spec.keeps_residual else None,
    )
